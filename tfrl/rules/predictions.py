"""Lists the entities around each answer for a predictions file, and scores such a file again."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfrl.errors import InputError
from tfrl.files.reading import suffix
from tfrl.interop.neural_lp import Prediction, read_predictions, with_inverses
from tfrl.rules.config import DataConfig, JobConfig, RankingConfig
from tfrl.rules.dataset import GraphDataset, collect_names, encode_triples, unique_triples
from tfrl.rules.graph import Floats, Graph, Ints, Names, with_progress
from tfrl.rules.ranking import TIE, Ranks, RuleResults, known_answers
from tfrl.rules.readers import read_source
from tfrl.rules.scores import Scorer

_LINES_AT_ONCE = 2048


def list_predictions(
    data: GraphDataset, scorer: Scorer, config: RankingConfig, job: JobConfig, ranks: Ranks
) -> Iterator[Prediction]:
    """Yields a line for each test question, in order. `ranks` are those that the run reports."""
    questions, size = data.questions(data.splits["test"]), len(data.entities)
    query_names, names = with_inverses(data.topics, data.relations), np.array(data.entities, object)

    def line(number: int, entities: Ints, scores: Floats, right: Ints) -> Prediction:
        query, start, answer = (column[number] for column in questions)
        score = float(scores[entities == answer].sum())
        above = np.flatnonzero(scores > score * (1 + TIE))
        ahead = entities[above[np.lexsort((entities[above], -scores[above]))]]
        breaks_ties = config.adv_rank or config.rand_break
        if score:
            level = entities[scores >= score * (1 - TIE)]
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
            right = known_answers(data.known, queries, starts)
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
