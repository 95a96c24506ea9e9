"""A gRPC server for one service, with health checks, reflection, TLS and a bearer token."""

import concurrent.futures
import hmac
import logging
import socket
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tfrl.errors import Error, InputError
from tfrl.files.reading import read_bytes
from tfrl.rpc.config import (
    SERVER_OPTIONS,
    TOKEN_VARIABLE,
    ListenConfig,
    is_loopback,
    read_token,
    token_header,
)

_log = logging.getLogger(__name__)

THREADS = 32
_MAX_CALLS = 256  # Running or queued. More are turned away, and clients repeat them.
_GRACE_SECONDS = 5
_HEALTH_METHODS = "/grpc.health.v1.Health/"  # A scheduler's probes cannot send a token.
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
            interceptors=[_TokenCheck(token)] if token else None,
            options=SERVER_OPTIONS,
            maximum_concurrent_rpcs=_MAX_CALLS,
        )
        self._health = health.HealthServicer()
        host = f"[{config.host.strip('[]')}]" if ":" in config.host else config.host
        try:
            if config.tls_cert:
                credentials = _server_credentials(config.tls_cert, config.tls_key)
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
        """Adds the health and reflection services, and begins to take calls."""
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


class _TokenCheck(grpc.ServerInterceptor):
    """Refuses a call that lacks the token, before its message is read. Health checks need none."""

    def __init__(self, token: str) -> None:
        [(self._header, value)] = token_header(token)
        self._expected = value.encode()

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        headers = dict(details.invocation_metadata)
        given = str(headers.get(self._header, "")).encode(errors="replace")
        if details.method.startswith(_HEALTH_METHODS) or hmac.compare_digest(given, self._expected):
            return continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


def _refuse(requests: Any, context: grpc.ServicerContext) -> NoReturn:
    context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        f"The token is missing or wrong. Give the server's with --token_file or {TOKEN_VARIABLE}.",
    )


def _server_credentials(cert: str, key: str) -> grpc.ServerCredentials:
    """Reads a server's certificate chain and private key from these PEM files.

    With wrong files gRPC would only fail to bind, so Python's `ssl` checks them first.
    """
    chain, private_key = (read_bytes(Path(name)) for name in (cert, key))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password=bytes)
    except OSError:
        raise InputError(
            f"{cert} and {key} are not a PEM certificate and its own key, without a passphrase."
            " Check --tls_cert and --tls_key."
        ) from None
    return grpc.ssl_server_credentials([(private_key, chain)])
