"""A rule run's folder, and what a command may start from there.

A checkpoint of an epoch holds the metrics of all epochs so far. It also holds a hash of each triple
that it or an earlier checkpoint of its line was trained on, so that none of those is ever scored as
a test triple. Checkpoints of tfrl 0.1 hold only a fingerprint of their whole dataset, which was
split by a shuffle.
"""

import dataclasses
import logging
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfrl.errors import InputError
from tfrl.files.documents import Format
from tfrl.interop import neural_lp
from tfrl.rules import dataset
from tfrl.rules.config import (
    CONTRASTIVE_FLAGS,
    PATH_FLAGS,
    SETTINGS_FORMAT,
    DataConfig,
    JobConfig,
    ModelConfig,
    RuleConfig,
    ScoreConfig,
    StoredSettings,
    TrainingConfig,
    read_flags,
)
from tfrl.rules.dataset import GraphDataset
from tfrl.rules.graph import Floats, Ints
from tfrl.rules.readers import GraphFiles, Triples
from tfrl.rules.reasoner import Reasoner
from tfrl.settings import differences
from tfrl.training.checkpoints import Checkpoint, CheckpointManager, Unreadable
from tfrl.training.run_dir import RunDir, RunKind, run_flags

_log = logging.getLogger(__name__)

TRAINED = "data/trained"  # The name of a checkpoint's array of hashes.
_EXAMPLES = Format("tfrl rule epoch", 1, dict[str, Any])
_CHECKPOINT = re.compile(r"model-([0-9]+)(\.index)?")
_KEPT_EPOCHS = 5
# These are training flags, but --no_train can also score a trained model with other values.
_SCORING_FLAGS = {"max_degree", *ScoreConfig().flat()}
_SPLITTING_FLAGS = ("seed", "valid_fraction", "test_fraction", "relations", "no_extra_facts")


class History(list[dict[str, float]]):
    """The metrics of each finished epoch, which are named like `valid/mrr`."""

    @staticmethod
    def of(checkpoint: Checkpoint | None) -> "History":
        return History(checkpoint.metadata["history"] if checkpoint else [])

    @property
    def step(self) -> int:
        """The number of steps that these epochs took."""
        return int(self[-1]["step"]) if self else 0

    def ranking(self) -> list[int]:
        """Returns the epochs, from 1, with the best validation MRR first. The loss breaks ties."""
        keys = [(-epoch["valid/mrr"], epoch["valid/loss"]) for epoch in self]
        return sorted(range(1, len(keys) + 1), key=lambda number: keys[number - 1])

    def is_finished(self, config: TrainingConfig) -> bool:
        return len(self) >= config.max_epoch or self.has_stalled(config)

    def has_stalled(self, config: TrainingConfig) -> bool:
        """Tells whether training stops early, because the last epoch validated worse."""
        if len(self) < max(config.min_epoch, 1):
            return False
        lower = any(epoch["valid/loss"] < self[-1]["valid/loss"] for epoch in self)
        return lower and any(epoch["valid/in_top"] > self[-1]["valid/in_top"] for epoch in self)


class Start(NamedTuple):
    """The checkpoints that a command starts from."""

    resumed: Checkpoint | None  # The run's own last epoch.
    origin: Checkpoint | None  # The weights to load: those, or the ones of --from_model_ckpt.
    origin_run: Path
    # The checkpoint that the run began with: "" for none, and None if it was not recorded.
    from_model_ckpt: str | None

    @property
    def model_flags(self) -> dict[str, Any]:
        """The settings that the weights were built with."""
        # Older checkpoints lack the newer settings, and were built with their defaults.
        flags = ModelConfig().flat() | self.origin.metadata["model"] if self.origin else {}
        return flags | ({"loss": "contrastive"} if any(map(flags.get, CONTRASTIVE_FLAGS)) else {})

    def trained_triples(self, data: GraphDataset) -> Ints:
        """Returns the hashes of the training triples, and of those that the weights have seen."""
        own, origin = _training_hashes(data), self.origin
        if origin and TRAINED in origin.arrays:
            return np.union1d(origin.arrays[TRAINED], own)
        if origin and origin.metadata["data"] != data.fingerprint():
            return np.union1d(_recover_trained(origin, self.origin_run), own)
        return own


