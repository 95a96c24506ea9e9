"""Answers users' questions with ranked entities, their confidences, and the paths that prove them.

A fact is no evidence for itself. An answer that the graph states is scored, given a confidence and
proved with that triple hidden in both directions, exactly as on a graph that lacks it.
"""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tfrl.errors import InputError
from tfrl.files.reading import FileOptions, read_bytes
from tfrl.rules import columns
from tfrl.rules.config import AnswerConfig
from tfrl.rules.graph import Bools, Floats, Graph, Ints, Questions, index_in_group
from tfrl.rules.reasoner import Reasoner
from tfrl.rules.rules import Body, Notation
from tfrl.rules.scores import Candidates, Scorer, split_by_cost

_log = logging.getLogger(__name__)

OPEN = -1  # The answer of an open question. If an entity is given, only that link is scored.
_WALKS_AT_ONCE = 200_000
_ERRORS_WITH_SUGGESTIONS = 20
_SPARE_FACTS = 100  # A shortlist of known answers has this many more than --top_k.
_KNOWN_ANSWER_EDGES = 1e8  # Scoring one question's known answers may follow this many edges.


class Proof(NamedTuple):
    """One path from the question to an answer, and what it adds to the answer's score."""

    rule: str
    contribution: float
    path: list[tuple[str, str, str]]  # The graph's own triples, in the rule's order.


class Answer(NamedTuple):
    """An entity that answers a question. `known` tells whether the graph states the link."""

    entity: str
    score: float
    confidence: float
    known: bool
    proofs: list[Proof]  # The heaviest paths.
    paths: int  # How many there are in all.
    rest: float  # What those that are not listed contribute.


