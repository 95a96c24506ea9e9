"""The controller's learning: clipped PPO on the states that its episodes met."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.applications.recursive_learner.config import Training
from tfrl.applications.recursive_learner.episodes import Episodes
from tfrl.applications.recursive_learner.networks import Model, View
from tfrl.rl.losses import clipped_surrogate_loss
from tfrl.rl.returns import Transitions, generalized_advantages
from tfrl.training.distribute import compiled
from tfrl.training.optimize import Scalars, adam, apply_gradients

MAX_NORM = 40.0


class _Examples(NamedTuple):
    view: View
    actions: Any
    log_probabilities: Any
    advantages: Any
    returns: Any


def rewards(episodes: Episodes, step_cost: float) -> Any:
    """[S, B]. A stop with one token left pays 1 if that is right, and any other step costs."""
    times = np.arange(len(episodes.actions))[:, None]
    stops = (times == episodes.steps - 1) & episodes.stopped
    return np.where(stops, episodes.solved, -step_cost * (times < episodes.steps))


class Ppo:
    def __init__(self, model: Model, config: Training) -> None:
        self._controller, self._critic, self._config = model.controller, model.critic, config
        self.optimizers = [
            adam("controller_adam", model.controller.variables, config.lr),
            adam("critic_adam", model.critic.variables, config.lr),
        ]
        self._values = compiled(lambda view: model.critic(view)[0][:, 0])
        self._targets = compiled(lambda steps: generalized_advantages(steps, config.gae_lambda))
        self._update = compiled(self._descend)

    def learn(
        self, episodes: Episodes, targets: Any, random: np.random.Generator
    ) -> dict[str, float]:
        examples, size = self._examples(episodes, targets), self._config.minibatch
        count = len(examples.actions)
        order = np.concatenate([random.permutation(count) for _ in range(self._config.epochs)])
        batches = np.resize(order, (max(len(order) // size, 1), size))
        figures = [self._update(_rows(examples, places)) for places in batches]
        return {name: float(np.mean([some[name] for some in figures])) for name in figures[0]}

    def _examples(self, episodes: Episodes, targets: Any) -> _Examples:
        """One for each step that was taken. A timeout ends an episode as a stop does."""
        times, size = np.arange(len(episodes.actions))[:, None], self._config.minibatch
        taken, ends = times < episodes.steps, times >= episodes.steps - 1
        view = View(episodes.vectors[taken], episodes.lengths[taken], targets[taken.nonzero()[1]])
        count, values = taken.sum(), np.zeros(taken.shape, np.float32)
        batches = np.resize(np.arange(count), (-(-count // size), size))
        values[taken] = np.concatenate([self._values(_rows(view, x)) for x in batches])[:count]
        paid = rewards(episodes, self._config.step_cost).astype(np.float32)
        discounts = np.where(ends, 0, self._config.gamma).astype(np.float32)
        steps = Transitions(paid.T, discounts.T, ends.T, values.T, np.roll(values, -1, 0).T)
        returns, advantages = (x.numpy().T[taken] for x in self._targets(steps))
        scaled = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        played = episodes.actions[taken], episodes.log_probabilities[taken]
        return _Examples(view, *played, scaled, returns)

    def _descend(self, batch: _Examples) -> Scalars:
        config, controller, critic = self._config, self._controller, self._critic
        with tf.GradientTape() as tape:
            log_policy = controller.log_policy(batch.view)
            ratios = tf.gather(log_policy, batch.actions, batch_dims=1) - batch.log_probabilities
            surrogate = tf.reduce_mean(
                clipped_surrogate_loss(ratios, batch.advantages, config.clip)
            )
            entropy = -tf.reduce_mean(tf.reduce_sum(tf.exp(log_policy) * log_policy, -1))
            loss = surrogate - config.entropy_weight * entropy
        norm = apply_gradients(tape, loss, controller.variables, self.optimizers[0], MAX_NORM)
        with tf.GradientTape() as tape:
            value_loss = tf.reduce_mean((critic(batch.view)[0][:, 0] - batch.returns) ** 2)
            penalty = sum(tf.reduce_sum(variable.value**2) for variable in critic.variables)
            loss = value_loss + config.critic_l2 * penalty
        apply_gradients(tape, loss, critic.variables, self.optimizers[1], MAX_NORM)
        return {"value_loss": value_loss, "entropy": entropy, "gradient_norm": norm}


def _rows(arrays: Any, places: Any) -> Any:
    return tf.nest.map_structure(lambda array: array[places], arrays)
