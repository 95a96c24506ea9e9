"""A background thread, and the watcher that restarts it when it dies.

Everything that the server knows, and the pace between adding episodes and learning from them.
"""

import collections
import concurrent.futures
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Iterable

import keras
import numpy as np

from tfrl.critic import types
from tfrl.critic.config import CriticConfig
from tfrl.critic.learner import CriticLearner
from tfrl.critic.types import BestActions, Episodes, Estimates, Schema, Status
from tfrl.errors import Error, explained
from tfrl.rl.replay import ReplayBuffer
from tfrl.rpc.codec import InvalidMessage
from tfrl.rpc.server import THREADS
from tfrl.settings import differences
from tfrl.training.checkpoints import Checkpoint, values
from tfrl_server.journal import Insert
from tfrl_server.storage import Storage
from tfrl_server.validation import check_schema, check_top_k, validate_episodes, validate_for_replay

_log = logging.getLogger(__name__)

MOST_DEATHS = 5  # In a row, with no work done in between.
_PAUSE_SECONDS = 0.2


def watch(work: Callable[[], bool], stop: threading.Event) -> BaseException | None:
    """Call `work` again and again in a thread of its own, until `stop` is set.

    `work` returns whether it got something done. If it raises, a new thread takes over. If it
    keeps raising, the last error is returned.
    """
    deaths = 0

    def loop() -> None:
        nonlocal deaths
        while not stop.is_set():
            if work():
                deaths = 0

    while True:
        with concurrent.futures.ThreadPoolExecutor(1, "learner") as thread:
            error = thread.submit(loop).exception()
        if error is None:
            return None
        deaths += 1
        if deaths == MOST_DEATHS:
            return error
        _log.warning("The learner died, and is restarted: %r", error)
        stop.wait(_PAUSE_SECONDS * deaths)


_REPLAY = "replay/"
_REMEMBERED_CLIENTS = 4096
_LONGEST_CLIENT_ID = 128
_MOST_WAITING = THREADS // 2  # Inserts. The other threads stay free for queries and health checks.
_ESTIMATES_AT_ONCE = 4  # More would only add their memory.
_STUCK_SECONDS = 120


class SchemaClash(Error):
    """The client's schema or aim is not the server's."""


class Behind(Error):
    """The learner owes too many updates; the same call may succeed later."""


class Stuck(Error):
    """As `Behind`, but no update has finished for a long time."""


class LearnerDown(Error):
    """The learner keeps dying, and is no longer restarted."""


class NotStored(Error):
    """An insert could not be written to disk, and so was not taken."""


@dataclasses.dataclass(frozen=True)
class _Opened:
    schema: Schema
    learner: CriticLearner


