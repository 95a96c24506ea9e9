"""Checkpoints: named arrays and JSON metadata, in TensorFlow's own format.

`tf.train.load_checkpoint` reads them. A checkpoint exists once its `.index` file does, which is
moved into place last. A folder has one writer at a time. TensorFlow is imported only to read or
write one, so that a program can look at a run folder without it.
"""

import dataclasses
import errno
import itertools
import json
import logging
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfrl.errors import Error, InputError
from tfrl.files.documents import Damaged, Format
from tfrl.files.writing import move_together, remove_leftovers, scratch_beside, write_text

_log = logging.getLogger(__name__)

Arrays = dict[str, NDArray[Any]]
_FORMAT = Format("tfrl checkpoint", 1, dict[str, Any])
_METADATA = "tfrl/note"
_DATA, _INDEX = ".data-00000-of-00001", ".index"
_KEPT = 3


class Unreadable(Damaged):
    """The checkpoint is damaged, or was removed while it was being read."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The arrays that were saved after `step` training steps, by name."""

    step: int
    arrays: Arrays
    metadata: dict[str, Any]

    def restore(self, variables: Mapping[str, Any]) -> None:
        """Assigns each variable the array of its name."""
        for name, variable in variables.items():
            if name not in self.arrays or self.arrays[name].shape != tuple(variable.shape):
                raise InputError(
                    f"The checkpoint of step {self.step} has no {name} of shape {variable.shape}:"
                    " it belongs to another model or vocabulary."
                )
            variable.assign(self.arrays[name])


def by_path(variables: Iterable[Any], prefix: str = "") -> dict[str, Any]:
    """Returns Keras variables by their paths, so that their order does not matter."""
    named: dict[str, Any] = {}
    for variable in variables:
        if named.setdefault(prefix + variable.path, variable) is not variable:
            raise ValueError(f"Two variables have the path {variable.path}. Name their layers.")
    return named


def values(variables: Mapping[str, Any]) -> Arrays:
    return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}


def read_tensors(path: Path, starts: tuple[str, ...] = ("",)) -> Arrays:
    """Reads the arrays of any TensorFlow checkpoint whose names begin with one of `starts`."""
    import tensorflow as tf

    with tempfile.TemporaryDirectory() as scratch:
        # TensorFlow takes a path for a glob, so a folder like `lr[0.1]` needs another name.
        (link := Path(scratch, "folder")).symlink_to(path.parent.absolute())
        try:
            reader = tf.train.load_checkpoint(str(link / path.name))
            names = [name for name in reader.get_variable_to_shape_map() if name.startswith(starts)]
            return {name: np.asarray(reader.get_tensor(name)) for name in names}
        except MemoryError:  # TensorFlow allocates whatever size a damaged index declares.
            raise Unreadable(f"{path} cannot be read: it declares an impossible size") from None
        except (tf.errors.OpError, ValueError, RuntimeError, LookupError, TypeError) as error:
            cause = str(error).partition("\n")[0].replace(str(link), str(path.parent))
            raise Unreadable(f"{path} cannot be read: {cause}") from None


def _write_tensors(prefix: Path, tensors: Mapping[str, Any], path: Path) -> None:
    import tensorflow as tf

    try:
        with tf.device("CPU"):
            tf.raw_ops.SaveV2(
                prefix=str(prefix),
                tensor_names=list(tensors),
                shape_and_slices=[""] * len(tensors),
                tensors=[tf.constant(value) for value in tensors.values()],
            )
    except tf.errors.OpError as error:
        raise write_failure(error, path) from None


def write_failure(error: Any, path: Path) -> OSError:
    """Returns the system's error behind a `tf.errors.OpError`, which gives it only as text."""
    known = (
        n for n in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) if os.strerror(n) in error.message
    )
    number = next(known, errno.EIO)
    return OSError(number, error.message if number == errno.EIO else os.strerror(number), str(path))


