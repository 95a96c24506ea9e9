"""The gRPC face of a `Critic`: messages in, messages or status codes out."""

import contextlib
import logging
import uuid
from collections.abc import Iterator

import grpc

from tfrl.critic import wire
from tfrl.critic.validation import Invalid
from tfrl.protos.critic.v1 import critic_pb2 as pb
from tfrl.protos.critic.v1.critic_pb2_grpc import CriticServicer
from tfrl.rpc.limits import BUSY
from tfrl_server.critic import Behind, Critic, LearnerDown, NotStored, SchemaClash, Stuck

_log = logging.getLogger(__name__)

NAME = pb.DESCRIPTOR.services_by_name["Critic"].full_name
_CODES: dict[type[Exception], grpc.StatusCode] = {
    Invalid: grpc.StatusCode.INVALID_ARGUMENT,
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
            self._critic.open(wire.unpack_schema(request.schema))
        return pb.OpenResponse(instance_id=self._instance_id)

    def Estimate(
        self, request: pb.EstimateRequest, context: grpc.ServicerContext
    ) -> pb.EstimateResponse:
        self._check_instance(request.instance_id, context)
        with _status_codes(context):
            episodes = wire.unpack_episodes(request.episodes)
            arrays = self._critic.estimate(episodes)._asdict()
            if request.top_k:
                best = self._critic.best_actions(episodes, request.top_k)
                arrays |= {"best_actions": best.actions, "best_q": best.q}
        return pb.EstimateResponse(
            **{n: wire.pack(x, n) for n, x in arrays.items() if x is not None}
        )

    def AddEpisodes(
        self, request: pb.AddEpisodesRequest, context: grpc.ServicerContext
    ) -> pb.AddEpisodesResponse:
        self._check_instance(request.instance_id, context)
        with _status_codes(context):
            episodes = wire.unpack_episodes(request.episodes)
            self._critic.add(episodes, request.client_id, request.sequence, _PATIENCE_SECONDS)
        return pb.AddEpisodesResponse(status=self._status())

    def GetStatus(self, request: pb.GetStatusRequest, context: grpc.ServicerContext) -> pb.Status:
        return self._status()

    def _status(self) -> pb.Status:
        return wire.pack_status(self._critic.status(), self._critic_id)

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
