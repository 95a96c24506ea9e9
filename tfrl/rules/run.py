"""A rule run's folder: its settings, its checkpoints and the history of its epochs.

Which triples a checkpoint was trained on, so that none of them is ever scored as a test triple.

A checkpoint holds a hash of each triple that it or an earlier checkpoint of its line was trained
on. Those of tfrl 0.1 hold only a fingerprint of their whole dataset, which was split by a shuffle.
"""

import dataclasses
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.errors import InputError
from tfrl.files.documents import DictFormat
from tfrl.files.writing import write_text
from tfrl.rules import dataset
from tfrl.rules.config import DataConfig, Job, RunConfig, TrainingConfig, read_flags, write_flags
from tfrl.rules.dataset import Dataset
from tfrl.rules.graph import Floats, Ints
from tfrl.rules.readers import SPLITS, Source, Triples
from tfrl.rules.reasoner import Reasoner
from tfrl.training.checkpoints import Checkpoint, CheckpointManager
from tfrl.training.metrics import warm_median

_log = logging.getLogger(__name__)

_EXAMPLES = DictFormat("tfrl rule epoch", 1)
_CHECKPOINT = re.compile(r"model-([0-9]+)(\.index)?")
_KEPT = 5


@dataclasses.dataclass(frozen=True)
class History:
    """Each finished epoch's figures, named like `valid/mrr`."""

    epochs: list[dict[str, float]]

    def ranking(self) -> list[int]:
        """By validation MRR, then by its loss."""
        merits = [(-epoch["valid/mrr"], epoch["valid/loss"]) for epoch in self.epochs]
        return sorted(range(1, len(merits) + 1), key=lambda number: merits[number - 1])

    def best(self) -> int:
        return next(iter(self.ranking()), 0)

    def is_finished(self, config: TrainingConfig) -> bool:
        return len(self.epochs) >= config.max_epoch or self.has_stalled(config)

    def has_stalled(self, config: TrainingConfig) -> bool:
        """Tell whether training stops early, because the last epoch validated worse."""
        if len(self.epochs) < max(config.min_epoch, 1):
            return False
        last = self.epochs[-1]
        lower = any(epoch["valid/loss"] < last["valid/loss"] for epoch in self.epochs)
        return lower and any(epoch["valid/in_top"] > last["valid/in_top"] for epoch in self.epochs)

    def seconds_per_epoch(self) -> float:
        return warm_median([epoch["seconds"] for epoch in self.epochs])

    def skipped_steps(self) -> int:
        return sum(int(epoch.get("skipped_steps", 0)) for epoch in self.epochs)

    def log(self) -> str:
        return "".join(
            f"Epoch {number} mode {split} Loss {epoch[f'{split}/loss']:.4f}"
            f" In top {epoch[f'{split}/in_top']:.4f}. MRR {epoch[f'{split}/mrr']:.4f}.\n"
            for number, epoch in enumerate(self.epochs, 1)
            for split in SPLITS
        )


class Run:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = CheckpointManager(path / "ckpt", "model")
        self.unfinished = CheckpointManager(
            path / "ckpt" / "unfinished", "step"
        )  # Within an epoch.

    def best(self, past: History) -> Checkpoint | None:
        kept = self.checkpoints.steps()
        return self.checkpoints.first_readable([n for n in past.ranking() if n in kept])

    def stored_flags(self) -> dict[str, Any]:
        """Nothing for a new run, or one that never finished an epoch."""
        flags = read_flags(self.path)
        return flags if self.checkpoints.steps() else {}

    def write_settings(self, config: RunConfig, job: Job, kept: Mapping[str, Any]) -> None:
        """Store the settings, except that those in `kept` stay the run's own."""
        datadir = str(Path(config.data.datadir).absolute())
        write_flags(self.path, config.flat() | {"datadir": datadir, **kept})
        options = sorted((config.flat() | job.flat()).items())
        write_text(self.path / "option.txt", "".join(f"{k}, {value}\n" for k, value in options))

    def save(self, checkpoint: Checkpoint, examples: Mapping[str, Floats]) -> None:
        """Keeps the last five and the best; also the best before, should this one be damaged."""
        epoch, epochs = checkpoint.step, checkpoint.metadata["history"]
        _EXAMPLES.write_arrays(self._examples(epoch), {}, dict(examples))
        self.checkpoints.write(checkpoint)
        kept = {
            History(epochs).best(),
            History(epochs[:-1]).best(),
            *range(epoch - _KEPT + 1, epoch + 1),
        }
        self.checkpoints.keep(sorted(kept.intersection(self.checkpoints.steps())))
        if self.unfinished.steps():
            self.unfinished.keep([])

    def examples(self, epoch: int) -> dict[str, Floats]:
        return _EXAMPLES.read_arrays(self._examples(epoch))[1]

    def _examples(self, epoch: int) -> Path:
        return self.path / "epochs" / f"{epoch}.npz"