class RuleRun(RunDir):
    """The folder of a `neural-lp` run, which is laid out as the original's.

    `ckpt/model-N` is epoch N. The epoch in progress is saved by its step in `ckpt/unfinished/`.
    """

    FORMAT = SETTINGS_FORMAT
    SETTINGS_FILES = ("settings.json", "option.txt")
    SIGNS_OF_RESULT = ("metrics.jsonl", "model.npz")

    def __init__(self, path: Path) -> None:
        outputs = "model.npz", "rules.csv", "rules.pl", "rules.anyburl", "results.json"
        super().__init__(path, RunKind("neural-lp", "max_epoch", PATH_FLAGS, outputs))
        self.checkpoints = CheckpointManager(path / "ckpt", "model")
        self.unfinished = CheckpointManager(path / "ckpt" / "unfinished", "step")
        self.lock_folder = path
        self.history = History()  # The epochs that are saved. `find_start` reads them.
        self._resume_point: Checkpoint | None = None

    def stored_flags(self) -> dict[str, Any]:
        return read_flags(self.path)

    def find_start(self, job: JobConfig) -> Start:
        """Reads the checkpoints to start from, and refuses a --from_model_ckpt that is unused."""
        resumed, name = self.checkpoints.latest(), job.from_model_ckpt
        self.history = History.of(resumed)
        first: str | None = name and str(Path(name).resolve()).removesuffix(".index")
        if resumed:
            recorded, home = resumed.metadata.get("from_model_ckpt"), RuleRun(self.path.resolve())
            own = (home.path, home.checkpoints.folder, home.checkpoints.path(resumed.step))
            if job.no_train or not first or Path(first) in own:
                first = recorded
            elif recorded not in (None, first):
                raise InputError(
                    f"The run {self.path} started from {recorded or 'random weights'}, and would"
                    f" resume without --from_model_ckpt={name}. Leave that flag out to resume, or"
                    " change --exp_name to start from that checkpoint."
                )
        if name and (job.no_train or not resumed):
            return Start(resumed, *_read_named_checkpoint(name), first)
        return Start(resumed, resumed, self.path, first)

    def check_config(self, config: RuleConfig, job: JobConfig, start: Start) -> None:
        """Refuses settings that the weights do not fit, or that no epoch would be trained with."""
        fixed = {name: x for name, x in start.model_flags.items() if name not in _SCORING_FLAGS}
        if clash := differences(fixed, config.flat()):
            raise InputError(
                f"The trained model differs: its {clash}. Leave those flags out, or train a new run"
                " under another --exp_name."
            )
        training, epochs = config.training, len(self.history)
        free = set(_SCORING_FLAGS if job.no_train else ())
        if training.max_epoch == epochs:  # That ends a run where it stands.
            free.add("max_epoch")
        limits = ["--max_epoch"] if epochs >= training.max_epoch else []
        limits += ["--min_epoch"] if self.history.has_stalled(training) else []
        remedies = ["leave out --no_train"] if job.no_train else []
        remedies += [f"raise {' and '.join(limits)} above {epochs}"] if limits else []
        self.check_changes(config, " and ".join(remedies).capitalize(), free)

    def load_checked(self, config: DataConfig, start: Start) -> GraphDataset:
        """Loads the graph, and refuses one that the weights or the resumed run do not fit."""
        data = load_dataset(config, start.origin)
        if start.origin:
            relations, words = start.origin.metadata["relations"], start.origin.metadata["words"]
            if new := data.relations[len(relations) :] or (data.vocabulary or [])[len(words) :]:
                raise InputError(
                    f"{config.datadir}: the trained model lacks {', '.join(map(repr, new[:5]))}."
                    " Train a new run under another --exp_name."
                )
        if start.resumed and start.resumed.metadata["data"] != data.fingerprint():
            stored = self.stored_flags()
            changed = [name for name in _SPLITTING_FLAGS if config.flat()[name] != stored.get(name)]
            cause = "".join(f", with --{name}={stored.get(name)}" for name in changed)
            raise InputError(
                f"The run {self.path} was trained on other triples or splits{cause}. Change"
                f" --exp_name, and give --from_model_ckpt={shlex.quote(str(self.path))} to start"
                " from its weights."
            )
        return data

    def write_settings(self, config: RuleConfig, job: JobConfig) -> None:
        """Stores the settings, except for those that --no_train changes only for its outputs."""
        stored = self.resumed_flags() if job.no_train else {}
        kept = {name: stored[name] for name in _SCORING_FLAGS & stored.keys()}
        self.FORMAT.write(self.settings_file, StoredSettings(config.flat() | kept))
        neural_lp.write_options(self.path, config.flat() | job.flat())

    def resume_from(self, last_epoch: Checkpoint | None, digest: str) -> None:
        """Chooses what `latest` returns: the epoch in progress if it is saved, or `last_epoch`.

        A saved part of an epoch counts only if it began with the weights, settings and data that
        `digest` stands for.
        """
        if last_epoch:
            _log.info("Resuming after epoch %d.", last_epoch.step)
            self._resume_point = dataclasses.replace(last_epoch, step=self.history.step)
        try:
            part = self.unfinished.latest()
        except Unreadable:
            _log.warning("%s is damaged. The epoch starts again.", self.unfinished.folder)
            return
        if part and part.metadata["start"] == digest:
            batches = part.step - self.history.step
            _log.info("Resuming within an epoch, after its batch %d.", batches)
            self._resume_point = part

    def latest(self) -> Checkpoint | None:
        return self._resume_point

    def saved_steps(self) -> list[int]:
        return self.checkpoints.steps() + self.unfinished.steps()

    def save(self, checkpoint: Checkpoint, seconds: float) -> None:
        """Saves the epoch in progress, or a finished epoch if the checkpoint has a history.

        The last five epochs and the best are kept. So is the best before this one, which stands in
        if this one is damaged.
        """
        if "history" not in checkpoint.metadata:
            self.unfinished.save(checkpoint)
            return
        history = History.of(checkpoint)
        self.checkpoints.write(dataclasses.replace(checkpoint, step=len(history)))
        self.history = history
        best = history.ranking()[:1] + History(history[:-1]).ranking()[:1]
        kept = {*best, *range(len(history) - _KEPT_EPOCHS + 1, len(history) + 1)}
        self.checkpoints.keep(sorted(kept.intersection(self.checkpoints.steps())))
        if self.unfinished.steps():
            self.unfinished.keep([])
        neural_lp.write_log(self.path, history)

    def resume_hint(self, step: int) -> str:
        epochs, batches = len(self.history), step - self.history.step
        saved = f"Batch {batches} of epoch {epochs + 1}" if batches > 0 else f"Epoch {epochs}"
        return f"{saved} is saved; the same command with {run_flags(self.path)} goes on."

    def best(self) -> Checkpoint:
        if best := self.best_epoch():
            return best
        raise InputError(f"{self.path} has no validated checkpoint yet. Train it further.")

    def best_epoch(self) -> Checkpoint | None:
        """Returns the best epoch that is kept and can be read, or None if none is finished."""
        history = self.history or History.of(self.checkpoints.latest(only=()))
        kept = self.checkpoints.steps()
        return self.checkpoints.first_readable([n for n in history.ranking() if n in kept])

    def write_examples(self, epoch: int, examples: Mapping[str, Floats]) -> None:
        """Stores an epoch's loss and in-top value for each question."""
        _EXAMPLES.write_arrays(self.path / "epochs" / f"{epoch}.npz", {}, examples)

    def read_examples(self, epoch: int) -> dict[str, Floats]:
        return _EXAMPLES.read_arrays(self.path / "epochs" / f"{epoch}.npz")[1]


