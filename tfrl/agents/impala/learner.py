"""The learner: one V-trace update for each batch of unrolls."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from tfrl.agents.agent import Agent
from tfrl.agents.config import ImpalaConfig
from tfrl.agents.impala.hosting import hosted
from tfrl.agents.impala.service import Service
from tfrl.agents.networks import ActorCritic
from tfrl.agents.playing import Unrolls
from tfrl.agents.task import Task
from tfrl.rl.returns import v_trace
from tfrl.rpc.config import ListenConfig
from tfrl.training.checkpoints import Checkpoint
from tfrl.training.distribute import compiled
from tfrl.training.optimize import Scalars, adam, apply_gradients
from tfrl.training.processes import failure
from tfrl.training.solo import StepResult

_WAIT_SECONDS = 0.2  # For a batch, before looking at signals and actors again.


class Impala(Agent):
    def __init__(
        self, task: Task, config: ImpalaConfig, listening: ListenConfig, folder: Path
    ) -> None:
        config.check()
        self._config, self._listening, self._folder = config, listening, folder
        self._network = ActorCritic(task.spaces, config)
        self._trained = [*self._network.acting, *self._network.judging]
        self._optimizer = adam("optimizer", self._trained, config.lr, 1e-5)
        super().__init__(task, config, self._network, [*self._trained, *self._optimizer.variables])
        self._learn, self._is_finished = compiled(self._update), False

    def start(self, resumed: Checkpoint | None) -> None:
        super().start(resumed)
        self._version = int(self._optimizer.iterations.numpy())
        self._service = Service(self.task, self._config, self._random)
        self._service.publish(self.weights(), self._version)
        place = self._listening, self._folder
        hosting = hosted(self._service, self._config, *place, lambda: self._is_finished)
        self._actors = self.resources.enter_context(hosting)

    def advance(self, step: int) -> StepResult:
        config = self._config
        self._watch_actors()
        if not (batch := self._service.take(config.batch_size // config.envs, _WAIT_SECONDS)):
            return StepResult(0, {})
        unrolls = Unrolls(*map(np.concatenate, zip(*(x.unrolls for x in batch), strict=True)))
        played = np.concatenate([x.log_probabilities for x in batch])
        results = self._learn(unrolls, played, self._annealed(config.lr, config.anneal_lr, step))
        figures = {name: float(value.numpy()) for name, value in results.items()}
        figures["policy_lag"] = self._version - sum(x.version for x in batch) / len(batch)
        self._version += 1
        self._service.publish(self.weights(), self._version)
        self._is_finished = step + played.size >= config.steps
        return StepResult(played.size, figures, [e.row() for x in batch for e in x.episodes])

    def _watch_actors(self) -> None:
        self._service.dismiss_silent()
        for status in self._actors:
            if status.done():
                raise failure(status.result(), "An actor failed, or keeps dying")

    def _update(self, unrolls: Unrolls, played: tf.Tensor, rate: tf.Tensor) -> Scalars:
        """played: the actions' log μ, [B, T]."""
        config = self._config
        self._optimizer.learning_rate.assign(rate)
        with tf.GradientTape() as tape:
            steps, policy = (
                self._network.valued(unrolls),
                self._network.distribution(unrolls.observations),
            )
            taken = policy.log_prob(unrolls.actions)
            targets = v_trace(steps, taken - played, config.rho_bar, config.c_bar)
            policy_loss = -tf.reduce_mean(targets.advantages * taken)
            value_loss = tf.reduce_mean((targets.values - steps.values) ** 2) / 2
            entropy = tf.reduce_mean(policy.entropy())
            loss = policy_loss + config.value_weight * value_loss - config.entropy_weight * entropy
        return {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "log_ratio": tf.reduce_mean(tf.abs(taken - played)),
            "gradient_norm": apply_gradients(
                tape, loss, self._trained, self._optimizer, config.max_grad_norm
            ),
        }
