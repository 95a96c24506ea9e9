"""The agents' and applications' earlier folder and loop, until they use `train_loop`."""

import collections
import contextlib
import hashlib
import json
import logging
import math
import statistics
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tfrl.errors import Error, InputError, Interrupted, explained
from tfrl.files.documents import DictFormat
from tfrl.files.guards import check_links, locked
from tfrl.settings import Settings, differences
from tfrl.training.checkpoints import Arrays, Checkpoint, CheckpointManager
from tfrl.training.metrics import MetricsWriter, SaveSchedule, progress_bar
from tfrl.training.run_dir import check_kind, refuse_unused_changes

_log = logging.getLogger(__name__)
SETTINGS = DictFormat("tfrl solo run", 1, {"command": str, "flags": dict[str, Any]})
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


_RESULT = DictFormat("tfrl solo result", 1, {"figures": dict[str, float]})
# What any run writes only after its settings.json, and what marks a critic's or a dataset's folder.
_SIGNS_OF_USE = (
    *("train/*.index", "best/*.index", "metrics.jsonl", "result.json"),
    *("dqn/settings.json", "dataset.json"),
)


class RunDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = CheckpointManager(path / "train")
        self.best_checkpoints = CheckpointManager(
            path / "best"
        )  # Each is at least as good as the one before.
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
        return int(resumed.metadata.get("split_version", 1)) if resumed else SPLIT_VERSION

    def data_note(self, command: str, data: object, origin: str) -> dict[str, Any]:
        """A fingerprint for checkpoints' notes. A resumed run refuses data with another."""
        fingerprint = hashlib.sha256(json.dumps(data).encode()).hexdigest()
        note = {"data": fingerprint, "split_version": self.split_version(command)}
        resumed = self._resumed(command)
        if resumed and resumed.metadata["data"] != note["data"]:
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
            self.best_checkpoints.keep([])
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


class StepResult(NamedTuple):
    steps: int
    figures: Mapping[str, float]  # Logged as means. A `gradient_norm` that is not finite is a skip.
    rows: Sequence[Mapping[str, float]] = ()  # Logged one by one.


class Trainee(Protocol):
    def start(self, resumed: Checkpoint | None) -> None: ...

    def advance(self, step: int) -> StepResult: ...

    def validate(self) -> float: ...

    def weights(self) -> Arrays:
        """What using the model needs."""

    def state(self) -> Arrays:
        """What resuming needs."""


class Plan(NamedTuple):
    steps: int
    log_steps: int
    validation_steps: int  # The last step is validated too, and each validated step is saved.
    measure: str  # The name of what `validate` returns.
    rate_flag: str
    lower_is_better: bool = False


def fit(
    run: RunDir, trainee: Trainee, plan: Plan, note: Mapping[str, object], stop: threading.Event
) -> dict[str, float]:
    """Returns the last step, and the seconds that all steps took. `note` goes into checkpoints."""
    resumed = run.checkpoints.latest()
    if resumed and resumed.step >= plan.steps:
        return {"step": resumed.step, "seconds": resumed.metadata["seconds"]}
    if resumed:
        _log.info("Resuming from step %d.", resumed.step)
    trainee.start(resumed)
    loop = _Loop(run, trainee, plan, note, resumed)
    with resumable(run):
        loop.finish(stop)
    return {"step": loop.step, "seconds": loop.seconds}


@contextlib.contextmanager
def resumable(run: RunDir) -> Iterator[None]:
    """A failure inside also says what is saved."""
    try:
        yield
    except (Error, OSError) as error:
        saved = run.checkpoints.steps()
        standing = f"Step {saved[-1]} is saved; the same command goes on from it." if saved else ""
        raise explained(error, standing) from error


class _Loop:
    def __init__(
        self,
        run: RunDir,
        trainee: Trainee,
        plan: Plan,
        note: Mapping[str, object],
        resumed: Checkpoint | None,
    ) -> None:
        self._run, self._trainee, self._plan, self._note = run, trainee, plan, dict(note)
        self.step = resumed.step if resumed else 0
        self.seconds = float(resumed.metadata["seconds"]) if resumed else 0.0
        best = run.best_checkpoints.latest(only=())
        self._sign = -1 if plan.lower_is_better else 1
        self._best = self._sign * best.metadata["score"] if best else -math.inf
        self._metrics = MetricsWriter(run.path, run.path / "events", self.step)
        self._logged = self.step, self.seconds
        self._unlogged: dict[str, list[float]] = collections.defaultdict(list)
        from tfrl.training.loop import NonFiniteGuard

        self._streak = NonFiniteGuard(plan.rate_flag)

    def finish(self, stop: threading.Event) -> None:
        plan, schedule = self._plan, SaveSchedule()
        with progress_bar("training", plan.steps, "step", self.step) as bar:
            while (before := self.step) < plan.steps:
                self._advance()
                bar.update(min(self.step, plan.steps) - before)
                is_last, is_stopped = self.step >= plan.steps, stop.is_set()
                if is_last or self.step // plan.log_steps > before // plan.log_steps:
                    self._log_means()
                if is_last or self.step // plan.validation_steps > before // plan.validation_steps:
                    self._validate()
                    self._save()
                elif is_stopped or schedule.is_due(self.step):
                    self._save()
                if is_stopped and not is_last:
                    raise Interrupted("Stopped.")

    def _advance(self) -> None:
        start = time.perf_counter()
        steps, figures, rows = self._trainee.advance(self.step)
        if steps:
            self._run.record_settings()
        self.step += steps
        for row in rows:
            self._metrics.write(self.step, row)
        if "gradient_norm" in figures:
            self._streak.count(self.step, math.isfinite(figures["gradient_norm"]))
        for name, value in figures.items():
            if math.isfinite(value):
                self._unlogged[name].append(value)
        self.seconds += time.perf_counter() - start

    def _log_means(self) -> None:
        means = {name: statistics.fmean(values) for name, values in self._unlogged.items()}
        pace = (self.seconds - self._logged[1]) / max(self.step - self._logged[0], 1)
        self._metrics.write(self.step, means | {"seconds_per_step": pace})
        self._unlogged.clear()
        self._logged = self.step, self.seconds

    def _validate(self) -> None:
        score, measure = self._trainee.validate(), self._plan.measure
        if not math.isfinite(score):
            raise Error(
                f"Training diverged: the {measure} is {score}. Lower {self._plan.rate_flag}."
            )
        self._metrics.write(self.step, {f"valid/{measure}": score})
        if is_best := self._sign * score >= self._best:
            self._best, note = self._sign * score, self._note | {"score": score}
            self._run.best_checkpoints.save(Checkpoint(self.step, self._trainee.weights(), note))
        _log.info(
            "Step %d: validation %s %.2f%s.", self.step, measure, score, ", the best" * is_best
        )

    def _save(self) -> None:
        if self._streak.length and self.step >= self._plan.steps:
            raise Error(f"The last step's loss is not finite. Lower {self._plan.rate_flag}.")
        if not self._streak.length:
            note = self._note | {"seconds": self.seconds}
            self._run.checkpoints.save(Checkpoint(self.step, self._trainee.state(), note))
