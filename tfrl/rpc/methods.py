"""A service's calls, written once for both gRPC and JSON over HTTP, and how they fail."""

import logging
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import Message

from tfrl.errors import Error, InputError

_log = logging.getLogger(__name__)

Code = grpc.StatusCode
MAX_DETAILS_LENGTH = 600  # gRPC replaces a status whose trailers pass 8 KiB.


class Refusal(Error):
    """A call fails with this status, and its client is shown the message."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message[:MAX_DETAILS_LENGTH])
        self.code = code


class Method(NamedTuple):
    """One call. `answer` gets the request, and an event that is set if the client goes away."""

    name: str  # In the .proto file.
    path: str  # For HTTP.
    request_type: type[Message]
    answer: Callable[[Any, threading.Event], Message]

    def __call__(self, request: Message, abandoned: threading.Event) -> Message:
        """Returns the reply, or raises a `Refusal`. An unforeseen error's text is only logged."""
        try:
            return self.answer(request, abandoned)
        except Refusal:
            raise
        except InputError as error:
            raise Refusal(Code.INVALID_ARGUMENT, str(error)) from None
        except Exception as error:
            _log.error("%s failed: %s", self.name, repr(error)[:MAX_DETAILS_LENGTH])
            raise Refusal(Code.INTERNAL, "The call failed. The server's log says why.") from None
