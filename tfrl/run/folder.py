"""Where a run lives, what may be written there, and the locks that give each job one owner."""

import contextlib
import dataclasses
import fcntl
import json
import os
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tfrl.errors import InputError
from tfrl.files.atomic import remove_leftovers
from tfrl.settings import Settings, setting

_ATTEMPTS, _PAUSE_SECONDS = 10, 0.05  # `is_locked` holds a lock for an instant.
_DEPTH = 2  # Of the deepest folder that is written in.


@dataclasses.dataclass(frozen=True)
class RunLocation(Settings):
    log_root: str = setting("runs", "The folder that holds runs.")
    exp_name: str = setting("default", "This run's folder within it.")

    @property
    def path(self) -> Path:
        return Path(self.log_root, self.exp_name)

    @staticmethod
    def of(path: Path) -> "RunLocation":
        return RunLocation(str(path.parent), path.name)


def run_flags(folder: Path) -> str:
    """Return the flags that name this run, for a command that a message suggests."""
    return shlex.join(f"--{name}={value}" for name, value in RunLocation.of(folder).flat().items())


def check_kind(folder: Path, kind: str) -> None:
    """Refuse a folder whose `settings.json` is not of the format named `kind`."""
    try:
        settings = json.loads((folder / "settings.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        return  # A damaged file is reported by whatever reads it.
    found = settings.get("format") if isinstance(settings, dict) else None
    if found != kind:
        holds = f"a {found}" if found else "another program's settings.json"
        raise InputError(f"{folder} holds {holds}, not a {kind}. Change --exp_name.")


def refuse_unused_changes(
    folder: Path, stored: Mapping[str, Any], asked: Mapping[str, Any], remedy: str
) -> None:
    """Refuse flags that differ from a finished run's, since no training step would use them.

    Only names in both mappings are compared. `remedy` says how to train further, as in
    "Raise --max_iter".
    """
    changes = [
        f"--{name}={stored[name]}, not {value}"
        for name, value in asked.items()
        if name in stored and stored[name] != value
    ]
    if changes:
        raise InputError(
            f"The run {folder} is finished, and was trained with {'; '.join(changes)}. {remedy} to"
            " go on with the change, or change --exp_name to start a new run."
        )


def check_output(output: Path, protected: Iterable[Path], flag: str = "--output") -> None:
    """Refuse an output that is standard input, a protected file, or inside a protected folder."""
    remedy = f"Writing there would destroy it. Change {flag}."
    with contextlib.suppress(OSError):  # There may be no such file, or no standard input.
        if output.is_file() and os.path.samestat(output.stat(), os.fstat(0)):
            raise InputError(f"{flag}={output} is also the standard input. {remedy}")
    for path in protected:
        if path.is_dir() and output.resolve().is_relative_to(path.resolve()):
            raise InputError(f"{flag}={output} is inside {path}, which is in use. Change {flag}.")
        if path.is_file() and output.is_file() and output.samefile(path):
            raise InputError(f"{flag}={output} is the file {path}, which is in use. {remedy}")


def check_links(folder: Path) -> None:
    """Before writing in a folder that may be someone else's. A linked file is only replaced."""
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
    """Own `folder`. The system releases the lock if the process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    if (path := folder / ".lock").is_symlink():
        path.unlink()
    with path.open("a") as file:
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(_PAUSE_SECONDS)
        else:
            raise _taken(folder, owner, flag)
        remove_leftovers(folder)
        yield


def check_free(folder: Path, owner: str) -> None:
    """Before a slow start that reads what an owner would be changing."""
    wait_until_unlocked(folder, _ATTEMPTS * _PAUSE_SECONDS)
    if is_locked(folder):
        raise _taken(folder, owner, "--exp_name")


def _taken(folder: Path, owner: str, flag: str) -> InputError:
    return InputError(f"Another {owner} is using {folder}. Stop it, or change {flag}.")


def is_locked(folder: Path) -> bool:
    try:
        with (folder / ".lock").open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def wait_until_unlocked(folder: Path, seconds: float, unless: Callable[[], bool] = bool) -> None:
    """For at most `seconds`, and only while `unless` is false."""
    deadline = time.monotonic() + seconds
    while is_locked(folder) and not unless() and time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)
