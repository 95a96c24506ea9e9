"""`test_predictions.txt`: query, answer, start, the entities ahead of it, and the answer."""

import contextlib
import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfrl.errors import InputError
from tfrl.files.atomic import replacing
from tfrl.files.reading import read_text, suffix
from tfrl.files.tables import csv_rows
from tfrl.rules.config import TripleOptions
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


def write_predictions(
    folder: Path, task: Task, attention: Attention, most: int, with_scores: bool
) -> None:
    """In the test set's order. A line ends after `most` wrong entities."""
    data, questions = task.dataset, task.questions("test")
    notation, names = Notation(data.topics, data.relations), np.array(data.entities, object)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(replacing(folder / name)) for name in FILES[: 1 + with_scores]]
        lines = zip(*questions, _ahead(task, attention, most), strict=True)
        for query, start, answer, (ahead, score) in lines:
            line = io.StringIO()
            cells = [
                notation.query_name(query),
                *names[[answer, start]],
                *names[ahead],
                names[answer],
            ]
            csv.writer(line).writerow(cells)
            for file, ending in zip(files, ("\n", f",{score!r}\n"), strict=False):
                file.write((line.getvalue().removesuffix("\r\n") + ending).encode())


def _ahead(task: Task, attention: Attention, most: int) -> Iterator[tuple[Ints, float]]:
    questions, scorer = task.questions("test"), task.scorer("test", attention)
    config, random = task.config.ranking, np.random.default_rng(task.config.data.seed)

    def listed(entities: Ints, scores: Floats, answer: int, right: Ints) -> tuple[Ints, float]:
        score = float(scores[entities == answer].sum())
        above = np.flatnonzero(scores > score * (1 + TIE))
        ahead = entities[above[np.lexsort((entities[above], -scores[above]))]]
        if config.adv_rank or config.rand_break:
            level = (
                entities[scores >= score * (1 - TIE)]
                if score
                else np.arange(scorer.graph.entity_count)
            )
            tied = np.setdiff1d(level, [*ahead, answer], assume_unique=True)
            if config.rand_break:
                tied = random.permutation(tied)[: random.integers(len(tied) + 1)]
            ahead = np.concatenate([ahead, tied])
        if len(ahead) > most:
            ahead = ahead[np.cumsum(~np.isin(ahead, right)) <= most]
        return ahead, score

    for begin in range(0, len(questions.starts), _LINES_AT_ONCE):
        block = questions.take(np.arange(begin, min(begin + _LINES_AT_ONCE, len(questions.starts))))
        found = {}
        for chunk in scorer.chunks(block.queries, block.starts):
            queries, starts, answers = block.take(chunk)
            values = scorer.score(queries, starts).values
            right = known_answers(task.dataset.known, queries, starts)
            for row, line in enumerate(chunk):
                span, known = (slice(*m.indptr[row : row + 2]) for m in (values, right))
                found[line] = listed(
                    values.indices[span], values.data[span], answers[row], right.indices[known]
                )
        yield from (found[line] for line in sorted(found))


class Truths(NamedTuple):
    entities: Names
    queries: Names
    known: Graph


def read_truths(path: Path, options: TripleOptions) -> Truths:
    if suffix(path) in (".pckl", ".pkl", ".pickle"):
        raise InputError(f"{path}: loading a pickle can run code. Give the graph's folder instead.")
    source = read_source(path, options)
    entities, relations = dataset.name(source, is_language=False)
    parts = (dataset.encode(triples, entities, relations) for triples in source.triples.values())
    known = Graph(splits.unique(*parts), len(entities), len(relations))
    queries = map(Notation(relations, relations).query_name, range(known.operator_count))
    return Truths(entities, Names("query", queries), known)


def read_predictions(path: Path, truths: Truths | None) -> tuple[list[str], Ranks]:
    """Each line's query and rank. With `truths`, other known answers are filtered out."""
    queries, above = [], []
    for number, cells in csv_rows(read_text(path), ",", path):
        place = f"{path}, line {number}"
        if len(cells) < 4 or cells[1] != cells[-1]:
            raise InputError(f"{place}: not query, answer, start, ..., answer. Give a {FILES[0]}.")
        rivals = set(cells[3:-1])
        if truths:
            query = truths.queries.find(cells[0], place)
            start = np.array([truths.entities.find(cells[2], place)])
            right = truths.known.targets[truths.known.following(start, query)[1]]
            rivals -= {truths.entities[entity] for entity in right}
        queries.append(cells[0])
        above.append(len(rivals))
    if not queries:
        raise InputError(f"{path}: no predictions. Give a {FILES[0]}.")
    return queries, Ranks(np.array(above), np.zeros(len(above), np.int64))
