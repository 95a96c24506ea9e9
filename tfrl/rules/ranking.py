"""Ranks held-out answers among their rivals, with ties taken in expectation (Qu et al. 2021).

It also lists the entities around each answer for a predictions file, and ranks the answers of such
a file again.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
from scipy import sparse, special

from tfrl.errors import InputError
from tfrl.files.documents import Format
from tfrl.files.reading import suffix
from tfrl.interop.neural_lp import Prediction, read_predictions, with_inverses
from tfrl.rules.config import DataConfig, JobConfig, RankingConfig
from tfrl.rules.dataset import GraphDataset, collect_names, encode_triples, unique_triples
from tfrl.rules.graph import Floats, Graph, Ints, Names, Questions, with_progress
from tfrl.rules.readers import read_source
from tfrl.rules.scores import Scorer, Scores, entry_rows, indicator

_TIE = 1e-9  # Scores this close, relatively, differ only by the order of their sums.
_LINES_AT_ONCE = 2048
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


def _known_answers(known: Graph, queries: Ints, starts: Ints) -> sparse.csr_array:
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
        above = np.bincount(rows[matrix.data > (scores * (1 + _TIE))[rows]], minlength=len(scores))
        level = np.bincount(rows[matrix.data >= (scores * (1 - _TIE))[rows]], minlength=len(scores))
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
        right = _known_answers(known, queries, starts)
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


def list_predictions(
    data: GraphDataset, scorer: Scorer, config: RankingConfig, job: JobConfig, ranks: Ranks
) -> Iterator[Prediction]:
    """Yields a line for each test question, in order. `ranks` are those that the run reports."""
    questions, size = data.questions(data.splits["test"]), len(data.entities)
    query_names, names = with_inverses(data.topics, data.relations), np.array(data.entities, object)

    def line(number: int, entities: Ints, scores: Floats, right: Ints) -> Prediction:
        query, start, answer = (column[number] for column in questions)
        score = float(scores[entities == answer].sum())
        above = np.flatnonzero(scores > score * (1 + _TIE))
        ahead = entities[above[np.lexsort((entities[above], -scores[above]))]]
        breaks_ties = config.adv_rank or config.rand_break
        if score:
            level = entities[scores >= score * (1 - _TIE)]
        else:  # It ties with all that no rule reaches, which may be millions.
            level = np.arange(size) if breaks_ties else right
        tied = np.setdiff1d(level, [*ahead, answer], assume_unique=True)
        unreached = 0 if score else size - len(ahead) - len(tied) - 1
        # The first line always has the part for ties, so that a file without any is known as exact.
        lists_ties = bool(len(tied) or unreached or not number)
        if breaks_ties:
            ahead, tied = np.concatenate([ahead, tied]), tied[:0]
        if config.rand_break:
            rivals = np.cumsum(job.raw | ~np.isin(ahead, right))
            ahead = ahead[rivals <= ranks.above[number]]
        ahead, more_ahead = _truncate(ahead, right, job.outputs.max_preds)
        tied, more_tied = _truncate(tied, right, job.outputs.max_preds)
        question = query_names[query], names[answer], names[start]
        rest = (more_ahead, more_tied + unreached), lists_ties, score
        return Prediction(*question, names[ahead].tolist(), names[tied].tolist(), *rest)

    numbers = np.arange(len(questions.starts))
    blocks = np.split(numbers, numbers[_LINES_AT_ONCE::_LINES_AT_ONCE])
    for block in with_progress("writing predictions", blocks, len(numbers)):
        lines = {}
        for chunk in scorer.chunks(questions.queries[block], questions.starts[block]):
            queries, starts, _ = questions.take(block[chunk])
            values = scorer.score(queries, starts).values
            right = _known_answers(data.known, queries, starts)
            for row, number in enumerate(block[chunk]):
                span, known = (slice(*m.indptr[row : row + 2]) for m in (values, right))
                entities, scores = values.indices[span], values.data[span]
                lines[number] = line(number, entities, scores, right.indices[known])
        yield from (lines[number] for number in block)


def _truncate(entities: Ints, right: Ints, limit: int) -> tuple[Ints, int]:
    """Keeps the first `limit` wrong entities and every right one, and counts the others."""
    if len(entities) <= limit:
        return entities, 0
    is_right = np.isin(entities, right)
    kept = entities[is_right | (np.cumsum(~is_right) <= limit)]
    return kept, len(entities) - len(kept)


class KnownAnswers:
    """Every triple of a graph's files, to look up by the names in a predictions file."""

    def __init__(self, path: Path, config: DataConfig) -> None:
        if suffix(path) in (".pckl", ".pkl", ".pickle"):
            raise InputError(
                f"{path}: loading a pickle can run code. Give the graph's folder instead."
            )
        source = read_source(path, config.triples, config.query_is_language)
        self._entities, relations = collect_names(source, is_language=False)
        parts = (encode_triples(x, self._entities, relations) for x in source.triples.values())
        self._graph = Graph(unique_triples(*parts), len(self._entities), len(relations))
        self._queries = Names("query", with_inverses(relations, relations))

    def of(self, line: Prediction, place: str) -> set[str]:
        """Returns the true answers to a line's question. `place` names the line in an error."""
        query = self._queries.find(line.query, place)
        edges = self._graph.follow(np.array([self._entities.find(line.start, place)]), query)[1]
        return {self._entities[entity] for entity in self._graph.targets[edges]}


def score_predictions(
    path: Path, known: KnownAnswers | None, config: RankingConfig, seed: int
) -> RuleResults:
    """Returns the metrics of a predictions file. With `known`, the ranks are filtered.

    If no line lists ties, then any answer may have had some, and `optimistic` is true.
    """
    queries, counts, lists_ties = [], [], False
    for place, line in read_predictions(path):
        right = {line.answer} | (known.of(line, place) if known else set())
        listed = len(set(line.ahead) - right), len(set(line.tied) - right)
        queries.append(line.query)
        counts.append(np.add(listed, line.unlisted))
        lists_ties |= line.lists_ties
    results = Ranks(*np.array(counts).T).results(queries, config, seed)
    results.metrics["optimistic"] = not lists_ties
    return results
