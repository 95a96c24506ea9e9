"""A trained model with its graph, as `model.npz` stores it. It needs no TensorFlow."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.errors import InputError
from tfrl.files.documents import Count, DictFormat
from tfrl.rules import dataset
from tfrl.rules import graph as splits
from tfrl.rules.calibration import FEATURES, Calibration, Calibrator, Witness
from tfrl.rules.config import ScoreConfig, TripleOptions
from tfrl.rules.graph import Graph, Ints, Names
from tfrl.rules.readers import read_source
from tfrl.rules.scores import Attention, Scorer

_log = logging.getLogger(__name__)

FILE = "model.npz"
_FORMAT = DictFormat(
    "tfrl rule model",
    1,
    dict.fromkeys(("entities", "relations", "topics"), list[str])
    | {"max_degree": Count, "epoch": Count},
)


@dataclasses.dataclass(frozen=True)
class Reasoner:
    entities: Names
    relations: Names
    topics: Names  # The relations, or in language mode the questions.
    learnt: Ints  # The topics that it was trained on.
    triples: Ints
    max_degree: int
    attention: Attention
    config: ScoreConfig
    calibration: Calibration
    sweep_calibration: Calibration
    epoch: int

    @property
    def is_language(self) -> bool:
        return len(self.attention.operators) == len(self.topics)

    @functools.cached_property
    def scorer(self) -> Scorer:
        graph = Graph(self.triples, len(self.entities), len(self.relations), self.max_degree)
        return Scorer(graph, self.attention, self.config)

    @functools.cached_property
    def witness(self) -> Witness:
        return Witness(self.scorer, len(self.topics))

    @functools.cached_property
    def known(self) -> Graph:
        if self.is_language:
            return Graph(splits.NONE, len(self.entities), len(self.topics))
        if self.max_degree:
            return Graph(self.triples, len(self.entities), len(self.relations))
        return self.scorer.graph

    @staticmethod
    def of(data: dataset.Dataset, validator: Scorer, max_degree: int, epoch: int) -> "Reasoner":
        """Calibrated on the validation set, which `validator`'s graph must lack."""
        attention, valid = validator.attention, data.splits["valid"]
        held_out = Graph(valid, len(data.entities), len(data.topics))
        witness = Witness(validator, len(data.topics))
        calibrator = Calibrator(witness, data.questions(valid), held_out, data.known)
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
            validator.config,
            asked,
            swept,
            epoch,
        )

    def write(self, folder: Path) -> None:
        names = {"entities": self.entities, "relations": self.relations, "topics": self.topics}
        note = names | {"max_degree": self.max_degree, "epoch": self.epoch} | self.config.flat()
        arrays = {"learnt": self.learnt, "triples": self.triples, **self.attention._asdict()}
        arrays["coefficients"] = self.calibration.coefficients
        arrays["sweep_coefficients"] = self.sweep_calibration.coefficients
        _FORMAT.write_arrays(folder / FILE, note, arrays)

    @staticmethod
    def read(model: Path) -> "Reasoner":
        """`model` is a run folder, or the file itself."""
        path = model if model.is_file() else model / FILE
        if not path.is_file():
            cause = f"has no {FILE}" if model.exists() else "does not exist"
            raise InputError(
                f"{model} {cause}. Give the folder of a finished `tfrl neural-lp` run."
            )
        note, arrays = _FORMAT.read_arrays(path)
        names = [Names("entity", note["entities"])]
        names += [Names("relation", note[kind]) for kind in ("relations", "topics")]
        if not _fit_together(arrays, *map(len, names)):
            raise _FORMAT.damaged(path, "its arrays do not fit its names")
        return Reasoner(
            names[0],
            names[1],
            names[2],
            arrays["learnt"],
            arrays["triples"],
            note["max_degree"],
            Attention(arrays["operators"], arrays["memories"]),
            ScoreConfig.from_flat(note),
            Calibration(arrays["coefficients"]),
            Calibration(arrays["sweep_coefficients"]),
            note["epoch"],
        )

    def sweeping(self) -> "Reasoner":
        """With confidences for links that nobody asked about."""
        return dataclasses.replace(self, calibration=self.sweep_calibration)

    def on_graph(self, path: Path, options: TripleOptions) -> "Reasoner":
        """The same rules over other entities. Files of valid and test triples stay held out."""
        source = read_source(path, options, self.is_language)
        files = source.triples
        entities, relations = dataset.name(source, self.is_language, self.relations)
        roles = ["test_facts"] if "test_facts" in files else ["facts", "train"]
        if self.is_language and "facts" in files:
            roles = ["facts"]
        parts = [
            dataset.encode(files[role], entities, relations) for role in roles if role in files
        ]
        triples = splits.unique(*parts)
        usable = triples[:, 1] < len(self.relations)
        strange = ", ".join(map(repr, relations[len(self.relations) :][:5]))
        if not usable.any():
            raise InputError(
                f"{path}: its relations ({strange}) are not the model's"
                f" ({', '.join(map(repr, self.relations[:5]))}). Rename them, or check the columns."
            )
        if not usable.all():
            _log.warning("%d triples are left out: the model lacks %s.", (~usable).sum(), strange)
        return dataclasses.replace(self, entities=entities, triples=triples[usable])


def _fit_together(arrays: dict[str, Any], entities: int, relations: int, topics: int) -> bool:
    """SciPy's sparse kernels trust their indices, so a foreign file's are checked first."""
    if "operators" not in arrays or arrays["operators"].ndim != 4:
        return False
    queries, components, hops, _ = arrays["operators"].shape
    layout = {
        "triples": ("i", (np.size(arrays.get("triples", ())) // 3, 3)),
        "learnt": ("i", (np.size(arrays.get("learnt", ())),)),
        "operators": ("f", (queries, components, hops, 2 * relations + 1)),
        "memories": ("f", (queries, hops + 1, hops + 1)),
        "coefficients": ("f", (topics, FEATURES)),
        "sweep_coefficients": ("f", (topics, FEATURES)),
    }
    if any(
        n not in arrays or (arrays[n].dtype.kind, arrays[n].shape) != x for n, x in layout.items()
    ):
        return False
    bounds = {"triples": [entities, relations, entities], "learnt": topics}
    return (
        queries in (topics, 2 * topics)
        and min(queries, components, hops, entities) > 0
        and all(np.isfinite(arrays[name]).all() for name in layout)
        and all(((arrays[n] >= 0) & (arrays[n] < bound)).all() for n, bound in bounds.items())
    )
