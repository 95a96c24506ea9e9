"""Code that tfrl does not bring: the user's own modules and environments, and the extras."""

import contextlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from tfrl.errors import Error, InputError


def users_module(name: str) -> ModuleType:
    """Imports a module that the user has just named. A name from a run folder must not get here."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)  # Last, so that it hides no installed package.
    return importlib.import_module(name)


@contextlib.contextmanager
def explaining_env_errors(env: str) -> Iterator[None]:
    """Turns an exception in a Gymnasium environment's own code into a message that locates it."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise Error(
            f"Playing {env} raised {error!r} at {place.filename}, line {place.lineno}."
            " Check the environment with gymnasium.utils.env_checker.check_env."
        ) from error


def require_extra(extra: str, *modules: str) -> None:
    """Refuses to go on if any of these modules, which the extra installs, is missing."""
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise InputError(
            f"This needs {missing[0]}, from tfrl's `{extra}` extra. In a clone, install it with"
            f" `pip install '.[{extra}]'`."
        )
