"""Guards against writing where it would do harm: over an input, through a link, or in a folder
that another process is using."""

import contextlib
import glob
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock

from tfrl.errors import InputError
from tfrl.files.writing import remove_leftovers

# `is_locked` holds the lock for an instant, so every attempt to take it waits a little.
_LOCK_SECONDS, _PROBE_SECONDS, _POLL_SECONDS = 0.5, 0.1, 0.02
_DEPTH = 2  # The depth of the deepest folder that a run writes in.


def check_output(output: Path, protected: Iterable[Path], flag: str = "--output") -> None:
    """Refuses an output that is standard input, a protected file, or inside a protected folder."""
    remedy = f"Writing there would destroy it. Change {flag}."
    with contextlib.suppress(OSError):  # There may be no such file, or no standard input.
        if output.is_file() and os.path.samestat(output.stat(), os.fstat(0)):
            raise InputError(f"{flag}={output} is also the standard input. {remedy}")
    for path in protected:
        if path.is_dir() and output.resolve().is_relative_to(path.resolve()):
            raise InputError(
                f"{flag}={output} is inside {path}, which this command or its run needs. Change"
                f" {flag}."
            )
        if path.is_file() and output.is_file() and output.samefile(path):
            raise InputError(
                f"{flag}={output} is the file {path}, which this command or its run needs. {remedy}"
            )


def namesakes(stored: str, output: Path) -> list[Path]:
    """Returns those of `output` and the two folders above it that are named like a run's data.

    A stored glob is compared from its last plain name on, as in `data/*.csv`.
    """
    parts = Path(stored).parts
    plain = [n for n, part in enumerate(parts) if glob.escape(part) == part]
    pattern = "/".join(parts[max([*plain, 1]) :])
    places = [output.resolve(), *output.resolve().parents[:2]]
    return [path for path in places if pattern and (path.name == parts[-1] or path.match(pattern))]


def may_be_moved_data(output: Path, stored: str) -> InputError:
    """Returns the error for an existing output that may be a run's data in a new place."""
    return InputError(
        f"--output={output} may hold the run's data, which was at {stored}. Writing there would"
        " destroy it. Change --output, or delete that file first if you do not need it."
    )


def check_links(folder: Path) -> None:
    """Refuses a folder with a link to a folder outside it. A linked file is only ever replaced."""
    home = folder.resolve()
    for parent, names, _ in os.walk(folder):
        if len(Path(parent).relative_to(folder).parts) >= _DEPTH:
            names.clear()
        for path in (Path(parent, name) for name in names):
            if path.is_symlink() and not path.resolve().is_relative_to(home):
                raise InputError(
                    f"{path} is a link to {path.resolve()}, and nothing is written outside"
                    f" {folder}. Replace it with a copy, or link the whole folder instead."
                )


@contextlib.contextmanager
def locked(folder: Path, owner: str, flag: str = "--exp_name") -> Iterator[None]:
    """Owns `folder` while the block runs. The system releases the lock if the process dies.

    `owner` names the kind of process, and `flag` the folder's flag, for the error message.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if (path := folder / ".lock").is_symlink():
        path.unlink()
    try:
        held = filelock.FileLock(path).acquire(_LOCK_SECONDS, _POLL_SECONDS)
    except filelock.Timeout:
        raise _taken(folder, owner, flag) from None
    with held:
        remove_leftovers(folder)
        yield


def is_locked(folder: Path, seconds: float = _PROBE_SECONDS) -> bool:
    """Tells whether a process owns `folder`, and goes on owning it for `seconds`."""
    path = folder / ".lock"
    if path.is_symlink() or not os.access(path, os.W_OK):
        return False
    try:
        with filelock.FileLock(path).acquire(seconds, _POLL_SECONDS):
            return False
    except filelock.Timeout:
        return True


def check_free(folder: Path, owner: str) -> None:
    """Refuses a folder that is locked, before a slow start reads what its owner is changing."""
    if is_locked(folder, _LOCK_SECONDS):
        raise _taken(folder, owner, "--exp_name")


def wait_until_unlocked(folder: Path, seconds: float, unless: Callable[[], bool] = bool) -> None:
    """Waits for at most `seconds`, and only while `unless` returns False."""
    deadline = time.monotonic() + seconds
    while not unless() and is_locked(folder) and time.monotonic() < deadline:
        pass  # `is_locked` waits.


def _taken(folder: Path, owner: str, flag: str) -> InputError:
    return InputError(f"Another {owner} is using {folder}. Stop it, or change {flag}.")
