"""Importing what tfrl does not bring: the user's own modules, and its extras."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from tfrl.errors import InputError


def users_module(name: str) -> ModuleType:
    """Only for a name that the user has just given: a run folder must not run code."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # Last, so that it hides no installed package.
    return importlib.import_module(name)


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise InputError(
            f"This needs {missing[0]}, from tfrl's `{extra}` extra. In a clone, install it with"
            f" `pip install '.[{extra}]'`."
        )
