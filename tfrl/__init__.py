"""Reinforcement learning for text and reasoning. Every module below this one is private."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tfrl.api import Policy, Rules, Summarizer, Trained, rouge, train
    from tfrl.critic.client import CriticClient
    from tfrl.critic.types import Episodes, Feature, Schema
    from tfrl.errors import Error, InputError

__all__ = [
    "CriticClient",
    "Episodes",
    "Error",
    "Feature",
    "InputError",
    "Policy",
    "Rules",
    "Schema",
    "Summarizer",
    "Trained",
    "rouge",
    "train",
]

# Each is imported at its first use, since every command's start passes through here.
_HOMES = {
    "Policy": "api",
    "Rules": "api",
    **dict.fromkeys(("Summarizer", "rouge"), "api"),
    **dict.fromkeys(("Trained", "train"), "api"),
    "CriticClient": "critic.client",
    **dict.fromkeys(("Episodes", "Feature", "Schema"), "critic.types"),
    **dict.fromkeys(("Error", "InputError"), "errors"),
}

if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tfrl' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tfrl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