@dataclasses.dataclass(frozen=True)
class Answerer:
    """Ranks and proves the answers to batches of questions."""

    model: Reasoner
    config: AnswerConfig

    def answer(self, questions: Questions) -> Iterator[tuple[int, list[Answer]]]:
        """Yields each question's index and its answers, best first. Questions come in any order."""
        for chunk in self.model.scorer.chunks(questions.queries, questions.starts):
            yield from zip(chunk.tolist(), self._answer_chunk(questions.take(chunk)), strict=True)

    def _answer_chunk(self, questions: Questions) -> list[list[Answer]]:
        model = self.model
        candidates, indices, normalisers = self._candidates(questions)
        chosen, confidences = self._choose(questions, candidates)
        candidates, normalisers = candidates.take(chosen), normalisers[indices[chosen]]
        known = model.known.contains(candidates.links)
        hidden = model.scorer.graph.own_edges(candidates.links)
        hidden[~known] = -1  # A question in words has no edge, though its id is also a relation's.
        paths, counts = find_paths(
            model.scorer, candidates.links, normalisers, self.config.max_proofs, hidden
        )
        proofs: list[list[Proof]] = [[] for _ in candidates.rows]
        for link, edges, contribution in zip(*(column.tolist() for column in paths), strict=True):
            query = int(candidates.links.queries[link])
            proofs[link].append(self._proof(query, edges, contribution))

        shown = np.bincount(paths.links, paths.contributions, len(proofs))
        has_more = counts > [len(some) for some in proofs]
        rests = np.where(has_more, np.maximum(candidates.scores - shown, 0), 0.0)
        names = [model.entities[entity] for entity in candidates.links.answers]
        fields = [a.tolist() for a in (candidates.scores, confidences, known)]
        answers: list[list[Answer]] = [[] for _ in questions.starts]
        listed = map(Answer, names, *fields, proofs, counts.tolist(), rests.tolist())
        for row, answer in zip(candidates.rows, listed, strict=True):
            answers[row].append(answer)
        return answers

    def _candidates(self, questions: Questions) -> tuple[Candidates, Ints, Floats]:
        """Returns the new links that some rule reaches, and the stated ones even if none does.

        Also returns each candidate's row in a table of normalisers, and that table.
        """
        model, config, (queries, starts, wanted) = self.model, self.config, questions

        def is_wanted(rows: Ints, answers: Ints) -> Bools:
            return np.asarray((wanted[rows] == OPEN) | (wanted[rows] == answers))

        scores = model.scorer.score(queries, starts)
        new = Candidates.of(scores.values, queries, starts)
        new = new.where(is_wanted(new.rows, new.links.answers))
        new = new.where(~new.stated_in(model.known, queries, starts))

        rows, edges = model.known.follow(starts, queries)
        links = Questions(queries[rows], starts[rows], model.known.targets[edges])
        stated = Candidates(rows, links, np.zeros(len(rows)))
        stated = stated.where(is_wanted(rows, links.answers) & config.known)
        if config.top_k and not config.min_confidence:
            stated = self._shortlist(stated, scores.values)
        rows, facts, _ = stated
        fact_scores, fact_normalisers = model.scorer.score_links(facts)

        both = Candidates(
            np.concatenate([new.rows, rows]),
            Questions(*map(np.concatenate, zip(new.links, facts, strict=True))),
            np.concatenate([new.scores, fact_scores]),
        )
        indices = np.concatenate([new.rows, len(starts) + np.arange(len(rows))])
        order = np.argsort(both.rows, kind="stable")
        table = np.concatenate([scores.normalisers, fact_normalisers])
        return both.take(order), indices[order], table

    def _shortlist(self, stated: Candidates, scores: sparse.csr_array) -> Candidates:
        """Returns the known answers to score, each of which costs a pass of its own.

        That is all of them, except at a hub so large that only a shortlist can be. It is drawn by
        `scores`, which include each answer's own edge, and a warning says so.
        """
        limit, counts = self.config.top_k + _SPARE_FACTS, np.bincount(stated.rows)[stated.rows]
        costs = self.model.scorer.costs[stated.links.starts]
        is_dropped = (counts > limit) & (counts * costs > _KNOWN_ANSWER_EDGES)
        if not is_dropped.any():
            return stated
        for start in np.unique(stated.links.starts[is_dropped]):
            message = "Only %d known answers about %r are compared. --top_k=0 compares them all."
            _log.warning(message, limit, self.model.entities[start])
        is_dropped[stated._replace(scores=stated.values_in(scores)).order(limit)] = False
        return stated.where(~is_dropped)

    def _choose(self, questions: Questions, candidates: Candidates) -> tuple[Ints, Floats]:
        """Returns the indices of the candidates to list, in order, and their confidences."""
        model, config = self.model, self.config
        indices = np.arange(len(candidates.rows))
        if not config.min_confidence:  # Otherwise any candidate may turn out to be among the best.
            indices = candidates.order(config.top_k)
        candidates = candidates.take(indices)
        stated = model.known.contains(candidates.links)
        inputs = model.features.compute(questions.queries, questions.starts, candidates, stated)
        topics = candidates.links.queries % len(model.topics)
        confidences = model.calibration.confidences(topics, inputs)
        confidences[candidates.scores == 0] = 0  # The regression saw only links that have a proof.
        confident = np.flatnonzero(confidences >= config.min_confidence)
        chosen = confident[candidates.take(confident).order(config.top_k)]
        return indices[chosen], confidences[chosen]

    def _proof(self, query: int, edges: list[int], contribution: float) -> Proof:
        graph, entities = self.model.scorer.graph, self.model.entities
        body, path = [], []
        for edge in edges:
            if edge >= 0:
                body.append(graph.operators.item(edge))
                forward, relation = divmod(body[-1], graph.relation_count)
                ends = entities[graph.sources.item(edge)], entities[graph.targets.item(edge)]
                head, tail = ends if forward else ends[::-1]
                path.append((head, self.model.relations[relation], tail))
        asks_tail = query >= len(self.model.topics)
        rule = self._rule(query, tuple(body))
        return Proof(rule, contribution, path if asks_tail else path[::-1])

    @functools.cached_property
    def _rule(self) -> Callable[[int, Body], str]:
        """A cached function from a query and a body to the rule's text."""
        notation = Notation(self.model.topics, self.model.relations)
        return functools.cache(
            lambda query, body: notation.readable(*notation.from_head(query, body))
        )


