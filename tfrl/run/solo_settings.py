"""The stored settings of an agent's or an application's run, and which changes it accepts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tfrl.errors import InputError
from tfrl.files.documents import Format
from tfrl.run.folder import refuse_unused_changes
from tfrl.settings import differences

SETTINGS = Format("tfrl solo run", 1, {"command": str, "flags": dict[str, Any]})
# Version 1 shuffled the data, and knew fewer names of splits. Checkpoints note their run's version.
SPLIT_VERSION = 2
# These only say where the data is and how it was saved. Its fingerprint guards what it holds.
_SOURCE_FLAGS = ("data_path", "games_dir", "benchmark", "encoding", "delimiter")


class RunKind(NamedTuple):
    """What one command's runs allow when they are started again."""

    command: str
    fixed: tuple[str, ...]  # Flags that keep their first values.
    length_flag: str = ""  # The flag that makes a run longer, if one does.
    test_flags: tuple[str, ...] = ()  # Flags that a finished run can be tested again with.
    outputs: tuple[str, ...] = ()  # What it writes in its folder, beside what every run does.


def absolute(flags: Mapping[str, Any], *paths: str) -> dict[str, Any]:
    """Returns the flags with those named in `paths` made absolute, to resume from any folder."""
    return {
        **flags,
        **{name: str(Path(flags[name]).absolute()) for name in paths if flags.get(name)},
    }


def stored_flags(folder: Path) -> dict[str, Any]:
    """Returns the flags of the run in a folder, or nothing if there is no run."""
    path = folder / "settings.json"
    return dict(SETTINGS.read(path)["flags"]) if path.exists() else {}


def is_same(stored: Any, asked: Any) -> bool:
    """Tells whether a flag has its stored value, or names the stored file in another way.

    A file of the same name also counts if the stored one is gone, as when a project was moved.
    """
    if not (isinstance(stored, str) and isinstance(asked, str) and Path(stored).is_absolute()):
        return bool(stored == asked)
    before, after = Path(stored), Path(asked)
    return before.resolve() == after.resolve() if before.exists() else before.name == after.name


def check_changes(
    folder: Path,
    kind: RunKind,
    stored: Mapping[str, Any],
    asked: Mapping[str, Any],
    is_finished: bool,
) -> None:
    """Refuses flags that a resumed run cannot change, or that no training step would use."""
    free = (*_SOURCE_FLAGS, *kind.test_flags)
    changed = {
        name: value
        for name, value in stored.items()
        if name in asked and name not in free and not is_same(value, asked[name])
    }
    is_final = is_finished and not kind.length_flag
    if fixed := {name: x for name, x in changed.items() if name in kind.fixed or is_final}:
        raise InputError(
            f"The run {folder} differs: its {differences(fixed, asked)}. Leave out"
            f" --{', --'.join(fixed)}, or change --exp_name to start a new run."
        )
    if is_finished:
        refuse_unused_changes(folder, changed, asked, f"Raise --{kind.length_flag}")
