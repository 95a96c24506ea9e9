"""The agents' networks. The layers named in `policy.LAYERS` are all that acting needs."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrl.agents.config import ActorCriticConfig, DQNConfig
from tfrl.agents.playing import Unrolls
from tfrl.agents.policy import LOG_DEVIATION, Spaces
from tfrl.nn.ops import dense, matmul
from tfrl.rl.returns import Transitions


class _Stack:
    """Dense layers, with an activation after all but the last."""

    def __init__(
        self, name: str, widths: Sequence[int], starts: Sequence[keras.Initializer], activation: str
    ) -> None:
        self._activation = getattr(tf.nn, activation)
        self._layers = [
            dense(f"{name}{n}", widths[n], widths[n + 1], kernel_initializer=start)
            for n, start in enumerate(starts)
        ]
        self.variables = [variable for layer in self._layers for variable in layer.variables]

    def activations(self, inputs: tf.Tensor) -> list[tf.Tensor]:
        outputs = [inputs]
        for layer in self._layers:
            scores = matmul(outputs[-1], layer.kernel.value) + layer.bias.value
            outputs.append(scores if layer is self._layers[-1] else self._activation(scores))
        return outputs[1:]

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        return self.activations(inputs)[-1]


class QNetwork:
    activation = "relu"

    def __init__(self, spaces: Spaces, config: DQNConfig, prefix: str = "") -> None:
        random = keras.random.SeedGenerator(config.seed)
        hidden = keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform", random)
        last = keras.initializers.RandomUniform(-config.init_w, config.init_w, random)
        widths = spaces.observations, config.hidden1, config.hidden2, spaces.actions
        self._actions = _Stack(f"{prefix}policy", widths, (hidden, hidden, last), self.activation)
        self.acting = self.variables = self._actions.variables
        self._value = None
        if config.dueling:
            self._value = _Stack(
                f"{prefix}value", (*widths[1:3], 1), (hidden, last), self.activation
            )
            self.variables = self.acting + self._value.variables

    def __call__(self, observations: tf.Tensor) -> tf.Tensor:
        """[..., O] -> [..., A]. Dueling streams share the first layer (Wang et al. 2016, eq. 9)."""
        shared, _, scores = self._actions.activations(observations)
        if self._value is None:
            return scores
        return self._value(shared) + scores - tf.reduce_mean(scores, -1, keepdims=True)


class ActorCritic:
    """Two networks that share nothing."""

    activation = "tanh"

    def __init__(self, spaces: Spaces, config: ActorCriticConfig) -> None:
        import tensorflow_probability as tfp  # It takes two seconds, which DQN need not pay.

        self._distributions, self._discount = tfp.distributions, config.discount_rate
        random = keras.random.SeedGenerator(config.seed)

        def stack(name: str, outputs: int, last_gain: float) -> _Stack:
            gains = math.sqrt(2), math.sqrt(2), last_gain
            starts = [keras.initializers.Orthogonal(gain, random) for gain in gains]
            widths = spaces.observations, config.hidden1, config.hidden2, outputs
            return _Stack(name, widths, starts, self.activation)

        self._policy, self._value = stack("policy", spaces.actions, 0.01), stack("value", 1, 1.0)
        self.acting, self.judging = list(self._policy.variables), self._value.variables
        self._log_deviation = None
        if spaces.is_continuous:
            self._log_deviation = keras.Variable(tf.zeros(spaces.actions), name=LOG_DEVIATION)
            self.acting.append(self._log_deviation)

    def distribution(self, observations: tf.Tensor) -> Any:
        """[..., O] -> a distribution over actions, with the batch shape [...]."""
        outputs = self._policy(observations)
        if self._log_deviation is None:
            return self._distributions.Categorical(logits=outputs)
        normal = self._distributions.Normal(outputs, tf.exp(self._log_deviation.value))
        return self._distributions.Independent(normal, 1)

    def value(self, observations: tf.Tensor) -> tf.Tensor:
        """[..., O] -> [...]."""
        return self._value(observations)[..., 0]

    def valued(self, unrolls: Unrolls) -> Transitions:
        discounts = tf.where(unrolls.terminated, 0.0, float(self._discount))
        values = self.value(unrolls.observations), self.value(unrolls.next_observations)
        return Transitions(unrolls.rewards, discounts, unrolls.ends, *values)
