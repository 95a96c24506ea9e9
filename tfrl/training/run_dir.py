"""A run's folder: what it stores, who may write there, and whether to start, resume or refuse."""

import contextlib
import dataclasses
import hashlib
import json
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, TypeVar

import msgspec

from tfrl.errors import InputError
from tfrl.files.documents import Format
from tfrl.files.guards import check_free, check_links, locked
from tfrl.files.writing import replacing
from tfrl.settings import Settings, differences, setting
from tfrl.training.checkpoints import Checkpoint, CheckpointManager
from tfrl.training.metrics import MetricsWriter

Config = TypeVar("Config", bound=Settings)

# Version 1 shuffled the data, and knew fewer names of splits. Checkpoints store the version.
SPLIT_VERSION = 2


class RunLocation(Settings):
    """The two flags that name a run's folder."""

    TITLE = "Run"

    log_root: str = setting("runs", "The folder that holds runs.")
    exp_name: str = setting("default", "The name of this run's folder, inside --log_root.")

    @property
    def path(self) -> Path:
        return Path(self.log_root, self.exp_name)

    @staticmethod
    def of(path: Path) -> "RunLocation":
        return RunLocation(str(path.parent), path.name)


class RunKind(NamedTuple):
    """What sets one command's runs apart."""

    command: str
    length_flag: str = ""  # The flag that makes a finished run longer, if one does.
    path_flags: tuple[str, ...] = ()  # These are stored as absolute paths, to resume from anywhere.
    outputs: tuple[str, ...] = ()  # Globs of the files that it writes, beside every run's.
    # Settings that older runs do not store, and the values that describe how those runs work.
    implied_flags: Mapping[str, Any] = MappingProxyType({})


class _StoredSettings(msgspec.Struct):
    command: str
    flags: dict[str, Any]


class _StoredResult(msgspec.Struct):
    metrics: dict[str, float] = msgspec.field(name="figures")


_RESULT = Format("tfrl solo result", 1, _StoredResult)


