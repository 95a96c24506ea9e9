"""The critic's gRPC client. It needs no TensorFlow, and carries on after the server restarts."""

import logging
import os
import threading
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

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
    """Asks a `tfrl critic-server` for Q-values, and sends it episodes to learn from.

    A client is for one thread at a time. It only ever uses one critic: if another takes over the
    address, calls raise `Error` and leave that critic untouched. A call that the server refuses
    raises `InputError`.

    Args:
        address: The server's HOST:PORT.
        schema: What the episodes look like. It must be the critic's, unless the critic is new.
        wait_seconds: How long each call waits for an absent server.
        stop: An event that, once it is set, ends any call that is waiting.
        tls_ca: A PEM file with the server's certificate or its issuer's, to connect by TLS.
        token_file: A file with the server's token. By default the token is $TFRL_TOKEN.
        critic_id: The id of the critic to accept. By default it is the first one that answers.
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
        self._address, self._schema, self._critic_id = address, schema, critic_id
        self._has_answered = False
        self._instance_id = ""  # Of the server's process. It changes with each restart.
        self._client_id = uuid.uuid4().hex
        self._sequence = 0  # With the client's id, it lets the server count a retried insert once.

    @property
    def critic_id(self) -> str:
        """The critic's lasting id. Unless it was given, it is empty until a call is answered."""
        return self._critic_id

    def open(self) -> None:
        """Agrees on the schema now, instead of at the first call that needs it."""
        self._connection.retry(self._open)

    def estimate(self, episodes: Episodes) -> Estimates:
        """Returns the Q-value of every candidate, and for whole episodes also their returns."""
        request = pb.EstimateRequest(episodes=types.pack_episodes(episodes))
        reply = self._call(self._stub.Estimate, request)
        returns = types.unpack(reply.returns, "returns") if reply.HasField("returns") else None
        return Estimates(types.unpack(reply.q, "q"), returns)

    def best_actions(self, episodes: Episodes, count: int) -> BestActions:
        """Returns each state's `count` best actions among all, and not only among the candidates.

        The server must have `--dqn_network=vocabulary`.
        """
        request = pb.EstimateRequest(episodes=types.pack_episodes(episodes), top_k=count)
        reply = self._call(self._stub.Estimate, request)
        return BestActions(
            types.unpack(reply.best_actions, "actions"), types.unpack(reply.best_q, "q")
        )

    def add(self, episodes: Episodes) -> Status:
        """Adds whole episodes to the critic's replay, and returns once they are on its disk.

        It waits while the server's learner is too far behind.
        """
        self._sequence += 1
        request = pb.AddEpisodesRequest(
            client_id=self._client_id,
            sequence=self._sequence,
            episodes=types.pack_episodes(episodes),
        )
        return types.unpack_status(self._call(self._stub.AddEpisodes, request).status)

    def status(self) -> Status:
        """Returns how far the critic has come. It has learned all that it will once `lag` is 0."""
        return types.unpack_status(self._connection.retry(self._get_status))

    def close(self) -> None:
        """Closes the connection. The server goes on."""
        self._connection.channel.close()

    def _get_status(self, timeout: float) -> pb.Status:
        """Returns the server's status, and checks that it holds this client's critic."""
        request = pb.GetStatusRequest()
        status: pb.Status = self._connection.send(self._stub.GetStatus, request, timeout)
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
        """Returns the advice for a server that holds the critic `found` in place of this one's."""
        return "Connect to the right critic's server."

    def _open(self, timeout: float) -> None:
        schema = types.pack_schema(self._schema)
        self._get_status(timeout)
        # The id is sent too, since the server could change again between the two calls.
        request = pb.OpenRequest(schema=schema, critic_id=self._critic_id)
        self._instance_id = self._connection.send(self._stub.Open, request, timeout).instance_id

    def _call(
        self, method: Callable[..., Any], request: pb.EstimateRequest | pb.AddEpisodesRequest
    ) -> Any:
        """Sends a request that needs an agreed schema, and agrees again after a restart."""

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


class ServerReport(NamedTuple):
    """What a server tells anyone who asks."""

    status: Status
    critic_id: str
    schema: Schema | None  # A new critic has none until its first client connects.
    is_serving: bool


def query_server(server: CriticAddress) -> ServerReport:
    """Asks a server about itself, without agreeing on a schema."""
    address, wait_seconds = server.critic_address, server.critic_wait_seconds
    connection = Connection(_SERVER, address, wait_seconds, server.credentials)
    with connection.channel:
        reply = connection.request(CriticStub(connection.channel).GetStatus, pb.GetStatusRequest())
        schema = types.unpack_schema(reply.schema) if reply.HasField("schema") else None
        status = types.unpack_status(reply)
        return ServerReport(status, reply.critic_id, schema, connection.is_serving())
