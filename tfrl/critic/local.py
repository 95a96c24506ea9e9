"""A critic server as a child process, for a trainer that was given no address."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from tfrl.critic.config import CriticConfig
from tfrl.errors import InputError
from tfrl.run.children import child, failure
from tfrl.run.folder import RunLocation, is_locked

_POLL_SECONDS = 0.05


def critic_folder(run: Path) -> Path:
    return run / "dqn"


def address_file(run: Path) -> Path:
    """Holds the address of the run's server while that is serving."""
    return critic_folder(run) / "address"


@contextlib.contextmanager
def local_server(run: Path, config: CriticConfig, seed: int) -> Iterator[str]:
    """Start one on a free loopback port, and give its address once it serves."""
    file = address_file(run)
    if is_locked(critic_folder(run)):
        raise InputError(
            f"A critic server is already using {critic_folder(run)}. Stop it, or give its address"
            f" (see {file}) as --critic_address."
        )
    file.unlink(missing_ok=True)
    flags = {**RunLocation.of(run).flat(), **config.flat(), "port": 0, "seed": seed}
    with child("critic-server", flags) as process:
        while not file.exists():
            if (status := process.poll()) is not None:
                raise failure(status, "The critic server did not start")
            time.sleep(_POLL_SECONDS)
        yield file.read_text().strip()