class RunDir:
    """The folder of one training run.

    A command uses it in this order:

        config = run.resolve(Config, given_flags)
        with run.lock():
            run.check_data(data, config.data_path)
            run.save_config(config, max_steps)
            train_loop(run, learner, ...)

    The agents and the applications use this class as it is. The summarizer and the rule learner
    subclass it, because they lay their files out as the original programs do.
    """

    FORMAT: ClassVar[Format[Any]] = Format("tfrl solo run", 1, _StoredSettings)
    # The files that describe the settings. A resume that saves no checkpoint puts them back.
    SETTINGS_FILES: ClassVar[tuple[str, ...]] = ("settings.json", "result.json")
    # A folder that has one of these, but no settings.json, belongs to something else.
    SIGNS_OF_USE: ClassVar[tuple[str, ...]] = (
        *("train/*.index", "best/*.index", "ckpt/*.index", "metrics.jsonl", "result.json"),
        *("dqn/settings.json", "dataset.json"),
    )
    # A run that has all of these was trained to its end.
    SIGNS_OF_RESULT: ClassVar[tuple[str, ...]] = ("result.json",)

    def __init__(self, path: Path, kind: RunKind) -> None:
        self.path = path
        self.kind = kind
        self.settings_file = path / "settings.json"
        self.checkpoints = CheckpointManager(path / "train")
        self.best_checkpoints = CheckpointManager(path / "best")
        self.lock_folder = self.checkpoints.folder
        self.events_folder = path / "events"
        self._data_metadata: dict[str, Any] = {}

    @staticmethod
    def open(path: Path, *commands: str) -> "RunDir":
        """Returns the run of an agent or application, which one of `commands` must have made."""
        command = RunDir(path, RunKind(""))._stored().command
        if commands and command not in commands:
            raise _other_command(path, command, commands)
        return RunDir(path, RunKind(command))

    # Settings.

    @property
    def is_resumed(self) -> bool:
        """Whether there is a checkpoint to go on from. A run that never saved one starts anew."""
        return self.settings_file.is_file() and bool(self.checkpoints.steps())

    def stored_flags(self) -> dict[str, Any]:
        """Returns the flags that the run was last trained with, and refuses any other folder."""
        stored = self._stored()
        if stored.command != self.kind.command:
            raise _other_command(self.path, stored.command, [self.kind.command])
        return {**self.kind.implied_flags, **stored.flags}

    def resumed_flags(self) -> dict[str, Any]:
        """Returns the stored flags of a run that resumes, or nothing for one that starts anew."""
        self._check_format()
        flags = self.stored_flags() if self.settings_file.is_file() else {}
        return flags if self.is_resumed else {}

    def resolve(
        self, cls: type[Config], given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
    ) -> Config:
        """Returns the settings to train with. A given flag wins, then the resumed run's own.

        `defaults` replace the class's own defaults in a new run.
        """
        flags = {**(self.resumed_flags() or defaults or {}), **given}
        return cls.from_flat(self.with_absolute_paths(flags))

    def with_absolute_paths(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the flags as a run stores them, so that it resumes from any folder."""
        paths = [name for name in self.kind.path_flags if flags.get(name)]
        return {**flags, **{name: str(Path(flags[name]).absolute()) for name in paths}}

    def load_config(self, cls: type[Config], given: Mapping[str, Any] | None = None) -> Config:
        """Returns the settings to use a trained run with: its own, except for the given flags."""
        return cls.from_flat({**self.stored_flags(), **(given or {})})

    def check_changes(self, config: Settings, remedy: str = "", free: Collection[str] = ()) -> None:
        """Refuses settings that the resumed run cannot take, going by their `on_resume`.

        Args:
            config: The settings that are asked for.
            remedy: Given only if the run is finished, so that no step would use a change. It
                says how to train further, as in "Raise --max_iter".
            free: More names that may differ this time.
        """
        if not (stored := self.resumed_flags()):
            return
        asked, free = config.flat(), {*free, *config.names("free")}
        changed = {
            name: value
            for name, value in config.from_flat(stored).flat().items()
            if name not in free and not is_same_value(value, asked[name])
        }
        is_final = bool(remedy) and not self.kind.length_flag
        fixed_names = changed.keys() if is_final else config.names("fixed")
        if fixed := {name: value for name, value in changed.items() if name in fixed_names}:
            raise InputError(
                f"The run {self.path} differs: its {differences(fixed, asked)}. Leave out"
                f" --{', --'.join(fixed)}, or change --exp_name to start a new run."
            )
        if changed and remedy:
            changes = "; ".join(f"--{name}={x}, not {asked[name]}" for name, x in changed.items())
            raise InputError(
                f"The run {self.path} is finished, and was trained with {changes}. {remedy} to"
                " continue with the change, or change --exp_name to start a new run."
            )

    def save_config(self, config: Settings, max_steps: int) -> None:
        """Checks the settings for training up to `max_steps`, and stores them if it is needed."""
        if max(self.checkpoints.steps(), default=0) >= max_steps:
            self.check_changes(config, f"Raise --{self.kind.length_flag}")
            return
        self.check_changes(config)
        self.best_checkpoints.folder.mkdir(exist_ok=True)
        if not self.is_resumed:
            self.best_checkpoints.keep([])
        (self.path / "result.json").unlink(missing_ok=True)
        self.FORMAT.write(self.settings_file, _StoredSettings(self.kind.command, config.flat()))

    # Data.

    @property
    def split_version(self) -> int:
        """The version of the rules that split this run's data, which a resume keeps."""
        resumed = self._resumed_metadata()
        return int(resumed.get("split_version", 1)) if resumed else SPLIT_VERSION

    def check_data(self, data: object, origin: str) -> None:
        """Refuses other data than a resumed run's. Checkpoints then store its fingerprint.

        `data` is anything that JSON can hold, and `origin` names it in the message.
        """
        fingerprint = hashlib.sha256(json.dumps(data).encode()).hexdigest()
        if self._resumed_metadata().get("data", fingerprint) != fingerprint:
            raise InputError(
                f"{self.path} was trained on other data than {origin} now gives. Change --exp_name."
            )
        self._data_metadata = {"data": fingerprint, "split_version": self.split_version}

    # Ownership.

    def check_writable(self) -> None:
        """Refuses a folder that training must not write in.

        That is one which belongs to something else, which another trainer is using, or which has
        results but no checkpoint to resume from.
        """
        check_links(self.path)
        self._check_format()
        patterns = (*self.SIGNS_OF_USE, *self.kind.outputs)
        found = next((path for pattern in patterns for path in self.path.glob(pattern)), None)
        if found and not self.settings_file.exists():
            raise InputError(
                f"{self.path} holds {found.relative_to(self.path)}, but is no run of"
                f" `tfrl {self.kind.command}`. Change --exp_name."
            )
        if not self.saved_steps() and all((self.path / x).exists() for x in self.SIGNS_OF_RESULT):
            raise InputError(
                f"{self.path} has results but no checkpoint to resume, and a new run would"
                " overwrite them. Change --exp_name."
            )
        check_free(self.lock_folder, "trainer")

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Owns the folder for training.

        If the block fails before a resumed run has saved anything, its settings are put back.
        """
        self.check_writable()
        with locked(self.lock_folder, "trainer"):
            saved = self.saved_steps()
            files = [self.path / name for name in self.SETTINGS_FILES]
            contents = {file: file.read_bytes() if file.exists() else None for file in files}
            try:
                yield
            except BaseException:
                if saved and self.saved_steps() == saved:
                    with contextlib.suppress(OSError):  # The first failure is the one to report.
                        _put_back(contents)
                raise

    # What `train_loop` calls.

    def saved_steps(self) -> list[int]:
        """Returns a list that changes whenever training saves a later checkpoint."""
        return self.checkpoints.steps()

    def latest(self) -> Checkpoint | None:
        """Returns the checkpoint that training resumes from, or None for a new run."""
        return self.checkpoints.latest()

    def save(self, checkpoint: Checkpoint, seconds: float) -> None:
        """Saves a checkpoint to resume from. `seconds` is the time that all steps have taken."""
        metadata = self._data_metadata | checkpoint.metadata | {"seconds": seconds}
        self.checkpoints.save(dataclasses.replace(checkpoint, metadata=metadata))

    def save_best(self, checkpoint: Checkpoint, score: float) -> None:
        """Saves the weights that have validated best so far. The newest in `best/` is the best."""
        metadata = self._data_metadata | checkpoint.metadata | {"score": score}
        self.best_checkpoints.write(dataclasses.replace(checkpoint, metadata=metadata))
        earlier = [step for step in self.best_checkpoints.steps() if step < checkpoint.step]
        self.best_checkpoints.keep_best([checkpoint.step, *reversed(earlier)])

    def metrics_writer(self, step: int) -> MetricsWriter:
        """Opens the metrics of a run that goes on from `step`."""
        return MetricsWriter(self.path, self.events_folder, step)

    def resume_hint(self, step: int) -> str:
        """Returns the sentence that ends an error message, if `step` was the last one saved."""
        return f"Step {step} is saved, and the same command resumes from there."

    # Results.

    def best(self) -> Checkpoint:
        """Returns the checkpoint that validated best."""
        if best := self.best_checkpoints.latest():
            return best
        raise InputError(f"{self.path} has no validated checkpoint yet. Train it further.")

    def write_result(self, metrics: Mapping[str, float]) -> None:
        _RESULT.write(self.path / "result.json", _StoredResult(dict(metrics)))

    def result(self) -> dict[str, float]:
        """Returns the test metrics of a finished run, or nothing if it is not finished."""
        file = self.path / "result.json"
        return _RESULT.read(file).metrics if file.exists() else {}

    def _stored(self) -> _StoredSettings:
        if not self.settings_file.exists():
            raise InputError(f"{self.path} holds no run. Check the path, or train one.")
        stored: _StoredSettings = self.FORMAT.read(self.settings_file)
        return stored

    def _resumed_metadata(self) -> dict[str, Any]:
        latest = self.checkpoints.latest(only=()) if self.resumed_flags() else None
        return latest.metadata if latest else {}

    def _check_format(self) -> None:
        """Refuses a folder whose `settings.json` is of another kind of run, or not tfrl's."""
        try:
            settings = json.loads(self.settings_file.read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
            return  # A damaged file is reported by whatever reads it.
        found, kind = isinstance(settings, dict) and settings.get("format"), self.FORMAT.name
        if found != kind:
            holds = f"a {found}" if found else "another program's settings.json"
            raise InputError(f"{self.path} holds {holds}, not a {kind}. Change --exp_name.")


def _other_command(path: Path, command: str, wanted: Iterable[str]) -> InputError:
    return InputError(
        f"{path} is a run of `tfrl {command}`, not of {'|'.join(wanted)}. Change --exp_name."
    )


def _put_back(contents: Mapping[Path, bytes | None]) -> None:
    for file, content in contents.items():
        if content is None:
            file.unlink(missing_ok=True)
        elif not file.exists() or file.read_bytes() != content:
            with replacing(file) as output:
                output.write(content)


def is_same_value(stored: Any, asked: Any) -> bool:
    """Tells whether a flag has its stored value, or names the stored file in another way.

    A file of the same name also counts if the stored one is gone, as when a project was moved.
    """
    if not (isinstance(stored, str) and isinstance(asked, str) and Path(stored).is_absolute()):
        return bool(stored == asked)
    before, after = Path(stored), Path(asked)
    return before.resolve() == after.resolve() if before.exists() else before.name == after.name


def run_flags(folder: Path) -> str:
    """Returns the flags that name this run, for a command that a message suggests."""
    return shlex.join(f"--{name}={value}" for name, value in RunLocation.of(folder).flat().items())
