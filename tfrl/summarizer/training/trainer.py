"""The training loop: one compiled step inside a Python shell that logs, saves and stops."""

import contextlib
import dataclasses
import logging
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tfrl.errors import Error, Interrupted, explained
from tfrl.nn.parallel import Shares
from tfrl.nn.updates import compiled_descent
from tfrl.run.checkpoints import Checkpoint, by_path, values
from tfrl.run.cluster import WorkerLost
from tfrl.run.divergence import LONGEST_STREAK, NotFinite, Streak
from tfrl.run.memory import trimmed_if_grown
from tfrl.run.metrics import MetricsWriter
from tfrl.run.progress import SaveSchedule, StepTimer, progress_bar
from tfrl.summarizer.config import OptimizerConfig, RunConfig
from tfrl.summarizer.evaluation.best import BestModels
from tfrl.summarizer.model.pointer_generator import PointerGenerator
from tfrl.summarizer.objectives.combined import Objective
from tfrl.summarizer.pages import Page
from tfrl.summarizer.runs import Run, config_of
from tfrl.summarizer.training.evaluator import Evaluator

_log = logging.getLogger(__name__)
_SHOWN = ["loss", "reward"]


@dataclasses.dataclass
class Result:
    step: int = 0
    loss: float | None = None  # The last applied step's, without the coverage term.
    seconds_per_step: float = 0.0
    critic_updates: int = 0
    skipped_steps: int = 0
    stopped_early: bool = False
    truncated_articles: int | None = None  # Of the training pairs. None if they were not counted.
    truncated_summaries: int | None = None


