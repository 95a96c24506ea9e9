"""The critic in a run's own folder: its files, its lasting id, and finding or starting its server.

The id tells a critic apart from any other that comes to answer at its address.
"""

import contextlib
import hashlib
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from tfrl.critic.config import CriticAddress
from tfrl.errors import InputError
from tfrl.files.documents import Format
from tfrl.files.guards import is_locked, wait_until_unlocked
from tfrl.training.processes import Process, child, failure, kept_alive
from tfrl.training.run_dir import RunLocation, run_flags


class _Identity(msgspec.Struct):
    """A critic's id, and the path and inode that its folder had when the id was stored."""

    critic_id: str
    folder: str
    inode: int


_IDENTITY = Format("tfrl critic identity", 1, _Identity)
_ID_LENGTH = 16  # Hexadecimal digits.
_POLL_SECONDS = 0.05


def critic_folder(run: Path) -> Path:
    return run / "dqn"


def address_file(run: Path) -> Path:
    """Returns the file that holds the address of the run's server while that is serving."""
    return critic_folder(run) / "address"


def saved_checkpoints(run: Path) -> list[Path]:
    """Returns the index file of each checkpoint of the critic in the run's folder."""
    return sorted((critic_folder(run) / "train").glob("*.index"))


def own_critic_id(run: Path) -> str:
    """Returns the id of the critic in the run's folder, or "" if it has none. Nothing is written.

    A folder keeps its id when it is renamed, or restored to the same path. A copy elsewhere is
    another critic. Such a copy, like a critic that was saved before there were ids, gets an id
    that every process derives alike until a server stores it.
    """
    stored, checkpoints = _stored_identity(run), saved_checkpoints(run)
    if not stored and not checkpoints:
        return ""
    folder = critic_folder(run).resolve()
    location = {"folder": str(folder), "inode": folder.stat().st_ino}
    if stored and (stored.folder == location["folder"] or stored.inode == location["inode"]):
        return stored.critic_id
    digest = hashlib.sha256(ascii((msgspec.to_builtins(stored or {}), location)).encode())
    for index in checkpoints:
        digest.update(index.read_bytes())
    return digest.hexdigest()[:_ID_LENGTH]


def store_critic_id(run: Path) -> str:
    """Stores and returns the id of the run's critic. Only the server that owns the folder may."""
    critic_id = own_critic_id(run) or uuid.uuid4().hex[-_ID_LENGTH:]
    folder = critic_folder(run).resolve()
    identity = _Identity(critic_id, str(folder), folder.stat().st_ino)
    if identity != _stored_identity(run):
        _IDENTITY.write(critic_folder(run) / "identity.json", identity)
    return critic_id


def _stored_identity(run: Path) -> _Identity | None:
    file = critic_folder(run) / "identity.json"
    return _IDENTITY.read(file) if file.is_file() else None


def running_server(run: Path, seconds: float) -> str:
    """Returns the address of the server that is running on the run's folder, or "" if none is.

    A server that is starting or stopping gets up to `seconds` to do so.
    """
    folder, file = critic_folder(run), address_file(run)
    wait_until_unlocked(folder, seconds, file.exists)
    with contextlib.suppress(FileNotFoundError):
        return file.read_text().strip() if is_locked(folder) else ""
    return ""


def find_server(server: CriticAddress, run: Path) -> CriticAddress:
    """Returns `server` if it has an address, and otherwise gives it that of the run's server."""
    if address := server.critic_address or running_server(run, server.critic_wait_seconds):
        return server.with_address(address)
    raise InputError(
        f"No server is running on {run}. Start `tfrl critic-server {run_flags(run)}`, or give"
        " --critic_address."
    )


@contextlib.contextmanager
def local_server(run: Path, flags: Mapping[str, object]) -> Iterator[str]:
    """Runs `tfrl critic-server` with these flags on a free loopback port, and gives its address.

    The process is started again if it is killed, and is stopped when the block ends.
    """
    file, port = address_file(run), "0"
    file.unlink(missing_ok=True)

    def start() -> contextlib.AbstractContextManager[Process]:
        return child("critic-server", {**RunLocation.of(run).flat(), **flags, "port": port})

    with kept_alive("The critic server", start) as exit_status:
        while not file.exists():
            if exit_status.done():
                raise failure(exit_status.result(), "The critic server did not start")
            time.sleep(_POLL_SECONDS)
        address = file.read_text().strip()
        port = address.rpartition(":")[2]  # After a death, it must be where its clients expect it.
        yield address
