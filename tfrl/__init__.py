"""Reinforcement learning for text and reasoning.

The names in `__all__` and the module `tfrl.models` are public. Every other module is private.
"""

import importlib
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tfrl import models as models
    from tfrl.agents.api import Policy, train_agent
    from tfrl.api import Summarizer, Trained, rouge, train
    from tfrl.critic.client import CriticClient
    from tfrl.critic.types import Episodes, Feature, Schema
    from tfrl.errors import Error, InputError
    from tfrl.rules.api import Rules, train_rules

if sys.platform == "win32":  # An `ImportError` would end the command with a traceback.
    sys.exit("tfrl does not run on Windows itself. Install it in WSL 2, Windows' own Linux.")

__version__ = "0.2.0"

# The module of each public name. It is imported at its first use, since every command's start
# passes through here.
_MODULES = {
    **dict.fromkeys(("Summarizer", "Trained", "rouge", "train"), "api"),
    **dict.fromkeys(("Policy", "train_agent"), "agents.api"),
    **dict.fromkeys(("Rules", "train_rules"), "rules.api"),
    "CriticClient": "critic.client",
    **dict.fromkeys(("Episodes", "Feature", "Schema"), "critic.types"),
    **dict.fromkeys(("Error", "InputError"), "errors"),
}
__all__ = ["Policy", "Rules", "Summarizer", "Trained", "rouge", "train"]
__all__ += ["train_agent", "train_rules"]
__all__ += ["CriticClient", "Episodes", "Error", "Feature", "InputError", "Schema"]

if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> object:
        if name == "models":  # It imports TensorFlow, so `from tfrl import *` leaves it out.
            return importlib.import_module("tfrl.models")
        if name not in _MODULES:
            raise AttributeError(f"module 'tfrl' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tfrl.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__", "models"]
