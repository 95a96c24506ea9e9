"""A trained model with its graph and its calibrated confidences. Using it needs no TensorFlow.

A *confidence* is the probability that a link which the graph lacks is true.

A score cannot tell it. Scores are shares of what one question reached, and a question presumes its
own answer: asked whose uncle a woman is, the rules name her nephews. So a logistic regression reads
the link's *evidence*, its paths' weights without normalising, under the rules of both directions.
A link has one confidence, whichever end is asked for.

The regression is fitted on links that the graph lacks. So a link that the graph states is described
with its own edge hidden, and gets the confidence that it would get if it were missing.

That someone asks is evidence too: most questions that could be asked have no missing answer. So a
second regression serves *sweeps*, which ask all of them.
"""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from scipy import optimize, special

from tfrl.errors import InputError
from tfrl.files.documents import Count, Format
from tfrl.rules.config import ScoreConfig, TripleOptions
from tfrl.rules.dataset import GraphDataset, collect_names, encode_triples, unique_triples
from tfrl.rules.graph import NO_TRIPLES, Bools, Floats, Graph, Ints, Names, Questions, sorted_unique
from tfrl.rules.readers import read_source
from tfrl.rules.scores import Attention, Candidates, Scorer, edges_followed, indicator

_log = logging.getLogger(__name__)

_FILE = "model.npz"
_PRIOR = np.array([0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0])
_NUM_FEATURES = len(_PRIOR)
_MIN_EVIDENCE, _KNEE, _LOG_SCALE = 1e-13, 0.01, 3.0
_L2_PENALTY = 0.1
# The most questions that each regression is fitted on, and the candidates taken from each.
_MAX_ASKED, _PER_ASKED = 5000, 20
_MAX_SWEPT, _PER_SWEPT, _SWEPT_EDGES = 200_000, 100, 1e8


