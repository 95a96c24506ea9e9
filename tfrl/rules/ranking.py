"""Ranks of held-out answers, with ties taken in expectation (Qu et al. 2021).

A rule run's figures on its test split, as `results.json` stores them.

`test_predictions.txt`: a line per test question, from which its rank can be worked out again.

A line holds the query, the answer, the start, the entities ahead of the answer, and the answer.
That is the original's format, which cannot tell ties. So the line of an answer that has ties goes
on with the tied entities, and ends in the answer once more. Wrong entities that are too many to
list are counted in a cell before that, like `0 more ahead; 40912 more tied`.
"""

import contextlib
import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import sparse, special

from tfrl.errors import InputError
from tfrl.files.documents import DictFormat
from tfrl.files.reading import read_text, suffix
from tfrl.files.tables import csv_rows
from tfrl.files.writing import replacing
from tfrl.rules import dataset, graph
from tfrl.rules.config import Job, RankingConfig, TripleOptions
from tfrl.rules.graph import Floats, Graph, Ints, Names, Questions
from tfrl.rules.readers import read_source
from tfrl.rules.rules import Notation
from tfrl.rules.scores import Attention, Scorer, entry_rows, indicator

if TYPE_CHECKING:
    from tfrl.rules.learner import Task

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


_FORMAT = DictFormat(
    "tfrl rule results", 1, {"figures": dict[str, Any], "per_relation": dict[str, dict[str, float]]}
)
_FILE = "results.json"
_RANKS = ("mrr", "hits@1", "hits@3", "hits@10")


class RuleResults(NamedTuple):
    metrics: dict[str, Any]
    per_relation: dict[str, dict[str, float]]

    def write(self, run: Path) -> None:
        _FORMAT.write(run / _FILE, {"figures": self.metrics, "per_relation": self.per_relation})

    @staticmethod
    def read(run: Path) -> "RuleResults":
        content = _FORMAT.read(run / _FILE)
        for figures in (content["figures"], *content["per_relation"].values()):
            if missing := [name for name in _RANKS if not isinstance(figures.get(name), float)]:
                raise _FORMAT.damaged(run / _FILE, f"no {missing[0]}")
        return RuleResults(content["figures"], content["per_relation"])


PREDICTION_FILES = ("test_predictions.txt", "test_preds_and_probs.txt")
_LINES_AT_ONCE = 2048
_UNLISTED = re.compile(r"([0-9]{1,12}) more ahead; ([0-9]{1,12}) more tied")


class _Line(NamedTuple):
    ahead: Ints  # Best first.
    tied: Ints
    unlisted: tuple[int, int]  # How many more wrong entities are ahead, and how many are tied.
    is_marked: bool  # Whether it has a part for ties, which is empty if they were broken.
    score: float


def write_predictions(
    folder: Path, task: "Task", attention: Attention, job: Job, settled: Ranks
) -> None:
    """Write the lines in the test set's order. `settled` are the ranks that the run reports."""
    data, questions = task.dataset, task.questions("test")
    notation, names = Notation(data.topics, data.relations), np.array(data.entities, object)
    with contextlib.ExitStack() as stack:
        files = [
            stack.enter_context(replacing(folder / x))
            for x in PREDICTION_FILES[: 1 + job.get_phead]
        ]
        lines = zip(*questions, _prediction_lines(task, attention, job, settled), strict=True)
        for query, start, answer, line in lines:
            cells = [notation.query_name(query), *names[[answer, start, *line.ahead, answer]]]
            if line.is_marked or any(line.unlisted):
                counts = ["{} more ahead; {} more tied".format(*line.unlisted)] * any(line.unlisted)
                cells += [*names[line.tied], *counts, names[answer]]
            csv.writer(text := io.StringIO()).writerow(cells)
            for file, ending in zip(files, ("\n", f",{line.score!r}\n"), strict=False):
                file.write((text.getvalue().removesuffix("\r\n") + ending).encode())