class Critic:
    """Thread-safe, given that only one thread at a time calls `learn` or `save`.

    Each added episode makes the learner owe a share of an update. It makes no update that it does
    not owe, so it cannot starve an actor; and `add` waits while it owes too many, so it cannot fall
    behind. With a `storage`, `add` returns only once the episodes are on disk.
    """

    def __init__(self, config: CriticConfig, seed: int, storage: Storage | None = None) -> None:
        self._storage = storage
        self._config = config
        self._seed = seed
        self._changed = threading.Condition()
        self._opened: _Opened | None = None
        self._replay = ReplayBuffer(config.dqn_replay_buffer_size, config.dqn_priority_exponent)
        self._sequences: dict[str, int] = {}  # The last insert of each client, oldest first.
        self._waiting: collections.deque[object] = collections.deque()
        self._estimating = threading.Semaphore(_ESTIMATES_AT_ONCE)
        self._moved_at = time.monotonic()  # When the learner last made an update, or owed none.
        self._failed_draws = 0
        self._updates = 0
        self._owed = 0.0
        self._loss = 0.0
        self._failure = ""
        self._is_frozen = False

    def open(self, schema: Schema) -> None:
        with self._changed:
            if self._opened is None:
                check_schema(schema, self._config)
                keras.utils.set_random_seed(self._seed)
                self._opened = _Opened(schema, CriticLearner(schema, self._config))
            elif clash := differences(vars(self._opened.schema), vars(schema)):
                raise SchemaClash(f"This critic's {clash}. Use a server with another run folder.")

    def estimate(self, episodes: Episodes) -> Estimates:
        opened = self._require_open()
        with self._estimating:
            return opened.learner.estimate(validate_episodes(episodes, opened.schema))

    def best_actions(self, episodes: Episodes, count: int) -> BestActions:
        opened = self._require_open()
        episodes = validate_episodes(episodes, opened.schema)
        check_top_k(count, episodes, opened.schema, self._config)
        with self._estimating:
            return opened.learner.best_actions(episodes.states, count)

    def freeze(self) -> None:
        """Only before the first call. It then learns nothing more."""
        self._owed, self._is_frozen = 0.0, True

    def add(self, episodes: Episodes, client: str, sequence: int, patience: float) -> None:
        if not 0 < len(client) <= _LONGEST_CLIENT_ID or sequence < 1:
            raise InvalidMessage(
                f"Give a client_id of 1 to {_LONGEST_CLIENT_ID} characters and a sequence."
            )
        if self._is_frozen:
            raise SchemaClash("This critic is frozen. Train against one without --frozen_from.")
        padded = validate_for_replay(episodes, self._require_open().schema)
        config = self._config

        def is_repeat() -> bool:
            return sequence <= self._sequences.get(client, 0)

        def can_answer() -> bool:
            has_room = self._waiting[0] is ticket and self._owed < config.dqn_max_lag + 1
            return has_room or is_repeat() or bool(self._failure)

        with self._changed:
            self._waiting.append(ticket := object())  # In order of arrival, so that none starves.
            try:
                seconds = patience * (len(self._waiting) <= _MOST_WAITING)
                if not self._changed.wait_for(can_answer, seconds):
                    is_stuck = time.monotonic() - self._moved_at > _STUCK_SECONDS
                    kind = Stuck if is_stuck else Behind
                    raise kind(f"The learner is {self._owed:.0f} updates behind.")
            finally:
                self._waiting.remove(ticket)
                self._changed.notify_all()
            if is_repeat():
                return
            if self._failure:
                raise LearnerDown(f"The learner keeps dying: {self._failure}")
            self._write_ahead(Insert(episodes, client, sequence))
            self._apply(Insert(padded, client, sequence))

    def learn(self, patience: float) -> dict[str, float] | None:
        """Make one update and return its figures, if one is owed within `patience` seconds."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._owed >= 1, patience):
                self._moved_at = time.monotonic()
                return None
            key = [self._seed, self._updates, self._replay.added, self._failed_draws]
            sample = self._replay.sample(self._config.dqn_batch_size, np.random.default_rng(key))
        self._failed_draws += 1  # If this batch kills the learner, the next one gets another.
        update = self._require_open().learner.update(Episodes(**sample.items), sample.weights)
        with self._changed:
            self._failed_draws, self._moved_at = 0, time.monotonic()
            self._replay.update_priorities(sample.ids, update.errors)
            self._updates += 1
            self._owed -= 1
            self._loss = update.metrics["loss"]
            self._changed.notify_all()
        return update.metrics

    def give_up(self, cause: str) -> None:
        with self._changed:
            self._failure = cause
            self._changed.notify_all()

    def status(self) -> Status:
        with self._changed:
            replay = self._replay
            return Status(self._updates, replay.added, len(replay), int(self._owed), self._loss)

    def save(self) -> None:
        """Write a checkpoint. Inserts wait only while the state is copied."""
        with self._changed:
            # Until the first update, the journal has all that the first checkpoint lacks. Writing
            # over that checkpoint would leave a moment without any.
            if not self._storage or (not self._updates and self._replay.added):
                return
            opened = self._require_open()
            arrays = values(opened.learner.variables)
            arrays |= {_REPLAY + name: array for name, array in self._replay.state().items()}
            note = {
                "settings": self._config.flat(),
                "schema": types.schema_as_text(opened.schema),
                "sequences": dict(self._sequences),
                "owed": self._owed,
                "loss": self._loss,
            }
            checkpoint = Checkpoint(self._updates, arrays, note | self._storage.mark())
        self._storage.save(checkpoint)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Only before the first call."""
        note, arrays = checkpoint.metadata, checkpoint.arrays
        self.open(types.schema_from_text(note["schema"]))
        self._require_open().learner.restore(checkpoint)
        self._replay.restore(
            {
                name.removeprefix(_REPLAY): a
                for name, a in arrays.items()
                if name.startswith(_REPLAY)
            }
        )
        self._sequences = note["sequences"]
        self._updates, self._owed, self._loss = checkpoint.step, note["owed"], note["loss"]

    def recover(self, inserts: Iterable[Insert]) -> None:
        """Repeat the inserts that followed the restored checkpoint, and owe their updates again."""
        schema = self._require_open().schema
        for episodes, client, sequence in inserts:
            if sequence > self._sequences.get(client, 0):
                self._apply(Insert(validate_for_replay(episodes, schema), client, sequence))

    def _write_ahead(self, insert: Insert) -> None:
        if not self._storage:
            return
        try:
            if not self._replay.added:
                self.save()  # The journal needs a checkpoint to start from. The learner is idle.
            self._storage.journal.append(insert)
        except OSError as error:
            raise NotStored(f"The server cannot store episodes. {explained(error)}") from error

    def _apply(self, insert: Insert) -> None:
        config = self._config
        self._replay.add(insert.episodes.present())
        held = min(len(insert.episodes.lengths), config.dqn_replay_buffer_size)
        self._owed += held * config.dqn_replay_ratio / config.dqn_batch_size
        self._sequences.pop(insert.client, None)
        self._sequences[insert.client] = insert.sequence
        if len(self._sequences) > _REMEMBERED_CLIENTS:
            del self._sequences[next(iter(self._sequences))]

    def _require_open(self) -> _Opened:
        if self._opened is None:
            raise SchemaClash("No schema is agreed. Call Open first.")
        return self._opened
