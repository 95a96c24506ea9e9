"""A run's own critic server, for a job that was given no address."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tfrl.critic.config import CriticAddress
from tfrl.errors import InputError
from tfrl.run.children import Process, child, failure, kept_alive
from tfrl.run.folder import RunLocation, is_locked, run_flags, wait_until_unlocked

_POLL_SECONDS = 0.05


def critic_folder(run: Path) -> Path:
    return run / "dqn"


def address_file(run: Path) -> Path:
    """Holds the address of the run's server while that is serving."""
    return critic_folder(run) / "address"


def saved_checkpoints(run: Path) -> list[Path]:
    """Return the index file of each checkpoint of the critic in the run's folder."""
    return sorted((critic_folder(run) / "train").glob("*.index"))


def running_server(run: Path, seconds: float) -> str:
    """Its address, if there is one. One that is starting or stopping gets `seconds` to do so."""
    folder, file = critic_folder(run), address_file(run)
    wait_until_unlocked(folder, seconds, file.exists)
    with contextlib.suppress(FileNotFoundError):
        return file.read_text().strip() if is_locked(folder) else ""
    return ""


def located(server: CriticAddress, run: Path) -> CriticAddress:
    """The given one, else the one that is running on the run's folder."""
    if address := server.critic_address or running_server(run, server.critic_wait_seconds):
        return server.at(address)
    raise InputError(
        f"No server is running on {run}. Start `tfrl critic-server {run_flags(run)}`, or give"
        " --critic_address."
    )


@contextlib.contextmanager
def local_server(run: Path, flags: Mapping[str, Any]) -> Iterator[str]:
    """Start one on a free loopback port, and give its address once it serves."""
    file, address = address_file(run), ":0"
    file.unlink(missing_ok=True)

    def start() -> contextlib.AbstractContextManager[Process]:
        port = address.rpartition(":")[2]  # After a death, where its clients expect it.
        return child("critic-server", {**RunLocation.of(run).flat(), **flags, "port": port})

    with kept_alive("The critic server", start) as status:
        while not file.exists():
            if status.done():
                raise failure(status.result(), "The critic server did not start")
            time.sleep(_POLL_SECONDS)
        address = file.read_text().strip()
        yield address
