"""Turns the evidence for a link into a confidence.

A *confidence* is the probability that a link which the graph lacks is true.

A score cannot tell it. Scores are shares of what one question reached, and a question presumes its
own answer: asked whose uncle a woman is, the rules name her nephews. So a logistic regression reads
the link's *evidence*, its paths' weights without normalising, under the rules of both directions.
If the model has them, it also reads the rules with constants and the priors of both directions.
A link has one confidence, whichever end is asked for.

The regression is fitted on links that the graph lacks. So a link that the graph states is described
with its own edge hidden, and gets the confidence that it would get if it were missing.

That someone asks is evidence too: most questions that could be asked have no missing answer. So a
second regression serves *sweeps*, which ask all of them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse, special
from scipy.sparse import linalg

from tfrl.rules.graph import Bools, Floats, Graph, Ints, Questions, sorted_unique, with_progress
from tfrl.rules.scores import (
    Attention,
    Candidates,
    Scorer,
    firing_weights,
)

_CHAIN_FEATURES, _MORE_FEATURES = 7, 9
_MIN_EVIDENCE, _KNEE, _LOG_SCALE = 1e-13, 0.01, 3.0
_MIN_TOTAL = 1e-5
_L2_PENALTY, _MAX_NEWTON_STEPS, _TOLERANCE = 0.1, 50, 1e-7
# The most questions that each regression is fitted on, and the candidates taken from each.
_MAX_ASKED, _PER_ASKED = 5000, 20
_MAX_SWEPT, _PER_SWEPT, _SWEPT_EDGES = 200_000, 100, 1e8


class CalibrationExamples(NamedTuple):
    """Links that the regression is fitted on, labelled with whether each is a held-out triple."""

    topics: Ints
    inputs: Floats
    labels: Bools
    weights: Floats  # How many links each stands for.


def feature_count(attention: Attention) -> int:
    """Returns how many inputs the regression has for such a model."""
    is_chains_only = attention.prior is None and attention.constants is None
    return _CHAIN_FEATURES + (0 if is_chains_only else _MORE_FEATURES)


@dataclasses.dataclass(frozen=True)
class CalibrationFeatures:
    """Computes the regression's inputs."""

    scorer: Scorer
    topics: int

    def compute(
        self, queries: Ints, starts: Ints, candidates: Candidates, stated: Bools | None = None
    ) -> Floats:
        """Returns the features of the candidates of these questions, as [candidates, features].

        Those that are marked as `stated` are described without their own edges.
        """
        features = self._describe(queries, starts, candidates, None)
        if stated is not None:
            features[stated] = self.of_links(candidates.where(stated).links)
        return features

    def of_links(self, links: Questions) -> Floats:
        """Returns the features of links, each as if the graph did not state it."""
        features = np.zeros((len(links.starts), feature_count(self.scorer.attention)))
        for chunk in self.scorer.chunks(links.queries, links.starts):
            part = links.take(chunk)
            hidden = self.scorer.graph.own_edges(part)
            features[chunk] = self._describe(*part[:2], Candidates.one_each(part), hidden)
        return features

    def _describe(
        self, queries: Ints, starts: Ints, candidates: Candidates, hidden: Ints | None
    ) -> Floats:
        """Returns the features. With `hidden`, each question must have just one candidate."""
        links, graph = candidates.links, self.scorer.graph

        def by_end(own: Floats | Ints, opposite: Floats | Ints) -> Floats:
            """Puts the value of the question for the head first, whichever end was asked for."""
            return np.where(links.queries < self.topics, [own, opposite], [opposite, own])

        matrices = (scorer.score(queries, starts, hidden).values for scorer in self._scorers)
        chains = by_end(*map(candidates.values_in, matrices))
        logs = np.log(np.maximum(chains, _MIN_EVIDENCE) / _KNEE) / _LOG_SCALE
        is_loop = links.answers == links.starts
        features = [np.ones(len(is_loop)), logs.min(0), *logs, *np.maximum(logs, 0), is_loop]
        if feature_count(self.scorer.attention) == _CHAIN_FEATURES:
            return np.stack(features, 1)

        ways = links, Questions(graph.inverse(links.queries), links.answers, links.starts)
        evidence = self._constant_evidence(queries, starts, hidden)
        constants = by_end(*map(candidates.values_in, evidence))
        priors = by_end(*(self.scorer.priors(way, hidden) for way in ways))
        counts = by_end(*(graph.count_edges(way.starts, way.queries) for way in ways))
        if hidden is not None:
            counts = counts - by_end(*(hidden.T >= 0))
        totals = np.log((chains + constants + _MIN_TOTAL) * priors / _KNEE)
        more = totals.min(0), *totals, *np.log1p(constants / _KNEE), *np.log(priors)
        return np.stack([*features, *(x / _LOG_SCALE for x in (*more, *np.log1p(counts)))], 1)

    def _constant_evidence(
        self, queries: Ints, starts: Ints, hidden: Ints | None
    ) -> Iterator[sparse.csr_array]:
        """Yields the scores [B, E] from rules with constants, as each end's question weighs them.

        Rules without a body are left out, since they fire for only one of the two questions.
        """
        graph, table = self.scorer.graph, self.scorer.attention.constants
        shape = len(starts), graph.entity_count
        if table is None:
            yield from [sparse.csr_array(shape)] * 2
            return
        firings = self.scorer.fire(queries, starts, hidden)
        cells = firings.rows[firings.owners], firings.answers
        has_body = firings.operators < graph.operator_count
        for coefficients, asked in ((table, queries), (table[:, ::-1], graph.inverse(queries))):
            weights = has_body * firing_weights(coefficients, asked, firings)
            yield sparse.csr_array((weights[firings.owners], cells), shape)

    @functools.cached_property
    def _scorers(self) -> tuple[Scorer, Scorer]:
        # Avoiding the start would make a link's evidence depend on the end that it is asked from.
        config = dataclasses.replace(self.scorer.config, no_norm=True, avoid_start=False)
        own = Scorer(self.scorer.graph, self.scorer.attention.chains(), config)
        if len(own.attention.operators) == self.topics:  # A question in words has no inverse.
            return own, own
        return own, dataclasses.replace(own, attention=own.attention.mirrored())


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A logistic regression for each topic."""

    coefficients: Floats  # [topics, features]

    def confidences(self, topics: Ints, inputs: Floats) -> Floats:
        """Returns the probability of each link, from its topic [n] and its inputs [n, features]."""
        return np.asarray(special.expit(np.sum(self.coefficients[topics] * inputs, 1)))

    @staticmethod
    def fit(examples: CalibrationExamples, topic_count: int) -> "Calibration":
        """Fits all topics at once. A penalty draws each one's coefficients towards shared ones.

        It uses Newton's method, because L-BFGS needs hundreds of passes over these examples.
        """
        order = np.argsort(examples.topics, kind="stable")
        topics, inputs, labels, weights = CalibrationExamples._make(x[order] for x in examples)
        bounds, size = np.searchsorted(topics, np.arange(topic_count + 1)), inputs.shape[1]
        parts = [slice(begin, end) for begin, end in itertools.pairwise(bounds)]
        guess = np.eye(size)[1]  # Without examples, the weaker end's evidence decides.
        # It adds the shared shift, which comes first among the parameters, to each topic's own.
        sums = np.hstack([np.ones((topic_count, 1)), np.eye(topic_count)])
        combine = sparse.kron(sparse.csr_array(sums), sparse.eye_array(size), "csr")

        def coefficients(shifts: Floats) -> Floats:
            return np.asarray(guess + (combine @ shifts).reshape(-1, size))

        def loss_and_probs(shifts: Floats) -> tuple[float, Floats]:
            logits = np.einsum("nf,nf->n", coefficients(shifts)[topics], inputs)
            loss = np.sum(weights * (np.logaddexp(0, logits) - labels * logits))
            return loss + _L2_PENALTY * np.sum(shifts**2) / 2, special.expit(logits)

        shifts = np.zeros(combine.shape[1])
        loss, probs = loss_and_probs(shifts)
        for _ in range(_MAX_NEWTON_STEPS):
            errors, spreads = weights * (probs - labels), weights * probs * (1 - probs)
            grads = combine.T @ np.concatenate([errors[p] @ inputs[p] for p in parts])
            blocks = sparse.block_diag([inputs[p].T * spreads[p] @ inputs[p] for p in parts])
            hessian = combine.T @ blocks @ combine + _L2_PENALTY * sparse.eye_array(len(shifts))
            step = linalg.spsolve(hessian.tocsc(), grads + _L2_PENALTY * shifts)
            while (found := loss_and_probs(shifts - step))[0] > loss:
                step /= 2
            shifts, gain, (loss, probs) = shifts - step, loss - found[0], found
            if gain < _TOLERANCE * loss:
                break
        return Calibration(coefficients(shifts))


@dataclasses.dataclass(frozen=True)
class Calibrator:
    """Fits regressions on the validation set, which the graph of `features` must lack."""

    features: CalibrationFeatures
    valid: Questions
    held_out: Graph
    known: Graph

    def for_questions(self, with_random: bool) -> Calibration:
        """Fits on the validation questions, and `with_random` on as many about random entities."""
        rng = np.random.default_rng(0)
        asked = rng.permutation(self._ids(self.valid.queries, self.valid.starts))[:_MAX_ASKED]
        if with_random:
            size = self.known.entity_count
            asked = np.union1d(asked, self._ids(asked // size, rng.integers(size, size=len(asked))))
        parts = self._examples(asked, np.ones(len(asked)), _PER_ASKED)
        return Calibration.fit(_concatenate(parts), self.features.topics)

    def against(self, false: Questions) -> Calibration:
        """Fits on the validation links, and on links that are known to be false."""
        parts = []
        for links, label in ((self.valid, True), (false, False)):
            # Both questions of a triple have the same features, so the first is enough.
            links = links.take(np.flatnonzero(links.queries < self.features.topics))
            ones, inputs = np.ones(len(links.starts)), self.features.of_links(links)
            parts.append(CalibrationExamples(links.queries, inputs, (ones > 0) & label, ones))
        return Calibration.fit(_concatenate(parts), self.features.topics)

    def for_sweeps(self, queries: Ints, guide: Calibration) -> Calibration:
        """Fits on a weighted sample of all the questions that have these queries.

        Few of the many links that `guide` finds hopeless are kept, and stand for the rest.
        """
        rng, size = np.random.default_rng(0), self.known.entity_count
        valid = self._ids(self.valid.queries, self.valid.starts)
        valid = valid[np.isin(valid // size, queries)]
        possible = len(queries) * size
        count = min(_sweep_size(self.features.scorer), possible)
        which, starts = np.divmod(rng.choice(possible, count, replace=False), size)
        others = np.setdiff1d(self._ids(queries[which], starts), valid)
        asked = rng.permutation(valid)[:_MAX_ASKED]
        sample_weights = len(valid) / max(len(asked), 1), possible / count
        weights, selected = np.repeat(sample_weights, [len(asked), len(others)]), []
        for part in self._examples(np.concatenate([asked, others]), weights, _PER_SWEPT):
            keep_probs = np.clip(2 * guide.confidences(part.topics, part.inputs), 0.005, 1)
            keep_probs[part.labels] = 1
            drawn = rng.random(len(keep_probs)) < keep_probs
            part = part._replace(weights=part.weights / keep_probs)
            selected.append(CalibrationExamples._make(column[drawn] for column in part))
        return Calibration.fit(_concatenate(selected), self.features.topics)

    def _ids(self, queries: Ints, starts: Ints) -> Ints:
        """Returns one integer for each distinct question."""
        return sorted_unique(queries * self.known.entity_count + starts)

    def _examples(self, asked: Ints, weights: Floats, limit: int) -> Iterator[CalibrationExamples]:
        """Yields each question's best new answers, at most `limit` of them.

        As in filtered ranks, answers that are known from outside the validation set are left out.
        """
        scorer, questions = self.features.scorer, np.divmod(asked, self.known.entity_count)
        chunks = scorer.chunks(*questions, limit=_MAX_ASKED)
        for chunk in with_progress("fitting confidences", chunks, len(asked)):
            queries, starts = (column[chunk] for column in questions)
            candidates = Candidates.of(scorer.score(queries, starts).values, queries, starts)
            stated = candidates.stated_in(self.known, queries, starts)
            is_held_out = candidates.stated_in(self.held_out, queries, starts)
            candidates = candidates.where(is_held_out | ~stated)
            candidates = candidates.take(candidates.order(limit))
            yield CalibrationExamples(
                candidates.links.queries % self.features.topics,
                self.features.compute(queries, starts, candidates),
                self.held_out.contains(candidates.links),
                weights[chunk][candidates.rows],
            )


def _sweep_size(scorer: Scorer) -> int:
    """Returns how many questions about random entities are worth scoring."""
    return int(np.clip(_SWEPT_EDGES / scorer.costs.mean(), _MAX_ASKED, _MAX_SWEPT))


def calibration_cost(scorer: Scorer, valid: Questions) -> float:
    """Estimates the work of fitting both regressions, in the units of `Scorer.costs`."""
    size = scorer.graph.entity_count
    starts = sorted_unique(valid.queries * size + valid.starts) % size
    asked = min(len(starts), _MAX_ASKED)
    at_random = asked + min(_sweep_size(scorer), scorer.graph.relation_count * size)
    costs = 2 * asked * scorer.costs[starts].mean() + at_random * scorer.costs.mean()
    return 3 * float(costs)  # The candidates, and each end's evidence for them.


def _concatenate(parts: Iterable[CalibrationExamples]) -> CalibrationExamples:
    return CalibrationExamples(*map(np.concatenate, zip(*parts, strict=True)))
