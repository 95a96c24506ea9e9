"""IMPALA's learner (Espeholt et al. 2018), which trains on unrolls that actor processes send.

`impala_rpc` has the gRPC service that it hosts, and the actors.
"""

from pathlib import Path

import numpy as np
import tensorflow as tf

from tfrl.agents.agent import Agent
from tfrl.agents.config import ImpalaConfig
from tfrl.agents.envs import EnvFactory
from tfrl.agents.impala_rpc import LearnerService, host_actors
from tfrl.agents.networks import build_actor_critic
from tfrl.agents.rollouts import Unrolls
from tfrl.rl.returns import v_trace
from tfrl.rpc.config import ListenConfig
from tfrl.training.compiling import compiled
from tfrl.training.loop import StepResult
from tfrl.training.optimize import Scalars, adam, apply_gradients
from tfrl.training.processes import failure

_WAIT_SECONDS = 0.2  # For a batch, before looking at signals and actors again.


class Impala(Agent):
    """Makes one V-trace update for each batch of unrolls, and publishes the new weights."""

    config: ImpalaConfig

    def __init__(
        self, env_factory: EnvFactory, config: ImpalaConfig, listening: ListenConfig, folder: Path
    ) -> None:
        """Builds the learner. Once started, it listens, and writes its address into `folder`."""
        config.check()
        self._listening, self._folder = listening, folder
        network = self._network = build_actor_critic(env_factory.spaces, config)
        self._optimizer = adam("optimizer", network.weights, config.lr, 1e-5)
        super().__init__(env_factory, config, network, [self._optimizer])
        self._compiled_update = compiled(self._update)

    def start(self, step: int) -> None:
        """Starts the service and the local actors."""
        super().start(step)
        self._version = int(self._optimizer.iterations.numpy())
        self._service = LearnerService(self.env_factory, self.config, self._rng)
        self._service.publish(self.weights(), self._version)
        hosting = host_actors(self._service, self.config, self._listening, self._folder)
        self._actor_statuses = self.resources.enter_context(hosting)

    def step(self, step: int) -> StepResult:
        """Learns from the next batch. If none comes within a moment, it takes no steps."""
        config = self.config
        self._check_actors()
        batch = self._service.take(config.batch_size // config.envs, _WAIT_SECONDS)
        if not batch:
            return StepResult({}, steps=0)
        unrolls = Unrolls(*map(np.concatenate, zip(*(x.unrolls for x in batch), strict=True)))
        self._update_statistics(unrolls)
        unrolls = self._normalized(unrolls)
        behavior_log_probs = np.concatenate([x.log_probs for x in batch])
        lr = self._schedule(config.lr, config.anneal_lr, step)
        results = self._compiled_update(unrolls, behavior_log_probs, lr)
        metrics = {name: float(value.numpy()) for name, value in results.items()}
        metrics["policy_lag"] = self._version - sum(x.version for x in batch) / len(batch)
        self._version += 1
        self._service.publish(self.weights(), self._version)
        self._service.is_training_done = step + unrolls.rewards.size >= config.steps
        rows = [episode.metrics() for submission in batch for episode in submission.episodes]
        return StepResult(metrics, unrolls.rewards.size, rows)

    def _check_actors(self) -> None:
        self._service.report_silent_actors()
        for status in self._actor_statuses:
            if status.done():
                raise failure(status.result(), "An actor failed, or keeps dying")

    def _update(self, unrolls: Unrolls, behavior_log_probs: tf.Tensor, lr: tf.Tensor) -> Scalars:
        """Makes one update. `behavior_log_probs` [B, T] are the actors' log μ of their actions."""
        config, network = self.config, self._network
        self._optimizer.learning_rate.assign(lr)
        with tf.GradientTape() as tape:
            transitions = network.transitions(unrolls, config.discount_rate)
            policy = network.distribution(unrolls.observations)
            log_probs = policy.log_prob(unrolls.actions)
            log_ratios = log_probs - behavior_log_probs
            targets = v_trace(transitions, log_ratios, config.rho_bar, config.c_bar)
            policy_loss = -tf.reduce_mean(targets.advantages * log_probs)
            value_loss = tf.reduce_mean((targets.values - transitions.values) ** 2) / 2
            entropy = tf.reduce_mean(policy.entropy())
            loss = policy_loss + config.value_weight * value_loss - config.entropy_weight * entropy
        norm = apply_gradients(tape, loss, network.weights, self._optimizer, config.max_grad_norm)
        return {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "log_ratio": tf.reduce_mean(tf.abs(log_ratios)),
            "gradient_norm": norm,
        }
