"""Writes that a reader sees whole or not at all, also after a power cut.

Files that grow at their end, and that a crash or a full disk may cut short.

They hold either JSON Lines, or binary records that each have a length and a checksum.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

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
