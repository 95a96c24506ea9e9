"""DQN (Mnih et al. 2015) and Double DQN, with optional dueling and prioritized replay."""

import functools

import numpy as np
import tensorflow as tf

from tfrl.agents.agent import Agent
from tfrl.agents.config import DQNConfig
from tfrl.agents.envs import EnvFactory
from tfrl.agents.networks import DQNNetwork
from tfrl.agents.policy import NumpyPolicy
from tfrl.agents.rollouts import Unrolls
from tfrl.agents.spaces import Array
from tfrl.errors import InputError
from tfrl.rl.replay import ReplayBuffer
from tfrl.rl.returns import one_step_returns
from tfrl.training.checkpoints import Arrays, Checkpoint
from tfrl.training.compiling import compiled
from tfrl.training.loop import StepResult
from tfrl.training.optimize import Scalars, adam, apply_gradients, map_updates

_REPLAY = "replay/"  # The prefix of the replay buffer's arrays in a checkpoint.


class DQN(Agent):
    """Learns in rounds. A round plays some steps, then makes its updates in one compiled call."""

    config: DQNConfig

    def __init__(self, env_factory: EnvFactory, config: DQNConfig) -> None:
        spaces = env_factory.spaces
        if spaces.is_continuous or spaces.choices:
            kind = "Box" if spaces.is_continuous else "MultiDiscrete"
            raise InputError(
                f"--env={env_factory.id} has the action space {kind}, but DQN needs Discrete."
                " Use `tfrl ppo`."
            )
        sizes = spaces.observations, spaces.actions, (config.hidden1, config.hidden2)
        build = functools.partial(DQNNetwork, *sizes, config.dueling, config.init_w, config.seed)
        self._online, self._target = build(), build(prefix="target_")
        self._optimizer = adam("optimizer", self._online.variables, config.lr, 1e-8)
        super().__init__(env_factory, config, self._online, [self._target, self._optimizer], 1)
        self._replay = ReplayBuffer(config.rmsize, config.priority_exponent)
        self._compiled_round = compiled(self._update_round)

    def state(self) -> Arrays:
        replay = {_REPLAY + name: array for name, array in self._replay.state().items()}
        return super().state() | replay

    def restore(self, checkpoint: Checkpoint) -> None:
        super().restore(checkpoint)
        names = [name for name in checkpoint.arrays if name.startswith(_REPLAY)]
        self._replay.restore({x.removeprefix(_REPLAY): checkpoint.arrays[x] for x in names})

    def take_weights(self, arrays: Arrays) -> None:
        super().take_weights(arrays)
        self._target.set_weights(self._online.get_weights())

    def step(self, step: int) -> StepResult:
        """Plays one round, and learns from the replay buffer if the random start is over."""
        config, epsilon = self.config, self.config.epsilon(step)
        act = functools.partial(self._epsilon_greedy, self.policy(), epsilon)
        unrolls, episodes = self._collector.collect(act, config.round_steps)
        self._update_statistics(unrolls)
        self._replay.add({name: array[0] for name, array in unrolls._asdict().items()})
        metrics = self._learn(step) if step + config.round_steps >= config.pre_step else {}
        rows = [episode.metrics() for episode in episodes]
        return StepResult(metrics | {"epsilon": epsilon}, config.round_steps, rows)

    def _epsilon_greedy(self, policy: NumpyPolicy, epsilon: float, observations: Array) -> Array:
        if self._rng.random() < epsilon:
            return np.array([self._rng.integers(policy.spaces.actions)])
        return policy.greedy(observations)

    def _learn(self, step: int) -> dict[str, float]:
        config, shape = self.config, (self.config.round_updates, self.config.bsize)
        sample = self._replay.sample(config.round_updates * config.bsize, self._rng)
        batches = Unrolls(**{k: x.reshape(*shape, *x.shape[1:]) for k, x in sample.items.items()})
        weights = sample.weights.reshape(shape)
        period = config.update_target_timing
        sync_target = np.array((step + config.round_steps) // period > step // period)
        lr = self._schedule(config.lr, config.anneal_lr, step)
        td_errors, metrics = self._compiled_round(
            self._normalized(batches), weights, sync_target, lr
        )
        if config.priority_exponent and np.isfinite(td_errors).all():
            self._replay.update_priorities(sample.ids, td_errors.numpy().ravel())
        return {name: float(value.numpy()) for name, value in metrics.items()}

    def _update_round(
        self, batches: Unrolls, weights: tf.Tensor, sync_target: tf.Tensor, lr: tf.Tensor
    ) -> tuple[tf.Tensor, Scalars]:
        """Makes U updates in turn. Returns the absolute TD errors [U, B] and the mean metrics.

        Args:
            batches: The transitions of each update, [U, B, ...].
            weights: Their importance weights, [U, B].
            sync_target: Whether the target network first takes the online network's weights.
            lr: The learning rate.
        """
        self._optimizer.learning_rate.assign(lr)
        for target, online in zip(self._target.variables, self._online.variables, strict=True):
            target.assign(tf.where(sync_target, online.value, target.value))
        inputs = batches, weights, self._target(batches.next_observations)
        metrics = map_updates(self._update, inputs, ("loss", "q", "td_error", "gradient_norm"))
        metrics["td_error"] = tf.abs(metrics["td_error"])
        return metrics["td_error"], tf.nest.map_structure(tf.reduce_mean, metrics)

    def _update(self, batch: Unrolls, weights: tf.Tensor, target_q: tf.Tensor) -> Scalars:
        """Makes one update. `target_q` [B, A] is the target network's output at the next states."""
        config = self.config
        selector_q = self._online(batch.next_observations) if config.double else target_q
        discounts = tf.where(batch.terminated, 0.0, float(config.discount_rate))
        targets = one_step_returns(batch.rewards, discounts, selector_q, target_q)
        with tf.GradientTape() as tape:
            one_hot_actions = tf.one_hot(batch.actions, self._online.num_actions)
            q = tf.reduce_sum(one_hot_actions * self._online(batch.observations), -1)
            td_errors = targets - q
            loss = tf.reduce_mean(weights * (_huber(td_errors) if config.huber else td_errors**2))
        norm = apply_gradients(
            tape, loss, self._online.variables, self._optimizer, config.max_grad_norm
        )
        return {"loss": loss, "q": q, "td_error": td_errors, "gradient_norm": norm}


def _huber(errors: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.abs(errors) < 1, errors**2 / 2, tf.abs(errors) - 0.5)
