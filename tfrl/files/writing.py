"""Writes files so that a crash, a power cut or a full disk does not damage what was there.

A file or a folder that is *replaced* is written under a scratch name in the same folder, synced to
disk and then renamed, so a reader sees it whole or not at all.

A file that is *appended* to holds JSON Lines, or binary records that each have a length and a
checksum. Its end may be incomplete, and readers pass over that. `ResumableOutput` uses such a file
to resume a job that writes in batches.
"""

import contextlib
import json
import os
import shutil
import struct
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

import filelock
import msgspec

from tfrl.errors import InputError
from tfrl.files.reading import read_bytes

Result = TypeVar("Result")
_RECORD_HEADER = struct.Struct("<II")  # The length, and a CRC-32 of the length and the data.
_PROGRESS_VERSION = 1
_SCRATCH_SUFFIX = ".partial"


def write_text(path: Path, text: str) -> None:
    """Replaces a file atomically with UTF-8 text."""
    with replacing(path) as file:
        file.write(text.encode(errors="replace"))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a new file, which takes the place of `path` if the block ends without an error."""
    with scratch_beside(path) as scratch:
        with scratch.open("xb") as file:
            yield file
        move_into_place(scratch, path)


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yields an unused name beside `path`, and afterwards removes whatever is left under it.

    An `OSError` in the block names `path`, since the scratch name means nothing to the user.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}{_SCRATCH_SUFFIX}")
    try:
        yield scratch
    except OSError as error:
        if error.filename in (None, str(scratch)):
            error.filename = str(path)
        raise
    finally:
        _remove(scratch)


def remove_leftovers(folder: Path) -> None:
    """Removes the scratch files of writers that were killed. The caller must own the folder."""
    for scratch in folder.glob(f".{'[0-9a-f]' * 32}{_SCRATCH_SUFFIX}"):
        _remove(scratch)


def move_into_place(source: Path, target: Path) -> None:
    """Syncs and renames a file, or a folder whose `target` does not exist."""
    move_together({source: target})


def move_together(targets: Mapping[Path, Path]) -> None:
    """Syncs files, and renames each to its target. All the targets are in one folder.

    The last target marks the set as complete, so an older file of that name is removed first.
    """
    for path in [path for source in targets for path in (source, *source.rglob("*"))]:
        if path.is_file():
            _sync(path)
    *others, marker = targets.values()
    if others:
        marker.unlink(missing_ok=True)
    for source, target in targets.items():
        source.replace(target)
    sync_folder(marker.parent)


def sync_folder(folder: Path) -> None:
    """Makes a folder's entries survive a power cut. Some network file systems cannot."""
    with contextlib.suppress(OSError):
        _sync(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def complete_rows(path: Path) -> Iterator[Any]:
    """Yields the values of a JSON Lines file, except damaged ones. A missing file has none."""
    for line in read_bytes(path, "").split(b"\n")[:-1] if path.is_file() else ():
        with contextlib.suppress(ValueError, RecursionError):
            yield json.loads(line)


def write_rows(path: Path, rows: Iterable[object]) -> None:
    """Replaces a JSON Lines file atomically."""
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def append_row(path: Path, row: object) -> None:
    """Appends one value to a JSON Lines file."""
    append_bytes(path, json.dumps(row).encode() + b"\n")


def append_bytes(path: Path, data: bytes) -> None:
    """Appends to a file without syncing it. An `OSError` names the file."""
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError as error:
        error.filename = str(path)
        raise


class RecordWriter:
    """Appends binary records to a new file, which is created with the first of them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.size = 0  # The bytes that have been appended successfully.

    def append(self, *records: bytes) -> None:
        """Returns once the records would survive a power cut. A failed call adds none of them."""
        data = b"".join(_RECORD_HEADER.pack(len(x), _checksum(x)) + x for x in records)
        try:
            if not self.size:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.touch()
                sync_folder(self._path.parent)
                sync_folder(self._path.parent.parent)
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
    """Yields what a `RecordWriter` wrote, with None for a record that is incomplete or damaged."""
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
    """Returns a CRC-32 that covers the length, so that zeros left by a power cut are no record."""
    return zlib.crc32(record, zlib.crc32(len(record).to_bytes(4, "little")))


class _SavedBatch(msgspec.Struct, Generic[Result]):
    """One line of a progress file."""

    version: int
    digest: str = msgspec.field(name="task")
    start: int
    results: list[Result]


def _progress_file(output: Path) -> Path:
    """Returns the hidden file that holds the results for `output` until all of them are there."""
    return output.with_name(f".{output.name}.unfinished")


def is_unfinished(output: Path) -> bool:
    """Tells whether a `ResumableOutput` has saved results for this file, and has not finished."""
    file = _progress_file(output)
    return file.is_file() and file.stat().st_size > 0


def saved_results(path: Path, digest: str, kind: type[Result]) -> list[Result]:
    """Returns a progress file's results for one job, up to the first missing or damaged batch."""
    results: list[Result] = []
    for row in complete_rows(path):
        with contextlib.suppress(msgspec.ValidationError, UnicodeError):
            batch = msgspec.convert(row, _SavedBatch[kind])  # type: ignore[valid-type]
            is_same_job = batch.version == _PROGRESS_VERSION and batch.digest == digest
            if is_same_job and batch.start == len(results):
                results += batch.results
    return results


class ResumableOutput:
    """A text file that a job writes in batches, and the progress file from which the job resumes.

    A job is identified by a `digest` of everything that decides its results, and resumes only its
    own results. Those of other jobs stay in the progress file until some job is finished.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._progress = _progress_file(path)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Owns the output without changing it, and fails at once if it cannot be written."""
        if self.path.is_dir():
            raise InputError(f"--output={self.path} is a folder. Name a file.")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._progress, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except OSError as error:
            cause = f"cannot be written: {error.strerror}"
            raise InputError(f"--output={self.path} {cause}. Change --output.") from None
        with os.fdopen(descriptor, "r+b") as file:
            if not filelock.lock_descriptor(descriptor, blocking=False):
                remedy = "Stop it, or change --output."
                raise InputError(f"Another command is writing {self.path}. {remedy}")
            file.truncate(file.read().rfind(b"\n") + 1)  # A kill may have left half a row.
            try:
                yield
            finally:
                if not os.fstat(descriptor).st_size:
                    self._progress.unlink(missing_ok=True)

    def saved(self, digest: str, kind: type[Result]) -> list[Result]:
        """Returns the results that this job has recorded so far, in order."""
        return saved_results(self._progress, digest, kind)

    def record(self, digest: str, start: int, results: list[Result]) -> None:
        """Saves a batch of results, the first of which has the index `start`."""
        batch = _SavedBatch(_PROGRESS_VERSION, digest, start, results)
        append_row(self._progress, msgspec.to_builtins(batch))

    def replace(self, text: str) -> None:
        """Replaces the output's content atomically."""
        write_text(self.path, text)

    def append(self, text: str) -> None:
        """Adds text to the output, so that a reader sees the results as they come."""
        append_bytes(self.path, text.encode(errors="replace"))

    def finish(self, text: str) -> None:
        """Writes the whole output durably, and only then removes the progress file."""
        self.replace(text)
        self._progress.unlink(missing_ok=True)
