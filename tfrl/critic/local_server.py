"""A run's critic: its files and id, its local server, and clients that accept no other critic.

The id tells a critic apart from any other that comes to answer at its address. A run is paired with
the critic in its own folder once that has saved anything. A run that adds episodes to another
folder's critic records that in `critic.json`, which then takes precedence. Only `--critic_id`
changes a pairing. A trainer uses `PairedClient`, and a job that only needs Q-values uses
`ReadOnlyCritic`.
"""

import contextlib
import hashlib
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import msgspec

from tfrl.critic import types
from tfrl.critic.client import CriticClient
from tfrl.critic.config import OWN_CRITIC, CriticAddress
from tfrl.critic.types import Episodes, Estimates, Schema, Status
from tfrl.errors import Error, InputError
from tfrl.files.documents import Format
from tfrl.files.guards import is_locked, wait_until_unlocked
from tfrl.rpc.config import Credentials
from tfrl.settings import differences
from tfrl.training.checkpoints import CheckpointManager
from tfrl.training.processes import Process, child, failure, kept_alive
from tfrl.training.run_dir import RunLocation, run_flags

_IDENTITY_FILE = "identity.json"  # In the critic's folder.
_PAIRING_FILE = "critic.json"  # In the run's folder.
_FOUND_WAIT_SECONDS = 1  # For a server that was found by its address file, and may be stopping.
_POLL_SECONDS = 0.05
_ID_LENGTH = 16  # Hexadecimal digits.


class _Identity(msgspec.Struct):
    """A critic's id, and the path and inode that its folder had when the id was stored."""

    critic_id: str
    folder: str
    inode: int


_IDENTITY = Format("tfrl critic identity", 1, _Identity)


def critic_folder(run: Path) -> Path:
    """Returns the folder in which a run's own critic keeps everything."""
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
        _IDENTITY.write(critic_folder(run) / _IDENTITY_FILE, identity)
    return critic_id


def _stored_identity(run: Path) -> _Identity | None:
    file = critic_folder(run) / _IDENTITY_FILE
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
        return replace(server, critic_address=address)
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


class NoCritic(InputError):
    """The run's folder does not hold its critic, or holds one that has learned nothing."""


class RemoteCritic(msgspec.Struct):
    """A critic outside the run's folder, and the address at which the run last trained it."""

    critic_id: str
    address: str


_PAIRING = Format("tfrl critic pairing", 1, RemoteCritic)


def remote_critic(run: Path) -> RemoteCritic | None:
    """Returns the critic of another folder that the run is paired with, if it is."""
    return _PAIRING.read(run / _PAIRING_FILE) if (run / _PAIRING_FILE).is_file() else None


def _check_uses_own_critic(run: Path, server: CriticAddress) -> None:
    """Refuses to fall back on the run's own folder when the run's critic is somewhere else."""
    if server.critic_id in (OWN_CRITIC, own_critic_id(run) or OWN_CRITIC):
        return
    if server.critic_id:
        raise InputError(f"Critic {server.critic_id} is not in {run}. Give its --critic_address.")
    if remote := remote_critic(run):
        raise NoCritic(
            f"{run} was trained with critic {remote.critic_id}, which is not in its folder. Give"
            f" that critic's address (it was --critic_address={remote.address}), or add"
            f" --critic_id={OWN_CRITIC} to switch to one in the run's folder."
        )


def check_own_critic(run: Path, server: CriticAddress, schema: Schema) -> None:
    """Refuses a trainer that the critic in the run's folder does not suit.

    Call it before starting a server, which would store the trainer's settings.
    """
    _check_uses_own_critic(run, server)
    folder = critic_folder(run)
    if checkpoint := CheckpointManager(folder / "train").latest(only=()):
        stored = types.schema_from_text(checkpoint.metadata["schema"])
        if changes := differences(vars(stored), vars(schema)):
            raise InputError(
                f"The critic in {folder} differs: its {changes}. Leave out the flags that change"
                f" that, or start a new run with --init_from={run} and another --exp_name."
            )


