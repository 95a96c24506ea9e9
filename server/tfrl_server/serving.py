"""The critic server: it restores a critic, serves and trains it until it is stopped, and saves it.

gRPC's threads answer calls through `CriticService`, while one more thread makes the updates. They
meet in a `CriticState`.
"""

import concurrent.futures
import contextlib
import functools
import logging
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grpc

from tfrl.critic import types
from tfrl.critic.config import CriticConfig, ServerConfig
from tfrl.critic.local_server import address_file, critic_folder, own_critic_id, store_critic_id
from tfrl.errors import Error, InputError, explained
from tfrl.files.documents import Damaged, Format
from tfrl.files.guards import check_free, check_links, locked
from tfrl.files.writing import write_text
from tfrl.protos.critic.v1 import critic_pb2 as pb
from tfrl.protos.critic.v1.critic_pb2_grpc import CriticServicer, add_CriticServicer_to_server
from tfrl.rpc.codec import InvalidMessage
from tfrl.rpc.config import BUSY
from tfrl.rpc.methods import MAX_DETAILS_LENGTH
from tfrl.rpc.server import Server
from tfrl.settings import differences
from tfrl.training.checkpoints import CheckpointManager
from tfrl.training.metrics import MetricsWriter, SaveSchedule
from tfrl_server.state import CriticState, InsertFailed, LearnerBehind, LearnerStuck, WrongCritic
from tfrl_server.storage import Storage

_log = logging.getLogger(__name__)
Code = grpc.StatusCode

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Critic"].full_name
MAX_DEATHS = 5  # Of the learner's thread in a row, with no update in between.
_SETTINGS = Format("tfrl critic settings", 1, dict[str, Any])
_LOG_UPDATES = 20  # Between two rows of metrics.
_PAUSE_SECONDS = 0.2  # Of an idle learner between looks at `stop`, and of a dead one per death.
_FIRST_SAVE_SECONDS = 0.5  # A young critic learns fast, so its updates are saved sooner.
_INSERT_TIMEOUT_SECONDS = 2.0  # How long an insert may hold one of gRPC's threads.
METRICS = {  # Each Prometheus metric's field of `Status`, and its description.
    "tfrl_critic_updates_total": ("updates", "Updates of the critic."),
    "tfrl_critic_episodes_total": ("episodes", "Episodes that were ever added."),
    "tfrl_critic_replay_size": ("replay_size", "Episodes that replay holds."),
    "tfrl_critic_lag": ("lag", "Updates that the learner owes."),
    "tfrl_critic_loss": ("loss", "The last update's mean squared error."),
}
_CODES: dict[type[Exception], grpc.StatusCode] = {
    InvalidMessage: Code.INVALID_ARGUMENT,
    WrongCritic: Code.FAILED_PRECONDITION,
    LearnerBehind: Code.UNAVAILABLE,
    LearnerStuck: Code.UNAVAILABLE,
    InsertFailed: Code.INTERNAL,
}


@contextlib.contextmanager
def open_server(run: Path, config: ServerConfig) -> Iterator["CriticServer"]:
    """Binds the port, locks the run's critic folder, and gives a server that is ready to start."""
    check_links(run)
    check_free(critic_folder(run), "critic server")
    server = Server(SERVICE_NAME, config.listening, http_port=config.http_port)
    with locked(critic_folder(run), "critic server"):
        address_file(run).unlink(missing_ok=True)  # A killed server leaves its address behind.
        yield CriticServer(run, config, server)


class CriticServer:
    """Serves the critic of one run, whose folder the caller has locked. A command uses it so:

        with open_server(run, server_config) as server:
            server.serve(CriticConfig.from_flat(server.stored_flags | given_flags), stop)

    `stored_flags` are the settings that the critic was last saved with, or none for a new critic.
    """

    def __init__(self, run: Path, config: ServerConfig, server: Server) -> None:
        self._run, self._config, self._server = run, config, server
        self._folder = critic_folder(run)
        if (self._folder / "settings.json").is_file():
            with contextlib.suppress(Damaged):  # Only its version matters, as it is written anew.
                _SETTINGS.read(self._folder / "settings.json")
        self._storage = Storage(self._folder)
        self._source = Path(config.frozen_from or run)
        self._checkpoint = CheckpointManager(critic_folder(self._source) / "train").latest()
        if config.frozen_from and not self._checkpoint:
            raise InputError(f"--frozen_from={self._source} has no saved critic. Check the path.")
        self.stored_flags = self._checkpoint.metadata["settings"] if self._checkpoint else {}
        self._saved = types.Status()  # As of the last checkpoint.
        self._save_schedule = SaveSchedule(config.checkpoint_steps, _FIRST_SAVE_SECONDS)
        self._warning_schedule = SaveSchedule(first_seconds=_FIRST_SAVE_SECONDS)

    def serve(self, critic_config: CriticConfig, stop: threading.Event) -> types.Status:
        """Serves and learns until `stop` is set, then saves, and returns the last status."""
        run, config, server = self._run, self._config, self._server
        state = self._restore(critic_config)
        # Only now is anything written, so settings that the saved critic refuses leave no trace.
        critic_id = own_critic_id(self._source) if config.frozen_from else store_critic_id(run)
        _SETTINGS.write(self._folder / "settings.json", critic_config.flat() | config.flat())
        writer = MetricsWriter(self._folder, self._folder / "train", state.status().updates)
        if stop.is_set():  # Nobody should be given its address now.
            return state.status()

        add_CriticServicer_to_server(CriticService(state, critic_id), server.grpc_server)
        for name, (field, description) in METRICS.items():
            server.add_metric(name, description, functools.partial(_status_value, state, field))
        server.start()
        with contextlib.ExitStack() as stack:
            stack.callback(server.stop)
            write_text(address_file(run), server.address + "\n")
            stack.callback(address_file(run).unlink, missing_ok=True)
            _log.info("Serving on %s. The critic's id is %s.", server.addresses, critic_id)
            if error := supervise(lambda: self._learn(state, writer), stop):
                _log.error(
                    "The learner thread keeps crashing, so no more episodes are accepted: %r", error
                )
                state.give_up(str(error))
                server.set_serving(False)
                stop.wait()
                raise Error(f"The learner kept crashing, so nothing more was saved: {error}")
        if state.status() != self._saved:
            state.save()
        return state.status()

    def _restore(self, config: CriticConfig) -> CriticState:
        """Returns the critic as its checkpoint and journal hold it, or a new one."""
        is_frozen = bool(self._config.frozen_from)
        state = CriticState(config, self._config.seed, None if is_frozen else self._storage)
        checkpoint, self._checkpoint = self._checkpoint, None  # It holds a copy of all replay.
        if not checkpoint:
            return state
        stored = config.network.from_flat(self.stored_flags)
        if changes := differences(stored.flat(), config.network.flat()):
            raise InputError(
                f"The critic in {self._folder} differs: its {changes}. Change --exp_name."
            )
        state.restore(checkpoint)
        if is_frozen:
            state.freeze()
        self._saved = state.status()
        if not is_frozen:
            state.recover(self._storage.inserts_after(checkpoint))
        status = state.status()
        _log.info("Restored %d updates and %d episodes of experience.", *status[:2])
        return state

    def _learn(self, state: CriticState, writer: MetricsWriter) -> bool:
        """Makes an update if one is owed, saves and logs if due, and tells whether it updated."""
        metrics = state.learn(_PAUSE_SECONDS)
        status = state.status()
        try:
            if status != self._saved and (
                self._save_schedule.is_due(status.updates) or self._storage.needs_checkpoint
            ):
                state.save()
                self._saved = status
            if metrics and status.updates % _LOG_UPDATES == 0:
                writer.write(status.updates, {**metrics, "episodes": status.episodes})
        except OSError as error:
            if self._warning_schedule.is_due(0):
                hint = f"Serving goes on, but the last save is of update {self._saved.updates}."
                _log.warning("%s", explained(error, hint))
        return metrics is not None