class Trainer:
    def __init__(
        self,
        run: Run,
        model: PointerGenerator,
        objective: Objective,
        shares: Shares,
        evaluator: Evaluator | None = None,
    ) -> None:
        self._run = run
        self._config = run.config
        self._model = model
        self._objective = objective
        self._optimizer = optimizer_for(self._config.updates, model)
        self._timer = StepTimer()
        self._cluster, limit = shares.cluster, self._config.updates.max_grad_norm
        self._update = compiled_descent(objective.loss, shares, self._optimizer, limit)
        self._streak = Streak("--lr")
        self._saved: int | None = None
        self._last_scheduled: int | None = None  # The newest checkpoint that is to be scored.
        self._evaluator = evaluator
        training = self._config.training
        # In lockstep, the eval job scores every scheduled checkpoint and no other. The best one,
        # and the step at which training stops, then depend on neither timing nor interruptions.
        must_repeat = training.early_stopping_patience or "eval" in run.provenance.automatic
        self._in_lockstep = bool(evaluator and training.checkpoint_steps and must_repeat)
        self.result = Result()

    def resume(self, checkpoint: Checkpoint) -> None:
        """Take up its step, and its optimizer unless that or the kind of training has changed."""

        def kind(config: RunConfig) -> tuple[str, str]:
            return config.updates.optimizer, config.objective.policy

        state = by_path(self._optimizer.variables)  # A restored best checkpoint has none.
        if kind(config_of(checkpoint)) == kind(self._config) and state.keys() & checkpoint.arrays:
            checkpoint.restore(state)
        self.result = Result(**checkpoint.note["result"])
        self._saved = checkpoint.step
        self._last_scheduled = checkpoint.note.get("follows", checkpoint.step)
        _log.info("Resuming from step %d.", checkpoint.step)

    def train(self, pages: Callable[[int], list[Page]], stop: threading.Event) -> Result:
        """Up to `max_iter`, or until the eval job stalls. It saves before it raises an `Error`."""
        first = self.result.step
        try:
            self._loop(pages, stop)
        except (Error, OSError) as error:
            if not self._cluster.is_chief:
                raise
            raise explained(error, self._rescue(first)) from error
        return self.result

    def _loop(self, pages: Callable[[int], list[Page]], stop: threading.Event) -> None:
        result, final = self.result, self._config.training.max_iter
        result.stopped_early = False
        schedules = [SaveSchedule(self._config.training.checkpoint_steps)]
        if "checkpoint_steps" in self._run.provenance.automatic:
            schedules.append(SaveSchedule())  # So that a kill costs a minute, however slow a step.
        with self._report() as report:
            while result.step < final and not result.stopped_early:
                has_stalled = self._has_stalled(stop)
                with trimmed_if_grown():
                    figures = self._step(pages, stop)
                self._count(figures)
                report(figures | {"seconds": self._timer.lap()})
                is_sound = not self._streak.length
                # One step later, so that the eval job gets a new checkpoint marked as the last.
                result.stopped_early = has_stalled and is_sound and result.step < final
                is_last = result.step == final or result.stopped_early
                if is_last or (is_sound and any(x.is_due(result.step) for x in schedules)):
                    self.save(last=is_last)

    def _rescue(self, first: int) -> str:
        """Save what can be saved, and say where the run stands."""
        cause = ""
        if self.result.step > first and not self._streak.length:
            try:
                self.save(last=True)
            except (Error, OSError):
                cause = f"Step {self.result.step} could not be saved. "
        if self._saved is None:
            return f"{cause}The run has no checkpoint yet."
        return f"{cause}Step {self._saved} is saved, and the same command resumes from there."

    def _has_stalled(self, stop: threading.Event) -> bool:
        """Ask the eval job before each step that ends in a checkpoint."""
        training = self._config.training
        if training.checkpoint_steps and (self.result.step + 1) % training.checkpoint_steps:
            return False
        if self._evaluator and self._in_lockstep and self._last_scheduled is not None:
            self._evaluator.wait_for_score(self._last_scheduled, stop)
        if not (patience := training.early_stopping_patience):
            return False
        best = BestModels(self._run.eval_folder)
        stalled = best.objective == self._config.aim and best.since_best >= patience
        if stalled := stalled and self._cluster.is_chief:
            _log.info("Stopping early: %s was best at step %d.", best.metric, best.ranking()[0])
        return self._cluster.anyone(stalled)

    def _step(self, pages: Callable[[int], list[Page]], stop: threading.Event) -> dict[str, float]:
        """Every worker takes the step, or none does."""
        step, cluster = self.result.step, self._cluster
        inputs = None
        try:
            if stop.is_set():
                raise Interrupted("Stopped.")
            if self._evaluator:
                self._evaluator.check()
            with contextlib.suppress(NotFinite):
                inputs, seen = self._objective.inputs(pages(step), step)
        except Error:
            with contextlib.suppress(WorkerLost):
                cluster.anyone(True)
            raise
        if cluster.anyone(False):
            raise Interrupted("Another worker has stopped, and its message says why.")
        if cluster.anyone(inputs is None):
            return {"gradient_norm": math.nan}
        self._optimizer.learning_rate = learning_rate(self._config, step)
        return cluster.mean_of_workers(seen) | {
            k: float(v) for k, v in self._update(inputs).items()
        }

    @contextlib.contextmanager
    def _report(self) -> Iterator[Callable[[dict[str, float]], None]]:
        """What takes each step's figures."""
        if not self._cluster.is_chief:
            yield lambda figures: None
            return
        first, final = self.result.step, self._config.training.max_iter
        metrics = MetricsWriter(self._run.path, self._run.checkpoints.folder, first)
        with progress_bar("train", final, "step", first) as bar:

            def report(figures: dict[str, float]) -> None:
                metrics.write(self.result.step, figures)
                bar.set_postfix({k: figures[k] for k in _SHOWN if k in figures}, refresh=False)
                bar.update()

            yield report

    def _count(self, figures: dict[str, float]) -> None:
        result = self.result
        result.step += 1
        is_finite, longest = math.isfinite(figures["gradient_norm"]), LONGEST_STREAK
        if is_finite:
            result.loss = figures["loss"]
            result.critic_updates = int(figures.get("critic_updates", 0))
        result.skipped_steps += not is_finite
        if result.step == self._config.training.max_iter:  # No later step will clear the weights.
            longest = min(2, result.step)
        self._streak.count(result.step, is_finite, longest)

    def save(self, last: bool) -> None:
        self.result.seconds_per_step = self._timer.median()
        if not self._cluster.is_chief:
            return
        arrays = values(by_path([*self._model.variables, *self._optimizer.variables]))
        note = checkpoint_note(self._config, self.result, last)
        step, training = self.result.step, self._config.training
        if self._in_lockstep and step % training.checkpoint_steps and step < training.max_iter:
            note["follows"] = self._last_scheduled  # It is saved only to be resumed from.
        unscored = self._last_scheduled if self._in_lockstep else None
        self._run.checkpoints.save(Checkpoint(step, arrays, note), keep=unscored)
        self._saved, self._last_scheduled = step, note.get("follows", step)


def checkpoint_note(config: RunConfig, result: Result, last: bool) -> dict[str, Any]:
    """`last` tells the eval job that this trainer will save no more."""
    return {"flags": config.flat(), "result": vars(result), "last": last}


def learning_rate(config: RunConfig, step: int) -> float:
    updates, training = config.updates, config.training
    epochs = updates.train_size and step * training.batch_size // updates.train_size
    left = training.max_iter - step
    return updates.lr / max(1, epochs) * left / max(left, updates.lr_decay * training.max_iter)


def optimizer_for(config: OptimizerConfig, model: PointerGenerator) -> keras.Optimizer:
    if config.optimizer == "adam":
        optimizer = keras.optimizers.Adam(config.lr, name="adam")
    else:
        start = config.adagrad_init_acc
        optimizer = keras.optimizers.Adagrad(config.lr, start, epsilon=0.0, name="adagrad")
    optimizer.build(model.trainable_variables)
    return optimizer
