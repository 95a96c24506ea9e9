"""An output file that is written a batch at a time, and that the same job can resume."""

import contextlib
import fcntl
import json
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from tfrl.errors import InputError
from tfrl.files.reading import read_bytes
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
    for row in complete_rows(path):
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
        append_row(self._progress, msgspec.to_builtins(_Batch(_VERSION, task, start, results)))

    def replace(self, text: str) -> None:
        write_text(self.path, text)

    def append(self, text: str) -> None:
        append_bytes(self.path, text.encode(errors="replace"))

    def finish(self, text: str) -> None:
        """Write the whole output durably, and only then drop the progress file."""
        self.replace(text)
        self._progress.unlink(missing_ok=True)


_UINT32 = struct.Struct("<I")
_RECORD_HEADER = struct.Struct("<II")  # The length, and a CRC-32 of the length and the data.


def complete_rows(path: Path) -> Iterator[Any]:
    """Without those that are damaged or half written. A missing file has none."""
    for line in read_bytes(path, "").split(b"\n")[:-1] if path.is_file() else ():
        with contextlib.suppress(ValueError, RecursionError):
            yield json.loads(line)


def write_rows(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def append_row(path: Path, row: Any) -> None:
    append_bytes(path, json.dumps(row).encode() + b"\n")


def append_bytes(path: Path, data: bytes) -> None:
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError as error:
        error.filename = str(path)  # A failed write names none.
        raise


class RecordWriter:
    """Appends binary records to a new file, which is created with the first of them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.size = 0  # The bytes that have been appended successfully.

    def append(self, *records: bytes) -> None:
        """Return once the records would survive a power cut. A failed call adds none of them."""
        data = b"".join(_RECORD_HEADER.pack(len(x), _checksum(x)) + x for x in records)
        try:
            if not self.size:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.touch()
                _sync_folder(self._path.parent)
                _sync_folder(self._path.parent.parent)
            with self._path.open("r+b") as file:
                file.seek(self.size)  # Not the end, where a failed call may have left something.
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            with contextlib.suppress(OSError):
                os.truncate(self._path, self.size)
            error.filename = str(self._path)
            raise
        self.size += len(data)


def read_records(path: Path) -> Iterator[bytes | None]:
    """Yield what a `RecordWriter` wrote, with None for a record that is incomplete or damaged."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        while header := file.read(_RECORD_HEADER.size):
            length, checksum = _RECORD_HEADER.unpack(header.ljust(_RECORD_HEADER.size, b"\xff"))
            if len(header) < _RECORD_HEADER.size or length > size - file.tell():
                yield None
                return
            record = file.read(length)
            yield record if _checksum(record) == checksum else None


def _checksum(record: bytes) -> int:
    """It covers the length too, so that the zeros that a power cut can leave are no record."""
    return zlib.crc32(record, zlib.crc32(_UINT32.pack(len(record))))


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Some network file systems cannot do this.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
