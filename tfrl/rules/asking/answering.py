"""Ranked answers with their confidences and proofs."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tfrl.rules.asking.proofs import trace
from tfrl.rules.asking.reasoner import Reasoner
from tfrl.rules.config import AnswerConfig
from tfrl.rules.data.graph import Floats, Questions
from tfrl.rules.outputs.notation import Notation
from tfrl.rules.outputs.weights import Body
from tfrl.rules.scoring.candidates import Candidates
from tfrl.rules.scoring.scorer import Scores

OPEN = -1  # In place of a question's answer. Given an entity, that one link is judged instead.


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
        scores = model.scorer.score(questions.queries, questions.starts)
        found, confidences = self._choose(questions, scores)
        normalisers = scores.normalisers[found.rows]
        paths, counts = trace(model.scorer, found.links, normalisers, self.config.max_proofs)
        proofs: list[list[Proof]] = [[] for _ in found.rows]
        for link, edges, contribution in zip(*(column.tolist() for column in paths), strict=True):
            proofs[link].append(self._proof(int(found.links.queries[link]), edges, contribution))

        shown = np.bincount(paths.links, paths.contributions, len(proofs))
        rests = np.maximum(found.scores - shown, 0) * (counts > [len(some) for some in proofs])
        names = [model.entities[entity] for entity in found.links.answers]
        figures = (a.tolist() for a in (found.scores, confidences, model.known.states(found.links)))
        answers: list[list[Answer]] = [[] for _ in questions.starts]
        listed = map(Answer, names, *figures, proofs, counts.tolist(), rests.tolist())
        for row, answer in zip(found.rows, listed, strict=True):
            answers[row].append(answer)
        return answers

    def _choose(self, questions: Questions, scores: Scores) -> tuple[Candidates, Floats]:
        """The answers to list, in order, and their confidences."""
        model, config, (queries, starts, wanted) = self.model, self.config, questions
        found = Candidates.of(scores.values, queries, starts)
        wanted = wanted[found.rows]
        found = found.where((wanted == OPEN) | (wanted == found.links.answers))
        if not config.known:
            found = found.where(~found.stated_in(model.known, queries, starts))
        if not config.min_confidence:
            found = found.take(found.order(config.top_k))
        inputs = model.witness.features(queries, starts, found)
        confidences = model.calibration.confidences(found.links.queries % len(model.topics), inputs)
        sure = np.flatnonzero(confidences >= config.min_confidence)
        chosen = sure[found.take(sure).order(config.top_k)]
        return found.take(chosen), confidences[chosen]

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
