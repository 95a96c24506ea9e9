"""A rule run's folder: its settings, its checkpoints and the history of its epochs."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfrl.errors import InputError
from tfrl.files.documents import DictFormat
from tfrl.files.writing import write_text
from tfrl.rules.config import Job, RunConfig, TrainingConfig
from tfrl.rules.data.graph import Floats
from tfrl.rules.data.sources import SPLITS
from tfrl.rules.run_settings import read_flags, write_flags
from tfrl.training.checkpoints import Checkpoint, CheckpointManager
from tfrl.training.metrics import warm_median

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
