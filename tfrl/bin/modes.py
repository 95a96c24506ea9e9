"""Refuses a flag that belongs to another --mode of a command, and would be ignored."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tfrl.bin.flags import Given
from tfrl.errors import InputError
from tfrl.training.solo import is_same, stored_flags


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
            stored = stored_flags(folder) if "train" in owners else {}
            if name not in stored:
                raise InputError(f"{message} Change the mode, or leave the flag out.")
            if not is_same(stored[name], value):
                raise InputError(
                    f"{message} The run's {name} is {stored[name]}, not {value}. Change the mode,"
                    " or leave the flag out."
                )
    return used
