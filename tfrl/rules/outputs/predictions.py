"""`test_predictions.txt`: a line per test question, from which its rank can be worked out again.

A line holds the query, the answer, the start, the entities ahead of the answer, and the answer.
That is the original's format, which cannot tell ties. So the line of an answer that has ties goes
on with the tied entities, and ends in the answer once more. Wrong entities that are too many to
list are counted in a cell before that, like `0 more ahead; 40912 more tied`.
"""

import contextlib
import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfrl.errors import InputError
from tfrl.files.reading import read_text, suffix
from tfrl.files.tables import csv_rows
from tfrl.files.writing import replacing
from tfrl.rules.config import Job, TripleOptions
from tfrl.rules.data import dataset, splits
from tfrl.rules.data.graph import Floats, Graph, Ints
from tfrl.rules.data.names import Names
from tfrl.rules.data.sources import read_source
from tfrl.rules.learning.task import Task
from tfrl.rules.outputs.notation import Notation
from tfrl.rules.scoring.attention import Attention
from tfrl.rules.scoring.ranking import TIE, Ranks, known_answers

FILES = ("test_predictions.txt", "test_preds_and_probs.txt")
_LINES_AT_ONCE = 2048
_UNLISTED = re.compile(r"([0-9]{1,12}) more ahead; ([0-9]{1,12}) more tied")


class _Line(NamedTuple):
    ahead: Ints  # Best first.
    tied: Ints
    unlisted: tuple[int, int]  # How many more wrong entities are ahead, and how many are tied.
    is_marked: bool  # Whether it has a part for ties, which is empty if they were broken.
    score: float


def write_predictions(
    folder: Path, task: Task, attention: Attention, job: Job, settled: Ranks
) -> None:
    """Write the lines in the test set's order. `settled` are the ranks that the run reports."""
    data, questions = task.dataset, task.questions("test")
    notation, names = Notation(data.topics, data.relations), np.array(data.entities, object)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(replacing(folder / x)) for x in FILES[: 1 + job.get_phead]]
        lines = zip(*questions, _lines(task, attention, job, settled), strict=True)
        for query, start, answer, line in lines:
            cells = [notation.query_name(query), *names[[answer, start, *line.ahead, answer]]]
            if line.is_marked or any(line.unlisted):
                counts = ["{} more ahead; {} more tied".format(*line.unlisted)] * any(line.unlisted)
                cells += [*names[line.tied], *counts, names[answer]]
            csv.writer(text := io.StringIO()).writerow(cells)
            for file, ending in zip(files, ("\n", f",{line.score!r}\n"), strict=False):
                file.write((text.getvalue().removesuffix("\r\n") + ending).encode())


def _lines(task: Task, attention: Attention, job: Job, settled: Ranks) -> Iterator[_Line]:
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
    known = Graph(splits.unique(*parts), len(entities), len(relations))
    queries = map(Notation(relations, relations).query_name, range(known.operator_count))
    return Truths(entities, Names("query", queries), known)


def read_predictions(path: Path, truths: Truths | None) -> Predictions:
    """Read each line's query and rank. With `truths`, other known answers are filtered out."""
    queries, counts, lists_ties = [], [], False
    for number, cells in csv_rows(read_text(path), ",", path):
        place = f"{path}, line {number}"
        if len(cells) < 4 or cells[1] != cells[-1]:
            raise InputError(f"{place}: not query, answer, start, ..., answer. Give a {FILES[0]}.")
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
        raise InputError(f"{path}: no predictions. Give a {FILES[0]}.")
    return Predictions(queries, Ranks(*np.array(counts).T), lists_ties)