def _read_named_checkpoint(name: str) -> tuple[Checkpoint, Path]:
    """Returns the checkpoint `RUN/ckpt/model-7`, or the best of `RUN`, and that run's folder."""
    path = Path(name)
    if match := _CHECKPOINT.fullmatch(path.name):
        checkpoints = CheckpointManager(path.parent, "model")
        if int(match[1]) in checkpoints.steps():
            return checkpoints.read(int(match[1])), path.absolute().parent.parent
    else:
        run = RuleRun(path.parent if path.name == "ckpt" else path)
        if best := run.best_epoch():
            return best, run.path
    raise InputError(
        f"--from_model_ckpt={name} is not a checkpoint. Give a `tfrl neural-lp` run's folder, or"
        " one of its checkpoints, like RUN/ckpt/model-7."
    )


def load_dataset(config: DataConfig, checkpoint: Checkpoint | None) -> GraphDataset:
    """Loads a graph with the checkpoint's ids, and with its splits if it trained on that graph."""
    if checkpoint is None:
        return dataset.load(config)
    metadata = checkpoint.metadata
    if metadata.get("shuffled", True) and (same := _as_shuffled(config, checkpoint)):
        return same
    return dataset.load(config, metadata["relations"], metadata["words"])


def without_trained(data: GraphDataset, trained: Ints, place: str) -> GraphDataset:
    """Takes the triples with these hashes out of the test set."""
    test = data.splits["test"]
    is_seen = np.isin(data.hashes(test), trained)
    if is_seen.all():
        raise InputError(
            f"{place}: the model was trained on every test triple, so they cannot test it. Give a"
            " test file of other triples, or train a new run without --from_model_ckpt."
        )
    if is_seen.any():
        message = "The model was trained on %d of the %d test triples, which are not scored."
        _log.warning(message, is_seen.sum(), len(test))
    return dataclasses.replace(data, splits=data.splits | {"test": test[~is_seen]})