class Paths(NamedTuple):
    """Paths that prove links. The contributions of all of a link's paths add up to its score."""

    links: Ints  # [P]
    edges: Ints  # [P, H], padded with -1
    contributions: Floats  # [P]

    def take(self, index: Ints) -> "Paths":
        return Paths(self.links[index], self.edges[index], self.contributions[index])


def find_paths(
    scorer: Scorer, links: Questions, normalisers: Floats, limit: int, hidden: Ints | None = None
) -> tuple[Paths, Ints]:
    """Returns each link's `limit` heaviest paths (0 for all) in order, and how many it has in all.

    normalisers: [links, L, H], those of each link's question.
    hidden: [links, n], the edges that each link's paths may not use, padded with -1.
    """
    graph, attention, count = scorer.graph, scorer.attention, len(links.starts)
    kept = [Paths(np.zeros(0, np.int64), np.zeros((0, attention.hops), np.int64), np.zeros(0))]
    totals = np.zeros(count, np.int64)
    for owners, edges in _walk_paths(graph, links, attention.hops):
        bodies = graph.operators[edges]
        weights = attention.path_weights(links.queries[owners], bodies, normalisers[owners])
        if hidden is not None:
            weights[(edges[:, :, None] == hidden[owners, None]).any((1, 2))] = 0
        padding = (0, 0), (0, attention.hops - edges.shape[1])
        paths = Paths(owners, np.pad(edges, padding, constant_values=-1), weights)
        paths = paths.take(np.flatnonzero(weights > 0))
        totals += np.bincount(paths.links, minlength=count)
        kept.append(_heaviest(paths, limit))
    return _heaviest(Paths(*map(np.concatenate, zip(*kept, strict=True))), limit), totals


def _heaviest(paths: Paths, limit: int) -> Paths:
    order = np.lexsort((-paths.contributions, paths.links))
    return paths.take(order[index_in_group(paths.links[order]) < limit] if limit else order)


def _walk_paths(graph: Graph, links: Questions, hops: int) -> Iterator[tuple[Ints, Ints]]:
    """Yields paths in groups of one length, as links [P] and edges [P, length], to bound memory."""
    degrees = np.diff(graph.offsets)

    def extend(owners: Ints, edges: Ints, ends: Ints) -> Iterator[tuple[Ints, Ints]]:
        rows, last = graph.edges_between(ends, links.answers[owners])
        yield owners[rows], np.column_stack([edges[rows], last])
        if edges.shape[1] + 1 < hops:
            for part in split_by_cost(np.arange(len(ends)), degrees[ends], _WALKS_AT_ONCE):
                rows, steps = graph.out_edges(ends[part])
                longer = np.column_stack([edges[part[rows]], steps])
                yield from extend(owners[part[rows]], longer, graph.targets[steps])

    owners, no_edges = np.arange(len(links.starts)), np.zeros((len(links.starts), 0), np.int64)
    is_loop = links.starts == links.answers
    yield owners[is_loop], no_edges[is_loop]
    yield from extend(owners, no_edges, links.starts)


class BadRow(NamedTuple):
    """A row of a file of questions that cannot be answered."""

    names: list[str]  # Head, relation and tail, as it gives them.
    error: str


class QuestionFile(NamedTuple):
    """A file's questions. Its rows are numbered from 1, without any title or header."""

    questions: Questions
    numbers: list[int]  # Each question's row.
    bad_rows: dict[int, BadRow]


def question(
    model: Reasoner, head: str, relation: str, tail: str, place: str = "", suggest: bool = True
) -> Questions:
    """Turns names into one question, which asks for the end that is empty.

    `place` is where the user wrote it, for error messages. Without one, they name the flags.
    """
    topic = _topic(model, relation, place or "--relation")
    if not (head or tail):
        raise InputError(f"{place}: neither a head nor a tail. Give one of them.")
    head_id = model.entities.find(head, place or "--head", suggest) if head else OPEN
    tail_id = model.entities.find(tail, place or "--tail", suggest) if tail else OPEN
    if tail and (model.is_language or not head):
        return Questions(*np.array([[topic], [tail_id], [head_id]]))
    if model.is_language:
        raise InputError(f"{place or '--head'}: a question in words takes its entity as the tail.")
    return Questions(*np.array([[len(model.topics) + topic], [head_id], [tail_id]]))


