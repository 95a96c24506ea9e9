"""The client's end of a gRPC connection, whose calls wait a bounded time for an absent server."""

import random
import re
import ssl
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tfrl.errors import Error, InputError, Interrupted
from tfrl.files.reading import read_bytes
from tfrl.rpc.config import (
    BUSY,
    CLIENT_OPTIONS,
    SYSTEM_ROOTS,
    TOKEN_VARIABLE,
    Credentials,
    is_loopback,
    read_token,
    token_header,
)

Reply = TypeVar("Reply")
Code = grpc.StatusCode

_TRANSIENT = (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.CANCELLED, Code.ABORTED)
_INPUT_ERRORS = (
    Code.INVALID_ARGUMENT,
    Code.FAILED_PRECONDITION,
    Code.RESOURCE_EXHAUSTED,
    Code.UNAUTHENTICATED,
)
# gRPC gives these the codes of an oversize message and of an absent server.
_OVERLOADED = re.compile("Concurrent RPC limit")
_TLS_FAILURE = re.compile("CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|Hostname Verification")
_MIN_TIMEOUT_SECONDS = 10  # However short the wait, a server that is there gets time to work.
_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.1, 8
_JITTER = random.SystemRandom()  # Trainers with one seed should not all come back at once.


class Connection:
    """A channel to one server, with retries, the token, and errors that name the remedy.

    Args:
        service: What error messages call the server, such as "critic server".
        address: The server's HOST:PORT.
        wait_seconds: How long a call waits for an absent server. A busy one is waited for as long
            as it says that it is working.
        credentials: The certificate to trust, and the token to send.
        stop: An event that, once it is set, makes a waiting call raise `Interrupted`.
    """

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
            tls = _channel_credentials(credentials.tls_ca)
            self.channel = grpc.secure_channel(address, tls, CLIENT_OPTIONS)
        elif self._headers and not is_loopback(host):
            raise InputError(
                f"The token would travel to {address} unencrypted. Give --tls_ca, or neither"
                f" --token_file nor {TOKEN_VARIABLE}."
            )
        else:
            self.channel = grpc.insecure_channel(address, CLIENT_OPTIONS)
        self._name = f"The {service} at {address}"
        self._tls_hint = "" if credentials.tls_ca else " and its need of --tls_ca"
        self._wait_seconds, self._stop = wait_seconds, stop

    def retry(self, attempt: Callable[[float], Reply]) -> Reply:
        """Calls `attempt(timeout)` until it has no transient failure. It must be safe to repeat."""
        deadline = time.monotonic() + self._wait_seconds
        pause, stop = _PAUSE_SECONDS, self._stop or threading.Event()
        while True:
            try:
                return attempt(max(deadline - time.monotonic(), _MIN_TIMEOUT_SECONDS))
            except grpc.RpcError as error:
                cause = f"{error.code().name}: {error.details()}"
                self._raise_unless_transient(error, cause)
                trailers = [trailer.key for trailer in error.trailing_metadata() or ()]
                is_busy = BUSY in trailers or bool(_OVERLOADED.search(cause))
                if not is_busy and time.monotonic() >= deadline:
                    raise Error(
                        f"{self._name} did not answer within {self._wait_seconds:g} s. Start it, or"
                        f" check the address{self._tls_hint}. ({cause})"
                    ) from error
            # Repeats cost a busy server time that it needs to catch up, and an absent one none.
            pause = min(2 * pause, _MAX_PAUSE_SECONDS) if is_busy else _PAUSE_SECONDS
            stop.wait(pause * _JITTER.uniform(0.5, 1.5))
            self._check_stop()
            if is_busy:
                deadline = time.monotonic() + self._wait_seconds

    def send(self, method: Any, request: Any, timeout: float) -> Any:
        """Calls a stub's method once. `stop` ends the call, so a hung server delays no save."""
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
        """Calls a stub's method, with retries, and returns its reply."""
        return self.retry(lambda timeout: self.send(method, request, timeout))

    def is_serving(self) -> bool:
        """Tells whether the server's health service reports SERVING."""
        check = health_pb2_grpc.HealthStub(self.channel).Check
        reply = self.request(check, health_pb2.HealthCheckRequest())
        return bool(reply.status == reply.SERVING)

    def _raise_unless_transient(self, error: grpc.RpcError, cause: str) -> None:
        if _TLS_FAILURE.search(cause):
            raise InputError(
                f"{self._name} failed the TLS handshake. It must have a certificate for that host"
                f" name, from the issuer in --tls_ca. ({cause})"
            ) from error
        if error.code() not in _TRANSIENT and not _OVERLOADED.search(cause):
            kind = InputError if error.code() in _INPUT_ERRORS else Error
            raise kind(f"{self._name} refused the call. {cause}") from error

    def _check_stop(self) -> None:
        if self._stop and self._stop.is_set():
            raise Interrupted(f"Stopped while waiting. {self._name} had not answered.")


def _channel_credentials(tls_ca: str) -> grpc.ChannelCredentials:
    """Returns a client's TLS credentials, which trust that PEM file or the public issuers."""
    if tls_ca == SYSTEM_ROOTS:
        return grpc.ssl_channel_credentials()
    roots = read_bytes(Path(tls_ca))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(tls_ca)
    except OSError:
        raise InputError(f"{tls_ca}: not a PEM certificate. Check --tls_ca.") from None
    return grpc.ssl_channel_credentials(roots)
