"""Ranked answers with their confidences and proofs."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tfrl.rules.calibration import features
from tfrl.rules.candidates import Candidates
from tfrl.rules.config import AnswerConfig
from tfrl.rules.extraction import Body
from tfrl.rules.graph import Floats, Questions
from tfrl.rules.notation import Notation
from tfrl.rules.proofs import trace
from tfrl.rules.reasoner import Reasoner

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
        model, config, (queries, starts, wanted) = self.model, self.config, questions
        scores = model.scorer.score(queries, starts)
        found = Candidates.of(scores.values, queries, starts)
        found = found.where(
            (wanted[found.rows] == OPEN) | (wanted[found.rows] == found.links.answers)
        )
        if not config.known:
            found = found.where(~model.known.states(found.links))

        def confidences(found: Candidates) -> Floats:
            inputs = features(found, found.values_in(evidence))
            return model.calibration.confidences(found.links.queries, inputs)

        evidence = model.scorer.evidence(queries, starts)
        if config.min_confidence:
            found = found.where(confidences(found) >= config.min_confidence)
        found = found.best(config.top_k)
        paths, counts = trace(
            model.scorer, found.links, scores.normalisers[found.rows], config.max_proofs
        )
        proofs: list[list[Proof]] = [[] for _ in found.rows]
        for link, edges, contribution in zip(*(column.tolist() for column in paths), strict=True):
            proofs[link].append(self._proof(int(found.links.queries[link]), edges, contribution))

        answers: list[list[Answer]] = [[] for _ in starts]
        columns = found.rows, found.links.answers, found.scores, confidences(found)
        rows = (column.tolist() for column in (*columns, model.known.states(found.links), counts))
        for row, entity, score, confidence, known, count, listed in zip(*rows, proofs, strict=True):
            rest = score - sum(proof.contribution for proof in listed) if count > len(listed) else 0
            name = model.entities[entity]
            answers[row].append(
                Answer(name, score, confidence, known, listed, count, max(rest, 0.0))
            )
        return answers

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