def _expected_id(run: Path, server: CriticAddress) -> str:
    """Returns the id of the critic that a job on this run must use, or "" if any will do."""
    if server.critic_id == OWN_CRITIC:
        if not (own := own_critic_id(run)):
            raise InputError(f"--critic_id={OWN_CRITIC} is given, but {run} holds no critic.")
        return own
    if server.critic_id:
        return server.critic_id
    if remote := remote_critic(run):
        return remote.critic_id
    is_own_address = False
    with contextlib.suppress(FileNotFoundError):
        is_own_address = address_file(run).read_text().strip() == server.critic_address
    return own_critic_id(run) if is_own_address or saved_checkpoints(run) else ""


class PairedClient(CriticClient):
    """A client that accepts only the run's critic, or any critic if the run has none yet.

    It pairs the run with its critic at the first insert, so a refused trainer records nothing.
    """

    def __init__(
        self, run: Path, server: CriticAddress, schema: Schema, stop: threading.Event | None = None
    ) -> None:
        super().__init__(
            server.critic_address,
            schema,
            server.critic_wait_seconds,
            stop,
            critic_id=_expected_id(run, server),
            **server.credentials.flat(),
        )
        self._run, self._is_paired = run, False

    def add(self, episodes: Episodes) -> Status:
        status = super().add(episodes)
        if not self._is_paired:
            file = self._run / _PAIRING_FILE
            if self.critic_id == own_critic_id(self._run):
                file.unlink(missing_ok=True)
            elif self.critic_id:
                _PAIRING.write(file, RemoteCritic(self.critic_id, self._address))
            self._is_paired = True
        return status

    def _remedy(self, found: str) -> str:
        remedy = "Give the --critic_address of the run's critic"
        if self.critic_id == own_critic_id(self._run):
            remedy += f", which `tfrl critic-server {run_flags(self._run)} --port=0` serves"
        if not found:
            return f"{remedy}."
        return f"{remedy}, or add --critic_id={found} to switch to this one."


class ReadOnlyCritic:
    """Gives the Q-values of a run's critic to a job that does not train it.

    It asks the server at the given address, else the one that is running on the run's folder, else
    a frozen one that it starts. A frozen server leaves the run's folder alone, so a trainer can
    start at any time.
    """

    def __init__(self, run: Path, schema: Schema, server: CriticAddress) -> None:
        self._run, self._schema, self._server = run, schema, server
        self._command = f"`tfrl train {run_flags(run)} --ac_training` with a higher --max_iter"
        self._stack = contextlib.ExitStack()
        self._client: CriticClient | None = None
        self._frozen: list[Path] = []  # The run's checkpoints, as of a frozen server's start.

    def estimate(self, episodes: Episodes) -> Estimates:
        """Returns the episodes' Q-values, or raises `NoCritic` if no trained critic is at hand."""
        try:
            return self._connected().estimate(episodes)
        except Error as error:
            # Only the run's own server is expected to go away: it stops with its trainer.
            if isinstance(error, InputError) or self._server.critic_address or self._frozen:
                raise
        self.close()
        wait_until_unlocked(critic_folder(self._run), self._server.critic_wait_seconds)
        return self._connected().estimate(episodes)

    def add(self, episodes: Episodes) -> None:
        """Drops the episodes, so that validation data never trains the critic."""

    def refresh(self) -> None:
        """Makes later answers come from the critic as it is now, if training has changed it."""
        has_changed = self._frozen != saved_checkpoints(self._run)
        if has_changed or is_locked(critic_folder(self._run)):
            self.close()

    def close(self) -> None:
        """Disconnects, and stops the frozen server if there is one."""
        self._stack.close()
        self._client, self._frozen = None, []

    def _connected(self) -> CriticClient:
        if self._client is None:
            client = PairedClient(self._run, self._choose_server(), self._schema)
            self._stack.callback(client.close)
            if not client.status().updates:
                raise NoCritic(f"The critic has learned nothing yet. Run {self._command}.")
            self._client = client
        return self._client

    def _choose_server(self) -> CriticAddress:
        run, server, command = self._run, self._server, self._command
        if server.critic_address:
            return server
        _check_uses_own_critic(run, server)
        if address := running_server(run, server.critic_wait_seconds):
            return replace(server, critic_address=address, critic_wait_seconds=_FOUND_WAIT_SECONDS)
        self._frozen = saved_checkpoints(run)
        if not self._frozen:
            raise NoCritic(f"{run} has no critic. Run {command}, or give --critic_address.")
        scratch = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        address = self._stack.enter_context(local_server(scratch, {"frozen_from": run}))
        return replace(server, critic_address=address, credentials=Credentials())
