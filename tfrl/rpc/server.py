"""A gRPC server for one service, with health checks and reflection."""

import concurrent.futures
import logging
import socket

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tfrl.errors import Error, InputError
from tfrl.rpc.config import MESSAGE_OPTIONS, SERVER_PINGS, TOKEN_VARIABLE, ListenConfig
from tfrl.rpc.security import TokenCheck, is_loopback, read_token, server_credentials

_log = logging.getLogger(__name__)

THREADS = 32
_MAX_CALLS = 256  # Running or queued. More are turned away, and clients repeat them.
_GRACE_SECONDS = 5
_WILDCARD_HOSTS = ("0.0.0.0", "[::]")  # A client needs the machine's name in their place.


class Server:
    """A gRPC server for the service of the given full name. It binds its port at once.

    Add the service to `grpc_server`, and then call `start`. Clients reach it at `address`.
    """

    def __init__(self, service: str, config: ListenConfig) -> None:
        self._service, token = service, read_token(config.token_file)
        check_exposure(config, token)
        self.grpc_server = grpc.server(
            concurrent.futures.ThreadPoolExecutor(THREADS),
            interceptors=[TokenCheck(token)] if token else None,
            # Otherwise a second server shares the port without complaint.
            options=(*MESSAGE_OPTIONS, *SERVER_PINGS, ("grpc.so_reuseport", 0)),
            maximum_concurrent_rpcs=_MAX_CALLS,
        )
        self._health = health.HealthServicer()
        host = f"[{config.host.strip('[]')}]" if ":" in config.host else config.host
        try:
            if config.tls_cert:
                credentials = server_credentials(config.tls_cert, config.tls_key)
                port = self.grpc_server.add_secure_port(f"{host}:{config.port}", credentials)
            else:
                port = self.grpc_server.add_insecure_port(f"{host}:{config.port}")
        except RuntimeError:
            raise Error(
                f"Cannot listen on {host}:{config.port}: it is in use, or not this machine's."
                " Change --port or --host."
            ) from None
        self.address = f"{socket.gethostname() if host in _WILDCARD_HOSTS else host}:{port}"

    def start(self) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc_server)
        names = (self._service, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self.grpc_server)
        self.set_serving(True)
        self.grpc_server.start()

    def set_serving(self, serving: bool) -> None:
        """Sets what health checks report."""
        states = health_pb2.HealthCheckResponse
        for name in ("", self._service):
            self._health.set(name, states.SERVING if serving else states.NOT_SERVING)

    def stop(self) -> None:
        """Lets running calls finish, and takes no new ones."""
        self._health.enter_graceful_shutdown()
        self.grpc_server.stop(_GRACE_SECONDS).wait()


def check_exposure(config: ListenConfig, token: str) -> None:
    """Refuses to listen beyond loopback without both TLS and a token. `insecure` only warns."""
    needs = {
        "TLS (--tls_cert and --tls_key)": config.tls_cert,
        f"a token (--token_file or {TOKEN_VARIABLE})": token,
    }
    lacks = " and ".join(need for need, given in needs.items() if not given)
    if lacks and not is_loopback(config.host):
        exposure = f"--host={config.host} is beyond loopback, and the server lacks {lacks}."
        if not config.insecure:
            raise InputError(f"{exposure} Give that, or add --insecure if you trust the network.")
        _log.warning(exposure)
