"""Everything that the server knows, and the pace between adding episodes and learning from them."""

import collections
import threading
import time
from collections.abc import Iterable

import keras
import numpy as np

from tfrl.critic import types
from tfrl.critic.config import CriticConfig
from tfrl.critic.learner import CriticLearner
from tfrl.critic.types import BestActions, Episodes, Estimates, Schema, Status
from tfrl.errors import Error, explained
from tfrl.rl.replay import ReplayBuffer
from tfrl.rpc.codec import InvalidMessage
from tfrl.rpc.config import Limits
from tfrl.settings import differences
from tfrl.training.checkpoints import Checkpoint, values
from tfrl_server.storage import Insert, Storage
from tfrl_server.validation import check_schema, check_top_k, validate_episodes, validate_for_replay

_REPLAY = "replay/"  # The start of its arrays' names in a checkpoint.
_MAX_CLIENTS = 4096  # Whose last insert is remembered.
_MAX_CLIENT_ID_LENGTH = 128
_MAX_WAITING_INSERTS = Limits().threads // 2  # The others stay free for queries and health checks.
_MAX_RUNNING_ESTIMATES = 4  # More would only add their memory.
_STUCK_SECONDS = 120


class WrongCritic(Error):
    """This critic cannot do what the client asks: it has another schema or none, or is frozen."""


class LearnerBehind(Error):
    """The learner owes too many updates. The same call may succeed later."""


class LearnerStuck(Error):
    """The learner owes too many updates, and has not finished one for a long time."""


class InsertFailed(Error):
    """An insert was not taken, because the learner keeps dying or the disk refused it."""


