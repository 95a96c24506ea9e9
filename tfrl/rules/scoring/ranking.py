"""Ranks of held-out answers, with ties taken in expectation (Qu et al. 2021)."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from tfrl.rules.config import RankingConfig
from tfrl.rules.data.graph import Floats, Graph, Ints, Questions
from tfrl.rules.scoring.scorer import Scorer, entry_rows, indicator

TIE = 1e-9  # Scores this close, relatively, differ only by the order of their sums.


class Ranks(NamedTuple):
    """Per question, how many rivals score above the answer, and how many equal it."""

    above: Ints
    tied: Ints

    def reciprocal(self) -> Floats:
        first = self.above + 1
        harmonic = special.digamma(first + self.tied + 1) - special.digamma(first)
        return np.where(self.tied > 0, harmonic / (self.tied + 1), 1 / first)

    def hits(self, k: int) -> Floats:
        return np.clip((k - self.above) / (self.tied + 1), 0, 1)

    def settled(self, config: RankingConfig, seed: int) -> "Ranks":
        """With ties broken, if the configuration asks for that."""
        if config.adv_rank:
            return Ranks(self.above + self.tied, 0 * self.tied)
        if config.rand_break:
            ahead = np.random.default_rng(seed).integers(self.tied + 1)
            return Ranks(self.above + ahead, 0 * self.tied)
        return self

    def figures(self, config: RankingConfig, seed: int) -> dict[str, float]:
        ranks = self.settled(config, seed)
        columns = {
            "mrr": ranks.reciprocal(),
            **{f"hits@{k}": ranks.hits(k) for k in sorted({1, 3, 10, config.top_k})},
            "mean_rank": ranks.above + 1 + ranks.tied / 2,
            "optimistic_mrr": 1 / (self.above + 1),
            "optimistic_hits@1": self.above == 0,
            "tied_share": self.tied > 0,
        }
        return {name: float(np.mean(column)) for name, column in columns.items()}

    def figures_by(
        self, labels: Sequence[str], config: RankingConfig, seed: int
    ) -> dict[str, dict[str, float]]:
        members = defaultdict(list)
        for number, label in enumerate(labels):
            members[label].append(number)
        return {
            label: Ranks(self.above[rows], self.tied[rows]).figures(config, seed)
            | {"queries": len(rows)}
            for label, rows in sorted(members.items())
        }


class Standings(NamedTuple):
    scores: Floats  # [B] of the answers
    raw: Ranks
    filtered: Ranks  # Other known answers are no rivals.


def known_answers(known: Graph, queries: Ints, starts: Ints) -> sparse.csr_array:
    rows, edges = known.following(starts, queries)
    return indicator(rows, known.targets[edges], (len(starts), known.entity_count))


def stand(values: sparse.csr_array, answers: Ints, right: sparse.csr_array) -> Standings:
    """values: [B, E] scores; right: [B, E], 1 for each known answer, `answers` among them."""
    rows = entry_rows(values)
    own = np.flatnonzero(values.indices == answers[rows])
    scores = np.zeros(len(answers))
    scores[rows[own]] = values.data[own]

    def count(matrix: sparse.csr_array, candidates: Ints | int) -> Ranks:
        rows = entry_rows(matrix)
        above = np.bincount(rows[matrix.data > (scores * (1 + TIE))[rows]], minlength=len(scores))
        level = np.bincount(rows[matrix.data >= (scores * (1 - TIE))[rows]], minlength=len(scores))
        return Ranks(above, np.where(scores > 0, level, candidates) - above - 1)

    raw, excused = count(values, values.shape[1]), count(values * right, np.diff(right.indptr))
    return Standings(scores, raw, Ranks(raw.above - excused.above, raw.tied - excused.tied))


def rank(scorer: Scorer, questions: Questions, known: Graph) -> Standings:
    scores, counts = np.zeros(len(questions.starts)), np.zeros((4, len(questions.starts)), np.int64)
    for chunk in scorer.chunks(questions.queries, questions.starts):
        queries, starts, answers = questions.take(chunk)
        right = known_answers(known, queries, starts)
        part = stand(scorer.score(queries, starts).values, answers, right)
        scores[chunk], counts[:, chunk] = part.scores, [*part.raw, *part.filtered]
    return Standings(scores, Ranks(*counts[:2]), Ranks(*counts[2:]))
