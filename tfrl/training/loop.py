"""The training loop that every system shares: it steps, logs, validates, saves and resumes."""

import collections
import dataclasses
import logging
import math
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import keras

from tfrl.errors import Error, InputError, Interrupted, explained
from tfrl.training.checkpoints import Arrays, Checkpoint, values
from tfrl.training.devices import is_out_of_memory
from tfrl.training.distribute import SINGLE, Cluster
from tfrl.training.metrics import SAVE_SECONDS, SaveSchedule, forget_pace, progress_bar
from tfrl.training.run_dir import RunDir

_log = logging.getLogger(__name__)

Metrics = Mapping[str, float]
MOST_SKIPPED_STEPS = 10
_SHOWN = ("loss", "reward")  # Beside the progress bar.


class StepResult(NamedTuple):
    """What one call of `Learner.step` did."""

    # Callbacks get these, and their means are logged every `LoopConfig.log_steps`. If
    # `gradient_norm` is among them and is not finite, the update counts as skipped.
    metrics: Metrics
    steps: int = 1  # An agent counts the steps of its environments, and takes many at once.
    rows: Sequence[Metrics] = ()  # Each is logged at once, as a row of its own.
    ends_epoch: bool = False  # Whether to validate and save now, whatever the schedule says.


@dataclasses.dataclass
class Progress:
    """How far a run has come. `train_loop` returns it."""

    step: int = 0
    seconds: float = 0.0  # In `Learner.step`, without validation and saving.
    stopped_early: bool = False  # Whether `Learner.should_stop` ended the run.
    is_last: bool = False  # Whether this process will save no later checkpoint.

    def metrics(self) -> dict[str, float]:
        return {"step": self.step, "seconds": self.seconds}


class Learner(Protocol):
    """A model with its optimizer and data. Subclass this to inherit the last three methods."""

    def step(self, step: int) -> StepResult:
        """Trains once. `step` is the number of steps that the run has taken so far."""

    def state(self) -> Arrays:
        """Returns everything that resuming needs, such as weights and the optimizer's moments."""

    def restore(self, checkpoint: Checkpoint) -> None:
        """Takes up a checkpoint that was made of `state` and `metadata`."""

    def weights(self) -> Arrays:
        """Returns what using the model needs, for the best checkpoint."""
        return self.state()

    def metadata(self, progress: Progress) -> dict[str, Any]:
        """Returns the JSON values that a checkpoint stores beside its arrays."""
        return {}

    def should_stop(self) -> bool:
        """Tells whether the step just taken, and validated if it was due, finishes the run."""
        return False


class VariableLearner(Learner):
    """A learner whose state is Keras variables. A subclass sets both attributes, and has `step`."""

    model_variables: Mapping[str, Any]  # What using the model needs, by name.
    other_variables: Mapping[str, Any]  # What only resuming needs, such as an optimizer's.

    def state(self) -> Arrays:
        return self.weights() | values(self.other_variables)

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.restore({**self.model_variables, **self.other_variables})

    def weights(self) -> Arrays:
        return values(self.model_variables)


@dataclasses.dataclass(frozen=True)
class LoopConfig:
    """When `train_loop` logs, validates, saves and ends. A period of 0 means never."""

    max_steps: int | None  # With None, only `Learner.should_stop` ends the run.
    log_steps: int = 0
    eval_steps: int = 0  # The last step is validated too, and each validated step is saved.
    save_steps: int = 0
    save_seconds: float = SAVE_SECONDS  # The first pause. Each next one doubles, up to a minute.
    monitor: str = ""  # The validation metric that chooses the best checkpoint, like `valid/loss`.
    lower_is_better: bool = False
    save_on_error: bool = False  # Only if a step that raises leaves the learner's state whole.
    max_skipped_steps: int = MOST_SKIPPED_STEPS  # This many in a row end the run.
    lr_flag: str = "--lr"  # What the user should lower then.
    label: str = "training"  # Of the progress bar, like the next two.
    unit: str = "step"
    expected_steps: int = 0  # Its length if there is no `max_steps`.