def every_question(model: Reasoner, relation: str) -> Questions:
    """Returns a question for the tails of every entity, for one relation or all learnt ones."""
    topics = np.array([_topic(model, relation, "--relation")]) if relation else model.learnt
    starts = np.flatnonzero(np.diff(model.scorer.graph.offsets))
    queries = np.repeat(topics if model.is_language else topics + len(model.topics), len(starts))
    return Questions(queries, np.tile(starts, len(topics)), np.full(len(queries), OPEN))


def read_questions(
    path: Path, model: Reasoner, relation: str, options: FileOptions
) -> QuestionFile:
    """Reads rows of head, relation and tail, with one end empty or `?`.

    `relation` stands in where a row has none. A row that cannot be answered is set aside with its
    error, and the file is refused only if no row can be.
    """
    if relation:
        _topic(model, relation, "--relation")
    rows = list(columns.read_rows(path, read_bytes(path, columns.record_unit(path)), options))
    layout, skipped = _question_header(rows[: columns.HEADER_SEARCH_ROWS], model)
    asked, bad_rows = {}, dict[int, BadRow]()
    for number, (line, cells) in enumerate(rows[skipped:], 1):
        place = f"{path}, line {line}"
        # Without a header, two cells are a head and a relation, or a relation and a tail.
        shifted = (
            len(cells) == 2 and cells[0] in model.topics.ids and cells[1] not in model.topics.ids
        )
        picked = layout or ([None, 0, 1] if shifted else [0, 1, 2])
        names = [cells[c] if c is not None and c < len(cells) else "" for c in picked]
        head, named, tail = ("" if name == "?" else name for name in names)
        named = named or relation
        try:
            if not layout and len(cells) > 3:
                raise InputError(
                    f"{place}: {len(cells)} columns. Add a header: head, relation, tail."
                )
            if not named:
                raise InputError(
                    f"{place}: no relation. Write head, relation, tail, or give --relation."
                )
            suggest = len(bad_rows) < _ERRORS_WITH_SUGGESTIONS
            asked[number] = question(model, head, named, tail, place, suggest)
        except InputError as error:
            bad_rows[number] = BadRow([head, named, tail], str(error))
    if bad_rows and not asked:
        raise InputError(f"{bad_rows[1].error} No row of the file can be answered.")
    if not asked:
        raise InputError(f"{path}: no questions. Write a row like `alice,uncle,?` for each.")
    questions = Questions(*map(np.concatenate, zip(*asked.values(), strict=True)))
    return QuestionFile(questions, list(asked), bad_rows)


def _question_header(top: Sequence[columns.Row], model: Reasoner) -> tuple[list[int | None], int]:
    """Returns the columns that a header names, and how many rows precede the questions."""
    for index, (_, cells) in enumerate(top):
        usual = columns.usual_columns(cells)
        # A column may be called `type`, and so may a relation. `start,antonym,end` is a question.
        if "?" in cells or (usual[1] is None and not model.topics.ids.keys().isdisjoint(cells)):
            break
        exact = {cell.casefold() for cell in cells} & set(columns.ROLES)
        if usual.count(None) < 2 or (index == 0 and exact):
            return usual, index + 1
    return [], 0


def _topic(model: Reasoner, relation: str, place: str) -> int:
    """Returns the id of a relation, and refuses one that the model was not trained on."""
    topic = model.topics.find(relation, place)
    if topic not in model.learnt:
        learnt = ", ".join(repr(model.topics[t]) for t in itertools.islice(model.learnt, 10))
        raise InputError(
            f"{place}: the model learnt no rules for {relation!r}. Ask about {learnt}."
        )
    return topic
