"""The paths behind scores. Their contributions add up to the score.

Ranked answers with their confidences and proofs.

A fact is no evidence for itself. An answer that the graph states is scored, given a confidence and
proved with that triple hidden in both directions, exactly as on a graph that lacks it.

Users' questions, by name, as a model's ids.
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
from tfrl.rules.calibration import Candidates
from tfrl.rules.config import AnswerConfig
from tfrl.rules.graph import Flags, Floats, Graph, Ints, Questions, places_in_groups
from tfrl.rules.reasoner import Reasoner
from tfrl.rules.rules import Body, Notation
from tfrl.rules.scores import Scorer, cut, edges_followed

_log = logging.getLogger(__name__)

_WALKS_AT_ONCE = 200_000


class Paths(NamedTuple):
    links: Ints  # [P]
    edges: Ints  # [P, H], padded with -1
    contributions: Floats  # [P]

    def take(self, index: Ints) -> "Paths":
        return Paths(self.links[index], self.edges[index], self.contributions[index])


def trace(
    scorer: Scorer, links: Questions, normalisers: Floats, most: int, hidden: Ints | None = None
) -> tuple[Paths, Ints]:
    """Each link's `most` heaviest paths (0 for all) in order, and how many it has.

    normalisers: [links, L, H], those of each link's question.
    hidden: [links, n], the edges that each link's paths may not use, padded with -1.
    """
    graph, attention, count = scorer.graph, scorer.attention, len(links.starts)
    kept = [Paths(np.zeros(0, np.int64), np.zeros((0, attention.hops), np.int64), np.zeros(0))]
    totals = np.zeros(count, np.int64)
    for owners, edges in _paths(graph, links, attention.hops):
        bodies = graph.operators[edges]
        weights = attention.weigh(links.queries[owners], bodies, normalisers[owners])
        if hidden is not None:
            weights[(edges[:, :, None] == hidden[owners, None]).any((1, 2))] = 0
        padding = (0, 0), (0, attention.hops - edges.shape[1])
        paths = Paths(owners, np.pad(edges, padding, constant_values=-1), weights)
        paths = paths.take(np.flatnonzero(weights > 0))
        totals += np.bincount(paths.links, minlength=count)
        kept.append(_heaviest(paths, most))
    return _heaviest(Paths(*map(np.concatenate, zip(*kept, strict=True))), most), totals


def _heaviest(paths: Paths, most: int) -> Paths:
    order = np.lexsort((-paths.contributions, paths.links))
    return paths.take(order[places_in_groups(paths.links[order]) < most] if most else order)


def _paths(graph: Graph, links: Questions, hops: int) -> Iterator[tuple[Ints, Ints]]:
    """Groups of paths of one length, as links [P] and edges [P, length]. Memory stays bounded."""
    degrees = np.diff(graph.offsets)

    def extend(owners: Ints, edges: Ints, ends: Ints) -> Iterator[tuple[Ints, Ints]]:
        rows, last = graph.between(ends, links.answers[owners])
        yield owners[rows], np.column_stack([edges[rows], last])
        if edges.shape[1] + 1 < hops:
            for part in cut(np.arange(len(ends)), degrees[ends], _WALKS_AT_ONCE):
                rows, steps = graph.leaving(ends[part])
                longer = np.column_stack([edges[part[rows]], steps])
                yield from extend(owners[part[rows]], longer, graph.targets[steps])

    owners, no_edges = np.arange(len(links.starts)), np.zeros((len(links.starts), 0), np.int64)
    at_home = links.starts == links.answers
    yield owners[at_home], no_edges[at_home]
    yield from extend(owners, no_edges, links.starts)


OPEN = -1  # In place of a question's answer. Given an entity, that one link is judged instead.
_SPARE_FACTS = 100
_JUDGED_EDGES = 1e8  # What scoring all of one question's known answers may follow: some seconds.


class Proof(NamedTuple):
    rule: str
    contribution: float
    path: list[tuple[str, str, str]]  # The graph's own triples, in the rule's order.


class Answer(NamedTuple):
    entity: str
    score: float
    confidence: float
    known: bool
    proofs: list[Proof]  # The heaviest paths.
    paths: int  # How many there are in all.
    rest: float  # What those that are not listed contribute.


@dataclasses.dataclass(frozen=True)
class Answerer:
    model: Reasoner
    config: AnswerConfig

    def answer(self, questions: Questions) -> Iterator[tuple[int, list[Answer]]]:
        """Each question's number and its answers, best first. Questions come in any order."""
        for chunk in self.model.scorer.chunks(questions.queries, questions.starts):
            yield from zip(chunk.tolist(), self._chunk(questions.take(chunk)), strict=True)

    def _chunk(self, questions: Questions) -> list[list[Answer]]:
        model = self.model
        found, places, normalisers = self._candidates(questions)
        chosen, confidences = self._choose(questions, found)
        found, normalisers = found.take(chosen), normalisers[places[chosen]]
        known, hidden = model.known.states(found.links), model.scorer.graph.own_edges(found.links)
        hidden[~known] = -1  # A question in words has no edge, though its id is also a relation's.
        paths, counts = trace(
            model.scorer, found.links, normalisers, self.config.max_proofs, hidden
        )
        proofs: list[list[Proof]] = [[] for _ in found.rows]
        for link, edges, contribution in zip(*(column.tolist() for column in paths), strict=True):
            proofs[link].append(self._proof(int(found.links.queries[link]), edges, contribution))

        shown = np.bincount(paths.links, paths.contributions, len(proofs))
        rests = np.maximum(found.scores - shown, 0) * (counts > [len(some) for some in proofs])
        names = [model.entities[entity] for entity in found.links.answers]
        figures = (a.tolist() for a in (found.scores, confidences, known))
        answers: list[list[Answer]] = [[] for _ in questions.starts]
        listed = map(Answer, names, *figures, proofs, counts.tolist(), rests.tolist())
        for row, answer in zip(found.rows, listed, strict=True):
            answers[row].append(answer)
        return answers

    def _candidates(self, questions: Questions) -> tuple[Candidates, Ints, Floats]:
        """Return the new links that some rule reaches, and the stated ones whether or not one does.

        Also returns each candidate's row in a table of normalisers, and that table.
        """
        model, config, (queries, starts, wanted) = self.model, self.config, questions

        def is_wanted(rows: Ints, answers: Ints) -> Flags:
            return np.asarray((wanted[rows] == OPEN) | (wanted[rows] == answers))

        scores = model.scorer.score(queries, starts)
        new = Candidates.of(scores.values, queries, starts)
        new = new.where(is_wanted(new.rows, new.links.answers))
        new = new.where(~new.stated_in(model.known, queries, starts))

        rows, edges = model.known.following(starts, queries)
        links = Questions(queries[rows], starts[rows], model.known.targets[edges])
        stated = Candidates(rows, links, np.zeros(len(rows)))
        stated = stated.where(is_wanted(rows, links.answers) & config.known)
        if config.top_k and not config.min_confidence:
            stated = self._affordable(stated, scores.values)
        rows, facts, _ = stated
        fact_scores, fact_normalisers = model.scorer.judge(facts)

        both = Candidates(
            np.concatenate([new.rows, rows]),
            Questions(*map(np.concatenate, zip(new.links, facts, strict=True))),
            np.concatenate([new.scores, fact_scores]),
        )
        places = np.concatenate([new.rows, len(starts) + np.arange(len(rows))])
        order = np.argsort(both.rows, kind="stable")
        table = np.concatenate([scores.normalisers, fact_normalisers])
        return both.take(order), places[order], table

    def _affordable(self, stated: Candidates, scores: sparse.csr_array) -> Candidates:
        """Return the known answers to score, each of which costs a pass of its own.

        That is all of them, except at a hub so large that only a shortlist can be. It is drawn by
        `scores`, which include each answer's own edge, and a warning says so.
        """
        most, counts = self.config.top_k + _SPARE_FACTS, np.bincount(stated.rows)[stated.rows]
        is_cut = (counts > most) & (counts * self._costs[stated.links.starts] > _JUDGED_EDGES)
        if not is_cut.any():
            return stated
        for start in np.unique(stated.links.starts[is_cut]):
            message = "Only %d known answers about %r are compared. --top_k=0 compares them all."
            _log.warning(message, most, self.model.entities[start])
        is_cut[stated._replace(scores=stated.values_in(scores)).order(most)] = False
        return stated.where(~is_cut)

    @functools.cached_property
    def _costs(self) -> Floats:
        graph, attention = self.model.scorer.graph, self.model.attention
        return edges_followed(graph, attention.hops) * attention.components

    def _choose(self, questions: Questions, found: Candidates) -> tuple[Ints, Floats]:
        """Return the places of the candidates to list, in order, and their confidences."""
        model, config = self.model, self.config
        places = np.arange(len(found.rows)) if config.min_confidence else found.order(config.top_k)
        found = found.take(places)
        stated = model.known.states(found.links)
        inputs = model.witness.features(questions.queries, questions.starts, found, stated)
        confidences = model.calibration.confidences(found.links.queries % len(model.topics), inputs)
        confidences[found.scores == 0] = 0  # The regression saw only links that have a proof.
        sure = np.flatnonzero(confidences >= config.min_confidence)
        chosen = sure[found.take(sure).order(config.top_k)]
        return places[chosen], confidences[chosen]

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
        return Proof(
            self._rule(query, tuple(body)), contribution, path if asks_tail else path[::-1]
        )

    @functools.cached_property
    def _rule(self) -> Callable[[int, Body], str]:
        notation = Notation(self.model.topics, self.model.relations)
        return functools.cache(
            lambda query, body: notation.readable(*notation.from_head(query, body))
        )