def train_loop(
    run: RunDir,
    learner: Learner,
    config: LoopConfig,
    *,
    evaluate: Callable[[], Metrics] | None = None,
    callbacks: Sequence[Any] = (),
    cluster: Cluster = SINGLE,
    stop: threading.Event | None = None,
) -> Progress:
    """Trains from the run's latest checkpoint, or from the start, until the run is finished.

    Args:
        run: The run's folder, which the caller has locked.
        learner: What takes the steps.
        config: The schedule.
        evaluate: Returns the validation metrics, which are logged. If `config.monitor` names one,
            the weights that score best by it are kept.
        callbacks: Keras callbacks. An epoch, to them, is the stretch between two checkpoints.
            One that sets `model.stop_training` ends the loop, and the run can be resumed.
        cluster: The workers that train together. Only the chief writes and calls callbacks.
        stop: Once it is set, the loop saves and raises `Interrupted`.
    """
    progress = Progress()
    if resumed := run.latest():
        progress = Progress(resumed.step, resumed.metadata.get("seconds", 0.0))
        if config.max_steps is not None and resumed.step >= config.max_steps:
            return progress
        _log.info("Resuming from step %d.", resumed.step)
        learner.restore(resumed)
    saved_step = resumed.step if resumed else None
    del resumed  # It holds a copy of every weight.
    loop = _Loop(run, learner, config, evaluate, callbacks, cluster, progress, saved_step)
    with loop.saving_on_failure():
        loop.run(stop or threading.Event())
    return progress


def check_callbacks(callbacks: Sequence[Any], lr_flags: str) -> None:
    """Refuses what `train_loop` cannot use. `lr_flags` names what sets the learning rate."""
    is_list = isinstance(callbacks, list | tuple)
    if not is_list or not all(isinstance(each, keras.callbacks.Callback) for each in callbacks):
        raise InputError("callbacks must be a list of keras.callbacks.Callback instances.")
    schedulers = keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau
    for callback in callbacks:
        if isinstance(callback, schedulers):
            raise InputError(
                f"{type(callback).__name__} would have no effect, because tfrl sets the learning"
                f" rate at every step. Give {lr_flags} instead."
            )


class NonFiniteGuard:
    """Counts the steps in a row that were skipped. Weights that cause a skip must not be saved."""

    def __init__(self, lr_flag: str) -> None:
        self._lr_flag = lr_flag
        self.length = 0

    def count(self, step: int, is_finite: bool, limit: int = MOST_SKIPPED_STEPS) -> None:
        """Records a step, and raises if it makes `limit` skipped ones in a row."""
        self.length = 0 if is_finite else self.length + 1
        if self.length:
            _log.warning("Step %d is skipped: its loss or gradient is not finite.", step)
        if self.length >= limit:
            raise Error(
                f"Training diverged: the loss or gradient is not finite from step"
                f" {step - self.length + 1} to step {step}. Start again with a lower"
                f" {self._lr_flag}; if that fails at once, remove the newest checkpoint first."
            )


