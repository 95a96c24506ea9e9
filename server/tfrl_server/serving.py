"""The gRPC face of a `Critic`: messages in, messages or status codes out.

The server's life: restore, serve and learn until stopped, then save.
"""

import contextlib
import logging
import threading
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import grpc

from tfrl.critic import types
from tfrl.critic.config import CriticConfig, ServerConfig
from tfrl.critic.local_server import address_file, critic_folder, establish_id, own_critic_id
from tfrl.critic.types import Status
from tfrl.errors import Error, InputError, explained
from tfrl.files.documents import Damaged, DictFormat
from tfrl.files.guards import check_free, check_links, locked
from tfrl.files.writing import write_text
from tfrl.protos.critic.v1 import critic_pb2 as pb
from tfrl.protos.critic.v1.critic_pb2_grpc import CriticServicer, add_CriticServicer_to_server
from tfrl.rpc.codec import InvalidMessage
from tfrl.rpc.config import BUSY
from tfrl.rpc.server import Server
from tfrl.settings import differences
from tfrl.training.checkpoints import Checkpoint, CheckpointManager
from tfrl.training.metrics import MetricsWriter, SaveSchedule
from tfrl_server.critic import Behind, Critic, LearnerDown, NotStored, SchemaClash, Stuck, watch
from tfrl_server.storage import Storage

_log = logging.getLogger(__name__)

NAME = pb.DESCRIPTOR.services_by_name["Critic"].full_name
_CODES: dict[type[Exception], grpc.StatusCode] = {
    InvalidMessage: grpc.StatusCode.INVALID_ARGUMENT,
    SchemaClash: grpc.StatusCode.FAILED_PRECONDITION,
    Behind: grpc.StatusCode.UNAVAILABLE,
    Stuck: grpc.StatusCode.UNAVAILABLE,
    LearnerDown: grpc.StatusCode.INTERNAL,
    NotStored: grpc.StatusCode.INTERNAL,
}
_LONGEST_DETAILS = 600  # Characters. gRPC replaces a status whose trailers pass 8 KiB.
_PATIENCE_SECONDS = 2.0  # How long an insert may hold one of the server's threads.


class Service(CriticServicer):
    def __init__(self, critic: Critic, critic_id: str = "") -> None:
        self._critic = critic
        self._critic_id = critic_id
        self._instance_id = uuid.uuid4().hex

    def Open(self, request: pb.OpenRequest, context: grpc.ServicerContext) -> pb.OpenResponse:
        if request.critic_id not in ("", self._critic_id):
            context.abort(
                grpc.StatusCode.ABORTED, f"This server holds another critic, {self._critic_id}."
            )
        with _status_codes(context):
            self._critic.open(types.unpack_schema(request.schema))
        return pb.OpenResponse(instance_id=self._instance_id)

    def Estimate(
        self, request: pb.EstimateRequest, context: grpc.ServicerContext
    ) -> pb.EstimateResponse:
        self._check_instance(request.instance_id, context)
        with _status_codes(context):
            episodes = types.unpack_episodes(request.episodes)
            arrays = self._critic.estimate(episodes)._asdict()
            if request.top_k:
                best = self._critic.best_actions(episodes, request.top_k)
                arrays |= {"best_actions": best.actions, "best_q": best.q}
        return pb.EstimateResponse(
            **{n: types.pack(x, n) for n, x in arrays.items() if x is not None}
        )

    def AddEpisodes(
        self, request: pb.AddEpisodesRequest, context: grpc.ServicerContext
    ) -> pb.AddEpisodesResponse:
        self._check_instance(request.instance_id, context)
        with _status_codes(context):
            episodes = types.unpack_episodes(request.episodes)
            self._critic.add(episodes, request.client_id, request.sequence, _PATIENCE_SECONDS)
        return pb.AddEpisodesResponse(status=self._status())

    def GetStatus(self, request: pb.GetStatusRequest, context: grpc.ServicerContext) -> pb.Status:
        return self._status()

    def _status(self) -> pb.Status:
        return types.pack_status(self._critic.status(), self._critic_id)

    def _check_instance(self, instance_id: str, context: grpc.ServicerContext) -> None:
        if instance_id != self._instance_id:
            context.abort(
                grpc.StatusCode.ABORTED, "That is not this server's instance_id. Call Open."
            )


