"""The settings that bound what a request to `tfrl serve` may ask for."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from google.protobuf.message import Message

from tfrl.errors import InputError
from tfrl.settings import Settings, setting

AnySettings = TypeVar("AnySettings", bound=Settings)


class ServingConfig(Settings):
    """How much work the server takes on, and how it batches it."""

    TITLE = "Load"

    batch_size: int = setting(
        16, "The most articles or questions that share one batch.", at_least=1, at_most=256
    )
    max_requests: int = setting(
        64, "Refuse a request while this many are under way.", at_least=1, at_most=1024
    )
    max_articles: int = setting(256, "The most articles, or chunks, in one request.", at_least=1)
    max_top_k: int = setting(
        50, "The most tokens, answers or proofs that a request may ask for.", at_least=1
    )


def with_request(settings: AnySettings, request: Message) -> AnySettings:
    """Returns the settings with the values of the request's fields that have their names."""
    try:
        return settings.overridden({field.name: value for field, value in request.ListFields()})
    except InputError as error:
        raise naming_fields(error) from None


def naming_fields(error: InputError) -> InputError:
    """Returns an error about flags as one about the request's fields of the same names."""
    return InputError(re.sub(r"(?<!\S)--(?=[a-z])", "", str(error)))


def check_range(values: Mapping[str, Any], name: str, most: int, flag: str) -> None:
    """Refuses a value unless it is from 1 to `most`, which the server's `flag` has set."""
    if not 1 <= values[name] <= most:
        raise InputError(
            f"{name} must be from 1 to {most}, but is {values[name]}. The server's --{flag} sets"
            " that limit."
        )