class CalibrationExamples(NamedTuple):
    """Links that the regression is fitted on, labelled with whether each is a held-out triple."""

    topics: Ints
    inputs: Floats
    labels: Bools
    weights: Floats  # How many links each stands for.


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
        matrices = (scorer.score(queries, starts).values for scorer in self._scorers)
        own, opposite = map(candidates.values_in, matrices)
        if stated is not None:
            facts = candidates.where(stated).links
            own[stated], opposite[stated] = (s.score_links(facts)[0] for s in self._scorers)
        ends = np.where(candidates.links.queries < self.topics, [own, opposite], [opposite, own])
        logs = np.log(np.maximum(ends, _MIN_EVIDENCE) / _KNEE) / _LOG_SCALE
        is_loop = candidates.links.answers == candidates.links.starts
        return np.stack([np.ones(len(own)), logs.min(0), *logs, *np.maximum(logs, 0), is_loop], 1)

    @functools.cached_property
    def _scorers(self) -> tuple[Scorer, Scorer]:
        config = dataclasses.replace(self.scorer.config, no_norm=True)
        own = dataclasses.replace(self.scorer, config=config)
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
        """Fits all topics at once. A penalty draws each one's coefficients towards shared ones."""
        topics, inputs, labels, weights = examples
        members = indicator(topics, np.arange(len(topics)), (topic_count, len(topics)))

        def coefficients(flat: Floats) -> Floats:
            shifts = flat.reshape(-1, _NUM_FEATURES)
            return np.asarray(_PRIOR + shifts[0] + shifts[1:])

        def loss_and_grads(flat: Floats) -> tuple[float, Floats]:
            logits = np.einsum("nf,nf->n", coefficients(flat)[topics], inputs)
            grads = members @ ((weights * (special.expit(logits) - labels))[:, None] * inputs)
            loss = weights @ (np.logaddexp(0, logits) - labels * logits)
            loss += _L2_PENALTY * flat @ flat / 2
            return loss, np.vstack([grads.sum(0), grads]).ravel() + _L2_PENALTY * flat

        start = np.zeros((topic_count + 1) * len(_PRIOR))
        best = optimize.minimize(
            loss_and_grads, start, jac=True, method="L-BFGS-B", options={"maxiter": 500}
        )
        return Calibration(coefficients(best.x))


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

    def for_sweeps(self, queries: Ints, guide: Calibration) -> Calibration:
        """Fits on a weighted sample of all the questions that have these queries.

        Few of the many links that `guide` finds hopeless are kept, and stand for the rest.
        """
        rng, size = np.random.default_rng(0), self.known.entity_count
        valid = self._ids(self.valid.queries, self.valid.starts)
        valid = valid[np.isin(valid // size, queries)]
        possible = len(queries) * size
        count = min(self._sweep_size(), possible)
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

    def _sweep_size(self) -> int:
        """Returns how many questions about random entities are worth scoring."""
        graph, attention = self.features.scorer.graph, self.features.scorer.attention
        cost = edges_followed(graph, attention.hops).mean() * attention.components
        return int(np.clip(_SWEPT_EDGES / cost, _MAX_ASKED, _MAX_SWEPT))

    def _ids(self, queries: Ints, starts: Ints) -> Ints:
        """Returns one integer for each distinct question."""
        return sorted_unique(queries * self.known.entity_count + starts)

    def _examples(self, asked: Ints, weights: Floats, limit: int) -> Iterator[CalibrationExamples]:
        """Yields each question's best new answers, at most `limit` of them.

        As in filtered ranks, answers that are known from outside the validation set are left out.
        """
        scorer, questions = self.features.scorer, np.divmod(asked, self.known.entity_count)
        for chunk in scorer.chunks(*questions, limit=_MAX_ASKED):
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


def _concatenate(parts: Iterable[CalibrationExamples]) -> CalibrationExamples:
    return CalibrationExamples(*map(np.concatenate, zip(*parts, strict=True)))


class _StoredModel(msgspec.Struct):
    entities: list[str]
    relations: list[str]
    topics: list[str]
    max_degree: Count
    epoch: Count
    no_norm: bool = ScoreConfig.no_norm
    thr: float = ScoreConfig.thr
    irreflexive: bool = ScoreConfig.irreflexive


_FORMAT = Format("tfrl rule model", 1, _StoredModel)


@dataclasses.dataclass(frozen=True)
class Reasoner:
    """All that answering needs: the names, the graph, the attention and the calibration."""

    entities: Names
    relations: Names
    topics: Names  # The relations, or the questions in words.
    learnt: Ints  # The topics that it was trained on.
    triples: Ints
    max_degree: int
    attention: Attention
    config: ScoreConfig
    calibration: Calibration  # For questions that someone asked.
    sweep_calibration: Calibration  # For `ask --all`.
    epoch: int

    @property
    def is_language(self) -> bool:
        """Whether the queries are questions in words, which have no inverses."""
        return len(self.attention.operators) == len(self.topics)

    @functools.cached_property
    def scorer(self) -> Scorer:
        graph = Graph(self.triples, len(self.entities), len(self.relations), self.max_degree)
        return Scorer(graph, self.attention, self.config)

    @functools.cached_property
    def features(self) -> CalibrationFeatures:
        return CalibrationFeatures(self.scorer, len(self.topics))

    @functools.cached_property
    def known(self) -> Graph:
        """The stated answers to the model's queries, whatever `max_degree` leaves of the graph."""
        if self.is_language:
            return Graph(NO_TRIPLES, len(self.entities), len(self.topics))
        if self.max_degree:
            return Graph(self.triples, len(self.entities), len(self.relations))
        return self.scorer.graph

    @staticmethod
    def calibrated(data: GraphDataset, scorer: Scorer, max_degree: int, epoch: int) -> "Reasoner":
        """Returns a model that is calibrated on the validation set, which `scorer` must not see."""
        attention, valid = scorer.attention, data.splits["valid"]
        held_out = Graph(valid, len(data.entities), len(data.topics))
        features = CalibrationFeatures(scorer, len(data.topics))
        calibrator = Calibrator(features, data.questions(valid), held_out, data.known)
        # Answers to a question in words are known only for the entities that it was asked about.
        asked = swept = calibrator.for_questions(with_random=not data.vocabulary)
        learnt = np.arange(len(data.topics))
        if not data.vocabulary:
            learnt = np.unique(data.splits["train"][:, 1])
            swept = calibrator.for_sweeps(learnt + len(data.topics), asked)
        return Reasoner(
            data.entities,
            data.relations,
            data.topics,
            learnt,
            data.given_edges,
            max_degree,
            attention,
            scorer.config,
            asked,
            swept,
            epoch,
        )

    def write(self, folder: Path) -> None:
        """Writes `model.npz` in a run's folder."""
        names = self.entities, self.relations, self.topics
        stored = _StoredModel(*names, self.max_degree, self.epoch, **self.config.flat())
        arrays = {"learnt": self.learnt, "triples": self.triples, **self.attention._asdict()}
        arrays["coefficients"] = self.calibration.coefficients
        arrays["sweep_coefficients"] = self.sweep_calibration.coefficients
        _FORMAT.write_arrays(folder / _FILE, stored, arrays)

    @staticmethod
    def read(model: Path) -> "Reasoner":
        """Reads a model from a run's folder, or from the file itself."""
        path = model if model.is_file() else model / _FILE
        if not path.is_file():
            cause = f"has no {_FILE}" if model.exists() else "does not exist"
            raise InputError(
                f"{model} {cause}. Give the folder of a finished `tfrl neural-lp` run."
            )
        stored, arrays = _FORMAT.read_arrays(path)
        entities = Names("entity", stored.entities)
        relations, topics = Names("relation", stored.relations), Names("relation", stored.topics)
        if not _are_consistent(arrays, len(entities), len(relations), len(topics)):
            raise _FORMAT.damaged(path, "its arrays do not fit its names")
        return Reasoner(
            entities,
            relations,
            topics,
            arrays["learnt"],
            arrays["triples"],
            stored.max_degree,
            Attention(arrays["operators"], arrays["memories"]),
            ScoreConfig.from_flat(msgspec.structs.asdict(stored)),
            Calibration(arrays["coefficients"]),
            Calibration(arrays["sweep_coefficients"]),
            stored.epoch,
        )

    def sweeping(self) -> "Reasoner":
        """Returns a copy whose confidences suit links that nobody asked about."""
        return dataclasses.replace(self, calibration=self.sweep_calibration)

    def on_graph(self, path: Path, options: TripleOptions) -> "Reasoner":
        """Returns the same rules over another graph, without its valid and test files."""
        source = read_source(path, options, self.is_language)
        files = source.triples
        entities, relations = collect_names(source, self.is_language, self.relations)
        roles = ["test_facts"] if "test_facts" in files else ["facts", "train"]
        if self.is_language and "facts" in files:
            roles = ["facts"]
        parts = [encode_triples(files[r], entities, relations) for r in roles if r in files]
        triples = unique_triples(*parts)
        usable = triples[:, 1] < len(self.relations)
        unknown = ", ".join(map(repr, relations[len(self.relations) :][:5]))
        if not usable.any():
            raise InputError(
                f"{path}: its relations ({unknown}) are not the model's"
                f" ({', '.join(map(repr, self.relations[:5]))}). Rename them, or check the columns."
            )
        if not usable.all():
            _log.warning("%d triples are left out: the model lacks %s.", (~usable).sum(), unknown)
        return dataclasses.replace(self, entities=entities, triples=triples[usable])


def _are_consistent(
    arrays: dict[str, Ints | Floats], entities: int, relations: int, topics: int
) -> bool:
    """Checks a file's shapes and ids, since SciPy's sparse kernels trust their indices."""
    if "operators" not in arrays or arrays["operators"].ndim != 4:
        return False
    queries, components, hops, _ = arrays["operators"].shape
    layout = {
        "triples": ("i", (np.size(arrays.get("triples", ())) // 3, 3)),
        "learnt": ("i", (np.size(arrays.get("learnt", ())),)),
        "operators": ("f", (queries, components, hops, 2 * relations + 1)),
        "memories": ("f", (queries, hops + 1, hops + 1)),
        "coefficients": ("f", (topics, _NUM_FEATURES)),
        "sweep_coefficients": ("f", (topics, _NUM_FEATURES)),
    }
    found = {name: (array.dtype.kind, array.shape) for name, array in arrays.items()}
    if not layout.items() <= found.items():
        return False
    bounds = {"triples": [entities, relations, entities], "learnt": [topics]}
    return (
        queries in (topics, 2 * topics)
        and min(queries, components, hops, entities) > 0
        and all(np.isfinite(arrays[name]).all() for name in layout)
        and all(((arrays[n] >= 0) & (arrays[n] < bound)).all() for n, bound in bounds.items())
    )
