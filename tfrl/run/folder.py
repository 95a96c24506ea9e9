"""Where a run lives, and the locks that give each of its jobs one owner."""

import contextlib
import dataclasses
import fcntl
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tfrl.errors import InputError
from tfrl.settings import Settings, setting

_ATTEMPTS, _PAUSE_SECONDS = 10, 0.05  # `is_locked` holds a lock for an instant.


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


@contextlib.contextmanager
def locked(folder: Path, owner: str) -> Iterator[None]:
    """Own `folder`. The system releases the lock if the process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file:
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(_PAUSE_SECONDS)
        else:
            raise InputError(f"Another {owner} is using {folder}. Stop it, or change --exp_name.")
        yield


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
