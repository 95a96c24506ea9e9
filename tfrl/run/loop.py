"""Training a solo run: advance, log, validate, keep the best, save, and resume."""

import collections
import contextlib
import logging
import math
import statistics
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from tfrl.errors import Error, Interrupted, explained
from tfrl.run.checkpoints import Arrays, Checkpoint
from tfrl.run.divergence import Streak
from tfrl.run.metrics import MetricsWriter
from tfrl.run.progress import SaveSchedule, progress_bar
from tfrl.run.solo import SoloRun

_log = logging.getLogger(__name__)


class Advance(NamedTuple):
    steps: int
    figures: Mapping[str, float]  # Logged as means. A `gradient_norm` that is not finite is a skip.
    rows: Sequence[Mapping[str, float]] = ()  # Logged one by one.


class Trainee(Protocol):
    def start(self, resumed: Checkpoint | None) -> None: ...

    def advance(self, step: int) -> Advance: ...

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
    run: SoloRun, trainee: Trainee, plan: Plan, note: Mapping[str, object], stop: threading.Event
) -> dict[str, float]:
    """Returns the last step, and the seconds that all steps took. `note` goes into checkpoints."""
    resumed = run.checkpoints.latest()
    if resumed and resumed.step >= plan.steps:
        return {"step": resumed.step, "seconds": resumed.note["seconds"]}
    if resumed:
        _log.info("Resuming from step %d.", resumed.step)
    trainee.start(resumed)
    loop = _Loop(run, trainee, plan, note, resumed)
    with resumable(run):
        loop.finish(stop)
    return {"step": loop.step, "seconds": loop.seconds}


@contextlib.contextmanager
def resumable(run: SoloRun) -> Iterator[None]:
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
        run: SoloRun,
        trainee: Trainee,
        plan: Plan,
        note: Mapping[str, object],
        resumed: Checkpoint | None,
    ) -> None:
        self._run, self._trainee, self._plan, self._note = run, trainee, plan, dict(note)
        self.step = resumed.step if resumed else 0
        self.seconds = float(resumed.note["seconds"]) if resumed else 0.0
        best = run.best_checkpoints.latest(only=())
        self._sign = -1 if plan.lower_is_better else 1
        self._best = self._sign * best.note["score"] if best else -math.inf
        self._metrics = MetricsWriter(run.path, run.path / "events", self.step)
        self._logged = self.step, self.seconds
        self._unlogged: dict[str, list[float]] = collections.defaultdict(list)
        self._streak = Streak(plan.rate_flag)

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
