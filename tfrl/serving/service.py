"""The life of the service: it listens, loads its model, answers calls, and lets them finish.

`summaries.SummarizerCalls` and `answers.RuleCalls` do the work of the calls.
protos/serving/v1/serving.proto describes them.
"""

import concurrent.futures
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from google.protobuf.message import Message

from tfrl.protos.serving.v1 import serving_pb2 as pb
from tfrl.rpc.config import Limits, ListenConfig
from tfrl.rpc.methods import Code, Method, Refusal
from tfrl.rpc.server import Server
from tfrl.serving.batching import Batcher
from tfrl.serving.config import ServingConfig

_log = logging.getLogger(__name__)

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Model"].full_name
METHODS = (
    ("Summarize", "/v1/summarize", pb.SummarizeRequest),
    ("NextTokens", "/v1/next_tokens", pb.NextTokensRequest),
    ("Ask", "/v1/ask", pb.AskRequest),
)
_REQUEST_BYTES = 4 * 2**20
_GRACE_SECONDS = 600
_SPARE_THREADS = 16  # They refuse calls and answer health checks while the others are busy.


class Calls(Protocol):
    """The calls that one kind of model answers."""

    @property
    def methods(self) -> Mapping[str, Callable[[Any, threading.Event], Message]]:
        """What answers each call, by its name."""

    @property
    def batcher(self) -> Batcher[Any, Any, Any]: ...

    def close(self) -> None: ...


class Service:
    """Answers calls on both protocols. Its ports are bound at once, before a model is loaded."""

    def __init__(self, listening: ListenConfig, http_port: int, config: ServingConfig) -> None:
        self._config = config
        limits = Limits(_REQUEST_BYTES, config.max_requests + _SPARE_THREADS, _GRACE_SECONDS)
        self._server = Server(SERVICE_NAME, listening, limits, http_port)
        self._server.add_methods(
            Method(name, path, request_type, functools.partial(self._answer, name))
            for name, path, request_type in METHODS
        )
        self._calls: Calls | None = None
        self._lock = threading.Lock()
        self._under_way = self._answered = 0

    def serve(self, load: Callable[[], Calls], stop: threading.Event) -> int:
        """Serves what `load` returns until `stop` is set, and returns how many calls it answered.

        While `load` runs, health checks and calls are told that the server is not ready.
        """
        server = self._server
        with contextlib.ExitStack() as model, contextlib.ExitStack() as listening:
            server.start(serving=False)
            listening.callback(server.stop)
            _log.info("Listening on %s.", server.addresses)
            calls = self._calls = model.enter_context(contextlib.closing(load()))
            server.add_metric(
                "tfrl_requests_under_way", "Unanswered calls.", lambda: self._under_way
            )
            server.add_metric("tfrl_batches_total", "Batches run.", lambda: calls.batcher.batches)
            server.add_metric(
                "tfrl_batched_items_total", "Their items.", lambda: calls.batcher.items
            )
            server.set_serving(True)
            _log.info("Ready for %s.", " and ".join(calls.methods))
            stop.wait()
        return self._answered

    def _answer(self, name: str, request: Message, abandoned: threading.Event) -> Message:
        if not self._calls:
            raise Refusal(Code.UNAVAILABLE, "The server is still loading its model. Try again.")
        if name not in self._calls.methods:
            offered = " and ".join(self._calls.methods)
            raise Refusal(Code.FAILED_PRECONDITION, f"This server's model answers only {offered}.")
        with self._admitted():
            try:
                return self._calls.methods[name](request, abandoned)
            except concurrent.futures.CancelledError:
                raise Refusal(Code.CANCELLED, "The client has gone away.") from None

    @contextlib.contextmanager
    def _admitted(self) -> Iterator[None]:
        with self._lock:
            if self._under_way >= self._config.max_requests:
                cause = f"The server is busy with {self._under_way} requests (--max_requests)."
                raise Refusal(Code.UNAVAILABLE, f"{cause} Try again.")
            self._under_way += 1
        is_answered = False
        try:
            yield
            is_answered = True
        finally:
            with self._lock:
                self._under_way -= 1
                self._answered += is_answered
