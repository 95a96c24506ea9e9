"""A connection whose calls wait a bounded time for an absent server."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

import grpc

from tfrl.errors import Error, InputError, Interrupted
from tfrl.rpc.limits import MESSAGE_OPTIONS

Reply = TypeVar("Reply")

_OPTIONS = (
    *MESSAGE_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
)
_PASSING = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.ABORTED,
)
_CALLERS_FAULT = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION)
_SHORTEST_DEADLINE_SECONDS = 10  # However short the wait, a server that is there gets time to work.
_PAUSE_SECONDS = 0.1


class Connection:
    def __init__(
        self, service: str, address: str, wait_seconds: float, stop: threading.Event | None = None
    ) -> None:
        host, _, port = address.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
            raise InputError(f"The {service}'s address must be HOST:PORT, but is {address!r}.")
        self.channel = grpc.insecure_channel(address, _OPTIONS)
        self._name = f"The {service} at {address}"
        self._wait_seconds = wait_seconds
        self._stop = stop or threading.Event()

    def call(self, attempt: Callable[[float], Reply]) -> Reply:
        """Repeat `attempt(timeout)` while the failure may pass. It must be safe to repeat."""
        deadline = time.monotonic() + self._wait_seconds
        while True:
            try:
                return attempt(max(deadline - time.monotonic(), _SHORTEST_DEADLINE_SECONDS))
            except grpc.RpcError as error:
                cause = f"{error.code().name}: {error.details()}"
                if error.code() not in _PASSING:
                    kind = InputError if error.code() in _CALLERS_FAULT else Error
                    raise kind(f"{self._name} refused the call. {cause}") from error
                if time.monotonic() >= deadline:
                    raise Error(
                        f"{self._name} did not answer within {self._wait_seconds:g} s. Start it, or"
                        f" check the address. ({cause})"
                    ) from error
            if self._stop.wait(_PAUSE_SECONDS):
                raise Interrupted(f"Stopped while waiting. {self._name} had not answered.")
