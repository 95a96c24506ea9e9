"""What both ends of a gRPC connection share: its limits, their settings, and the bearer token.

Settings hold the paths of secrets, and never the secrets themselves. No message or log line may
contain a token.
"""

import hmac
import ipaddress
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from tfrl.errors import InputError
from tfrl.files.reading import read_text
from tfrl.settings import Settings, setting

MAX_MESSAGE_BYTES = 64 * 2**20
BUSY = "tfrl-busy"  # A trailer with UNAVAILABLE: the server is working, and will get to the call.
TOKEN_VARIABLE = "TFRL_TOKEN"
NO_HTTP = -1  # As --http_port.
SYSTEM_ROOTS = "system"  # As --tls_ca: the public issuers.

# A host that vanishes closes no connection, so only pings notice. A server must allow their rate.
_PING_MS = 10_000
CLIENT_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", _PING_MS),
    ("grpc.keepalive_timeout_ms", _PING_MS),
    ("grpc.http2.ping_timeout_ms", _PING_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),  # It may come back on another host.
)
SERVER_OPTIONS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", _PING_MS // 2),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.so_reuseport", 0),  # Otherwise a second server shares the port without complaint.
)


class Limits(NamedTuple):
    """What a server takes on."""

    request_bytes: int = MAX_MESSAGE_BYTES
    threads: int = 32  # That answer calls, for each protocol.
    grace_seconds: int = 5  # How long running calls may go on once the server is stopping.


def http_port_setting(served: str) -> Any:
    """Declares `--http_port`, at which a server offers what is `served`."""
    description = (
        f"Also serve {served} over HTTP on this port; 0 picks a free one, and {NO_HTTP} serves no"
        " HTTP. It needs the `serve` extra."
    )
    return setting(NO_HTTP, description, at_least=NO_HTTP, at_most=65535, group=ListenConfig.TITLE)


def _token_setting() -> Any:
    return setting("", f"A file with the server's token; by default it is ${TOKEN_VARIABLE}.")


class Credentials(Settings):
    """Which certificate a client trusts, and which token it sends."""

    tls_ca: str = setting(
        "",
        "Use TLS, and trust this PEM file: the server's certificate or its issuer's."
        f" `{SYSTEM_ROOTS}` trusts the public issuers.",
    )
    token_file: str = _token_setting()


class ListenConfig(Settings):
    """Where a server listens, and how it is secured."""

    TITLE = "Server"

    host: str = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(50051, "The port; 0 picks a free one.", at_least=0, at_most=65535)
    tls_cert: str = setting("", "Use TLS, with this certificate chain (PEM).")
    tls_key: str = setting("", "The private key (PEM) of --tls_cert, without a passphrase.")
    token_file: str = _token_setting()
    insecure: bool = setting(False, "Allow a --host beyond loopback without both TLS and a token.")

    def validate(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise InputError("--tls_cert and --tls_key need each other. Give both.")


def is_loopback(host: str) -> bool:
    """Tells whether traffic to this host stays on the machine. No name is looked up."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def read_token(file: str) -> str:
    """Returns the token in `file` if that is given, else the environment's, else ""."""
    token = (read_text(Path(file)) if file else os.environ.get(TOKEN_VARIABLE, "")).strip()
    if (file or token) and not re.fullmatch("[!-~]{1,1024}", token):
        raise InputError(
            f"{file or TOKEN_VARIABLE}: a token is 1 to 1,024 ASCII characters without spaces. Make"
            " one with `openssl rand -hex 32`."
        )
    return token


def has_token(authorization: str, token: str) -> bool:
    """Tells whether the value of an `authorization` header carries the token."""
    [(_, expected)] = token_header(token)
    return hmac.compare_digest(authorization.encode(errors="replace"), expected.encode())


def token_header(token: str) -> tuple[tuple[str, str], ...]:
    """Returns the gRPC metadata that carries the token, which is empty without one."""
    return (("authorization", f"Bearer {token}"),) if token else ()
