"""The entities that a batch of questions reached, to be ranked and filtered.

The chance that a link which the graph lacks is true.

A score cannot tell it. Scores are shares of what one question reached, and a question presumes its
own answer: asked whose uncle a woman is, the rules name her nephews. So a logistic regression reads
the link's *evidence*, its paths' weights without normalising, under the rules of both directions.
A link has one confidence, whichever end is asked for.

The regression is fitted on links that the graph lacks. So a link that the graph states is described
with its own edge hidden, and gets the confidence that it would get if it were missing.

That someone asks is evidence too: most questions that could be asked have no missing answer. So a
second regression serves sweeps over all of them.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse, special

from tfrl.rules.graph import (
    Flags,
    Floats,
    Graph,
    Ints,
    Questions,
    distinct,
    locate,
    places_in_groups,
)
from tfrl.rules.scores import Scorer, edges_followed, entry_rows, indicator

_SIGNIFICANT_BITS = 30  # Scores that agree this far are ties, and go by their entities' order.


class Candidates(NamedTuple):
    rows: Ints  # Each one's question, in rising order.
    links: Questions
    scores: Floats

    @staticmethod
    def of(values: sparse.csr_array, queries: Ints, starts: Ints) -> "Candidates":
        rows = entry_rows(values)
        links = Questions(queries[rows], starts[rows], values.indices.astype(np.int64))
        return Candidates(rows, links, values.data)

    def where(self, kept: Flags) -> "Candidates":
        return self.take(np.flatnonzero(kept))

    def order(self, count: int) -> Ints:
        """The places of each question's best `count` (0 for all), best first."""
        fractions, exponents = np.frexp(self.scores)
        rounded = np.ldexp(np.round(fractions * 2**_SIGNIFICANT_BITS), exponents)
        kept = np.ones(len(rounded), bool)
        bounds = np.flatnonzero(np.diff(self.rows, prepend=-1, append=-1))
        for row in np.flatnonzero((np.diff(bounds) > 10 * count) & (count > 0)):  # Spares sorting.
            span = slice(*bounds[row : row + 2])
            kept[span] = rounded[span] >= np.partition(rounded[span], -count)[-count]
        order = np.flatnonzero(kept)
        order = order[np.lexsort((self.links.answers[order], -rounded[order], self.rows[order]))]
        return order[places_in_groups(self.rows[order]) < count] if count else order

    def stated_in(self, graph: Graph, queries: Ints, starts: Ints) -> Flags:
        rows, edges = graph.following(starts, queries)
        stated = np.sort(rows * graph.entity_count + graph.targets[edges])
        found = locate(stated, self.rows * graph.entity_count + self.links.answers)[0]
        return np.bincount(found, minlength=len(self.rows)) > 0

    def values_in(self, matrix: sparse.csr_array) -> Floats:
        keys = self.rows * matrix.shape[1] + self.links.answers
        order, values = np.argsort(keys), np.zeros(len(keys))
        entries, places = locate(keys[order], entry_rows(matrix) * matrix.shape[1] + matrix.indices)
        values[order[places]] = matrix.data[entries]
        return values

    def take(self, index: Ints) -> "Candidates":
        return Candidates(self.rows[index], self.links.take(index), self.scores[index])


_PRIOR = np.array([0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0])
FEATURES = len(_PRIOR)
_LEAST_EVIDENCE, _KNEE, _LOG_SCALE = 1e-13, 0.01, 3.0
_PENALTY = 0.1
_MOST_ASKED, _PER_ASKED = 5000, 20
_MOST_SWEPT, _PER_SWEPT, _SWEPT_EDGES = 200_000, 100, 1e8


class Examples(NamedTuple):
    topics: Ints
    inputs: Floats
    right: Flags
    weights: Floats  # How many links each stands for.


@dataclasses.dataclass(frozen=True)
class Witness:
    """Describes candidates to the regression."""

    scorer: Scorer
    topics: int

    def features(
        self, queries: Ints, starts: Ints, found: Candidates, stated: Flags | None = None
    ) -> Floats:
        """Describe candidates of these questions: [candidates, features].

        The `stated` ones are described without their own edges.
        """
        own, opposite = (found.values_in(s.score(queries, starts).values) for s in self._scorers)
        if stated is not None:
            facts = found.where(stated).links
            own[stated], opposite[stated] = (s.judge(facts)[0] for s in self._scorers)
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


