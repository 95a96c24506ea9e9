"""A gRPC server for one service, with health checks, reflection, TLS and a bearer token.

It may also have an HTTP side, which `http.py` provides.
"""

import concurrent.futures
import functools
import logging
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tfrl.errors import Error, InputError
from tfrl.files.reading import read_bytes
from tfrl.rpc.config import (
    NO_HTTP,
    SERVER_OPTIONS,
    TOKEN_VARIABLE,
    Limits,
    ListenConfig,
    has_token,
    is_loopback,
    read_token,
)
from tfrl.rpc.methods import Code, Method, Refusal

if TYPE_CHECKING:
    from tfrl.rpc.http import HttpServer, Metrics

_log = logging.getLogger(__name__)

_MAX_CALLS_PER_THREAD = 8  # Running or queued. More are turned away, and clients repeat them.
_HEALTH_METHODS = "/grpc.health.v1.Health/"  # A scheduler's probes cannot send a token.
_WILDCARD_HOSTS = ("0.0.0.0", "[::]")  # A client needs the machine's name in their place.


class Server:
    """A gRPC server for the service of the given full name. It binds its port at once.

    Add the service to `grpc_server`, or give its methods to `add_methods`, and then call `start`.
    Clients reach it at `address`. With an `http_port`, it also serves HTTP.
    """

    def __init__(
        self,
        service: str,
        config: ListenConfig,
        limits: Limits = Limits(),  # noqa: B008
        http_port: int = NO_HTTP,
    ) -> None:
        self._service, self._limits, token = service, limits, read_token(config.token_file)
        check_exposure(config, token)
        self._http = (
            None if http_port == NO_HTTP else _http_server(config, http_port, token, limits)
        )
        interceptors: list[Any] = [_Counter(service, self._http.metrics)] if self._http else []
        self.grpc_server = grpc.server(
            concurrent.futures.ThreadPoolExecutor(limits.threads),
            interceptors=[*interceptors, _TokenCheck(token)] if token else interceptors,
            options=(*SERVER_OPTIONS, ("grpc.max_receive_message_length", limits.request_bytes)),
            maximum_concurrent_rpcs=_MAX_CALLS_PER_THREAD * limits.threads,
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
        name = socket.gethostname() if host in _WILDCARD_HOSTS else host
        self.address = self.addresses = f"{name}:{port}"
        if self._http:
            scheme = "https" if config.tls_cert else "http"
            self.addresses += f" for gRPC, and on {scheme}://{name}:{self._http.port}"

    def add_methods(self, methods: Iterable[Method]) -> None:
        """Serves these methods on both protocols."""
        handlers: dict[str, Any] = {}
        for method in methods:
            handlers[method.name] = grpc.unary_unary_rpc_method_handler(
                functools.partial(_answer, method)
            )
            if self._http:
                self._http.add(method)
        handler = grpc.method_handlers_generic_handler(self._service, handlers)
        self.grpc_server.add_generic_rpc_handlers([handler])

    def add_metric(self, name: str, description: str, read: Callable[[], float]) -> None:
        """Adds a Prometheus metric, if those are served. See `Metrics.add_metric`."""
        if self._http:
            self._http.metrics.add_metric(name, description, read)

    def start(self, serving: bool = True) -> None:
        """Adds the health and reflection services, and begins to take calls."""
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc_server)
        names = (self._service, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self.grpc_server)
        self.set_serving(serving)
        self.grpc_server.start()
        if self._http:
            self._http.start()

    def set_serving(self, serving: bool) -> None:
        """Sets what health checks report."""
        states = health_pb2.HealthCheckResponse
        for name in ("", self._service):
            self._health.set(name, states.SERVING if serving else states.NOT_SERVING)
        if self._http:
            self._http.is_serving = serving

    def stop(self) -> None:
        """Lets running calls finish, and takes no new ones."""
        self._health.enter_graceful_shutdown()
        stopped = self.grpc_server.stop(self._limits.grace_seconds)
        if self._http:
            self._http.stop()
        stopped.wait()


def _http_server(config: ListenConfig, port: int, token: str, limits: Limits) -> "HttpServer":
    try:
        from tfrl.rpc.http import HttpServer
    except ImportError:
        raise InputError("--http_port needs tfrl's `serve` extra. Install it.") from None
    return HttpServer(config, port, token, limits)


def _answer(method: Method, data: bytes, context: grpc.ServicerContext) -> bytes:
    """Parses the request itself, since gRPC would report a malformed one as its own failure."""
    abandoned = threading.Event()
    context.add_callback(abandoned.set)
    try:
        return method(method.request_type.FromString(data), abandoned).SerializeToString()
    except DecodeError:
        context.abort(Code.INVALID_ARGUMENT, f"Not a {method.request_type.__name__}.")
    except Refusal as refusal:
        context.abort(refusal.code, str(refusal))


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
        self._token = token

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        given = str(dict(details.invocation_metadata).get("authorization", ""))
        if details.method.startswith(_HEALTH_METHODS) or has_token(given, self._token):
            return continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


class _Counter(grpc.ServerInterceptor):
    """Counts and times the calls of the service's own methods."""

    def __init__(self, service: str, metrics: "Metrics") -> None:
        methods = descriptor_pool.Default().FindServiceByName(service).methods
        self._names = {f"/{service}/{method.name}": method.name for method in methods}
        self._metrics = metrics

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        handler, start = continuation(details), time.monotonic()
        if not (handler and (name := self._names.get(details.method))):
            return handler
        kind = "unary_unary" if handler.unary_unary else "stream_stream"  # That is `_refuse`.

        def counted(request: Any, context: Any) -> Any:
            try:
                return getattr(handler, kind)(request, context)
            finally:
                seconds = time.monotonic() - start
                self._metrics.count_call("grpc", name, context.code() or Code.OK, seconds)

        return handler._replace(**{kind: counted})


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