def _prediction_lines(
    task: "Task", attention: Attention, job: Job, settled: Ranks
) -> Iterator[_Line]:
    questions, scorer = task.questions("test"), task.scorer("test", attention)
    config, size = task.config.ranking, scorer.graph.entity_count

    def line(number: int, entities: Ints, scores: Floats, right: Ints) -> _Line:
        answer = questions.answers[number]
        score = float(scores[entities == answer].sum())
        above = np.flatnonzero(scores > score * (1 + TIE))
        ahead = entities[above[np.lexsort((entities[above], -scores[above]))]]
        breaks_ties, unreached = config.adv_rank or config.rand_break, 0
        if score:
            level = entities[scores >= score * (1 - TIE)]
        else:  # It ties with all that no rule reaches, which may be millions.
            level = np.arange(size) if breaks_ties else right
        tied = np.setdiff1d(level, [*ahead, answer], assume_unique=True)
        if not score:
            unreached = size - len(ahead) - len(tied) - 1
        # The first line is always marked, so that a file without any tie is known to be exact.
        is_marked = bool(len(tied) or unreached or not number)
        if breaks_ties:
            ahead, tied = np.concatenate([ahead, tied]), tied[:0]
        if config.rand_break:
            rivals = np.cumsum(job.raw | ~np.isin(ahead, right))
            ahead = ahead[rivals <= settled.above[number]]
        ahead, more_ahead = _shortened(ahead, right, job.max_preds)
        tied, more_tied = _shortened(tied, right, job.max_preds)
        return _Line(ahead, tied, (more_ahead, more_tied + unreached), is_marked, score)

    for begin in range(0, len(questions.starts), _LINES_AT_ONCE):
        block = np.arange(begin, min(begin + _LINES_AT_ONCE, len(questions.starts)))
        found = {}
        for chunk in scorer.chunks(questions.queries[block], questions.starts[block]):
            queries, starts, _ = questions.take(block[chunk])
            values = scorer.score(queries, starts).values
            right = known_answers(task.dataset.known, queries, starts)
            for row, number in enumerate(block[chunk]):
                span, known = (slice(*m.indptr[row : row + 2]) for m in (values, right))
                found[number] = line(
                    number, values.indices[span], values.data[span], right.indices[known]
                )
        yield from (found[number] for number in block)


def _shortened(entities: Ints, right: Ints, most: int) -> tuple[Ints, int]:
    """Keep the first `most` wrong entities and every right one, and count the others."""
    if len(entities) <= most:
        return entities, 0
    is_right = np.isin(entities, right)
    kept = entities[is_right | (np.cumsum(~is_right) <= most)]
    return kept, len(entities) - len(kept)


class Predictions(NamedTuple):
    queries: list[str]
    ranks: Ranks
    lists_ties: bool  # If not, each answer may have had ties that count as behind it.


class Truths(NamedTuple):
    entities: Names
    queries: Names
    known: Graph


def read_truths(path: Path, options: TripleOptions, is_language: bool = False) -> Truths:
    if suffix(path) in (".pckl", ".pkl", ".pickle"):
        raise InputError(f"{path}: loading a pickle can run code. Give the graph's folder instead.")
    source = read_source(path, options, is_language)
    entities, relations = dataset.name(source, is_language=False)
    parts = (dataset.encode(triples, entities, relations) for triples in source.triples.values())
    known = Graph(graph.unique(*parts), len(entities), len(relations))
    queries = map(Notation(relations, relations).query_name, range(known.operator_count))
    return Truths(entities, Names("query", queries), known)


def read_predictions(path: Path, truths: Truths | None) -> Predictions:
    """Read each line's query and rank. With `truths`, other known answers are filtered out."""
    queries, counts, lists_ties = [], [], False
    for number, cells in csv_rows(read_text(path), ",", path):
        place = f"{path}, line {number}"
        if len(cells) < 4 or cells[1] != cells[-1]:
            raise InputError(
                f"{place}: not query, answer, start, ..., answer. Give a {PREDICTION_FILES[0]}."
            )
        right = {cells[1]}
        if truths:
            query = truths.queries.find(cells[0], place)
            start = np.array([truths.entities.find(cells[2], place)])
            known = truths.known.targets[truths.known.following(start, query)[1]]
            right |= {truths.entities[entity] for entity in known}
        middle = cells.index(cells[1], 3)
        ahead, tied, more = cells[3:middle], cells[middle + 1 : -1], [0, 0]
        if tied and (match := _UNLISTED.fullmatch(tied[-1])):
            tied, more = tied[:-1], [int(count) for count in match.groups()]
        lists_ties |= middle < len(cells) - 1
        queries.append(cells[0])
        counts.append([len(set(ahead) - right) + more[0], len(set(tied) - right) + more[1]])
    if not queries:
        raise InputError(f"{path}: no predictions. Give a {PREDICTION_FILES[0]}.")
    return Predictions(queries, Ranks(*np.array(counts).T), lists_ties)
