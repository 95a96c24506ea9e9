"""Answers users' questions with ranked entities, their confidences, and the paths that prove them.

A fact is no evidence for itself. An answer that the graph states is scored, given a confidence and
proved with that triple hidden in both directions, exactly as on a graph that lacks it.
"""

import dataclasses
import logging
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from tfrl.rules.config import AnswerConfig
from tfrl.rules.graph import Bools, Floats, Ints, Questions
from tfrl.rules.proofs import Answer, prove
from tfrl.rules.questions import OPEN
from tfrl.rules.reasoner import Reasoner
from tfrl.rules.scores import Candidates

_log = logging.getLogger(__name__)

_SPARE_FACTS = 100  # A shortlist of known answers has this many more than --top_k.
_KNOWN_ANSWER_EDGES = 1e8  # Scoring one question's known answers may follow this many edges.


@dataclasses.dataclass(frozen=True)
class Answerer:
    """Ranks and proves the answers to batches of questions."""

    model: Reasoner
    config: AnswerConfig

    def answer(self, questions: Questions) -> Iterator[tuple[int, list[Answer]]]:
        """Yields each question's index and its answers, best first. Questions come in any order."""
        for chunk in self.model.scorer.chunks(questions.queries, questions.starts):
            yield from zip(chunk.tolist(), self._answer_chunk(questions.take(chunk)), strict=True)

    def judge(self, triples: Ints) -> Floats:
        """Returns the confidence of each triple, as if the graph did not state it."""
        return self.model.judge(triples)

    def _answer_chunk(self, questions: Questions) -> list[list[Answer]]:
        model = self.model
        candidates, indices, normalisers = self._candidates(questions)
        chosen, confidences = self._choose(questions, candidates)
        candidates, normalisers = candidates.take(chosen), normalisers[indices[chosen]]
        known = model.known.contains(candidates.links)
        hidden = model.scorer.graph.own_edges(candidates.links)
        hidden[~known] = -1  # A question in words has no edge, though its id is also a relation's.
        found = prove(model, candidates.links, normalisers, self.config.max_proofs, hidden)
        answers: list[list[Answer]] = [[] for _ in questions.starts]
        for index, (proofs, paths, rules) in enumerate(found):
            score, entity = candidates.scores.item(index), candidates.links.answers[index]
            if not score:  # --irreflexive rules out a stated loop, whatever paths it has.
                proofs, paths, rules = [], 0, []
            shown = sum(proof.contribution for proof in proofs)
            rest = max(score - shown, 0.0) if paths > len(proofs) else 0.0
            numbers = score, confidences.item(index), known.item(index)
            answer = Answer(model.entities[entity], *numbers, proofs, paths, rest, rules)
            answers[candidates.rows[index]].append(answer)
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
            Questions.concatenate([new.links, facts]),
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
