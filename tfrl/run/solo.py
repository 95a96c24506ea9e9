"""The folder of a run that one process both trains and validates."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tfrl.errors import InputError
from tfrl.files.documents import Format
from tfrl.run.checkpoints import Checkpoint, Keeper
from tfrl.run.folder import check_kind, check_links, locked
from tfrl.run.solo_settings import SETTINGS, SPLIT_VERSION, RunKind, check_changes
from tfrl.settings import Settings

_RESULT = Format("tfrl solo result", 1, {"figures": dict[str, float]})
# What any run writes only after its settings.json, and what marks a critic's or a dataset's folder.
_SIGNS_OF_USE = (
    *("train/*.index", "best/*.index", "metrics.jsonl", "result.json"),
    *("dqn/settings.json", "dataset.json"),
)


class SoloRun:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Keeper(path / "train")
        self.best_checkpoints = Keeper(path / "best")  # Each is at least as good as the one before.
        self._settings, self._result = path / "settings.json", path / "result.json"
        self._unrecorded: dict[str, Any] = {}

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
        check_kind(self.path, SETTINGS.name)
        flags = self.flags(command) if self._settings.exists() else {}
        return flags if self.checkpoints.steps() else {}

    def split_version(self, command: str) -> int:
        """Returns the version of the rules that split this run's data, which a resume keeps."""
        resumed = self._resumed(command)
        return int(resumed.note.get("split_version", 1)) if resumed else SPLIT_VERSION

    def data_note(self, command: str, data: object, origin: str) -> dict[str, Any]:
        """A fingerprint for checkpoints' notes. A resumed run refuses data with another."""
        fingerprint = hashlib.sha256(json.dumps(data).encode()).hexdigest()
        note = {"data": fingerprint, "split_version": self.split_version(command)}
        resumed = self._resumed(command)
        if resumed and resumed.note["data"] != note["data"]:
            raise InputError(
                f"{self.path} was trained on other data than {origin} now gives. Change --exp_name."
            )
        return note

    @contextlib.contextmanager
    def owned(self, kind: RunKind) -> Iterator[None]:
        """Locks the folder for training, unless that would take it over from something else."""
        check_links(self.path)
        patterns = (*_SIGNS_OF_USE, *kind.outputs)
        found = next((path for pattern in patterns for path in self.path.glob(pattern)), None)
        if found and not self._settings.exists():
            raise InputError(
                f"{self.path} holds {found.relative_to(self.path)}, but is no run of"
                f" `tfrl {kind.command}`. Change --exp_name."
            )
        with locked(self.checkpoints.folder, "trainer"):
            yield

    def settle(self, kind: RunKind, config: Settings, steps: int) -> None:
        """Checks the settings for training up to `steps`, and records those of a new run.

        A resumed run keeps its stored settings until `record_settings` is called, so that a resume
        which is refused, or cannot take a step, changes nothing.
        """
        stored, asked = self.earlier_flags(kind.command), config.flat()
        is_finished = max(self.checkpoints.steps(), default=0) >= steps
        check_changes(self.path, kind, stored, asked, is_finished)
        if is_finished:
            return
        self._unrecorded = {"command": kind.command, "flags": asked}
        self.best_checkpoints.folder.mkdir(exist_ok=True)
        if not stored:
            self.best_checkpoints.retain([])
            self.record_settings()

    def record_settings(self) -> None:
        """Stores what `settle` accepted, once, and removes the result that is now outdated."""
        if self._unrecorded:
            self._result.unlink(missing_ok=True)
            SETTINGS.write(self._settings, self._unrecorded)
            self._unrecorded = {}

    def best(self) -> Checkpoint:
        if best := self.best_checkpoints.latest():
            return best
        raise InputError(f"{self.path} has no validated checkpoint yet. Train it further.")

    def write_result(self, figures: Mapping[str, float]) -> None:
        _RESULT.write(self._result, {"figures": figures})

    def result(self) -> dict[str, float]:
        """Nothing until the run is finished."""
        return dict(_RESULT.read(self._result)["figures"]) if self._result.exists() else {}

    def _resumed(self, command: str) -> Checkpoint | None:
        return self.checkpoints.latest(only=()) if self.earlier_flags(command) else None

    def _read(self) -> dict[str, Any]:
        if not self._settings.exists():
            raise InputError(f"{self.path} holds no run. Check the path, or train one.")
        return SETTINGS.read(self._settings)
