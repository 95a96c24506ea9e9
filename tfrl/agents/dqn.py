"""DQN (Mnih et al. 2015) and Double DQN, with optional dueling and prioritised replay."""

import functools

import numpy as np
import tensorflow as tf

from tfrl.agents.agent import Agent
from tfrl.agents.config import DQNConfig
from tfrl.agents.networks import QNetwork
from tfrl.agents.playing import Unrolls
from tfrl.agents.policy import Array, Policy
from tfrl.agents.task import Task
from tfrl.errors import InputError
from tfrl.rl.replay import ReplayBuffer
from tfrl.rl.returns import one_step_returns
from tfrl.training.checkpoints import Arrays, Checkpoint
from tfrl.training.distribute import compiled
from tfrl.training.optimize import Scalars, adam, apply_gradients, in_turn
from tfrl.training.solo import StepResult

_REPLAY = "replay/"


class DQN(Agent):
    """A round plays some steps, then takes all its updates in one compiled call."""

    def __init__(self, task: Task, config: DQNConfig) -> None:
        if task.spaces.is_continuous:
            raise InputError(
                f"--env={task.id} has the action space Box, but DQN needs Discrete. Use `tfrl ppo`."
            )
        self._config, self._replay = config, ReplayBuffer(config.rmsize, config.priority_exponent)
        self._online, self._target = (QNetwork(task.spaces, config, x) for x in ("", "target_"))
        self._optimizer = adam("optimizer", self._online.variables, config.lr, 1e-8)
        variables = [*self._online.variables, *self._target.variables, *self._optimizer.variables]
        super().__init__(task, config, self._online, variables)
        self._round = compiled(self._update_all)

    def start(self, resumed: Checkpoint | None) -> None:
        super().start(resumed)
        if resumed:
            stored = {k: x for k, x in resumed.arrays.items() if k.startswith(_REPLAY)}
            self._replay.restore({k.removeprefix(_REPLAY): x for k, x in stored.items()})
        self._players = self._open_players(1)

    def state(self) -> Arrays:
        return super().state() | {_REPLAY + k: x for k, x in self._replay.state().items()}

    def advance(self, step: int) -> StepResult:
        config, epsilon = self._config, self._config.epsilon(step)
        choose = functools.partial(self._explore, self.policy(), epsilon)
        unrolls, episodes = self._players.play(choose, config.round_steps)
        self._replay.add({name: array[0] for name, array in unrolls._asdict().items()})
        figures = self._learn(step) if step + config.round_steps >= config.pre_step else {}
        rows = [episode.row() for episode in episodes]
        return StepResult(config.round_steps, figures | {"epsilon": epsilon}, rows)

    def _explore(self, policy: Policy, epsilon: float, observations: Array) -> Array:
        if self._random.random() < epsilon:
            return np.array([self._random.integers(self.task.spaces.actions)])
        return policy.best(observations)

    def _learn(self, step: int) -> dict[str, float]:
        config, shape = self._config, (self._config.round_updates, self._config.bsize)
        sample = self._replay.sample(shape[0] * shape[1], self._random)
        batches = Unrolls(**{k: x.reshape(*shape, *x.shape[1:]) for k, x in sample.items.items()})
        period = config.update_target_timing
        copies = np.array((step + config.round_steps) // period > step // period)
        rate = self._annealed(config.lr, config.anneal_lr, step)
        errors, figures = self._round(batches, sample.weights.reshape(shape), copies, rate)
        if config.priority_exponent and np.isfinite(errors).all():
            self._replay.update_priorities(sample.ids, errors.numpy().ravel())
        return {name: float(value.numpy()) for name, value in figures.items()}

    def _update_all(
        self, batches: Unrolls, weights: tf.Tensor, copies: tf.Tensor, rate: tf.Tensor
    ) -> tuple[tf.Tensor, Scalars]:
        """The first axis counts updates. Returns the TD errors, and the figures' means."""
        self._optimizer.learning_rate.assign(rate)
        for target, online in zip(self._target.variables, self._online.variables, strict=True):
            target.assign(tf.where(copies, online.value, target.value))
        inputs = batches, weights, self._target(batches.next_observations)
        figures = in_turn(self._update, inputs, ("loss", "q", "td_error", "gradient_norm"))
        errors = figures["td_error"] = tf.abs(figures["td_error"])
        return errors, tf.nest.map_structure(tf.reduce_mean, figures)

    def _update(self, batch: Unrolls, weights: tf.Tensor, target_q: tf.Tensor) -> Scalars:
        config = self._config
        choosing_q = self._online(batch.next_observations) if config.double else target_q
        discounts = tf.where(batch.terminated, 0.0, float(config.discount_rate))
        targets = one_step_returns(batch.rewards, discounts, choosing_q, target_q)
        with tf.GradientTape() as tape:
            taken = tf.one_hot(batch.actions, self.task.spaces.actions)
            q = tf.reduce_sum(taken * self._online(batch.observations), -1)
            errors = targets - q
            loss = tf.reduce_mean(weights * (_huber(errors) if config.huber else errors**2))
        norm = apply_gradients(
            tape, loss, self._online.variables, self._optimizer, config.max_grad_norm
        )
        return {"loss": loss, "q": q, "td_error": errors, "gradient_norm": norm}


def _huber(errors: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.abs(errors) < 1, errors**2 / 2, tf.abs(errors) - 0.5)
