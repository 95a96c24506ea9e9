"""TLS and bearer tokens for gRPC. No message or log line here may contain a token."""

import hmac
import ipaddress
import os
import re
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import grpc

from tfrl.errors import InputError
from tfrl.files.reading import read_bytes, read_text
from tfrl.rpc.config import SYSTEM_ROOTS, TOKEN_VARIABLE

_HEADER = "authorization"
_HEALTH_METHODS = "/grpc.health.v1.Health/"  # A scheduler's probes cannot send a token.


def is_loopback(host: str) -> bool:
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


def token_header(token: str) -> tuple[tuple[str, str], ...]:
    """Returns the gRPC metadata that carries the token, which is empty without one."""
    return ((_HEADER, f"Bearer {token}"),) if token else ()


class TokenCheck(grpc.ServerInterceptor):
    """Refuses a call that lacks the token, before its message is read. Health checks need none."""

    def __init__(self, token: str) -> None:
        self._expected = token_header(token)[0][1].encode()

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        given = str(dict(details.invocation_metadata).get(_HEADER, "")).encode(errors="replace")
        if details.method.startswith(_HEALTH_METHODS) or hmac.compare_digest(given, self._expected):
            return continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


def _refuse(requests: Any, context: grpc.ServicerContext) -> NoReturn:
    context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        f"The token is missing or wrong. Give the server's with --token_file or {TOKEN_VARIABLE}.",
    )


def server_credentials(cert: str, key: str) -> grpc.ServerCredentials:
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


def channel_credentials(tls_ca: str) -> grpc.ChannelCredentials:
    """Returns a client's TLS credentials, which trust that PEM file or the public issuers."""
    if tls_ca == SYSTEM_ROOTS:
        return grpc.ssl_channel_credentials()
    roots = read_bytes(Path(tls_ca))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(tls_ca)
    except OSError:
        raise InputError(f"{tls_ca}: not a PEM certificate. Check --tls_ca.") from None
    return grpc.ssl_channel_credentials(roots)
