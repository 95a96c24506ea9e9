"""Finds a command's module, builds the parser of its flags, and checks them against its --mode.

A command is a module with a docstring, a `Settings` class named `Options` and
`run(options, given)`, which returns what `--json` prints. It imports TensorFlow only inside `run`.
It may also have:

- `DEFAULT_RECIPE`, which says what applies without `--config`, if it takes that flag.
- `ARGUMENTS`, which shows what it takes beside flags.
- `DEFAULTS`, which replace the defaults that its settings declare.
- `FROM_RUN`, the names of the flags whose defaults are a run's own settings.
- `EXAMPLE`, a command line for its help.
- `COMMON_FLAGS`, the names of the flags that `--help` shows, separated by spaces. Their order is
  that of the help's groups. Without it, `--help` shows every flag.
"""

import importlib
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from tfrl.errors import InputError
from tfrl.flags import FlagParser, Given, recipes_of
from tfrl.training.run_dir import RunDir, is_same_value


def module_of(command: str) -> ModuleType:
    """Imports the module of a command."""
    return importlib.import_module(f"tfrl.bin.{command.replace('-', '_')}")


def parser_of(command: str) -> FlagParser:
    """Returns the parser of a command's flags."""
    module = module_of(command)
    default_recipe = getattr(module, "DEFAULT_RECIPE", "")
    return FlagParser(command, module.Options, default_recipe, hasattr(module, "ARGUMENTS"))


def shipped_recipe(command: str, recipe: str) -> dict[str, Any]:
    """Returns the flags that a command's recipe sets, or nothing if none has that name."""
    return parser_of(command).read_recipe(recipe) if recipe in recipes_of(command) else {}


def flags_for_mode(
    given: Given,
    mode: str,
    modes: Mapping[str, Collection[str]],
    folder: Path,
    meant: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Returns the given flags that `mode` uses, and refuses any that it would ignore.

    A recipe may hold the flags of all modes. A training flag may also repeat the run's own value,
    so that a mode can be added to the command that trained the run.

    Args:
        given: The command line.
        mode: The mode that it asks for.
        modes: The flags that each mode uses. A flag that none of them lists belongs to all.
        folder: The run's folder.
        meant: For a flag that is easily mistaken for one of this mode's, the name of that one.
    """
    used, meant = {}, meant or {}
    for name, value in given.values.items():
        owners = [other for other, names in modes.items() if name in names]
        if not owners or mode in owners:
            used[name] = value
        elif name not in given.only_in_recipe:
            message = (
                f"--mode={mode} does not use --{name}: for that flag you need"
                f" --mode={' or --mode='.join(owners)}."
            )
            if name in meant and meant[name] not in given.values:
                raise InputError(f"{message} Did you mean --{meant[name]}?")
            is_trained = "train" in owners and (folder / "settings.json").exists()
            stored = RunDir.open(folder).stored_flags() if is_trained else {}
            if name not in stored:
                raise InputError(f"{message} Change the mode, or leave the flag out.")
            if not is_same_value(stored[name], value):
                raise InputError(
                    f"{message} The run's {name} is {stored[name]}, not {value}. Change the mode,"
                    " or leave the flag out."
                )
    return used