class _Loop:
    def __init__(
        self,
        run: RunDir,
        learner: Learner,
        config: LoopConfig,
        evaluate: Callable[[], Metrics] | None,
        callbacks: Sequence[Any],
        cluster: Cluster,
        progress: Progress,
        saved_step: int | None,
    ) -> None:
        self._run, self._learner, self._config, self._evaluate = run, learner, config, evaluate
        self._cluster, self._progress, self._saved_step = cluster, progress, saved_step
        self._callbacks = callbacks if cluster.is_chief else ()
        self._first_step = progress.step
        self._writer = run.metrics_writer(progress.step) if cluster.is_chief else None
        self._guard = NonFiniteGuard(config.lr_flag)
        self._unlogged: dict[str, list[float]] = collections.defaultdict(list)
        self._logged = dataclasses.replace(progress)
        self._is_between_steps = True
        self._sign = -1 if config.lower_is_better else 1
        best = run.best_checkpoints.latest(only=()) if config.monitor else None
        self._best_score = self._sign * best.metadata["score"] if best else -math.inf

    def run(self, stop: threading.Event) -> None:
        config, progress = self._config, self._progress
        clock = SaveSchedule(first_seconds=config.save_seconds or math.inf)
        total = config.max_steps or config.expected_steps
        epoch, logs = 0, {}
        self._notify("on_train_begin", {})
        self._notify("on_epoch_begin", epoch, {})
        is_hidden = not self._cluster.is_chief
        with progress_bar(config.label, total, config.unit, progress.step, is_hidden) as bar:
            bar.set_postfix_str("Compiling")
            while not progress.is_last:
                with self._cluster.all_or_none():
                    if stop.is_set():
                        raise Interrupted("Stopped.")
                before = progress.step
                self._notify("on_train_batch_begin", before, {})
                self._is_between_steps = False
                result = self._step()
                logs = dict(result.metrics)
                bar.set_postfix({name: logs[name] for name in _SHOWN if name in logs}, False)
                bar.update(min(progress.step, total) - min(before, total))
                if before == self._first_step:
                    forget_pace(bar)

                if self._is_final() or self._has_passed(config.log_steps, before):
                    self._log_means()
                must_save = self._is_final() or result.ends_epoch
                is_validated = must_save or self._has_passed(config.eval_steps, before)
                if is_validated:
                    logs |= self._validate()
                self._is_between_steps = True
                progress.stopped_early = not self._is_final() and self._learner.should_stop()
                progress.is_last = self._is_final() or progress.stopped_early
                self._notify("on_train_batch_end", before, logs)
                is_told_to_stop = any(each.model.stop_training for each in self._callbacks)
                progress.is_last |= self._cluster.reduce_any(is_told_to_stop)

                is_due = is_validated or self._has_passed(config.save_steps, before)
                is_due = is_due or progress.is_last or clock.is_due(progress.step)
                if must_save or (is_due and not self._guard.length):
                    start = time.monotonic()
                    self._save()
                    clock.saved(time.monotonic() - start)
                    self._notify("on_epoch_end", epoch, logs)
                    epoch += 1
                    if not progress.is_last:
                        self._notify("on_epoch_begin", epoch, {})
        self._notify("on_train_end", logs)

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """If the block fails, saves what can be saved, and says where the run stands."""
        try:
            yield
        except (Error, OSError) as error:
            if not self._cluster.is_chief:
                raise
            hint = self._rescue(self._is_between_steps or self._config.save_on_error)
            raise explained(error, hint) from error
        except BaseException as error:
            if is_out_of_memory(error):  # A step allocates its memory before it changes a weight.
                error.add_note(self._rescue(self._is_between_steps or self._config.save_on_error))
            else:  # A callback's own exception, or a second Ctrl-C.
                self._rescue(self._is_between_steps)
            raise

    def _rescue(self, is_whole: bool) -> str:
        progress, failure = self._progress, ""
        if is_whole and progress.step > self._first_step and not self._guard.length:
            progress.is_last = True
            try:
                self._save()
            except (Error, OSError):
                failure = f"Step {progress.step} could not be saved. "
        if self._saved_step is None:
            return f"{failure}The run has no checkpoint yet."
        return failure + self._run.resume_hint(self._saved_step)

    def _step(self) -> StepResult:
        progress, start = self._progress, time.perf_counter()
        result = self._learner.step(progress.step)
        progress.step += result.steps
        progress.seconds += time.perf_counter() - start
        if "gradient_norm" in result.metrics:
            # After the last step, none is left to show that the weights are sound.
            limit = min(2, progress.step) if self._is_final() else self._config.max_skipped_steps
            self._guard.count(progress.step, math.isfinite(result.metrics["gradient_norm"]), limit)
        for row in result.rows:
            self._write(row)
        for name, value in result.metrics.items():
            if self._config.log_steps and math.isfinite(value):
                self._unlogged[name].append(value)
        return result

    def _is_final(self) -> bool:
        return self._config.max_steps is not None and self._progress.step >= self._config.max_steps

    def _has_passed(self, period: int, before: int) -> bool:
        """Tells whether the step from `before` has reached or passed a multiple of `period`."""
        return period > 0 and self._progress.step // period > before // period

    def _log_means(self) -> None:
        if not self._config.log_steps:
            return
        now, last = self._progress, self._logged
        means = {name: statistics.fmean(logged) for name, logged in self._unlogged.items()}
        pace = (now.seconds - last.seconds) / max(now.step - last.step, 1)
        self._write(means | {"seconds_per_step": pace})
        self._unlogged.clear()
        self._logged = dataclasses.replace(now)

    def _validate(self) -> Metrics:
        if not self._evaluate:
            return {}
        metrics, monitor = self._evaluate(), self._config.monitor
        name = monitor.rpartition("/")[2]
        if monitor and not math.isfinite(metrics[monitor]):
            raise Error(
                f"Training diverged: the {name} is {metrics[monitor]}."
                f" Lower {self._config.lr_flag}."
            )
        self._write(metrics)
        if monitor:
            step, score = self._progress.step, metrics[monitor]
            if is_best := self._sign * score >= self._best_score:
                self._best_score = self._sign * score
                metadata = self._learner.metadata(self._progress)
                self._run.save_best(Checkpoint(step, self._learner.weights(), metadata), score)
            ending = ", the best" if is_best else ""
            _log.info("Step %d: validation %s %.2f%s.", step, name, score, ending)
        return metrics

    def _save(self) -> None:
        if self._cluster.is_chief:
            step, metadata = self._progress.step, self._learner.metadata(self._progress)
            self._run.save(
                Checkpoint(step, self._learner.state(), metadata), self._progress.seconds
            )
            self._saved_step = step

    def _write(self, metrics: Metrics) -> None:
        if self._writer:
            self._writer.write(self._progress.step, metrics)

    def _notify(self, event: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(*arguments)
