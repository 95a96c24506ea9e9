"""Which critic a run is trained with, and connections that accept no other.

A run is paired with the critic in its own folder once that has saved anything. A run that adds
episodes to another folder's critic records that in `critic.json`, which then takes precedence.
Only `--critic_id` changes a pairing.

Q-values from a run's critic for a job that does not train it.
"""

import contextlib
import dataclasses
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

from tfrl.critic import types
from tfrl.critic.client import CriticClient
from tfrl.critic.config import OWN_CRITIC, CriticAddress
from tfrl.critic.local_server import (
    address_file,
    critic_folder,
    local_server,
    own_critic_id,
    running_server,
    saved_checkpoints,
)
from tfrl.critic.types import Episodes, Estimates, Schema, Status
from tfrl.errors import Error, InputError
from tfrl.files.documents import DictFormat
from tfrl.files.guards import is_locked, wait_until_unlocked
from tfrl.rpc.config import Credentials
from tfrl.settings import differences
from tfrl.training.checkpoints import CheckpointManager
from tfrl.training.run_dir import run_flags

_FORMAT = DictFormat("tfrl critic pairing", 1, {"critic_id": str, "address": str})
_FILE = "critic.json"


class NoCritic(InputError):
    """The run's folder does not hold its critic, or holds one that has learnt nothing."""


class RemoteCritic(NamedTuple):
    """A critic outside the run's folder, and the address at which the run last trained it."""

    critic_id: str
    address: str


def remote_critic(run: Path) -> RemoteCritic | None:
    if not (run / _FILE).is_file():
        return None
    stored = _FORMAT.read(run / _FILE)
    return RemoteCritic(stored["critic_id"], stored["address"])


def connect(
    run: Path, server: CriticAddress, schema: Schema, stop: threading.Event | None = None
) -> CriticClient:
    """Return a client that accepts only the run's critic, or any if the run has none yet."""
    return _RunClient(run, server, schema, stop)


def check_uses_own_critic(run: Path, server: CriticAddress) -> None:
    """Refuse to fall back on the run's own folder when the run's critic is somewhere else."""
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
    """Refuse a trainer before it starts a server, which would store the trainer's settings."""
    check_uses_own_critic(run, server)
    folder = critic_folder(run)
    if checkpoint := CheckpointManager(folder / "train").latest(only=()):
        stored = types.schema_from_text(checkpoint.metadata["schema"])
        if clash := differences(vars(stored), vars(schema)):
            raise InputError(
                f"The critic in {folder} differs: its {clash}. Leave out the flags that change"
                f" that, or start a new run with --init_from={run} and another --exp_name."
            )


def _expected_id(run: Path, server: CriticAddress) -> str:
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


class _RunClient(CriticClient):
    """Pairs the run with its critic at the first insert, so a refused trainer records nothing."""

    def __init__(
        self, run: Path, server: CriticAddress, schema: Schema, stop: threading.Event | None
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
            if self.critic_id == own_critic_id(self._run):
                (self._run / _FILE).unlink(missing_ok=True)
            elif self.critic_id:
                remote = RemoteCritic(self.critic_id, self._address)
                _FORMAT.write(self._run / _FILE, remote._asdict())
            self._is_paired = True
        return status

    def _remedy(self, found: str) -> str:
        remedy = "Give the --critic_address of the run's critic"
        if self.critic_id == own_critic_id(self._run):
            remedy += f", which `tfrl critic-server {run_flags(self._run)} --port=0` serves"
        if not found:
            return f"{remedy}."
        return f"{remedy}, or add --critic_id={found} to switch to this one."


__all__ = ["NoCritic", "ReadOnlyCritic"]

_PATIENCE_SECONDS = 1  # For a server that was found by its file, and may be stopping.


class ReadOnlyCritic:
    """Asks the given server, else the run's own, else a frozen one that it starts.

    A frozen server leaves the run's folder alone, so a trainer can start at any time.
    """

    def __init__(self, run: Path, schema: Schema, server: CriticAddress) -> None:
        self._run, self._schema, self._server = run, schema, server
        self._open = contextlib.ExitStack()
        self._client: CriticClient | None = None
        self._frozen_at: list[Path] = []

    def estimate(self, episodes: Episodes) -> Estimates:
        try:
            return self._connected().estimate(episodes)
        except Error as error:
            if isinstance(error, InputError) or self._server.critic_address or self._frozen_at:
                raise
        self.close()
        wait_until_unlocked(critic_folder(self._run), self._server.critic_wait_seconds)
        return self._connected().estimate(episodes)

    def add(self, episodes: Episodes) -> None:
        """Drops the episodes, so that validation data never trains the critic."""

    def refresh(self) -> None:
        """Later answers come from the critic as it is now."""
        if self._frozen_at != saved_checkpoints(self._run) or is_locked(critic_folder(self._run)):
            self.close()

    def close(self) -> None:
        self._open.close()
        self._client, self._frozen_at = None, []

    def _connected(self) -> CriticClient:
        if self._client is None:
            server, patience = self._server, self._server.critic_wait_seconds
            if not server.critic_address:
                check_uses_own_critic(self._run, server)
                if address := running_server(self._run, patience):
                    server = dataclasses.replace(
                        server, critic_address=address, critic_wait_seconds=_PATIENCE_SECONDS
                    )
                else:
                    server = dataclasses.replace(
                        server, critic_address=self._freeze(), credentials=Credentials()
                    )
            client = connect(self._run, server, self._schema)
            self._open.callback(client.close)
            if not client.status().updates:
                raise NoCritic(f"The critic has learnt nothing yet. Run {self._training_command}.")
            self._client = client
        return self._client

    def _freeze(self) -> str:
        if not (saved := saved_checkpoints(self._run)):
            raise NoCritic(
                f"{self._run} has no critic. Run {self._training_command}, or give"
                " --critic_address."
            )
        self._frozen_at, scratch = saved, self._open.enter_context(tempfile.TemporaryDirectory())
        return self._open.enter_context(local_server(Path(scratch), {"frozen_from": self._run}))

    @property
    def _training_command(self) -> str:
        return f"`tfrl train {run_flags(self._run)} --ac_training` with a higher --max_iter"
