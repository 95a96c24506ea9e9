"""From scores to the chance that a new answer is right.

A score is a share of what its question reached, so the best of a few weak paths scores high. The
*evidence*, the same sum without normalising, tells those apart. A logistic regression reads both.
"""

import dataclasses

import numpy as np
from scipy import optimize, special

from tfrl.rules.candidates import Candidates
from tfrl.rules.graph import Flags, Floats, Graph, Ints, Questions
from tfrl.rules.scoring import Scorer, indicator

_PRIOR = np.array([0.0, 1.0, 1.0, 0.0])
_LOG_FLOOR, _LOG_SCALE = -30.0, 3.0
_SHARED_PENALTY, _OWN_PENALTY = 0.1, 0.3
_MOST_QUESTIONS, _PER_QUESTION = 10_000, 20


def features(found: Candidates, evidence: Floats) -> Floats:
    """[candidates, 4]: 1, log score, log evidence, and whether the answer is the start itself."""
    logs = np.log(np.maximum([found.scores, evidence], np.exp(_LOG_FLOOR))) / _LOG_SCALE
    return np.stack([np.ones(len(evidence)), *logs, found.links.answers == found.links.starts], 1)


@dataclasses.dataclass(frozen=True)
class Calibration:
    coefficients: Floats  # [queries, features]

    def confidences(self, queries: Ints, inputs: Floats) -> Floats:
        return np.asarray(special.expit(np.sum(self.coefficients[queries] * inputs, 1)))

    @staticmethod
    def fit(queries: Ints, inputs: Floats, right: Flags, query_count: int) -> "Calibration":
        """Each query's coefficients are drawn towards the shared ones."""
        members = indicator(queries, np.arange(len(queries)), (query_count, len(queries)))
        penalties = np.array([_SHARED_PENALTY, *[_OWN_PENALTY] * query_count])[:, None]

        def coefficients(flat: Floats) -> Floats:
            shifts = flat.reshape(-1, len(_PRIOR))
            return np.asarray(_PRIOR + shifts[0] + shifts[1:])

        def cost(flat: Floats) -> tuple[float, Floats]:
            shifts = flat.reshape(-1, len(_PRIOR))
            logits = np.sum(coefficients(flat)[queries] * inputs, 1)
            slopes = members @ ((special.expit(logits) - right)[:, None] * inputs)
            value = (
                np.sum(np.logaddexp(0, logits) - right * logits) + np.sum(penalties * shifts**2) / 2
            )
            return value, (np.vstack([slopes.sum(0), slopes]) + penalties * shifts).ravel()

        start = np.zeros((query_count + 1) * len(_PRIOR))
        best = optimize.minimize(cost, start, jac=True, method="L-BFGS-B", options={"maxiter": 500})
        return Calibration(coefficients(best.x))


def labelled(
    scorer: Scorer, questions: Questions, held_out: Graph, known: Graph
) -> tuple[Ints, Floats, Flags]:
    """Queries, features and truth of each question's best new answers.

    As in filtered ranks, answers that are known from outside `held_out` are left out.
    """
    asked = np.unique(np.stack([questions.queries, questions.starts], 1), axis=0)
    asked = np.random.default_rng(0).permutation(asked)[:_MOST_QUESTIONS]
    parts = []
    for chunk in scorer.chunks(*asked.T):
        queries, starts = asked[chunk].T
        found = Candidates.of(scorer.score(queries, starts).values, queries, starts)
        found = found.where(held_out.states(found.links) | ~known.states(found.links))
        found = found.best(_PER_QUESTION)
        inputs = features(found, found.values_in(scorer.evidence(queries, starts)))
        parts.append((found.links.queries, inputs, held_out.states(found.links)))
    queries, inputs, right = (np.concatenate(column) for column in zip(*parts, strict=True))
    return queries, inputs, right
