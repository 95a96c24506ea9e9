"""The training loop: one compiled step inside a Python shell that logs, saves and stops."""

import contextlib
import dataclasses
import logging
import math
import threading
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfrl.errors import Error, Interrupted
from tfrl.nn.updates import descend
from tfrl.run.checkpoints import Checkpoint, by_path, values
from tfrl.run.metrics import MetricsWriter
from tfrl.run.progress import SaveSchedule, StepTimer, progress_bar
from tfrl.summarizer.config import OptimizerConfig, RunConfig
from tfrl.summarizer.model import PointerGenerator
from tfrl.summarizer.objectives import Figures, Objective
from tfrl.summarizer.runs import Run, config_of
from tfrl.text.encoder import Batch

_log = logging.getLogger(__name__)
_SHOWN = ["loss", "reward"]
_LONGEST_STREAK = 10  # Of steps that are not finite.


@dataclasses.dataclass
class Result:
    step: int = 0
    loss: float | None = None  # The last applied step's, without the coverage term.
    seconds_per_step: float = 0.0
    critic_updates: int = 0
    skipped_steps: int = 0


class Trainer:
    def __init__(self, run: Run, model: PointerGenerator, objective: Objective) -> None:
        self._run = run
        self._config = run.config
        self._model = model
        self._objective = objective
        self._optimizer = _optimizer(self._config.updates)
        self._optimizer.build(model.trainable_variables)
        self._update = tf.function(self._step, jit_compile=True, autograph=False)
        self._streak = 0
        self.result = Result()

    def resume(self, checkpoint: Checkpoint) -> None:
        """Take up its step, and its optimizer unless that or the kind of training has changed."""

        def kind(config: RunConfig) -> tuple[str, bool]:
            return config.updates.optimizer, config.actor.ac_training

        if kind(config_of(checkpoint)) == kind(self._config):
            checkpoint.restore(by_path(self._optimizer.variables))
            self._optimizer.learning_rate = self._config.updates.lr
        self.result = Result(**checkpoint.note["result"])
        _log.info("Resuming from step %d.", checkpoint.step)

    def train(self, batches: Callable[[int], Batch], stop: threading.Event) -> Result:
        """Up to `max_iter`. If it is stopped, or the objective fails, it saves before it raises."""
        result, final = self.result, self._config.training.max_iter
        first = result.step
        schedule = SaveSchedule(self._config.training.checkpoint_steps)
        metrics = MetricsWriter(self._run.path, self._run.checkpoints.folder, first)
        timer = StepTimer()
        with contextlib.closing(metrics), progress_bar("train", final, "step", first) as bar:
            while result.step < final:
                batch = batches(result.step)
                try:
                    if stop.is_set():
                        raise Interrupted("Stopped.")
                    experience, figures = self._objective.experience(batch, result.step)
                except Error as error:
                    if result.step > first and not self._streak:
                        self._save(timer, last=True)
                        raise type(error)(f"{error} Step {result.step} is saved.") from error
                    raise
                figures = {
                    k: float(v) for k, v in (figures | self._update(batch, experience)).items()
                }
                self._count(figures)
                metrics.write(result.step, figures | {"seconds": timer.lap()})
                bar.set_postfix({k: figures[k] for k in _SHOWN if k in figures}, refresh=False)
                bar.update()
                if result.step == final or (not self._streak and schedule.is_due(result.step)):
                    self._save(timer, last=result.step == final)
        return result

    def _step(self, batch: Batch, experience: Any) -> Figures:
        with tf.GradientTape() as tape:
            loss, figures = self._objective.loss(batch, experience)
        variables, limit = self._model.trainable_variables, self._config.updates.max_grad_norm
        norm = descend(tape, loss, variables, self._optimizer, limit)
        return figures | {"total_loss": loss, "gradient_norm": norm}

    def _count(self, figures: dict[str, float]) -> None:
        result = self.result
        result.step += 1
        result.critic_updates = int(figures.get("critic_updates", 0))
        if math.isfinite(figures["gradient_norm"]):
            result.loss, self._streak = figures["loss"], 0
            return
        result.skipped_steps += 1
        self._streak += 1
        _log.warning("Step %d is skipped: its loss or gradient is not finite.", result.step)
        if self._streak == _LONGEST_STREAK or result.step == self._config.training.max_iter:
            raise Error(
                f"Training diverged: the loss or gradient is not finite at step {result.step}."
                " Nothing was saved since that began. Start again with a lower --lr."
            )

    def _save(self, timer: StepTimer, last: bool) -> None:
        """`last` tells the eval job that this trainer will save no more."""
        self.result.seconds_per_step = timer.median()
        arrays = values(by_path([*self._model.variables, *self._optimizer.variables]))
        note = {"flags": self._config.flat(), "result": vars(self.result), "last": last}
        self._run.checkpoints.save(Checkpoint(self.result.step, arrays, note))


def _optimizer(config: OptimizerConfig) -> keras.Optimizer:
    if config.optimizer == "adam":
        return keras.optimizers.Adam(config.lr, name="adam")
    return keras.optimizers.Adagrad(config.lr, config.adagrad_init_acc, epsilon=0.0, name="adagrad")