def _training_hashes(data: GraphDataset) -> Ints:
    return np.union1d(data.hashes(data.edges, are_edges=True), data.hashes(data.splits["train"]))


def _as_shuffled(
    config: DataConfig, checkpoint: Checkpoint, source: GraphFiles | None = None
) -> GraphDataset | None:
    """Returns the graph as tfrl 0.1 split it, if that is what the checkpoint was trained on.

    `source` defaults to the files that tfrl 0.1 would read.
    """
    relations, words = checkpoint.metadata["relations"], checkpoint.metadata["words"]
    try:
        source = source or dataset.read(config, exact_names=True)
        data = dataset.build(source, config, relations, words, shuffled=True)
    except InputError:
        return None
    return data if data.fingerprint() == checkpoint.metadata["data"] else None


def _recover_trained(checkpoint: Checkpoint, run: Path) -> Ints:
    """Works out the training triples of a checkpoint that does not list them.

    They come from its run's data or, if that has changed, from the graph in the run's `model.npz`.
    """
    config = DataConfig.from_flat(read_flags(run))
    if config.datadir and (same := _as_shuffled(config, checkpoint)):
        return _training_hashes(same)
    try:
        model = Reasoner.read(run)
    except InputError:
        _log.warning(
            "The triples that %s was trained on are unknown, so they may include test triples.", run
        )
        return np.zeros(0, np.int64)
    columns = zip((model.entities, model.relations, model.entities), model.triples.T, strict=True)
    triples = Triples(*([names[number] for number in ids] for names, ids in columns))
    # That graph includes the held-out triples if the run cut them from one file.
    if same := _as_shuffled(config, checkpoint, GraphFiles({}, {"train": triples}, {})):
        return _training_hashes(same)
    return dataset.triple_hashes(model.triples, model.entities, model.relations)