@dataclasses.dataclass(frozen=True)
class Calibrator:
    """Fits on the validation set, which the witness's graph must lack."""

    witness: Witness
    valid: Questions
    held_out: Graph
    known: Graph

    def for_questions(self, with_random: bool) -> "Calibration":
        """On validation's questions, and as many about random entities."""
        random = np.random.default_rng(0)
        asked = random.permutation(self._ids(self.valid.queries, self.valid.starts))[:_MOST_ASKED]
        if with_random:
            size = self.known.entity_count
            asked = np.union1d(
                asked, self._ids(asked // size, random.integers(size, size=len(asked)))
            )
        parts = self._examples(asked, np.ones(len(asked)), _PER_ASKED)
        return Calibration.fit(_joined(parts), self.witness.topics)

    def for_sweeps(self, queries: Ints, guide: "Calibration") -> "Calibration":
        """On a weighted sample of all questions with these queries.

        Few of the many links that `guide` finds hopeless are kept, and stand for the rest.
        """
        random, size = np.random.default_rng(0), self.known.entity_count
        valid = self._ids(self.valid.queries, self.valid.starts)
        valid = valid[np.isin(valid // size, queries)]
        possible = len(queries) * size
        count = min(self._affordable(), possible)
        which, starts = np.divmod(random.choice(possible, count, replace=False), size)
        others = np.setdiff1d(self._ids(queries[which], starts), valid)
        asked = random.permutation(valid)[:_MOST_ASKED]
        shares = len(valid) / max(len(asked), 1), possible / count
        weights, kept = np.repeat(shares, [len(asked), len(others)]), []
        for part in self._examples(np.concatenate([asked, others]), weights, _PER_SWEPT):
            chances = np.clip(2 * guide.confidences(part.topics, part.inputs), 0.005, 1)
            chances[part.right] = 1
            drawn = random.random(len(chances)) < chances
            part = part._replace(weights=part.weights / chances)
            kept.append(Examples._make(column[drawn] for column in part))
        return Calibration.fit(_joined(kept), self.witness.topics)

    def _affordable(self) -> int:
        """How many questions about random entities are worth scoring."""
        graph, attention = self.witness.scorer.graph, self.witness.scorer.attention
        cost = edges_followed(graph, attention.hops).mean() * attention.components
        return int(np.clip(_SWEPT_EDGES / cost, _MOST_ASKED, _MOST_SWEPT))

    def _ids(self, queries: Ints, starts: Ints) -> Ints:
        return distinct(queries * self.known.entity_count + starts)

    def _examples(self, asked: Ints, weights: Floats, most: int) -> Iterator[Examples]:
        """Each question's `most` best new answers. As in filtered ranks, answers that are known
        from outside the validation set are left out."""
        scorer, questions = self.witness.scorer, np.divmod(asked, self.known.entity_count)
        for chunk in scorer.chunks(*questions, most=_MOST_ASKED):
            queries, starts = (column[chunk] for column in questions)
            found = Candidates.of(scorer.score(queries, starts).values, queries, starts)
            stated = found.stated_in(self.known, queries, starts)
            found = found.where(found.stated_in(self.held_out, queries, starts) | ~stated)
            found = found.take(found.order(most))
            yield Examples(
                found.links.queries % self.witness.topics,
                self.witness.features(queries, starts, found),
                self.held_out.states(found.links),
                weights[chunk][found.rows],
            )


def _joined(parts: Iterable[Examples]) -> Examples:
    return Examples(*map(np.concatenate, zip(*parts, strict=True)))


@dataclasses.dataclass(frozen=True)
class Calibration:
    coefficients: Floats  # [topics, features]

    def confidences(self, topics: Ints, inputs: Floats) -> Floats:
        return np.asarray(special.expit(np.sum(self.coefficients[topics] * inputs, 1)))

    @staticmethod
    def fit(examples: Examples, topic_count: int) -> "Calibration":
        """Each topic's coefficients are drawn towards shared ones."""
        topics, inputs, right, weights = examples
        members = indicator(topics, np.arange(len(topics)), (topic_count, len(topics)))

        def coefficients(flat: Floats) -> Floats:
            shifts = flat.reshape(-1, FEATURES)
            return np.asarray(_PRIOR + shifts[0] + shifts[1:])

        def cost(flat: Floats) -> tuple[float, Floats]:
            logits = np.einsum("nf,nf->n", coefficients(flat)[topics], inputs)
            slopes = members @ ((weights * (special.expit(logits) - right))[:, None] * inputs)
            value = (
                weights @ (np.logaddexp(0, logits) - right * logits) + _PENALTY * flat @ flat / 2
            )
            return value, np.vstack([slopes.sum(0), slopes]).ravel() + _PENALTY * flat

        start = np.zeros((topic_count + 1) * len(_PRIOR))
        best = optimize.minimize(cost, start, jac=True, method="L-BFGS-B", options={"maxiter": 500})
        return Calibration(coefficients(best.x))
