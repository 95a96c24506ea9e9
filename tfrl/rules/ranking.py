"""Ranks held-out answers among their rivals, with ties taken in expectation (Qu et al. 2021)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
from scipy import sparse, special

from tfrl.files.documents import Format
from tfrl.rules.config import RankingConfig
from tfrl.rules.dataset import GraphDataset, unique_triples
from tfrl.rules.graph import Floats, Graph, Ints, Questions, with_progress
from tfrl.rules.scores import Scores, entry_rows, indicator

TIE = 1e-9  # Scores this close, relatively, differ only by the order of their sums.
_RESULTS_FILE = "results.json"
_BASELINE = "frequency_"  # The start of the names of the baseline's metrics.
_REQUIRED_METRICS = ("mrr", "hits@1", "hits@3", "hits@10")


class Ranks(NamedTuple):
    """How many rivals score above each question's answer, and how many tie with it."""

    above: Ints  # [B]
    tied: Ints  # [B]

    def reciprocal(self) -> Floats:
        """Returns each answer's expected reciprocal rank, if its ties are in a random order."""
        first = self.above + 1
        harmonic = special.digamma(first + self.tied + 1) - special.digamma(first)
        return np.where(self.tied > 0, harmonic / (self.tied + 1), 1 / first)

    def hits(self, k: int) -> Floats:
        """Returns the probability that each answer is among the first `k`."""
        return np.clip((k - self.above) / (self.tied + 1), 0, 1)

    def break_ties(self, config: RankingConfig, seed: int) -> "Ranks":
        """Returns ranks without ties if --adv_rank or --rand_break is set, and otherwise these."""
        if config.adv_rank:
            return Ranks(self.above + self.tied, 0 * self.tied)
        if config.rand_break:
            ahead = np.random.default_rng(seed).integers(self.tied + 1)
            return Ranks(self.above + ahead, 0 * self.tied)
        return self

    def metrics(self, config: RankingConfig, seed: int) -> dict[str, float]:
        """Returns the mean reciprocal rank, the hits at k and the other means over questions."""
        ranks = self.break_ties(config, seed)
        columns = {
            "mrr": ranks.reciprocal(),
            **{f"hits@{k}": ranks.hits(k) for k in sorted({1, 3, 10, config.top_k})},
            "mean_rank": ranks.above + 1 + ranks.tied / 2,
            "optimistic_mrr": 1 / (self.above + 1),
            "optimistic_hits@1": self.above == 0,
            "tied_share": self.tied > 0,
        }
        return {name: float(np.mean(column)) for name, column in columns.items()}

    def results(self, labels: Sequence[str], config: RankingConfig, seed: int) -> "RuleResults":
        """Returns the metrics of all questions, and of those that share a label."""
        members = defaultdict(list)
        for number, label in enumerate(labels):
            members[label].append(number)
        per_label = {
            label: Ranks(self.above[rows], self.tied[rows]).metrics(config, seed)
            | {"queries": len(rows)}
            for label, rows in sorted(members.items())
        }
        return RuleResults(self.metrics(config, seed), per_label)


class RuleResults(msgspec.Struct):
    """The metrics of a test set, as `results.json` stores them."""

    metrics: dict[str, Any] = msgspec.field(name="figures")
    per_relation: dict[str, dict[str, float]]

    @property
    def baseline(self) -> dict[str, float]:
        """The metrics of `frequency_baseline`. Runs of tfrl 0.1 have none."""
        names = [name for name in self.metrics if name.startswith(_BASELINE)]
        return {name.removeprefix(_BASELINE): self.metrics[name] for name in names}

    def write(self, run: Path) -> None:
        _RESULTS.write(run / _RESULTS_FILE, self)

    @staticmethod
    def read(run: Path) -> "RuleResults":
        results = _RESULTS.read(run / _RESULTS_FILE)
        for metrics in (results.metrics, *results.per_relation.values()):
            if missing := [x for x in _REQUIRED_METRICS if not isinstance(metrics.get(x), float)]:
                raise _RESULTS.damaged(run / _RESULTS_FILE, f"no {missing[0]}")
        return results


_RESULTS = Format("tfrl rule results", 1, RuleResults)


class RankResult(NamedTuple):
    """The scores and ranks of a set of questions' answers."""

    scores: Floats  # [B]
    raw: Ranks
    filtered: Ranks  # Here, other known answers are no rivals.
    totals: Floats  # [B] the sum of each question's scores