def _status_value(state: CriticState, field: str) -> float:
    return float(getattr(state.status(), field))


def supervise(work: Callable[[], bool], stop: threading.Event) -> BaseException | None:
    """Calls `work` again and again in a thread of its own, until `stop` is set.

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
        deaths += 1
        if error is None or deaths == MAX_DEATHS:
            return error
        _log.warning("The learner thread crashed, and is being restarted: %r", error)
        stop.wait(_PAUSE_SECONDS * deaths)


class CriticService(CriticServicer):
    """Turns each request into a call of the `CriticState`, and its failures into status codes.

    protos/critic/v1/critic.proto describes the four methods.
    """

    def __init__(self, state: CriticState, critic_id: str = "") -> None:
        self._state, self._critic_id = state, critic_id
        self._instance_id = uuid.uuid4().hex  # By this, a client notices a restart.

    def Open(self, request: pb.OpenRequest, context: grpc.ServicerContext) -> pb.OpenResponse:
        if request.critic_id not in ("", self._critic_id):
            context.abort(Code.ABORTED, f"This server holds another critic, {self._critic_id}.")
        with _status_codes(context):
            self._state.open(types.unpack_schema(request.schema))
        return pb.OpenResponse(instance_id=self._instance_id)

    def Estimate(
        self, request: pb.EstimateRequest, context: grpc.ServicerContext
    ) -> pb.EstimateResponse:
        self._check_instance(request.instance_id, context)
        with _status_codes(context):
            episodes = types.unpack_episodes(request.episodes)
            arrays = self._state.estimate(episodes)._asdict()
            if request.top_k:
                best = self._state.best_actions(episodes, request.top_k)
                arrays |= {"best_actions": best.actions, "best_q": best.q}
        tensors = {name: types.pack(x, name) for name, x in arrays.items() if x is not None}
        return pb.EstimateResponse(**tensors)

    def AddEpisodes(
        self, request: pb.AddEpisodesRequest, context: grpc.ServicerContext
    ) -> pb.AddEpisodesResponse:
        self._check_instance(request.instance_id, context)
        with _status_codes(context):
            episodes = types.unpack_episodes(request.episodes)
            self._state.add(episodes, request.client_id, request.sequence, _INSERT_TIMEOUT_SECONDS)
        return pb.AddEpisodesResponse(status=self._status())

    def GetStatus(self, request: pb.GetStatusRequest, context: grpc.ServicerContext) -> pb.Status:
        status = self._status()
        if schema := self._state.schema:
            status.schema.CopyFrom(types.pack_schema(schema))
        return status

    def _status(self) -> pb.Status:
        return pb.Status(**self._state.status()._asdict(), critic_id=self._critic_id)

    def _check_instance(self, instance_id: str, context: grpc.ServicerContext) -> None:
        if instance_id != self._instance_id:
            context.abort(Code.ABORTED, "That is not this server's instance_id. Call Open.")


@contextlib.contextmanager
def _status_codes(context: grpc.ServicerContext) -> Iterator[None]:
    """Ends the call with the code of the block's error. An unforeseen one's text is only logged."""
    try:
        yield
    except Exception as error:
        details = str(error)[:MAX_DETAILS_LENGTH]
        if type(error) not in _CODES:
            _log.error("A call failed: %s: %s", type(error).__name__, details)
            details = "The call failed. The server's log says why."
        if isinstance(error, LearnerBehind):
            context.set_trailing_metadata(((BUSY, "1"),))
        context.abort(_CODES.get(type(error), Code.INTERNAL), details)