class CriticState:
    """The learner, its replay buffer, and the count of updates that it owes.

    Each added episode makes the learner owe a share of an update. It makes no update that it does
    not owe, so it cannot starve an actor; and `add` waits while it owes too many, so it cannot fall
    behind. With a `storage`, `add` returns only once the episodes are on disk.

    Its methods are thread-safe, given that only one thread at a time calls `learn` or `save`, and
    that `restore`, `recover` and `freeze` come before any client's call.
    """

    def __init__(self, config: CriticConfig, seed: int, storage: Storage | None = None) -> None:
        self._config, self._seed, self._storage = config, seed, storage
        self._changed = threading.Condition()
        self._learner: CriticLearner | None = None  # It needs a schema.
        self._replay = ReplayBuffer(config.dqn_replay_buffer_size, config.dqn_priority_exponent)
        self._sequences: dict[str, int] = {}  # The last insert of each client, oldest first.
        self._waiting: collections.deque[object] = collections.deque()
        self._estimating = threading.Semaphore(_MAX_RUNNING_ESTIMATES)
        self._progressed_at = time.monotonic()  # When the learner last updated, or owed nothing.
        self._failed_batches = 0
        self._updates = 0
        self._owed = 0.0
        self._loss = 0.0
        self._failure = ""
        self._is_frozen = False

    def open(self, schema: Schema) -> None:
        """Builds the networks for the first schema that is given, and refuses any other later."""
        with self._changed:
            if self._learner is None:
                check_schema(schema, self._config)
                keras.utils.set_random_seed(self._seed)
                self._learner = CriticLearner(schema, self._config)
            elif changes := differences(vars(self._learner.schema), vars(schema)):
                raise WrongCritic(f"This critic's {changes}. Use a server with another run folder.")

    def estimate(self, episodes: Episodes) -> Estimates:
        """Validates a query, and returns its Q-values."""
        learner = self._opened_learner()
        with self._estimating:
            return learner.estimate(validate_episodes(episodes, learner.schema))

    def best_actions(self, episodes: Episodes, count: int) -> BestActions:
        """Validates a query, and returns the `count` best of all actions in each of its states."""
        learner = self._opened_learner()
        episodes = validate_episodes(episodes, learner.schema)
        check_top_k(count, episodes, learner.schema, self._config)
        with self._estimating:
            return learner.best_actions(episodes.states, count)

    def add(self, episodes: Episodes, client_id: str, sequence: int, timeout: float) -> None:
        """Adds whole episodes to replay, unless this client has already sent that `sequence`.

        If the learner owes too many updates, it waits up to `timeout` seconds, and then raises.
        """
        if not 0 < len(client_id) <= _MAX_CLIENT_ID_LENGTH or sequence < 1:
            raise InvalidMessage(
                f"Give a client_id of 1 to {_MAX_CLIENT_ID_LENGTH} characters and a sequence."
            )
        if self._is_frozen:
            raise WrongCritic("This critic is frozen. Train against one without --frozen_from.")
        padded = validate_for_replay(episodes, self._opened_learner().schema)
        insert, ticket = Insert(episodes, client_id, sequence), object()

        def can_answer() -> bool:
            has_room = self._waiting[0] is ticket and self._owed < self._config.dqn_max_lag + 1
            return has_room or self._is_retry(insert) or bool(self._failure)

        with self._changed:
            self._waiting.append(ticket)  # Inserts go in order of arrival, so that none starves.
            try:
                may_wait = len(self._waiting) <= _MAX_WAITING_INSERTS
                if not self._changed.wait_for(can_answer, timeout if may_wait else 0):
                    is_stuck = time.monotonic() - self._progressed_at > _STUCK_SECONDS
                    kind = LearnerStuck if is_stuck else LearnerBehind
                    raise kind(f"The learner is {self._owed:.0f} updates behind.")
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()
            if self._is_retry(insert):
                return
            if self._failure:
                raise InsertFailed(f"The learner thread keeps crashing: {self._failure}")
            self._write_ahead(insert)
            self._add_to_replay(insert._replace(episodes=padded))

    def learn(self, timeout: float) -> dict[str, float] | None:
        """Makes one update and returns its metrics, if one is owed within `timeout` seconds."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._owed >= 1, timeout):
                self._progressed_at = time.monotonic()
                return None
            seed = [self._seed, self._updates, self._replay.added, self._failed_batches]
            batch = self._replay.sample(self._config.dqn_batch_size, np.random.default_rng(seed))
        self._failed_batches += 1  # If this batch kills the learner, the next try draws another.
        update = self._opened_learner().update(Episodes(**batch.items), batch.weights)
        with self._changed:
            self._failed_batches, self._progressed_at = 0, time.monotonic()
            self._replay.update_priorities(batch.ids, update.errors)
            self._updates += 1
            self._owed -= 1
            self._loss = update.metrics["loss"]
            self._changed.notify_all()
        return update.metrics

    def give_up(self, cause: str) -> None:
        """Refuses every insert from now on, with `cause` in the message."""
        with self._changed:
            self._failure = cause
            self._changed.notify_all()

    @property
    def schema(self) -> Schema | None:
        """The schema, once a client or a checkpoint has given it."""
        return self._learner.schema if self._learner else None

    def status(self) -> Status:
        """Returns the counts of updates and episodes, as of one moment."""
        with self._changed:
            replay = self._replay
            return Status(self._updates, replay.added, len(replay), int(self._owed), self._loss)

    def save(self) -> None:
        """Writes a checkpoint. Inserts wait only while the state is copied."""
        with self._changed:
            # Until the first update, the journal has all that the first checkpoint lacks. Writing
            # over that checkpoint would leave a moment without any.
            if not self._storage or (not self._updates and self._replay.added):
                return
            learner = self._opened_learner()
            arrays = values(learner.variables)
            arrays |= {_REPLAY + name: array for name, array in self._replay.state().items()}
            metadata = {
                "settings": self._config.flat(),
                "schema": types.schema_as_text(learner.schema),
                "sequences": dict(self._sequences),
                "owed": self._owed,
                "loss": self._loss,
            }
            checkpoint = Checkpoint(self._updates, arrays, metadata | self._storage.start_segment())
        self._storage.save(checkpoint)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Takes up a checkpoint that `save` wrote, with its schema."""
        metadata, arrays = checkpoint.metadata, checkpoint.arrays
        self.open(types.schema_from_text(metadata["schema"]))
        self._opened_learner().restore(checkpoint)
        names = [name for name in arrays if name.startswith(_REPLAY)]
        self._replay.restore({name.removeprefix(_REPLAY): arrays[name] for name in names})
        self._sequences = metadata["sequences"]
        self._updates, self._owed, self._loss = checkpoint.step, metadata["owed"], metadata["loss"]

    def recover(self, inserts: Iterable[Insert]) -> None:
        """Repeats the inserts that followed the restored checkpoint, and owes their updates."""
        for insert in inserts:
            if not self._is_retry(insert):
                padded = validate_for_replay(insert.episodes, self._opened_learner().schema)
                self._add_to_replay(insert._replace(episodes=padded))

    def freeze(self) -> None:
        """Cancels the updates that are owed, and refuses episodes from now on."""
        self._owed, self._is_frozen = 0.0, True

    def _is_retry(self, insert: Insert) -> bool:
        return insert.sequence <= self._sequences.get(insert.client_id, 0)

    def _write_ahead(self, insert: Insert) -> None:
        if not self._storage:
            return
        try:
            if not self._replay.added:
                self.save()  # The journal needs a checkpoint to start from. The learner is idle.
            self._storage.append(insert)
        except OSError as error:
            raise InsertFailed(f"The server cannot store episodes. {explained(error)}") from error

    def _add_to_replay(self, insert: Insert) -> None:
        config = self._config
        self._replay.add(insert.episodes.present())
        count = min(len(insert.episodes.lengths), config.dqn_replay_buffer_size)
        self._owed += count * config.dqn_replay_ratio / config.dqn_batch_size
        self._sequences.pop(insert.client_id, None)
        self._sequences[insert.client_id] = insert.sequence
        if len(self._sequences) > _MAX_CLIENTS:
            del self._sequences[next(iter(self._sequences))]

    def _opened_learner(self) -> CriticLearner:
        if self._learner is None:
            raise WrongCritic("No schema is agreed. Call Open first.")
        return self._learner
