"""The HTTP side of a server: its calls as JSON, a health check, and Prometheus metrics.

It needs the `serve` extra. `rpc.server.Server` owns it, and gives it the same host, TLS and token.
"""

import asyncio
import concurrent.futures
import functools
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator

import prometheus_client as prometheus
import uvicorn
from google.protobuf import json_format
from google.protobuf.message import Message
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from tfrl.errors import Error
from tfrl.rpc.config import TOKEN_VARIABLE, Limits, ListenConfig, has_token, is_loopback
from tfrl.rpc.methods import Code, Method, Refusal

_STATUSES = {
    Code.INVALID_ARGUMENT: 400,
    Code.FAILED_PRECONDITION: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.RESOURCE_EXHAUSTED: 413,
    Code.CANCELLED: 499,
    Code.INTERNAL: 500,
    Code.UNAVAILABLE: 503,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_BODY_SECONDS = 30  # For a request's body to arrive.
_SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics(Collector):
    """What `GET /metrics` shows: the calls of both protocols, and the service's own metrics."""

    def __init__(self) -> None:
        self.registry = prometheus.CollectorRegistry()
        self._metrics: list[tuple[str, str, Callable[[], float]]] = []
        labels = ["protocol", "method"]
        self._calls = prometheus.Counter(
            "tfrl_calls", "Calls, by their status.", [*labels, "code"], registry=self.registry
        )
        self._seconds = prometheus.Histogram(
            "tfrl_call_seconds",
            "The time from a call's arrival to its reply.",
            labels,
            registry=self.registry,
            buckets=_SECONDS_BUCKETS,
        )
        prometheus.ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count_call(self, protocol: str, method: str, code: Code, seconds: float) -> None:
        self._calls.labels(protocol, method, code.name).inc()
        self._seconds.labels(protocol, method).observe(seconds)

    def add_metric(self, name: str, description: str, read: Callable[[], float]) -> None:
        """Adds a metric, which is a counter if its name ends in `_total`, and else a gauge."""
        self._metrics.append((name, description, read))

    def collect(self) -> Iterator[Metric]:
        for name, description, read in self._metrics:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield kind(name, description, read())


class HttpServer:
    """Serves HTTP from a thread of its own. It binds its port at once."""

    def __init__(self, config: ListenConfig, port: int, token: str, limits: Limits) -> None:
        self.metrics, self.is_serving = Metrics(), False
        self._token, self._limits = token, limits
        # Without a token, only the Host header tells a local client from a web page whose own name
        # has been pointed at this machine.
        self._needs_local_host = not (token or config.insecure)
        host = config.host.strip("[]")
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family)
        except OSError:
            raise Error(
                f"Cannot listen on {config.host}:{port}: it is in use, or not this machine's."
                " Change --http_port or --host."
            ) from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = self._socket.getsockname()[1]
        self._app = Starlette(exception_handlers={HTTPException: _no_such_route})
        self._app.add_route("/healthz", self._health)
        self._app.add_route("/metrics", self._show_metrics)
        options = uvicorn.Config(
            self._app,
            ssl_certfile=config.tls_cert or None,
            ssl_keyfile=config.tls_key or None,
            timeout_graceful_shutdown=limits.grace_seconds,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            server_header=False,
        )
        self._server = uvicorn.Server(options)
        self._workers = concurrent.futures.ThreadPoolExecutor(limits.threads, "http")
        self._thread = threading.Thread(target=self._server.run, args=[[self._socket]], daemon=True)

    def add(self, method: Method) -> None:
        self._app.add_route(method.path, functools.partial(self._call, method), ["POST"])

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Lets running calls finish, and takes no new ones."""
        self.is_serving, self._server.should_exit = False, True
        self._thread.join()

    async def _health(self, request: Request) -> Response:
        if self.is_serving:
            return JSONResponse({"status": "SERVING"})
        return JSONResponse({"status": "NOT_SERVING"}, _STATUSES[Code.UNAVAILABLE])

    def _show_metrics(self, request: Request) -> Response:
        try:
            self._check_client(request)
        except Refusal as refusal:
            return _refused(refusal)
        text = prometheus.generate_latest(self.metrics.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    async def _call(self, method: Method, request: Request) -> Response:
        start, code = time.monotonic(), Code.OK
        try:
            self._check_client(request)
            body, abandoned = await self._body(request), threading.Event()
            leaving = asyncio.ensure_future(request.receive())  # Only a disconnection can follow.
            leaving.add_done_callback(lambda _: abandoned.set())
            try:
                return await asyncio.wrap_future(
                    self._workers.submit(_answer, method, body, abandoned)
                )
            finally:
                leaving.cancel()
        except Refusal as refusal:
            code = refusal.code
            return _refused(refusal)
        finally:
            self.metrics.count_call("http", method.name, code, time.monotonic() - start)

    def _check_client(self, request: Request) -> None:
        if self._token and not has_token(request.headers.get("authorization", ""), self._token):
            raise Refusal(
                Code.UNAUTHENTICATED,
                "The token is missing or wrong. Send the server's --token_file or"
                f" {TOKEN_VARIABLE} in the header `Authorization: Bearer TOKEN`.",
            )
        host = request.headers.get("host", "").lower()
        if self._needs_local_host and not any(map(is_loopback, (host, host.rpartition(":")[0]))):
            raise Refusal(
                Code.PERMISSION_DENIED,
                "Without a token, the server answers only to localhost or a loopback address. To"
                " put it behind a proxy, start it with --token_file or --insecure.",
            )

    async def _body(self, request: Request) -> bytes:
        limit, body = self._limits.request_bytes, bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        cause = f"The request is larger than {limit >> 20} MiB. Divide it."
                        raise Refusal(Code.RESOURCE_EXHAUSTED, cause)
        except (ClientDisconnect, TimeoutError):
            raise Refusal(Code.CANCELLED, "The request's body did not arrive.") from None
        return bytes(body)


def _answer(method: Method, body: bytes, abandoned: threading.Event) -> Response:
    reply = method(_parsed(body, method.request_type), abandoned)
    fields = json_format.MessageToDict(
        reply, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    return JSONResponse(fields)


def _parsed(body: bytes, kind: type[Message]) -> Message:
    try:
        if not body.lstrip().startswith(b"{"):
            raise json_format.ParseError("it must be one JSON object.")
        return json_format.Parse(body, kind())
    except (json_format.ParseError, UnicodeError) as error:
        cause = str(error).encode(errors="replace").decode()
        raise Refusal(Code.INVALID_ARGUMENT, f"Not a {kind.__name__}: {cause}") from None


def _refused(refusal: Refusal) -> Response:
    status = _STATUSES[refusal.code]
    content = {"code": refusal.code.name, "message": str(refusal)}
    return JSONResponse(content, status, _HEADERS.get(status))


def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    routes = ", ".join(f"{min(route.methods)} {route.path}" for route in request.app.routes)
    content = {"code": Code.UNIMPLEMENTED.name, "message": f"This server has only {routes}."}
    return JSONResponse(content, error.status_code, error.headers)
