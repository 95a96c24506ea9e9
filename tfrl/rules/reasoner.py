"""A trained model with its graph and its calibrated confidences. Using it needs no TensorFlow."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tfrl.errors import InputError
from tfrl.files.documents import Count, Format
from tfrl.rules.calibration import Calibration, CalibrationFeatures, Calibrator, feature_count
from tfrl.rules.config import ScoreConfig, TripleOptions
from tfrl.rules.constants import FEATURES
from tfrl.rules.dataset import GraphDataset, collect_names, encode_triples, unique_triples
from tfrl.rules.graph import NO_TRIPLES, Floats, Graph, Ints, Names, Questions, with_progress
from tfrl.rules.notation import Notation, Rule
from tfrl.rules.readers import Triples, read_source
from tfrl.rules.rule_stats import RuleCounter
from tfrl.rules.scores import Attention, Scorer

_log = logging.getLogger(__name__)

_FILE = "model.npz"


class _StoredModel(msgspec.Struct):
    entities: list[str]
    relations: list[str]
    topics: list[str]
    max_degree: Count
    epoch: Count
    no_norm: bool = ScoreConfig.no_norm
    thr: float = ScoreConfig.thr
    irreflexive: bool = ScoreConfig.irreflexive
    avoid_start: bool = ScoreConfig.avoid_start


# Version 2 adds `avoid_start`, and the optional arrays `prior` and `constants`.
_FORMAT = Format("tfrl rule model", 2, _StoredModel)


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

    @functools.cached_property
    def notation(self) -> Notation:
        return Notation(self.topics, self.relations, self.entities)

    @functools.cached_property
    def rule_text(self) -> Callable[[Rule], str]:
        """`notation.readable`, with a cache."""
        return functools.cache(self.notation.readable)

    @functools.cached_property
    def counter(self) -> RuleCounter:
        """Measures chain rules on the stated triples."""
        return RuleCounter(self.known, self.known, self.config.irreflexive)

    def judge(self, triples: Ints) -> Floats:
        """Returns the confidence of each triple, as if the graph did not state it."""
        links = Questions.for_tails(triples, len(self.topics))
        confidences = np.zeros(len(triples))
        for chunk in with_progress("judging", self.scorer.chunks(*links[:2]), len(triples)):
            part = links.take(chunk)
            found = self.calibration.confidences(triples[chunk, 1], self.features.of_links(part))
            confidences[chunk] = found * (self.scorer.score_links(part)[0] > 0)
        return confidences

    @staticmethod
    def calibrated(
        data: GraphDataset, scorer: Scorer, max_degree: int, epoch: int, false: Ints | None = None
    ) -> "Reasoner":
        """Returns a model that is calibrated on the validation set, which `scorer` must not see.

        `false` holds triples that are known to be false, if there are any.
        """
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
        if false is not None:
            asked = calibrator.against(data.questions(false))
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
        arrays = {name: x for name, x in self.attention._asdict().items() if x is not None}
        arrays |= {"learnt": self.learnt, "triples": self.triples}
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
            _attention(arrays),
            ScoreConfig.from_flat(msgspec.structs.asdict(stored)),
            Calibration(arrays["coefficients"]),
            Calibration(arrays["sweep_coefficients"]),
            stored.epoch,
        )

    def sweeping(self) -> "Reasoner":
        """Returns a copy whose confidences suit links that nobody asked about."""
        return dataclasses.replace(self, calibration=self.sweep_calibration)

    def labelled(self, labels: Mapping[str, str]) -> "Reasoner":
        """Returns a copy that shows labels in place of names, and can be asked with either."""
        if labels and labels.keys().isdisjoint([*self.entities, *self.relations]):
            raise InputError(
                f"No label is for an id of the graph, like {self.entities[0]!r}. Put the ids in the"
                " first column, and the labels in the second."
            )
        kinds = self.entities, self.relations, self.topics
        entities, relations, topics = (names.labelled(labels) for names in kinds)
        return dataclasses.replace(self, entities=entities, relations=relations, topics=topics)

    def with_facts(self, facts: Triples, place: str) -> "Reasoner":
        """Returns the same rules over a graph that also has these facts, and their new entities."""
        for relation in dict.fromkeys(facts.relations):
            self.relations.find(relation, place)
        entities = Names("entity", self.entities, [*facts.heads, *facts.tails])
        triples = unique_triples(self.triples, encode_triples(facts, entities, self.relations))
        return dataclasses.replace(self, entities=entities, triples=triples)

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


def _attention(arrays: dict[str, Any]) -> Attention:
    return Attention(**{name: arrays[name] for name in Attention._fields if name in arrays})


def _are_consistent(
    arrays: dict[str, Ints | Floats], entities: int, relations: int, topics: int
) -> bool:
    """Checks a file's shapes and ids, since SciPy's sparse kernels trust their indices."""
    if not {"operators", "memories"} <= arrays.keys() or arrays["operators"].ndim != 4:
        return False
    queries, components, hops, _ = arrays["operators"].shape
    features = feature_count(_attention(arrays))
    layout = {
        "triples": ("i", (np.size(arrays.get("triples", ())) // 3, 3)),
        "learnt": ("i", (np.size(arrays.get("learnt", ())),)),
        "operators": ("f", (queries, components, hops, 2 * relations + 1)),
        "memories": ("f", (queries, hops + 1, hops + 1)),
        "coefficients": ("f", (topics, features)),
        "sweep_coefficients": ("f", (topics, features)),
    }
    if "prior" in arrays:
        layout["prior"] = "f", (2 * relations, 4 * relations + 1)
    if "constants" in arrays:
        layout["constants"] = "f", (2 * relations, 2, FEATURES + 2 * relations + 1)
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
