"""Ranked answers with their confidences and proofs.

A fact is no evidence for itself. An answer that the graph states is scored, given a confidence and
proved with that triple hidden in both directions, exactly as on a graph that lacks it.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tfrl.rules.asking.proofs import trace
from tfrl.rules.asking.reasoner import Reasoner
from tfrl.rules.config import AnswerConfig
from tfrl.rules.data.graph import Flags, Floats, Ints, Questions
from tfrl.rules.outputs.notation import Notation
from tfrl.rules.outputs.weights import Body
from tfrl.rules.scoring.candidates import Candidates
from tfrl.rules.scoring.reach import edges_followed

_log = logging.getLogger(__name__)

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
