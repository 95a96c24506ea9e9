"""A critic's lasting identity, which tells it apart from any other that answers at its address.

A run's own critic server, for a job that was given no address.
"""

import contextlib
import hashlib
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tfrl.critic.config import CriticAddress
from tfrl.errors import InputError
from tfrl.files.documents import DictFormat
from tfrl.files.guards import is_locked, wait_until_unlocked
from tfrl.training.processes import Process, child, failure, kept_alive
from tfrl.training.run_dir import RunLocation, run_flags

_FORMAT = DictFormat("tfrl critic identity", 1, {"critic_id": str, "folder": str, "inode": int})
_ID_LENGTH = 16  # Hexadecimal digits.


def own_critic_id(run: Path) -> str:
    """Return the id of the critic in the run's folder, or "" if it has none. Nothing is written.

    A folder keeps its id when it is renamed, or restored to the same path. A copy elsewhere is
    another critic. Such a copy, like a critic that was saved before there were ids, gets an id
    that every process derives alike until a server stores it.
    """
    stored, place = _stored(run), _place(run)
    if stored and any(stored[key] == value for key, value in place.items()):
        return str(stored["critic_id"])
    checkpoints = saved_checkpoints(run)
    if not stored and not checkpoints:
        return ""
    digest = hashlib.sha256(ascii((stored, place)).encode())
    for index in checkpoints:
        digest.update(index.read_bytes())
    return digest.hexdigest()[:_ID_LENGTH]


def establish_id(run: Path) -> str:
    """Store and return the id of the run's critic. Only the server that owns the folder may."""
    critic_id = own_critic_id(run) or uuid.uuid4().hex[-_ID_LENGTH:]
    if (content := {"critic_id": critic_id, **_place(run)}) != _stored(run):
        _FORMAT.write(_file(run), content)
    return critic_id


def _file(run: Path) -> Path:
    return critic_folder(run) / "identity.json"


def _stored(run: Path) -> dict[str, Any]:
    return _FORMAT.read(_file(run)) if _file(run).is_file() else {}


def _place(run: Path) -> dict[str, Any]:
    folder = critic_folder(run)
    return {"folder": str(folder.resolve()), "inode": folder.is_dir() and folder.stat().st_ino}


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


def find_server(server: CriticAddress, run: Path) -> CriticAddress:
    """The given one, else the one that is running on the run's folder."""
    if address := server.critic_address or running_server(run, server.critic_wait_seconds):
        return server.with_address(address)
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
