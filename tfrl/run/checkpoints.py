"""Checkpoints: named arrays and a JSON note, in TensorFlow's own format.

`tf.train.load_checkpoint` reads them. A checkpoint exists once its `.index` file does, which is
moved into place last. A folder has one writer at a time.
"""

import dataclasses
import errno
import itertools
import json
import logging
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.errors import Error, InputError
from tfrl.files.atomic import move_together, remove_leftovers, scratch_beside, write_text
from tfrl.files.documents import Damaged, Format

_log = logging.getLogger(__name__)

Arrays = dict[str, NDArray[Any]]
_FORMAT = Format("tfrl checkpoint", 1)
_NOTE = "tfrl/note"
_DATA, _INDEX = ".data-00000-of-00001", ".index"
_KEPT = 3


class Unreadable(Damaged):
    """The checkpoint is damaged, or was removed while it was being read."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    step: int
    arrays: Arrays
    note: dict[str, Any]

    def restore(self, variables: Mapping[str, Any]) -> None:
        for name, variable in variables.items():
            if name not in self.arrays or self.arrays[name].shape != tuple(variable.shape):
                raise InputError(
                    f"The checkpoint of step {self.step} has no {name} of shape {variable.shape}:"
                    " it belongs to another model or vocabulary."
                )
            variable.assign(self.arrays[name])


def by_path(variables: Iterable[Any], prefix: str = "") -> dict[str, Any]:
    """Keras variables by name, so that their order does not matter."""
    return {prefix + variable.path: variable for variable in variables}


def values(variables: Mapping[str, Any]) -> Arrays:
    return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}


def read_tensors(path: Path, starts: tuple[str, ...] = ("",)) -> Arrays:
    """Of any TensorFlow checkpoint, those whose names have one of these starts."""
    with tempfile.TemporaryDirectory() as scratch:
        # TensorFlow takes a path for a glob, so a folder like `lr[0.1]` needs another name.
        (link := Path(scratch, "folder")).symlink_to(path.parent.absolute())
        try:
            reader = _reader(link / path.name)
            names = [name for name in reader.get_variable_to_shape_map() if name.startswith(starts)]
            return {name: np.asarray(reader.get_tensor(name)) for name in names}
        except (tf.errors.OpError, ValueError, RuntimeError, LookupError, TypeError) as error:
            cause = str(error).partition("\n")[0].replace(str(link), str(path.parent))
            raise Unreadable(f"{path} cannot be read: {cause}") from None


def _reader(path: Path) -> Any:
    """The index's footer has no checksum, and TensorFlow allocates whatever size it declares."""
    try:
        return tf.train.load_checkpoint(str(path))
    except MemoryError:
        raise ValueError("its index declares an impossible size") from None


def _write_tensors(prefix: Path, tensors: Mapping[str, Any], path: Path) -> None:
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


def write_failure(error: tf.errors.OpError, path: Path) -> OSError:
    """TensorFlow gives the system's cause only as text, between the names of its ops."""
    known = (
        n for n in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) if os.strerror(n) in error.message
    )
    number = next(known, errno.EIO)
    return OSError(number, error.message if number == errno.EIO else os.strerror(number), str(path))


@dataclasses.dataclass(frozen=True)
class Keeper:
    folder: Path
    prefix: str = "model.ckpt"
    pointer: str = "checkpoint"  # The file that `tf.train.latest_checkpoint` reads.

    def path(self, step: int) -> Path:
        return self.folder / f"{self.prefix}-{step}"

    def steps(self) -> list[int]:
        return self._numbers(_INDEX)

    def saved_at(self, step: int) -> float:
        """When that checkpoint was written, or 0 if it has been removed."""
        try:
            return Path(f"{self.path(step)}{_INDEX}").stat().st_mtime
        except FileNotFoundError:
            return 0.0

    def _numbers(self, ending: str) -> list[int]:
        name = re.compile(rf"{re.escape(self.prefix)}-([0-9]+){re.escape(ending)}")
        matches = (name.fullmatch(file.name) for file in self.folder.glob(f"*{ending}"))
        return sorted(int(match[1]) for match in matches if match)

    def save(self, checkpoint: Checkpoint, keep: int | None = None) -> None:
        """Write it, and keep only the newest few and the step `keep`.

        Later steps were unreadable, and go too.
        """
        self.write(checkpoint)
        steps = [step for step in self.steps() if step <= checkpoint.step]
        self.retain([step for step in steps if step in steps[-_KEPT:] or step == keep])

    def write(self, checkpoint: Checkpoint) -> None:
        path = self.path(checkpoint.step)
        for name, array in checkpoint.arrays.items():
            if not np.isfinite(array).all():
                raise Error(f"{path} was not saved, because {name} is not finite.")
        tensors = {**checkpoint.arrays, _NOTE: _FORMAT.dumps(checkpoint.note)}
        remove_leftovers(self.folder)
        with scratch_beside(path) as scratch:
            scratch.mkdir()
            _write_tensors(scratch / "new", tensors, path)
            move_together({scratch / f"new{x}": Path(f"{path}{x}") for x in (_DATA, _INDEX)})

    def retain(self, steps: list[int]) -> None:
        """Point to the last of `steps`, and remove every checkpoint that is not among them."""
        names = [json.dumps(self.path(step).name) for step in steps]
        lines = [f"model_checkpoint_path: {name}\n" for name in names[-1:]]
        lines += [f"all_model_checkpoint_paths: {name}\n" for name in names]
        write_text(self.folder / self.pointer, "".join(lines))
        for step in {*self.steps(), *self._numbers(_DATA)} - set(steps):
            for ending in (_INDEX, _DATA):
                Path(f"{self.path(step)}{ending}").unlink(missing_ok=True)

    def read(self, step: int, only: Collection[str] | None = None) -> Checkpoint:
        """`only` limits the arrays to those whose names start with one of its prefixes."""
        path = self.path(step)
        arrays = read_tensors(path, ("",) if only is None else (*only, _NOTE))
        if _NOTE not in arrays:
            raise Unreadable(f"{path} cannot be read: it is not tfrl's")
        return Checkpoint(step, arrays, _FORMAT.loads(arrays.pop(_NOTE).item(), path))

    def latest(self, only: Collection[str] | None = None) -> Checkpoint | None:
        """The newest that can be read, or None if there are none at all."""
        return self.first_readable(self.steps()[::-1], only)

    def first_readable(
        self, steps: list[int], only: Collection[str] | None = None
    ) -> Checkpoint | None:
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
                    "%s. It is damaged, so %s stands in.", error, self.path(following).name
                )
        return None
