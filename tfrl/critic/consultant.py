"""Q-values from a run's critic for a job that does not train it."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path

from tfrl.critic.client import CriticClient
from tfrl.critic.config import CriticAddress
from tfrl.critic.episodes import Episodes, Estimates, Schema
from tfrl.critic.local import critic_folder, local_server, running_server, saved_checkpoints
from tfrl.critic.pairing import NoCritic, check_uses_own_critic, connect
from tfrl.errors import Error, InputError
from tfrl.rpc.config import Credentials
from tfrl.run.folder import is_locked, run_flags, wait_until_unlocked

__all__ = ["Consultant", "NoCritic"]

_PATIENCE_SECONDS = 1  # For a server that was found by its file, and may be stopping.


class Consultant:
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

    def catch_up(self) -> None:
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
