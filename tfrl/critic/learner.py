"""The critic's Double DQN update, and estimates from a snapshot of its weights.

Shapes: B episodes, T steps, K candidate actions per step.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.critic.config import CriticConfig, NetworkConfig
from tfrl.critic.networks import Critic
from tfrl.critic.types import BestActions, Episodes, Estimates, Schema, layout
from tfrl.rl.losses import gather_taken
from tfrl.rl.returns import best_path_values, q_lambda_returns
from tfrl.training.checkpoints import Checkpoint, by_path
from tfrl.training.optimize import adam, apply_gradients

Tensors = dict[str, tf.Tensor]
_MAX_GRADIENT_NORM = 10.0
_PER_CANDIDATE = ("actions", "candidate_features", "log_probabilities", "ends", "candidate_rewards")


class Update(NamedTuple):
    """What one update of the critic measured."""

    metrics: dict[str, float]
    errors: NDArray[np.float32]  # [B] each episode's mean absolute error, for its priority.


def build_critic(schema: Schema, config: NetworkConfig) -> Critic:
    """Returns the untrained network that the flags describe."""
    return Critic(
        schema,
        config.hidden_units,
        state_units=config.dqn_state_units,
        dueling=config.dueling_net,
        vocabulary_wide=config.is_vocabulary_wide,
    )


class CriticLearner:
    """Holds the online and target networks, updates them, and estimates Q-values.

    One thread may update while others estimate, because estimates read a snapshot of the weights
    that the last finished update left. Its graphs take any B, T and K and are not XLA-compiled, so
    no request can make it compile. Episodes must have passed the server's validation.
    """

    def __init__(self, schema: Schema, config: CriticConfig) -> None:
        self.schema, self._config = schema, config
        self.online = build_critic(schema, config.network)
        self.target = build_critic(schema, config.network)
        self.target.set_weights(self.online.get_weights())
        self._optimizer = adam("adam", self.online.trainable_variables, config.dqn_lr)
        self._snapshot = self._take_snapshot()
        # Each has one graph for each set of fields that is present.
        self._update_graph = functools.cache(functools.partial(self._trace, self._update))
        self._estimate_graph = functools.cache(functools.partial(self._trace, self._estimate))

    @property
    def variables(self) -> dict[str, keras.Variable]:
        """The variables of both networks and the optimizer, by their names in a checkpoint."""
        return (
            by_path(self.online.variables, "online/")
            | by_path(self.target.variables, "target/")
            | by_path(self._optimizer.variables)
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        """Takes up a checkpoint's variables, except that the learning rate stays the config's."""
        checkpoint.restore(self.variables)
        self._optimizer.learning_rate = self._config.dqn_lr
        self._snapshot = self._take_snapshot()

    def update(self, episodes: Episodes, weights: NDArray[np.float32]) -> Update:
        """Takes one gradient step on whole episodes. `weights`, [B], are replay's for them."""
        inputs = episodes.present()
        metrics, errors, snapshot = self._update_graph(tuple(inputs))(weights, *inputs.values())
        if not np.isfinite(metrics["gradient_norm"]):
            raise FloatingPointError("The critic's gradient is not finite. Lower --dqn_lr.")
        self._snapshot = snapshot
        return Update({name: float(value) for name, value in metrics.items()}, errors.numpy())

    def estimate(self, episodes: Episodes) -> Estimates:
        """Returns Q, and for whole episodes the returns G, both by the online network."""
        inputs = episodes.present()
        q, returns = self._estimate_graph(tuple(inputs))(self._snapshot, *inputs.values())
        return Estimates(q.numpy(), None if returns is None else returns.numpy())

    def best_actions(self, states: NDArray[np.float32], count: int) -> BestActions:
        """Returns each state's `count` best actions. The network must be vocabulary-wide."""
        q = self._snapshot_q(self._snapshot, {"states": tf.constant(states)})
        best = tf.math.top_k(q, count)
        return BestActions(best.indices.numpy(), best.values.numpy())

    def _update(self, inputs: Tensors, weights: tf.Tensor) -> tuple[Tensors, tf.Tensor, tf.Tensor]:
        """Returns the metrics, each episode's error, and a snapshot of the new weights."""
        returns = self._returns(inputs, self.online(inputs), self.target(inputs))
        mask = tf.sequence_mask(inputs["lengths"], tf.shape(returns)[1], tf.float32)
        step_weights = mask * weights[:, None] / tf.reduce_sum(mask)
        squared_error = self._squared_error_function(inputs, returns)
        with tf.GradientTape() as tape:
            step_errors = squared_error(inputs)
            losses = {"loss": tf.reduce_sum(step_weights * step_errors)}
            if "candidate_rewards" in inputs and not self.online.vocabulary_wide:
                # The same targets calibrate the blind tower.
                blind = {name: x for name, x in inputs.items() if name != "candidate_rewards"}
                losses["blind_loss"] = tf.reduce_sum(step_weights * squared_error(blind))
            total = tf.add_n(list(losses.values()))
        variables = self.online.trainable_variables
        norm = apply_gradients(tape, total, variables, self._optimizer, _MAX_GRADIENT_NORM)
        self._update_target()
        errors = tf.reduce_sum(mask * tf.sqrt(step_errors), 1) / tf.reduce_sum(mask, 1)
        metrics = {**losses, "mean_return": tf.reduce_mean(returns[:, 0]), "gradient_norm": norm}
        return metrics, errors, self._take_snapshot()

    def _squared_error_function(
        self, inputs: Tensors, returns: tf.Tensor
    ) -> Callable[[Tensors], tf.Tensor]:
        """Returns a function from the network's inputs to each step's squared error, [B, T].

        The error is that of the taken action's Q against `returns`. On a step that learns true
        Q-values, it is the mean error of all candidates against those.
        """
        config = self._config
        if not config.uses_true_q:
            return lambda network_inputs: (self._taken_q(network_inputs) - returns) ** 2
        true_q = best_path_values(
            inputs["candidate_rewards"], inputs["ends"], inputs["lengths"], config.gamma
        )
        seed = tf.stack([tf.cast(self._optimizer.iterations, tf.int64), 0])
        probability = config.sampling_probability if config.dqn_scheduled_sampling else 0.0
        is_estimated = tf.random.stateless_uniform(tf.shape(returns), seed) < probability

        def squared_error(network_inputs: Tensors) -> tf.Tensor:
            q = self.online(network_inputs)
            estimated = (gather_taken(q, inputs["taken"]) - returns) ** 2
            return tf.where(is_estimated, estimated, tf.reduce_mean((q - true_q) ** 2, -1))

        return squared_error

    def _taken_q(self, inputs: Tensors) -> tf.Tensor:
        """Returns the taken action's Q, [B, T], without scoring the others if that is possible."""
        taken = inputs["taken"]
        if self.online.dueling:  # An advantage depends on the other candidates.
            return gather_taken(self.online(inputs), taken)
        names = [name for name in inputs if name in _PER_CANDIDATE]
        only_taken = {name: gather_taken(inputs[name], taken)[:, :, None] for name in names}
        return self.online(inputs | only_taken)[..., 0]

    def _update_target(self) -> None:
        config = self._config
        rate = config.dqn_polyak_rate
        if not config.dqn_polyak_averaging:  # A rate of 1 copies, and one of 0 changes nothing.
            rate = tf.cast(self._optimizer.iterations % config.dqn_target_update == 0, tf.float32)
        for target, online in zip(self.target.variables, self.online.variables, strict=True):
            target.assign((1 - rate) * target.value + rate * online.value)

    def _estimate(self, inputs: Tensors, snapshot: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        q = self._snapshot_q(snapshot, inputs)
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

    def _take_snapshot(self) -> tf.Tensor:
        """Returns the online weights as one vector: each argument of a graph slows every call."""
        return tf.concat([tf.reshape(v, [-1]) for v in self.online.trainable_variables], 0)

    def _snapshot_q(self, snapshot: tf.Tensor, inputs: Tensors) -> tf.Tensor:
        """Returns the online network's Q, with the snapshot's weights in place of its own."""
        shapes = [variable.shape for variable in self.online.trainable_variables]
        parts = tf.split(snapshot, [math.prod(shape) for shape in shapes])
        return self.online.stateless_call(list(map(tf.reshape, parts, shapes)), [], inputs)[0]

    def _trace(self, function: Callable[[Tensors, tf.Tensor], Any], fields: tuple[str, ...]) -> Any:
        """Returns `function` as a graph that takes its vector, and then these fields in order.

        A concrete function of plain tensors is called in a third of a `tf.function`'s time.
        """

        def flat(vector: tf.Tensor, *tensors: tf.Tensor) -> Any:
            return function(dict(zip(fields, tensors, strict=True)), vector)

        arrays = layout(self.schema, None, None, None)
        specs = [tf.TensorSpec(arrays[name].shape, arrays[name].dtype) for name in fields]
        graph = tf.function(flat, autograph=False)
        return graph.get_concrete_function(tf.TensorSpec([None]), *specs)
