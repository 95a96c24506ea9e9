"""Writes that a reader sees whole or not at all, also after a power cut.

Files that grow at their end, and that a crash or a full disk may cut short.

They hold either JSON Lines, or binary records that each have a length and a checksum.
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
from typing import Any, BinaryIO

from tfrl.files.reading import read_bytes

_PARTIAL = ".partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete."""
    with scratch_beside(path) as partial:
        with partial.open("xb") as file:
            yield file
        move_into_place(partial, path)


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """An unused name for a file or folder, which is removed afterwards. Errors name `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{_PARTIAL}")
    try:
        yield partial
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        _remove(partial)


def remove_leftovers(folder: Path) -> None:
    """Of writers that were killed. Only for the folder's one owner."""
    for partial in folder.glob(f".{'[0-9a-f]' * 32}{_PARTIAL}"):
        _remove(partial)


def move_into_place(source: Path, target: Path) -> None:
    """A file, or a folder whose `target` does not exist."""
    move_together({source: target})


def move_together(targets: Mapping[Path, Path]) -> None:
    """Into one folder. The last marks them whole: an older one never stands beside new others."""
    for path in [path for source in targets for path in (source, *source.rglob("*"))]:
        if path.is_file():
            _sync(path)
    *others, mark = targets.values()
    if others:
        mark.unlink(missing_ok=True)
    for source, target in targets.items():
        source.replace(target)
    with contextlib.suppress(OSError):  # Some network file systems cannot do that for a folder.
        _sync(mark.parent)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="replace"))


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


_UINT32 = struct.Struct("<I")
_RECORD_HEADER = struct.Struct("<II")  # The length, and a CRC-32 of the length and the data.


def whole_rows(path: Path) -> Iterator[Any]:
    """Without those that are damaged or half written. A missing file has none."""
    for line in read_bytes(path, "").split(b"\n")[:-1] if path.is_file() else ():
        with contextlib.suppress(ValueError, RecursionError):
            yield json.loads(line)


def start(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def add(path: Path, row: Any) -> None:
    append(path, json.dumps(row).encode() + b"\n")


def append(path: Path, data: bytes) -> None:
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
