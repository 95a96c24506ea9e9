"""The online and target networks, their update, and estimates from a snapshot of the weights."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.critic.config import CriticConfig
from tfrl.critic.networks import q_network
from tfrl.critic.types import BestActions, Episodes, Estimates, Schema, layout
from tfrl.rl.losses import gather_taken
from tfrl.rl.returns import best_path_values, q_lambda_returns
from tfrl.training.checkpoints import Checkpoint, by_path
from tfrl.training.optimize import adam, apply_gradients

Tensors = dict[str, tf.Tensor]
_MAX_GRADIENT_NORM = 10.0
_PER_CANDIDATE = ("actions", "candidate_features", "log_probabilities", "ends", "candidate_rewards")


class Update(NamedTuple):
    figures: dict[str, float]
    errors: NDArray[np.float32]  # [B] each episode's mean absolute error.


class CriticLearner:
    """One thread may update while others estimate: they read the last finished update's weights.

    Its graphs take any B, T and K and are not XLA-compiled, so no request can make it compile.
    """

    def __init__(self, schema: Schema, config: CriticConfig) -> None:
        self._schema = schema
        self._config = config
        self.online = q_network(schema, config.network)
        self.target = q_network(schema, config.network)
        self.target.set_weights(self.online.get_weights())
        self._optimizer = adam("adam", self.online.trainable_variables, config.dqn_lr)
        self._snapshot = self._online_weights()
        self._update_graph = functools.cache(functools.partial(self._trace, self._update))
        self._estimate_graph = functools.cache(functools.partial(self._trace, self._estimate))

    @property
    def variables(self) -> dict[str, Any]:
        return (
            by_path(self.online.variables, "online/")
            | by_path(self.target.variables, "target/")
            | by_path(self._optimizer.variables)
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.restore(self.variables)
        self._optimizer.learning_rate = self._config.dqn_lr
        self._snapshot = self._online_weights()

    def update(self, episodes: Episodes, weights: NDArray[np.float32]) -> Update:
        inputs = episodes.present()
        figures, errors, snapshot = self._update_graph(tuple(inputs))(weights, *inputs.values())
        if not np.isfinite(figures["gradient_norm"]):
            raise FloatingPointError("The critic's gradient is not finite. Lower --dqn_lr.")
        self._snapshot = snapshot
        return Update({name: float(value) for name, value in figures.items()}, errors.numpy())

    def estimate(self, episodes: Episodes) -> Estimates:
        """Q and G, both by the online network."""
        inputs = episodes.present()
        q, returns = self._estimate_graph(tuple(inputs))(self._snapshot, *inputs.values())
        return Estimates(q.numpy(), None if returns is None else returns.numpy())

    def best_actions(self, states: NDArray[np.float32], count: int) -> BestActions:
        """Of a vocabulary-wide network."""
        best = tf.math.top_k(self._q_at(self._snapshot, {"states": tf.constant(states)}), count)
        return BestActions(best.indices.numpy(), best.values.numpy())

    def _update(self, inputs: Tensors, weights: tf.Tensor) -> Any:
        returns = self._returns(inputs, self.online(inputs), self.target(inputs))
        real = tf.sequence_mask(inputs["lengths"], tf.shape(returns)[1], tf.float32)
        share = real * weights[:, None] / tf.reduce_sum(real)
        error_of = self._error_function(inputs, returns)
        with tf.GradientTape() as tape:
            error = error_of(inputs)
            losses = {"loss": tf.reduce_sum(share * error)}
            if "candidate_rewards" in inputs and not self._config.network.is_vocabulary_wide:
                # The same targets calibrate the blind tower.
                withheld = {name: x for name, x in inputs.items() if name != "candidate_rewards"}
                losses["blind_loss"] = tf.reduce_sum(share * error_of(withheld))
            total = tf.add_n(list(losses.values()))
        variables = self.online.trainable_variables
        norm = apply_gradients(tape, total, variables, self._optimizer, _MAX_GRADIENT_NORM)
        self._move_target()
        errors = tf.reduce_sum(real * tf.sqrt(error), 1) / tf.reduce_sum(real, 1)
        mean_return = tf.reduce_mean(returns[:, 0])
        figures = {**losses, "mean_return": mean_return, "gradient_norm": norm}
        return figures, errors, self._online_weights()

    def _error_function(
        self, inputs: Tensors, returns: tf.Tensor
    ) -> Callable[[Tensors], tf.Tensor]:
        """Each step's squared error [B, T]: on the taken action, or true Q's mean over all."""
        config = self._config
        if not config.uses_true_q:
            return lambda seen: (self._q_of_taken(seen) - returns) ** 2
        rewards, ends, lengths = (inputs[n] for n in ("candidate_rewards", "ends", "lengths"))
        true_q = best_path_values(rewards, ends, lengths, config.gamma)
        seed = tf.stack([tf.cast(self._optimizer.iterations, tf.int64), 0])
        chance = config.sampling_probability * config.dqn_scheduled_sampling
        is_estimated = tf.random.stateless_uniform(tf.shape(returns), seed) < chance

        def error(seen: Tensors) -> tf.Tensor:
            q = self.online(seen)
            estimated = (gather_taken(q, inputs["taken"]) - returns) ** 2
            return tf.where(is_estimated, estimated, tf.reduce_mean((q - true_q) ** 2, -1))

        return error

    def _q_of_taken(self, inputs: Tensors) -> tf.Tensor:
        taken = inputs["taken"]
        if self._config.network.dueling_net:  # An advantage depends on the other candidates.
            return gather_taken(self.online(inputs), taken)
        alone = {
            n: gather_taken(x, taken)[:, :, None] for n, x in inputs.items() if n in _PER_CANDIDATE
        }
        return self.online(inputs | alone)[..., 0]

    def _move_target(self) -> None:
        config = self._config
        rate = config.dqn_polyak_rate
        if not config.dqn_polyak_averaging:
            rate = tf.cast(self._optimizer.iterations % config.dqn_target_update == 0, tf.float32)
        for target, online in zip(self.target.variables, self.online.variables, strict=True):
            target.assign((1 - rate) * target.value + rate * online.value)

    def _estimate(self, inputs: Tensors, snapshot: tf.Tensor) -> Any:
        q = self._q_at(snapshot, inputs)
        return q, self._returns(inputs, q, q) if "taken" in inputs else None

    def _returns(self, inputs: Tensors, online_q: tf.Tensor, target_q: tf.Tensor) -> tf.Tensor:
        return q_lambda_returns(
            rewards=inputs["rewards"],
            taken=inputs["taken"],
            lengths=inputs["lengths"],
            online_q=online_q,
            target_q=target_q,
            log_policy=inputs["log_probabilities"],
            temperature=self._config.dqn_temperature,
            trace_decay=self._config.dqn_lambda,
            discount=self._config.gamma,
        )

    def _online_weights(self) -> tf.Tensor:
        """As one vector, since each argument of a graph costs Python's time on every call."""
        return tf.concat([tf.reshape(v, [-1]) for v in self.online.trainable_variables], 0)

    def _q_at(self, snapshot: tf.Tensor, inputs: Tensors) -> tf.Tensor:
        shapes = [variable.shape for variable in self.online.trainable_variables]
        parts = tf.split(snapshot, [math.prod(shape) for shape in shapes])
        return self.online.stateless_call(list(map(tf.reshape, parts, shapes)), [], inputs)[0]

    def _trace(self, function: Callable[..., Any], fields: tuple[str, ...]) -> Any:
        """A graph of a vector and these fields. A concrete one is called in a third of the time."""

        def flat(vector: tf.Tensor, *arrays: tf.Tensor) -> Any:
            return function(dict(zip(fields, arrays, strict=True)), vector)

        shapes = layout(self._schema, None, None, None)
        specs = (tf.TensorSpec(shapes[name].shape, shapes[name].dtype) for name in fields)
        return tf.function(flat, autograph=False).get_concrete_function(
            tf.TensorSpec([None]), *specs
        )
