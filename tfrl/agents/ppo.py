"""PPO with generalized advantage estimation (Schulman et al. 2017)."""

import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.agents.agent import Agent
from tfrl.agents.config import PPOConfig
from tfrl.agents.envs import EnvFactory
from tfrl.agents.networks import build_actor_critic
from tfrl.agents.rollouts import Unrolls
from tfrl.rl.losses import clipped_surrogate_loss
from tfrl.rl.returns import generalized_advantages
from tfrl.training.compiling import compiled
from tfrl.training.loop import StepResult
from tfrl.training.optimize import Scalars, adam, apply_gradients, map_updates

_METRICS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clipped_share", "gradient_norm")


class _Batch(NamedTuple):
    """Steps of a rollout, with what the two losses need to know of each."""

    observations: tf.Tensor
    actions: tf.Tensor
    old_log_probs: tf.Tensor  # Under the weights that acted, with the updated statistics.
    advantages: tf.Tensor  # Normalized over the whole rollout.
    value_targets: tf.Tensor


class PPO(Agent):
    """Collects a rollout, and then trains on it for all the epochs in one compiled call."""

    config: PPOConfig

    def __init__(self, env_factory: EnvFactory, config: PPOConfig) -> None:
        config.check()
        network = self._network = build_actor_critic(env_factory.spaces, config)
        self._policy_optimizer = adam("policy_optimizer", network.policy_variables, config.lr, 1e-5)
        self._value_optimizer = adam("value_optimizer", network.value_mlp.weights, config.lr, 1e-5)
        optimizers = self._policy_optimizer, self._value_optimizer
        super().__init__(env_factory, config, network, optimizers, config.envs)
        self._compiled_epochs = compiled(self._update_epochs)

    def step(self, step: int) -> StepResult:
        """Collects one rollout and learns from it."""
        config, size = self.config, self.config.envs * self.config.rollout_steps
        act = functools.partial(self.policy().sample, rng=self._rng)
        unrolls, episodes = self._collector.collect(act, config.rollout_steps)
        self._update_statistics(unrolls)
        unrolls = self._normalized(unrolls)
        order = np.array([self._rng.permutation(size) for _ in range(config.epochs)], np.int32)
        lr = self._schedule(config.lr, config.anneal_lr, step)
        clip = self._schedule(config.clip, config.anneal_clip, step)
        means = self._compiled_epochs(unrolls, order.reshape(-1, config.minibatch), lr, clip)
        metrics = {name: float(value.numpy()) for name, value in means.items()}
        return StepResult(metrics, size, [episode.metrics() for episode in episodes])

    def _update_epochs(
        self, unrolls: Unrolls, order: tf.Tensor, lr: tf.Tensor, clip: tf.Tensor
    ) -> Scalars:
        """Makes one update for each row of `order`, and returns the mean metrics.

        `order` is [updates, minibatch], and holds indices into the rollout's B × T steps.
        """
        self._policy_optimizer.learning_rate.assign(lr)
        self._value_optimizer.learning_rate.assign(lr)
        rollout = self._add_targets(unrolls)
        flat = tf.nest.map_structure(lambda x: tf.reshape(x, [-1, *x.shape[2:]]), rollout)

        def update(indices: tf.Tensor) -> Scalars:
            return self._update(tf.nest.map_structure(lambda x: tf.gather(x, indices), flat), clip)

        metrics = map_updates(update, (order,), _METRICS)
        return {name: tf.reduce_mean(values) for name, values in metrics.items()}

    def _add_targets(self, unrolls: Unrolls) -> _Batch:
        """Returns the rollout with its advantages and value targets, all as [B, T, ...]."""
        transitions = self._network.transitions(unrolls, self.config.discount_rate)
        targets, advantages = generalized_advantages(transitions, self.config.gae_lambda)
        if self.config.critic_target == "monte_carlo":
            targets = generalized_advantages(transitions, 1.0).values
        centered = advantages - tf.reduce_mean(advantages)
        normalized = centered / (tf.math.reduce_std(advantages) + 1e-8)
        log_probs = self._network.distribution(unrolls.observations).log_prob(unrolls.actions)
        return _Batch(unrolls.observations, unrolls.actions, log_probs, normalized, targets)

    def _update(self, batch: _Batch, clip: tf.Tensor) -> Scalars:
        """Updates the policy and then the critic on one minibatch."""
        config, network = self.config, self._network
        with tf.GradientTape() as tape:
            policy = network.distribution(batch.observations)
            log_ratios = policy.log_prob(batch.actions) - batch.old_log_probs
            policy_loss = tf.reduce_mean(clipped_surrogate_loss(log_ratios, batch.advantages, clip))
            entropy = tf.reduce_mean(policy.entropy())
            loss = policy_loss - config.entropy_weight * entropy
        policy_norm = apply_gradients(
            tape, loss, network.policy_variables, self._policy_optimizer, config.max_grad_norm
        )
        value_variables = network.value_mlp.weights
        with tf.GradientTape() as tape:
            errors = network.value(batch.observations) - batch.value_targets
            loss = value_loss = tf.reduce_mean(errors**2)
            if config.critic_l2:
                loss += config.critic_l2 * sum(tf.reduce_sum(v.value**2) for v in value_variables)
        value_norm = apply_gradients(
            tape, loss, value_variables, self._value_optimizer, config.max_grad_norm
        )
        ratios_minus_1 = tf.math.expm1(log_ratios)
        return {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": tf.reduce_mean(ratios_minus_1 - log_ratios),
            "clipped_share": tf.reduce_mean(tf.cast(tf.abs(ratios_minus_1) > clip, tf.float32)),
            "gradient_norm": tf.norm([policy_norm, value_norm]),
        }
