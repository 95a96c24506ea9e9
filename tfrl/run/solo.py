"""The folder of a run that one process both trains and validates."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from tfrl.errors import InputError
from tfrl.files.documents import Format
from tfrl.run.checkpoints import Checkpoint, Keeper
from tfrl.run.folder import check_links, locked
from tfrl.settings import Settings, differences

_log = logging.getLogger(__name__)

_SETTINGS = Format("tfrl solo run", 1, {"command": str, "flags": dict[str, Any]})
_RESULT = Format("tfrl solo result", 1, {"figures": dict[str, float]})


def absolute(flags: Mapping[str, Any], *paths: str) -> dict[str, Any]:
    """So that a run resumes from any folder."""
    return {
        **flags,
        **{name: str(Path(flags[name]).absolute()) for name in paths if flags.get(name)},
    }


class SoloRun:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Keeper(path / "train")
        self.best_checkpoints = Keeper(path / "best")  # Each is at least as good as the one before.
        self._settings, self._result = path / "settings.json", path / "result.json"

    def command(self) -> str:
        return str(self._read()["command"])

    def flags(self, *commands: str) -> dict[str, Any]:
        """Of a run that one of these commands made."""
        stored = self._read()
        if stored["command"] not in commands:
            raise InputError(
                f"{self.path} is a run of `tfrl {stored['command']}`, not of {'|'.join(commands)}."
                " Change --exp_name."
            )
        return dict(stored["flags"])

    def earlier_flags(self, command: str) -> dict[str, Any]:
        """Nothing for a new run, or one that never saved."""
        flags = self.flags(command) if self._settings.exists() else {}
        return flags if self.checkpoints.steps() else {}

    def flags_for_use(
        self, command: str, overrides: Mapping[str, Any], fixed: Collection[str]
    ) -> dict[str, Any]:
        """For using what the run learnt, with another seed if need be."""
        stored = self.flags(command)
        kept = {name: stored.get(name) for name in fixed if name != "seed"}
        if clash := differences(kept, flags := {**stored, **overrides}):
            raise InputError(f"The run {self.path} differs: its {clash}. Leave that flag out.")
        return flags

    def data_note(self, command: str, data: object, origin: str) -> dict[str, str]:
        """A fingerprint for checkpoints' notes. A resumed run refuses data with another."""
        note = {"data": hashlib.sha256(json.dumps(data).encode()).hexdigest()}
        resumed = self.checkpoints.latest(only=()) if self.earlier_flags(command) else None
        if resumed and resumed.note["data"] != note["data"]:
            raise InputError(
                f"{self.path} was trained on other data than {origin} now gives. Change --exp_name."
            )
        return note

    @contextlib.contextmanager
    def owned(self) -> Iterator[None]:
        check_links(self.path)
        with locked(self.checkpoints.folder, "trainer"):
            yield

    def settle(self, command: str, config: Settings, fixed: Collection[str], steps: int) -> None:
        """Store the settings for training up to `steps`. A resumed run keeps the `fixed` ones."""
        before, after = self.earlier_flags(command), config.flat()
        if clash := differences({k: v for k, v in before.items() if k in fixed}, after):
            raise InputError(f"The run {self.path} differs: its {clash}. Change --exp_name.")
        if max(self.checkpoints.steps(), default=0) >= steps:
            if unused := differences(before, after):
                _log.warning("The run is finished, and keeps its settings: %s.", unused)
            return
        self.best_checkpoints.folder.mkdir(exist_ok=True)
        if not before:
            self.best_checkpoints.retain([])
        self._result.unlink(missing_ok=True)
        _SETTINGS.write(self._settings, {"command": command, "flags": after})

    def best(self) -> Checkpoint:
        if best := self.best_checkpoints.latest():
            return best
        raise InputError(f"{self.path} has no validated checkpoint yet. Train it further.")

    def write_result(self, figures: Mapping[str, float]) -> None:
        _RESULT.write(self._result, {"figures": figures})

    def result(self) -> dict[str, float]:
        """Nothing until the run is finished."""
        return dict(_RESULT.read(self._result)["figures"]) if self._result.exists() else {}

    def _read(self) -> dict[str, Any]:
        if not self._settings.exists():
            raise InputError(f"{self.path} holds no run. Check the path, or train one.")
        return _SETTINGS.read(self._settings)