_ERRORS_WITH_SUGGESTIONS = 20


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
    """An empty head or tail is asked for. Without a `place`, errors name the flags."""
    topic = _topic(model, relation, place or "--relation")
    if not (head or tail):
        raise InputError(f"{place}: neither a head nor a tail. Give one of them.")
    ends = [
        model.entities.find(name, place or flag, suggest) if name else OPEN
        for flag, name in (("--head", head), ("--tail", tail))
    ]
    if tail and (model.is_language or not head):
        return Questions(*np.array([[topic], [ends[1]], [ends[0]]]))
    if model.is_language:
        raise InputError(f"{place or '--head'}: a question in words takes its entity as the tail.")
    return Questions(*np.array([[len(model.topics) + topic], [ends[0]], [ends[1]]]))


def every_question(model: Reasoner, relation: str) -> Questions:
    """The tails of every head, for one relation or for all that were learnt."""
    topics = np.array([_topic(model, relation, "--relation")]) if relation else model.learnt
    starts = np.flatnonzero(np.diff(model.scorer.graph.offsets))
    queries = np.repeat(topics + len(model.topics) * (not model.is_language), len(starts))
    return Questions(queries, np.tile(starts, len(topics)), np.full(len(queries), OPEN))


def read_questions(
    path: Path, model: Reasoner, relation: str, options: FileOptions
) -> QuestionFile:
    """Read rows of head, relation and tail, with one end empty or `?`.

    `relation` stands in where a row has none. A row that cannot be answered is set aside with its
    error, and the file is refused only if no row can be.
    """
    if relation:
        _topic(model, relation, "--relation")
    rows = list(columns.rows(path, read_bytes(path, columns.record_unit(path)), options))
    layout, skipped = _header(rows[: columns.HEADER_SEARCH_ROWS], model)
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


def _header(top: Sequence[columns.Row], model: Reasoner) -> tuple[list[int | None], int]:
    """Return the columns that a header names, and how many rows precede the questions."""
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
    topic = model.topics.find(relation, place)
    if topic not in model.learnt:
        learnt = ", ".join(repr(model.topics[t]) for t in itertools.islice(model.learnt, 10))
        raise InputError(
            f"{place}: the model learnt no rules for {relation!r}. Ask about {learnt}."
        )
    return topic