@contextlib.contextmanager
def _status_codes(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        details = str(error)[:_LONGEST_DETAILS]
        if type(error) not in _CODES:
            _log.error("A call failed: %s: %s", type(error).__name__, details)
            details = "The call failed. The server's log says why."
        if isinstance(error, Behind):
            context.set_trailing_metadata(((BUSY, "1"),))
        context.abort(_CODES.get(type(error), grpc.StatusCode.INTERNAL), details)


_SETTINGS = DictFormat("tfrl critic settings", 1)
_IDLE_SECONDS = 0.2
_LOG_EVERY = 20  # updates
_FIRST_SAVE_SECONDS = 0.5  # A young critic learns fast, so its updates are saved sooner.


def serve(
    run: Path, config: ServerConfig, overrides: Mapping[str, Any], stop: threading.Event
) -> Status:
    """`overrides` are critic settings; the rest come from the checkpoint, if there is one."""
    check_links(run)
    folder = critic_folder(run)
    check_free(folder, "critic server")
    server = Server(NAME, config.listening)
    with locked(folder, "critic server"), contextlib.ExitStack() as stack:
        address_file(run).unlink(missing_ok=True)  # A killed server's.
        if (folder / "settings.json").is_file():
            with contextlib.suppress(Damaged):  # Only its version matters, as it is written anew.
                _SETTINGS.read(folder / "settings.json")
        storage, source = Storage(folder), Path(config.frozen_from)
        checkpoint = _frozen(source) if config.frozen_from else storage.checkpoints.latest()
        settings = _settings(checkpoint, overrides, folder)
        critic = Critic(settings, config.seed, None if config.frozen_from else storage)
        saved = Status()
        if checkpoint:
            critic.restore(checkpoint)
            saved = critic.status()
            if not config.frozen_from:
                critic.recover(storage.inserts_after(checkpoint))
            _log.info("Restored %d updates and %d episodes of experience.", *critic.status()[:2])
            del checkpoint
        if config.frozen_from:
            critic.freeze()
        # Only now is anything written, so settings that the saved critic refuses leave no trace.
        critic_id = own_critic_id(source) if config.frozen_from else establish_id(run)
        _SETTINGS.write(folder / "settings.json", settings.flat() | config.flat())
        metrics = MetricsWriter(folder, storage.checkpoints.folder, critic.status().updates)
        schedule = SaveSchedule(config.checkpoint_steps, _FIRST_SAVE_SECONDS)
        learning = _Learning(critic, storage, metrics, schedule, saved)
        if stop.is_set():  # Nobody should be given its address now.
            return critic.status()

        add_CriticServicer_to_server(Service(critic, critic_id), server.grpc_server)
        server.start()
        stack.callback(server.stop)
        write_text(address_file(run), server.address + "\n")
        stack.callback(address_file(run).unlink, missing_ok=True)
        _log.info("Serving on %s. The critic's id is %s.", server.address, critic_id)

        if error := watch(learning.step, stop):
            _log.error("The learner keeps dying, so no more episodes are taken: %r", error)
            critic.give_up(str(error))
            server.set_serving(False)
            stop.wait()
            raise Error(f"The learner kept dying, so nothing more was saved: {error}")
        stack.close()
        learning.save()
    return critic.status()


def _frozen(run: Path) -> Checkpoint:
    if not (checkpoint := CheckpointManager(critic_folder(run) / "train").latest()):
        raise InputError(f"--frozen_from={run} has no saved critic. Check the path.")
    return checkpoint


def _settings(
    checkpoint: Checkpoint | None, overrides: Mapping[str, Any], folder: Path
) -> CriticConfig:
    stored = CriticConfig.from_flat(checkpoint.metadata["settings"] if checkpoint else overrides)
    settings = stored.overridden(overrides)
    if clash := differences(stored.network.flat(), settings.network.flat()):
        raise InputError(f"The critic in {folder} differs: its {clash}. Change --exp_name.")
    return settings


class _Learning:
    """The learner thread's work: update, log and save."""

    def __init__(
        self,
        critic: Critic,
        storage: Storage,
        metrics: MetricsWriter,
        schedule: SaveSchedule,
        saved: Status,
    ) -> None:
        """`saved` is the status of the last checkpoint."""
        self._critic = critic
        self._storage = storage
        self._metrics = metrics
        self._schedule = schedule
        self._warnings = SaveSchedule(first_seconds=_FIRST_SAVE_SECONDS)
        self._saved = saved

    def step(self) -> bool:
        figures = self._critic.learn(_IDLE_SECONDS)
        status = self._critic.status()
        try:
            if status != self._saved and (
                self._schedule.is_due(status.updates) or self._storage.needs_checkpoint
            ):
                self.save()
            if figures and status.updates % _LOG_EVERY == 0:
                self._metrics.write(status.updates, {**figures, "episodes": status.episodes})
        except OSError as error:
            if self._warnings.is_due(0):
                kept = f"Serving goes on, but the last save is of update {self._saved.updates}."
                _log.warning("%s", explained(error, kept))
        return figures is not None

    def save(self) -> None:
        status = self._critic.status()
        if status != self._saved:
            self._critic.save()
            self._saved = status
