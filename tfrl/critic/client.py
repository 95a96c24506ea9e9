"""The critic's client. It needs no TensorFlow, and rides out a restart of the server."""

import logging
import os
import threading
import uuid
from collections.abc import Callable
from typing import Any

import grpc

from tfrl.critic import types
from tfrl.critic.config import CriticAddress
from tfrl.critic.types import BestActions, Episodes, Estimates, Schema, Status
from tfrl.errors import Error, InputError
from tfrl.protos.critic.v1 import critic_pb2 as pb
from tfrl.protos.critic.v1.critic_pb2_grpc import CriticStub
from tfrl.rpc.client import Connection
from tfrl.rpc.config import Credentials

_log = logging.getLogger(__name__)

_SERVER = "critic server"


class CriticClient:
    """For one thread at a time. Each call waits up to `wait_seconds` for an absent server.

    It only ever uses one critic: the one named by `critic_id`, or else the first that answers. If
    another takes over the address, calls raise `Error` and leave that critic untouched.
    """

    def __init__(
        self,
        address: str,
        schema: Schema,
        wait_seconds: float = 60,
        stop: threading.Event | None = None,
        *,
        tls_ca: str | os.PathLike[str] = "",
        token_file: str | os.PathLike[str] = "",
        critic_id: str = "",
    ) -> None:
        credentials = Credentials(os.fspath(tls_ca), os.fspath(token_file))
        self._connection = Connection(_SERVER, address, wait_seconds, credentials, stop)
        self._stub = CriticStub(self._connection.channel)
        self._address = address
        self._schema = schema
        self._critic_id = critic_id
        self._has_answered = False
        self._instance_id = ""
        self._client_id = uuid.uuid4().hex
        self._sequence = 0

    @property
    def critic_id(self) -> str:
        """The critic's lasting id. Unless it was given, it is empty until a call is answered."""
        return self._critic_id

    def open(self) -> None:
        """Agree on the schema now, instead of at the first call that needs it."""
        self._connection.retry(self._open)

    def estimate(self, episodes: Episodes) -> Estimates:
        request = pb.EstimateRequest(episodes=types.pack_episodes(episodes))
        reply = self._call(self._stub.Estimate, request)
        returns = types.unpack(reply.returns, "returns") if reply.HasField("returns") else None
        return Estimates(types.unpack(reply.q, "q"), returns)

    def best_actions(self, episodes: Episodes, count: int) -> BestActions:
        """Among all actions, not only the candidates. Only a vocabulary-wide network has them."""
        request = pb.EstimateRequest(episodes=types.pack_episodes(episodes), top_k=count)
        reply = self._call(self._stub.Estimate, request)
        return BestActions(
            types.unpack(reply.best_actions, "actions"), types.unpack(reply.best_q, "q")
        )

    def add(self, episodes: Episodes) -> Status:
        """Waits while the learner is too far behind."""
        self._sequence += 1
        request = pb.AddEpisodesRequest(
            client_id=self._client_id,
            sequence=self._sequence,
            episodes=types.pack_episodes(episodes),
        )
        return types.unpack_status(self._call(self._stub.AddEpisodes, request).status)

    def status(self) -> Status:
        return types.unpack_status(self._connection.retry(self._identify))

    def close(self) -> None:
        self._connection.channel.close()

    def _identify(self, timeout: float) -> pb.Status:
        """Get the server's status, and check that it holds this client's critic."""
        status: pb.Status = self._connection.send(
            self._stub.GetStatus, pb.GetStatusRequest(), timeout
        )
        found = status.critic_id
        if found != self._critic_id and (self._critic_id or self._has_answered):
            kind = Error if self._has_answered else InputError
            holds = f"critic {found}" if found else "a critic of an earlier tfrl, without an id"
            raise kind(
                f"The server at {self._address} holds another critic: {holds}, not"
                f" {self._critic_id or 'the first one'}. Another run's server may have taken over"
                f" the port. {self._remedy(found)}"
            )
        self._critic_id, self._has_answered = found, True
        return status

    def _remedy(self, found: str) -> str:
        return "Connect to the right critic's server."

    def _open(self, timeout: float) -> None:
        schema = types.pack_schema(self._schema)
        self._identify(timeout)
        # The id is sent too, since the server could change again between the two calls.
        request = pb.OpenRequest(schema=schema, critic_id=self._critic_id)
        self._instance_id = self._connection.send(self._stub.Open, request, timeout).instance_id

    def _call(
        self, method: Callable[..., Any], request: pb.EstimateRequest | pb.AddEpisodesRequest
    ) -> Any:
        def send(timeout: float) -> Any:
            if not self._instance_id:
                self._open(timeout)
            request.instance_id = self._instance_id
            return self._connection.send(method, request, timeout)

        def attempt(timeout: float) -> Any:
            try:
                return send(timeout)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.ABORTED:
                    raise
            self._open(timeout)
            _log.warning("The %s has restarted, with the same critic.", _SERVER)
            return send(timeout)

        return self._connection.retry(attempt)


def inspect(server: CriticAddress) -> tuple[Status, str, bool]:
    """Return a server's status, its critic's id, and whether it is healthy. It needs no schema."""
    where = server.critic_address, server.critic_wait_seconds, server.credentials
    connection = Connection(_SERVER, *where)
    with connection.channel:
        reply = connection.request(CriticStub(connection.channel).GetStatus, pb.GetStatusRequest())
        return types.unpack_status(reply), reply.critic_id, connection.is_serving()
