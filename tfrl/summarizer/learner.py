"""The summarizer as `train_loop` sees it: its objective, optimizer, checkpoints and early stop."""

import dataclasses
import logging
import math
import threading
from collections.abc import Callable
from typing import Any, Protocol

import keras
import tensorflow as tf

from tfrl.errors import NotFinite
from tfrl.files.writing import append_row
from tfrl.summarizer import networks
from tfrl.summarizer.actor_critic import ActorCritic, Critic
from tfrl.summarizer.config import OptimizerConfig, RunConfig
from tfrl.summarizer.data import TextBatch
from tfrl.summarizer.objectives import Objective
from tfrl.summarizer.policy_gradient import PolicyGradient
from tfrl.summarizer.rewards import Reward
from tfrl.summarizer.run import SummarizerRun, TrainResult, checkpoint_metadata, config_of
from tfrl.summarizer.scheduled_sampling import ScheduledSampling
from tfrl.summarizer.self_critic import SelfCritic
from tfrl.summarizer.seq2seq import Seq2Seq, Tokenizer
from tfrl.training.checkpoints import Arrays, Checkpoint, by_path
from tfrl.training.devices import trimmed_if_grown
from tfrl.training.distribute import DataParallel
from tfrl.training.loop import Learner, Progress, StepResult
from tfrl.training.metrics import StepTimer

_log = logging.getLogger(__name__)

_SAMPLE_TABLES, _MIN_STEPS_PER_TABLE = 100, 10  # The most steps of a run whose samples are logged.


def make_objective(
    model: Seq2Seq,
    tokenizer: Tokenizer,
    config: RunConfig,
    reward: Reward | None,
    critic: Critic | None,
    optimizer: keras.Optimizer | None = None,
    parallel: DataParallel | None = None,
    *,
    start: Arrays | None = None,
    has_references: bool = True,
) -> Objective:
    """Returns the objective that `config` asks for. Without an optimizer, it only scores.

    `start` is the weights at the first RL step, which a KL penalty needs.
    """
    options: dict[str, Any] = {"optimizer": optimizer, "parallel": parallel}
    options["has_references"] = has_references
    if optimizer and config.objective.sampling.scheduled_sampling:
        options["teacher"] = ScheduledSampling(model, config.objective)
    if config.objective.rl_method == "actor-critic":
        assert reward and critic
        match_ids = tokenizer.match_ids
        return ActorCritic(model, config, reward, critic, match_ids, start=start, **options)
    if config.objective.rl_method in ("self-critic", "RLOO", "GRPO"):
        assert reward
        return SelfCritic(model, config, reward, start=start, **options)
    return Objective(model, config, **options)


def make_optimizer(config: OptimizerConfig, model: Seq2Seq) -> keras.Optimizer:
    """Returns a built optimizer, whose state a checkpoint can fill."""
    if config.optimizer == "adam":
        optimizer = keras.optimizers.Adam(config.lr, name="adam")
    else:
        start = config.adagrad_init_acc
        optimizer = keras.optimizers.Adagrad(config.lr, start, epsilon=0.0, name="adagrad")
    optimizer.build(model.trainable_variables)
    return optimizer


def learning_rate(config: RunConfig, step: int) -> float:
    """Returns --lr, divided by the finished epochs of --train_size, and decayed by --lr_decay."""
    settings, training = config.optimization, config.training
    epochs = step * training.batch_size // settings.train_size if settings.train_size else 0
    left = training.max_iter - step
    return settings.lr / max(1, epochs) * left / max(left, settings.lr_decay * training.max_iter)


class EvalJobHandle(Protocol):
    """What the learner needs of the eval job that runs beside it."""

    def check(self) -> None: ...

    def wait_for_score(self, step: int, stop: threading.Event) -> None: ...