def history(checkpoint: Checkpoint | None) -> History:
    return History(list(checkpoint.metadata["history"]) if checkpoint else [])


def run_of(name: str) -> Path:
    """Return the run folder that a value of --from_model_ckpt points into."""
    path = Path(name)
    if _CHECKPOINT.fullmatch(path.name):
        return path.absolute().parent.parent
    return path.parent if path.name == "ckpt" else path


def named_checkpoint(name: str) -> Checkpoint:
    """`RUN/ckpt/model-7`, or the best of `RUN`."""
    path, run = Path(name), Run(run_of(name))
    if match := _CHECKPOINT.fullmatch(path.name):
        keeper = CheckpointManager(path.parent, "model")
        if int(match[1]) in keeper.steps():
            return keeper.read(int(match[1]))
    elif best := run.best(history(run.checkpoints.latest(only=()))):
        return best
    raise InputError(
        f"--from_model_ckpt={name} is not a checkpoint. Give a `tfrl neural-lp` run's folder, or"
        " one of its checkpoints, like RUN/ckpt/model-7."
    )


TRAINED = "data/trained"  # The name of a checkpoint's array of hashes.
_NOTHING: Ints = np.zeros(0, np.int64)


def load_for(config: DataConfig, checkpoint: Checkpoint | None) -> Dataset:
    """Load a graph with the checkpoint's ids, and with its splits if it trained on that graph."""
    if checkpoint is None:
        return dataset.load(config)
    note = checkpoint.metadata
    if note.get("shuffled", True) and (same := _read_as_shuffled(config, checkpoint)):
        return same
    return dataset.load(config, note["relations"], note["words"])


def trained_triples(data: Dataset, origin: Checkpoint | None, origin_run: Path) -> Ints:
    """Return the hashes of the dataset's training triples, and of those that `origin` has seen."""
    inherited = _NOTHING
    if origin and TRAINED in origin.arrays:
        inherited = origin.arrays[TRAINED]
    elif origin and origin.metadata["data"] != data.fingerprint():
        inherited = _recovered(origin, origin_run)
    return np.union1d(inherited, _training_hashes(data))


def without_trained(data: Dataset, trained: Ints, place: str) -> Dataset:
    """Take the triples with these hashes out of the test set."""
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


def _training_hashes(data: Dataset) -> Ints:
    return np.union1d(data.hashes(data.edges, are_edges=True), data.hashes(data.splits["train"]))


def _read_as_shuffled(config: DataConfig, checkpoint: Checkpoint) -> Dataset | None:
    """Return `_as_shuffled` of the files that tfrl 0.1 read."""
    try:
        return _as_shuffled(dataset.read(config, exact_names=True), config, checkpoint)
    except InputError:
        return None


def _as_shuffled(source: Source, config: DataConfig, checkpoint: Checkpoint) -> Dataset | None:
    """Return the graph as tfrl 0.1 split it, if that is what the checkpoint was trained on."""
    note = checkpoint.metadata
    try:
        data = dataset.build(source, config, note["relations"], note["words"], shuffled=True)
    except InputError:
        return None
    return data if data.fingerprint() == note["data"] else None


def _recovered(checkpoint: Checkpoint, run: Path) -> Ints:
    """Work out the training triples of a checkpoint that does not list them.

    They come from its run's data or, if that has changed, from the graph in the run's `model.npz`.
    """
    config = DataConfig.from_flat(read_flags(run))
    if config.datadir and (same := _read_as_shuffled(config, checkpoint)):
        return _training_hashes(same)
    try:
        model = Reasoner.read(run)
    except InputError:
        _log.warning("%s no longer tells what it was trained on, which may be test triples.", run)
        return _NOTHING
    columns = zip((model.entities, model.relations, model.entities), model.triples.T, strict=True)
    triples = Triples(*([names[number] for number in ids] for names, ids in columns))
    # That graph includes the held-out triples if the run cut them from one file.
    if same := _as_shuffled(Source({}, {"train": triples}, {}), config, checkpoint):
        return _training_hashes(same)
    return dataset.triple_hashes(model.triples, model.entities, model.relations)
