"""The chance that a link which the graph lacks is true.

A score cannot tell it. Scores are shares of what one question reached, and a question presumes its
own answer: asked whose uncle a woman is, the rules name her nephews. So a logistic regression reads
the link's *evidence*, its paths' weights without normalising, under the rules of both directions.
A link has one confidence, whichever end is asked for.
"""

import dataclasses
import functools

import numpy as np
from scipy import optimize, special

from tfrl.rules.candidates import Candidates
from tfrl.rules.graph import Flags, Floats, Graph, Ints, Questions
from tfrl.rules.scoring import Scorer, indicator

_PRIOR = np.array([0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0])
_LEAST_EVIDENCE, _KNEE, _LOG_SCALE = 1e-13, 0.01, 3.0
_PENALTY = 0.1
_MOST_QUESTIONS, _PER_QUESTION = 10_000, 20


@dataclasses.dataclass(frozen=True)
class Witness:
    """Describes candidates to the regression."""

    scorer: Scorer
    topics: int

    def features(self, queries: Ints, starts: Ints, found: Candidates) -> Floats:
        """For candidates of these questions: [candidates, features]."""
        own, opposite = (found.values_in(s.score(queries, starts).values) for s in self._scorers)
        ends = np.where(found.links.queries < self.topics, [own, opposite], [opposite, own])
        logs = np.log(np.maximum(ends, _LEAST_EVIDENCE) / _KNEE) / _LOG_SCALE
        is_loop = found.links.answers == found.links.starts
        return np.stack([np.ones(len(own)), logs.min(0), *logs, *np.maximum(logs, 0), is_loop], 1)

    @functools.cached_property
    def _scorers(self) -> tuple[Scorer, Scorer]:
        config = dataclasses.replace(self.scorer.config, no_norm=True)
        own = dataclasses.replace(self.scorer, config=config)
        if len(own.attention.operators) == self.topics:  # A question in words has no inverse.
            return own, own
        return own, dataclasses.replace(own, attention=own.attention.mirrored())

    def examples(self, asked: Ints, held_out: Graph, known: Graph) -> tuple[Ints, Floats, Flags]:
        """Topic, features and truth of the best new answers to `asked`, [n, 2] queries and starts.

        As in filtered ranks, answers that are known from outside `held_out` are left out.
        """
        parts = []
        for chunk in self.scorer.chunks(*asked.T):
            queries, starts = asked[chunk].T
            found = Candidates.of(self.scorer.score(queries, starts).values, queries, starts)
            stated = found.stated_in(known, queries, starts)
            found = found.where(found.stated_in(held_out, queries, starts) | ~stated)
            found = found.take(found.order(_PER_QUESTION))
            inputs = self.features(queries, starts, found)
            parts.append((found.links.queries % self.topics, inputs, held_out.states(found.links)))
        topics, inputs, right = (np.concatenate(column) for column in zip(*parts, strict=True))
        return topics, inputs, right


def calibration_questions(valid: Questions, entities: int, with_random: bool) -> Ints:
    """Validation's, and as many about random entities, which mostly have no missing answer."""
    random = np.random.default_rng(0)
    asked = np.unique(np.stack([valid.queries, valid.starts], 1), axis=0)
    asked = random.permutation(asked)[: _MOST_QUESTIONS // 2]
    others = np.stack([asked[:, 0], random.integers(entities, size=len(asked))], 1)
    return np.unique(np.concatenate([asked, others]), axis=0) if with_random else asked


@dataclasses.dataclass(frozen=True)
class Calibration:
    coefficients: Floats  # [topics, features]

    def confidences(self, topics: Ints, inputs: Floats) -> Floats:
        return np.asarray(special.expit(np.sum(self.coefficients[topics] * inputs, 1)))

    @staticmethod
    def fit(topics: Ints, inputs: Floats, right: Flags, topic_count: int) -> "Calibration":
        """Each topic's coefficients are drawn towards shared ones."""
        members = indicator(topics, np.arange(len(topics)), (topic_count, len(topics)))

        def coefficients(flat: Floats) -> Floats:
            shifts = flat.reshape(-1, len(_PRIOR))
            return np.asarray(_PRIOR + shifts[0] + shifts[1:])

        def cost(flat: Floats) -> tuple[float, Floats]:
            logits = np.einsum("nf,nf->n", coefficients(flat)[topics], inputs)
            slopes = members @ ((special.expit(logits) - right)[:, None] * inputs)
            value = np.sum(np.logaddexp(0, logits) - right * logits) + _PENALTY * flat @ flat / 2
            return value, np.vstack([slopes.sum(0), slopes]).ravel() + _PENALTY * flat

        start = np.zeros((topic_count + 1) * len(_PRIOR))
        best = optimize.minimize(cost, start, jac=True, method="L-BFGS-B", options={"maxiter": 500})
        return Calibration(coefficients(best.x))
