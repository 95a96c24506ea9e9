"""A connection whose calls wait a bounded time for an absent server."""

import random
import re
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tfrl.errors import Error, InputError, Interrupted
from tfrl.rpc.config import BUSY, CLIENT_PINGS, MESSAGE_OPTIONS, TOKEN_VARIABLE, Credentials
from tfrl.rpc.security import channel_credentials, is_loopback, read_token, token_header

Reply = TypeVar("Reply")
Code = grpc.StatusCode

_OPTIONS = (
    *MESSAGE_OPTIONS,
    *CLIENT_PINGS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),  # It may come back on another host.
)
_PASSING = (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.CANCELLED, Code.ABORTED)
_CALLERS_FAULT = (
    Code.INVALID_ARGUMENT,
    Code.FAILED_PRECONDITION,
    Code.RESOURCE_EXHAUSTED,
    Code.UNAUTHENTICATED,
)
# gRPC gives these the codes of an oversize message and of an absent server.
_OVERLOADED = re.compile("Concurrent RPC limit")
_DISTRUSTED = re.compile("CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|Hostname Verification")
_SHORTEST_DEADLINE_SECONDS = 10  # However short the wait, a server that is there gets time to work.
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 8
_JITTER = random.SystemRandom()  # Trainers with one seed should not all come back at once.


class Connection:
    def __init__(
        self,
        service: str,
        address: str,
        wait_seconds: float,
        credentials: Credentials,
        stop: threading.Event | None = None,
    ) -> None:
        host, _, port = address.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
            raise InputError(f"The {service}'s address must be HOST:PORT, but is {address!r}.")
        self._headers = token_header(read_token(credentials.token_file))
        if credentials.tls_ca:
            trusted = channel_credentials(credentials.tls_ca)
            self.channel = grpc.secure_channel(address, trusted, _OPTIONS)
        elif self._headers and not is_loopback(host):
            raise InputError(
                f"The token would travel to {address} unencrypted. Give --tls_ca, or neither"
                f" --token_file nor {TOKEN_VARIABLE}."
            )
        else:
            self.channel = grpc.insecure_channel(address, _OPTIONS)
        self._name = f"The {service} at {address}"
        self._checks = (
            "the address" if credentials.tls_ca else "the address and its need of --tls_ca"
        )
        self._wait_seconds = wait_seconds
        self._stop = stop

    def retry(self, attempt: Callable[[float], Reply]) -> Reply:
        """Repeat `attempt(timeout)` while the failure may pass. It must be safe to repeat."""
        deadline = time.monotonic() + self._wait_seconds
        pause = _PAUSE_SECONDS
        while True:
            try:
                return attempt(max(deadline - time.monotonic(), _SHORTEST_DEADLINE_SECONDS))
            except grpc.RpcError as error:
                cause = f"{error.code().name}: {error.details()}"
                self._refuse_unless_passing(error, cause)
                trailers = [trailer.key for trailer in error.trailing_metadata() or ()]
                is_busy = BUSY in trailers or bool(_OVERLOADED.search(cause))
                if not is_busy and time.monotonic() >= deadline:
                    raise Error(
                        f"{self._name} did not answer within {self._wait_seconds:g} s. Start it, or"
                        f" check {self._checks}. ({cause})"
                    ) from error
            # Repeats cost a busy server time that it needs to catch up, and an absent one none.
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS) if is_busy else _PAUSE_SECONDS
            (self._stop or threading.Event()).wait(pause * _JITTER.uniform(0.5, 1.5))
            self._check_stop()
            if is_busy:
                deadline = time.monotonic() + self._wait_seconds

    def send(self, method: Any, request: Any, timeout: float) -> Any:
        """One attempt. A request to stop ends it, so that a server that hangs delays no save."""
        if self._stop is None:
            return method(request, timeout=timeout, metadata=self._headers)
        reply = method.future(request, timeout=timeout, metadata=self._headers)
        try:
            while True:
                try:
                    return reply.result(_PAUSE_SECONDS)
                except grpc.FutureTimeoutError:
                    self._check_stop()
        finally:
            reply.cancel()

    def request(self, method: Any, request: Any) -> Any:
        return self.retry(lambda timeout: self.send(method, request, timeout))

    def is_serving(self) -> bool:
        check = health_pb2_grpc.HealthStub(self.channel).Check
        return bool(
            (reply := self.request(check, health_pb2.HealthCheckRequest())).status == reply.SERVING
        )

    def _refuse_unless_passing(self, error: grpc.RpcError, cause: str) -> None:
        if _DISTRUSTED.search(cause):
            raise InputError(
                f"{self._name} failed the TLS handshake. It must have a certificate for that host"
                f" name, from the issuer in --tls_ca. ({cause})"
            ) from error
        if error.code() not in _PASSING and not _OVERLOADED.search(cause):
            kind = InputError if error.code() in _CALLERS_FAULT else Error
            raise kind(f"{self._name} refused the call. {cause}") from error

    def _check_stop(self) -> None:
        if self._stop and self._stop.is_set():
            raise Interrupted(f"Stopped while waiting. {self._name} had not answered.")