def known_answers(known: Graph, queries: Ints, starts: Ints) -> sparse.csr_array:
    rows, edges = known.follow(starts, queries)
    return indicator(rows, known.targets[edges], (len(starts), known.entity_count))


def rank_answers(values: sparse.csr_array, answers: Ints, right: sparse.csr_array) -> RankResult:
    """Ranks `answers` [B] by the scores `values` [B, E].

    `right` [B, E] is 1 for each known answer, which includes those in `answers`.
    """
    rows = entry_rows(values)
    own = np.flatnonzero(values.indices == answers[rows])
    scores = np.zeros(len(answers))
    scores[rows[own]] = values.data[own]

    def count(matrix: sparse.csr_array, candidates: Ints | int) -> Ranks:
        rows = entry_rows(matrix)
        above = np.bincount(rows[matrix.data > (scores * (1 + TIE))[rows]], minlength=len(scores))
        level = np.bincount(rows[matrix.data >= (scores * (1 - TIE))[rows]], minlength=len(scores))
        return Ranks(above, np.where(scores > 0, level, candidates) - above - 1)

    raw, known = count(values, values.shape[1]), count(values * right, np.diff(right.indptr))
    filtered = Ranks(raw.above - known.above, raw.tied - known.tied)
    return RankResult(scores, raw, filtered, values.sum(1))


class ScoresEntities(Protocol):
    """A `Scorer`, or a set of rules from a file."""

    def chunks(self, queries: Ints, starts: Ints) -> Iterator[Ints]: ...

    def score(self, queries: Ints, starts: Ints) -> Scores: ...


def rank(scorer: ScoresEntities, questions: Questions, known: Graph) -> RankResult:
    """Scores the questions and ranks their answers. `known` holds every true answer."""
    scores, totals = np.zeros((2, len(questions.starts)))
    counts = np.zeros((4, len(scores)), np.int64)
    for chunk in with_progress("ranking", scorer.chunks(*questions[:2]), len(scores)):
        queries, starts, answers = questions.take(chunk)
        right = known_answers(known, queries, starts)
        part = rank_answers(scorer.score(queries, starts).values, answers, right)
        scores[chunk], totals[chunk] = part.scores, part.totals
        counts[:, chunk] = [*part.raw, *part.filtered]
    return RankResult(scores, Ranks(*counts[:2]), Ranks(*counts[2:]), totals)


def frequency_baseline(data: GraphDataset, questions: Questions, raw: bool = False) -> Ranks:
    """Ranks each entity by how often it answers the query in the training triples."""
    triples = data.splits["train"]
    seen = data.questions(triples if data.vocabulary else unique_triples(data.test_edges, triples))
    counts = indicator(seen.queries, seen.answers, (data.query_count, len(data.entities)))
    above, tied = np.zeros((2, len(questions.starts)), np.int64)
    for query in np.unique(questions.queries):
        scores, asked = counts[[query]].toarray()[0], np.flatnonzero(questions.queries == query)
        own, ordered = scores[questions.answers[asked]], np.sort(scores)
        lower, upper = (np.searchsorted(ordered, own, side) for side in ("left", "right"))
        above[asked], tied[asked] = len(scores) - upper, upper - lower - 1
        if raw:
            continue
        # Questions with one start share their known answers, of which a hub has very many.
        starts, which = np.unique(questions.starts[asked], return_inverse=True)
        rows, edges = data.known.follow(starts, query)
        span = ordered[-1] + 1
        keys = np.sort(rows * span + scores[data.known.targets[edges]])
        lower, upper = (np.searchsorted(keys, which * span + own, x) for x in ("left", "right"))
        above[asked] -= np.searchsorted(keys, (which + 1) * span) - upper
        tied[asked] -= upper - lower - 1
    return Ranks(above, tied)


def baseline_metrics(ranks: Ranks, config: RankingConfig, seed: int) -> dict[str, float]:
    """Returns the metrics of `frequency_baseline`'s ranks, named to stand beside a model's."""
    return {_BASELINE + name: value for name, value in ranks.metrics(config, seed).items()}


def area_under_roc(true: Floats, false: Floats) -> float:
    """Returns the probability that a value of `true` exceeds one of `false`. Ties count half."""
    places = [np.searchsorted(np.sort(false), true, side) for side in ("left", "right")]
    return float(np.mean(places) / len(false))