class SummarizerLearner(Learner):
    """Takes an objective's steps, and stops early when the eval job finds no better checkpoint."""

    def __init__(
        self,
        run: SummarizerRun,
        objective: Objective,
        batches: Callable[[int], list[TextBatch]],
        truncated: tuple[int, int],
        eval_job: EvalJobHandle | None,
        stop: threading.Event,
    ) -> None:
        """`batches` gives a step's batch of each corpus. `truncated` is for `TrainResult`."""
        assert objective.optimizer
        self._run, self._config, self._objective = run, run.config, objective
        self._optimizer, self._cluster = objective.optimizer, objective.cluster
        self._batches, self._eval_job, self._stop = batches, eval_job, stop
        self._result = TrainResult(0, truncated_articles=truncated[0])
        self._result.truncated_summaries = truncated[1]
        self._timer = StepTimer()
        self._has_stalled = False
        self._last_scheduled: int | None = None  # The newest checkpoint that is to be scored.
        # In lockstep, the eval job scores every scheduled checkpoint and no other. The best one,
        # and the step at which training stops, then depend on neither timing nor interruptions.
        training = self._config.training
        must_repeat = training.early_stopping_patience or "eval" in run.provenance.automatic
        self._in_lockstep = bool(eval_job and training.checkpoint_steps and must_repeat)

    def step(self, step: int) -> StepResult:
        has_stalled = self._consult_eval_job(step + 1)
        share = self._objective.begin_step(step)
        self._optimizer.learning_rate = share * learning_rate(self._config, step)
        try:
            with trimmed_if_grown():
                metrics = self._objective.step(self._batches(step), step)
        except NotFinite:
            metrics = {"gradient_norm": math.nan}
        if is_finite := math.isfinite(metrics["gradient_norm"]):
            self._result.loss = metrics.get("loss")
            self._result.critic_updates = int(metrics.get("critic_updates", 0))
            if self._is_scheduled(step + 1):
                self._last_scheduled = step + 1
            self._log_samples(step + 1)
        else:
            self._result.skipped_steps += 1
        # It stops one step later, so that the eval job gets a new checkpoint marked as the last.
        self._has_stalled = has_stalled and is_finite
        metrics["seconds"] = self._timer.lap()
        return StepResult(metrics, rows=[metrics])

    def _log_samples(self, step: int) -> None:
        """Now and then, adds the step's samples and their rewards to the run's table of them."""
        objective, period = self._objective, self._config.training.max_iter // _SAMPLE_TABLES
        is_due = step == 1 or step % max(period, _MIN_STEPS_PER_TABLE) == 0
        if is_due and isinstance(objective, PolicyGradient) and self._cluster.is_chief:
            for row in objective.sample_table():
                append_row(self._run.samples_file, {"step": step} | row)

    def should_stop(self) -> bool:
        return self._has_stalled

    def state(self) -> Arrays:
        model, others = self._objective.model, by_path(self._training_variables())
        # Tensors share the variables' memory. As arrays, they would be copied twice for a save.
        variables = networks.checkpointed(model) | others
        return {path: tf.convert_to_tensor(variable) for path, variable in variables.items()}

    def _training_variables(self) -> list[keras.Variable]:
        return [*self._optimizer.variables, *self._objective.variables]

    def metadata(self, progress: Progress) -> dict[str, Any]:
        metadata = checkpoint_metadata(self._config, self.result(progress), progress.is_last)
        if self._in_lockstep and not self._is_scheduled(progress.step):
            metadata["follows"] = self._last_scheduled  # It is saved only to be resumed from.
        return metadata

    def restore(self, checkpoint: Checkpoint) -> None:
        """Loads the model, the optimizer's state and the objective's state from a checkpoint.

        If the run has changed its optimizer or its RL method, only the model is loaded.
        """

        def kind(config: RunConfig) -> tuple[str, str]:
            return config.optimization.optimizer, config.objective.rl_method

        checkpoint.restore(networks.checkpointed(self._objective.model))
        if kind(config_of(checkpoint)) == kind(self._config):
            # A restored best checkpoint has no such state, and a penalty may be new to the run.
            for variables in (self._optimizer.variables, *([x] for x in self._objective.variables)):
                if (state := by_path(variables)).keys() & checkpoint.arrays:
                    checkpoint.restore(state)
        saved = TrainResult(**checkpoint.metadata["result"])
        self._result = dataclasses.replace(
            saved,
            truncated_articles=self._result.truncated_articles,
            truncated_summaries=self._result.truncated_summaries,
        )
        self._last_scheduled = checkpoint.metadata.get("follows", checkpoint.step)
        self._run.forget_latest()

    def result(self, progress: Progress) -> TrainResult:
        return dataclasses.replace(
            self._result,
            step=progress.step,
            stopped_early=progress.stopped_early,
            seconds_per_step=self._timer.median(),
        )

    def _is_scheduled(self, step: int) -> bool:
        """Tells whether the eval job ranks a checkpoint of this step."""
        period = self._config.training.checkpoint_steps
        return not period or step % period == 0 or step == self._config.training.max_iter

    def _consult_eval_job(self, coming_step: int) -> bool:
        """Tells whether the best checkpoint is --early_stopping_patience checkpoints old."""
        is_scheduled = self._is_scheduled(coming_step)
        with self._cluster.all_or_none():
            if self._eval_job:
                if self._in_lockstep and is_scheduled and self._last_scheduled is not None:
                    self._eval_job.wait_for_score(self._last_scheduled, self._stop)
                self._eval_job.check()
        patience = self._config.training.early_stopping_patience
        if not (patience and is_scheduled) or coming_step == self._config.training.max_iter:
            return False
        best = self._run.ranked()
        is_comparable = best.state.objective == self._config.objective_name
        has_stalled = self._cluster.is_chief and is_comparable and best.state.since_best >= patience
        if has_stalled:
            metric, best_step = best.deciding_metric, best.ranking()[0]
            _log.info("Stopping early: %s was best at step %d.", metric, best_step)
        return self._cluster.reduce_any(has_stalled)