@dataclasses.dataclass(frozen=True)
class CheckpointManager:
    """Writes, reads and removes the checkpoints `PREFIX-STEP` of one folder."""

    folder: Path
    prefix: str = "model.ckpt"
    pointer: str = "checkpoint"  # The file that `tf.train.latest_checkpoint` reads.

    def path(self, step: int) -> Path:
        return self.folder / f"{self.prefix}-{step}"

    def steps(self) -> list[int]:
        """Returns the steps of the checkpoints that exist, in ascending order."""
        return self._numbers(_INDEX)

    def saved_at(self, step: int) -> float:
        """Returns the time at which that checkpoint was written, or 0 if it has been removed."""
        try:
            return Path(f"{self.path(step)}{_INDEX}").stat().st_mtime
        except FileNotFoundError:
            return 0.0

    def _numbers(self, ending: str) -> list[int]:
        name = re.compile(rf"{re.escape(self.prefix)}-([0-9]+){re.escape(ending)}")
        matches = (name.fullmatch(file.name) for file in self.folder.glob(f"*{ending}"))
        return sorted(int(match[1]) for match in matches if match)

    def save(self, checkpoint: Checkpoint, keep: int | None = None) -> None:
        """Writes a checkpoint, and keeps only the newest three and the step `keep`."""
        self.write(checkpoint)
        self.keep_last(checkpoint.step, also=[keep])

    def write(self, checkpoint: Checkpoint) -> None:
        """Writes a checkpoint atomically, and removes none. Its arrays must be finite."""
        path = self.path(checkpoint.step)
        for name, array in checkpoint.arrays.items():
            if not np.isfinite(array).all():
                raise Error(f"{path} was not saved, because {name} is not finite.")
        tensors = {**checkpoint.arrays, _METADATA: _FORMAT.dumps(checkpoint.metadata)}
        remove_leftovers(self.folder)
        with scratch_beside(path) as scratch:
            scratch.mkdir()
            _write_tensors(scratch / "new", tensors, path)
            move_together({scratch / f"new{x}": Path(f"{path}{x}") for x in (_DATA, _INDEX)})

    def keep_last(self, step: int, count: int = _KEPT, also: Collection[int | None] = ()) -> None:
        """Keeps the newest `count` checkpoints up to `step`, and those in `also`.

        A checkpoint beyond `step` is one that training could not resume from, and is removed.
        """
        steps = [saved for saved in self.steps() if saved <= step]
        self.keep([saved for saved in steps if saved in steps[-count:] or saved in also])

    def keep_best(
        self, ranking: Sequence[int], count: int = _KEPT, also: Collection[int] = ()
    ) -> None:
        """Keeps the first `count` steps of `ranking`, which is best first, and those in `also`."""
        others = {*ranking[1:count], *also} - {*ranking[:1]}
        self.keep([*sorted(others), *ranking[:1]])

    def keep(self, steps: list[int]) -> None:
        """Points to the last of `steps`, and removes every checkpoint that is not among them."""
        names = [json.dumps(self.path(step).name) for step in steps]
        lines = [f"model_checkpoint_path: {name}\n" for name in names[-1:]]
        lines += [f"all_model_checkpoint_paths: {name}\n" for name in names]
        write_text(self.folder / self.pointer, "".join(lines))
        for step in {*self.steps(), *self._numbers(_DATA)} - set(steps):
            for ending in (_INDEX, _DATA):
                Path(f"{self.path(step)}{ending}").unlink(missing_ok=True)

    def read(self, step: int, only: Collection[str] | None = None) -> Checkpoint:
        """Reads a checkpoint: all its arrays, or `only` those whose names have these prefixes."""
        path = self.path(step)
        arrays = read_tensors(path, ("",) if only is None else (*only, _METADATA))
        if _METADATA not in arrays:
            raise Unreadable(f"{path} cannot be read: it is not tfrl's")
        return Checkpoint(step, arrays, _FORMAT.loads(arrays.pop(_METADATA).item(), path))

    def latest(self, only: Collection[str] | None = None) -> Checkpoint | None:
        """Returns the newest checkpoint that can be read, or None if there are none at all."""
        return self.first_readable(self.steps()[::-1], only)

    def first_readable(
        self, steps: list[int], only: Collection[str] | None = None
    ) -> Checkpoint | None:
        """Returns the first of `steps` that is not damaged, and raises if all of them are."""
        for step, following in itertools.zip_longest(steps, steps[1:]):
            try:
                return self.read(step, only)
            except Unreadable as error:
                if following is None:
                    raise Unreadable(
                        f"{error}. No other checkpoint there can be. Restore one, or remove them to"
                        " start afresh."
                    ) from None
                _log.warning(
                    "%s. It is damaged, so %s is used instead.", error, self.path(following).name
                )
        return None
