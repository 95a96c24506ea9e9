"""A run's own critic server, for a job that was given no address."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tfrl.run.children import child, failure
from tfrl.run.folder import RunLocation, is_locked, wait_until_unlocked

_POLL_SECONDS = 0.05


def critic_folder(run: Path) -> Path:
    return run / "dqn"


def address_file(run: Path) -> Path:
    """Holds the address of the run's server while that is serving."""
    return critic_folder(run) / "address"


def running_server(run: Path, seconds: float) -> str:
    """Its address, if there is one. One that is starting or stopping gets `seconds` to do so."""
    folder, file = critic_folder(run), address_file(run)
    wait_until_unlocked(folder, seconds, file.exists)
    with contextlib.suppress(FileNotFoundError):
        return file.read_text().strip() if is_locked(folder) else ""
    return ""


@contextlib.contextmanager
def local_server(run: Path, flags: Mapping[str, Any]) -> Iterator[str]:
    """Start one on a free loopback port, and give its address once it serves."""
    file = address_file(run)
    file.unlink(missing_ok=True)
    with child("critic-server", {**RunLocation.of(run).flat(), **flags, "port": 0}) as process:
        while not file.exists():
            if (status := process.poll()) is not None:
                raise failure(status, "The critic server did not start")
            time.sleep(_POLL_SECONDS)
        yield file.read_text().strip()
