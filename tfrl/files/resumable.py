"""An output file that is written a batch at a time, and that the same job can resume."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from tfrl.errors import InputError
from tfrl.files import writing
from tfrl.files.writing import write_text

Result = TypeVar("Result")
_VERSION = 1


class _Batch(msgspec.Struct, Generic[Result]):
    version: int
    task: str
    start: int
    results: list[Result]


def progress_file(output: Path) -> Path:
    """Return the hidden file that holds the results for `output` until all of them are there."""
    return output.with_name(f".{output.name}.unfinished")


def is_unfinished(output: Path) -> bool:
    file = progress_file(output)
    return file.is_file() and file.stat().st_size > 0


def saved_results(path: Path, task: str, kind: type[Result]) -> list[Result]:
    """Return a progress file's results for this task, up to the first missing or damaged batch."""
    results: list[Result] = []
    for row in writing.whole_rows(path):
        with contextlib.suppress(msgspec.ValidationError, UnicodeError):
            batch = msgspec.convert(row, _Batch[kind])  # type: ignore[valid-type]
            if (batch.version, batch.task, batch.start) == (_VERSION, task, len(results)):
                results += batch.results
    return results


class ResumableOutput:
    """A text file, and the progress file from which it can be written again.

    A `task` is a digest of everything that decides the results. Only results of the same task are
    resumed. Those of other tasks stay in the progress file until some task is finished.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._progress = progress_file(path)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Own the output, and fail at once if it cannot be written. Its content stays as it is."""
        if self.path.is_dir():
            raise InputError(f"--output={self.path} is a folder. Name a file.")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._progress, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except OSError as error:
            raise InputError(
                f"--output={self.path} cannot be written: {error.strerror}. Change --output."
            ) from None
        with os.fdopen(descriptor, "r+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"Another command is writing {self.path}. Stop it, or change --output."
                ) from None
            file.truncate(file.read().rfind(b"\n") + 1)  # A kill may have left half a row.
            try:
                yield
            finally:
                if not os.fstat(descriptor).st_size:
                    self._progress.unlink(missing_ok=True)

    def saved(self, task: str, kind: type[Result]) -> list[Result]:
        return saved_results(self._progress, task, kind)

    def record(self, task: str, start: int, results: list[Result]) -> None:
        """Keep a batch of results, the first of which has the number `start`."""
        writing.add(self._progress, msgspec.to_builtins(_Batch(_VERSION, task, start, results)))

    def replace(self, text: str) -> None:
        write_text(self.path, text)

    def append(self, text: str) -> None:
        writing.append(self.path, text.encode(errors="replace"))

    def finish(self, text: str) -> None:
        """Write the whole output durably, and only then drop the progress file."""
        self.replace(text)
        self._progress.unlink(missing_ok=True)
