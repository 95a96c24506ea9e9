"""PPO with generalized advantage estimation (Schulman et al. 2017)."""

import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.agents.agent import Agent
from tfrl.agents.config import PPOConfig
from tfrl.agents.networks import ActorCritic
from tfrl.agents.playing import Unrolls
from tfrl.agents.task import Task
from tfrl.rl.losses import clipped_surrogate_loss
from tfrl.rl.returns import generalized_advantages
from tfrl.training.checkpoints import Checkpoint
from tfrl.training.distribute import compiled
from tfrl.training.optimize import Scalars, adam, apply_gradients, in_turn
from tfrl.training.solo import StepResult

_FIGURES = ("policy_loss", "value_loss", "entropy", "approx_kl", "clipped_share", "gradient_norm")


class _Examples(NamedTuple):
    observations: tf.Tensor
    actions: tf.Tensor
    log_probabilities: tf.Tensor  # Under the policy that played.
    advantages: tf.Tensor
    value_targets: tf.Tensor


class PPO(Agent):
    """All epochs over a rollout are one compiled call."""

    def __init__(self, task: Task, config: PPOConfig) -> None:
        config.check()
        self._config = config
        network = self._network = ActorCritic(task.spaces, config)
        self._policy_adam = adam("policy_optimizer", network.acting, config.lr, 1e-5)
        self._value_adam = adam("value_optimizer", network.judging, config.lr, 1e-5)
        optimizers = [*self._policy_adam.variables, *self._value_adam.variables]
        super().__init__(task, config, network, [*network.acting, *network.judging, *optimizers])
        self._learn = compiled(self._update_all)

    def start(self, resumed: Checkpoint | None) -> None:
        super().start(resumed)
        self._players = self._open_players(self._config.envs)

    def advance(self, step: int) -> StepResult:
        config, size = self._config, self._config.envs * self._config.rollout_steps
        choose = functools.partial(self.policy().sample, random=self._random)
        unrolls, episodes = self._players.play(choose, config.rollout_steps)
        order = np.array([self._random.permutation(size) for _ in range(config.epochs)], np.int32)
        rate = self._annealed(config.lr, config.anneal_lr, step)
        clip = self._annealed(config.clip, config.anneal_clip, step)
        figures = self._learn(unrolls, order.reshape(-1, config.minibatch), rate, clip)
        rows = [episode.row() for episode in episodes]
        return StepResult(size, {name: float(x.numpy()) for name, x in figures.items()}, rows)

    def _update_all(
        self, unrolls: Unrolls, order: tf.Tensor, rate: tf.Tensor, clip: tf.Tensor
    ) -> Scalars:
        """order: [updates, minibatch], places among all B × T steps."""
        for optimizer in (self._policy_adam, self._value_adam):
            optimizer.learning_rate.assign(rate)
        flat = _Examples(*(tf.reshape(x, [-1, *x.shape[2:]]) for x in self._examples(unrolls)))

        def update(places: tf.Tensor) -> Scalars:
            return self._update(_Examples(*(tf.gather(x, places) for x in flat)), clip)

        return {k: tf.reduce_mean(x) for k, x in in_turn(update, (order,), _FIGURES).items()}

    def _examples(self, unrolls: Unrolls) -> _Examples:
        steps = self._network.valued(unrolls)
        targets, advantages = generalized_advantages(steps, self._config.gae_lambda)
        if self._config.critic_target == "monte_carlo":
            targets = generalized_advantages(steps, 1.0).values
        scaled = (advantages - tf.reduce_mean(advantages)) / (tf.math.reduce_std(advantages) + 1e-8)
        played = self._network.distribution(unrolls.observations).log_prob(unrolls.actions)
        return _Examples(unrolls.observations, unrolls.actions, played, scaled, targets)

    def _update(self, batch: _Examples, clip: tf.Tensor) -> Scalars:
        config, network = self._config, self._network
        with tf.GradientTape() as tape:
            policy = network.distribution(batch.observations)
            log_ratios = policy.log_prob(batch.actions) - batch.log_probabilities
            policy_loss = tf.reduce_mean(clipped_surrogate_loss(log_ratios, batch.advantages, clip))
            entropy = tf.reduce_mean(policy.entropy())
            loss = policy_loss - config.entropy_weight * entropy
        policy_norm = apply_gradients(
            tape, loss, network.acting, self._policy_adam, config.max_grad_norm
        )
        with tf.GradientTape() as tape:
            errors = network.value(batch.observations) - batch.value_targets
            loss = value_loss = tf.reduce_mean(errors**2)
            if config.critic_l2:
                loss += config.critic_l2 * sum(tf.reduce_sum(v.value**2) for v in network.judging)
        value_norm = apply_gradients(
            tape, loss, network.judging, self._value_adam, config.max_grad_norm
        )
        moves = tf.math.expm1(log_ratios)
        return {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": tf.reduce_mean(moves - log_ratios),
            "clipped_share": tf.reduce_mean(tf.cast(tf.abs(moves) > clip, tf.float32)),
            "gradient_norm": tf.norm([policy_norm, value_norm]),
        }
