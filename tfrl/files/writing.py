"""Atomic writes: a reader sees a file or a folder whole or not at all, even after a power cut.

The content is written under a scratch name in the same folder, synced to disk, and then renamed.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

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
