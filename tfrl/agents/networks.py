"""The Keras networks of DQN, PPO and IMPALA.

`NumpyPolicy` repeats the forward pass of a network's policy, for acting.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrl.agents.config import ActorCriticConfig
from tfrl.agents.policy import LOG_STD
from tfrl.agents.rollouts import Unrolls
from tfrl.agents.spaces import Spaces
from tfrl.nn.ops import dense, matmul
from tfrl.rl.returns import Transitions


class _MLP(keras.Layer):
    """Dense layers named `NAME0`, `NAME1` and so on, with an activation after all but the last."""

    def __init__(
        self,
        name: str,
        widths: Sequence[int],
        initializers: Sequence[keras.Initializer],
        activation: str,
    ) -> None:
        """Builds the layers. `widths` begins with the width of the input."""
        super().__init__(name=name)
        self.activation = getattr(tf.nn, activation)
        self.dense_layers = [
            dense(f"{name}{n}", widths[n], widths[n + 1], kernel_initializer=initializer)
            for n, initializer in enumerate(initializers)
        ]
        self.built = True

    def call(self, inputs: tf.Tensor) -> list[tf.Tensor]:
        """Returns the output of each layer."""
        outputs = [inputs]
        for layer in self.dense_layers:
            linear = matmul(outputs[-1], layer.kernel.value) + layer.bias.value
            outputs.append(linear if layer is self.dense_layers[-1] else self.activation(linear))
        return outputs[1:]


@keras.saving.register_keras_serializable("tfrl")
class DQNNetwork(keras.Model):
    """Maps observations to the Q-value of each action, through two hidden layers.

    Args:
        observation_size: The length O of an observation.
        num_actions: The number A of discrete actions.
        hidden_sizes: The units in each of the two hidden layers.
        dueling: Whether to add a stream for the state's value, which shares the first layer.
        init_w: The output kernels start uniform between −`init_w` and `init_w`.
        seed: The seed of the initial weights.
        prefix: What the layers' names begin with, so that a checkpoint can hold two networks.
    """

    activation = "relu"

    def __init__(
        self,
        observation_size: int,
        num_actions: int,
        hidden_sizes: Sequence[int] = (128, 128),
        dueling: bool = False,
        init_w: float = 0.003,
        seed: int = 0,
        prefix: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.observation_size, self.num_actions = observation_size, num_actions
        self.hidden_sizes, self.dueling = list(hidden_sizes), dueling
        self.init_w, self.seed, self.prefix = init_w, seed, prefix
        rng = keras.random.SeedGenerator(seed)
        hidden = keras.initializers.VarianceScaling(1 / 3, "fan_in", "uniform", rng)
        output = keras.initializers.RandomUniform(-init_w, init_w, rng)
        widths = observation_size, *hidden_sizes, num_actions
        self.policy_mlp = _MLP(f"{prefix}policy", widths, (hidden, hidden, output), self.activation)
        if dueling:
            widths = *hidden_sizes, 1
            self.value_mlp = _MLP(f"{prefix}value", widths, (hidden, output), self.activation)
        self.built = True

    @property
    def policy_variables(self) -> list[keras.Variable]:
        """The variables that choosing an action needs. A state's value changes no choice."""
        return list(self.policy_mlp.trainable_variables)

    def call(self, observations: tf.Tensor) -> tf.Tensor:
        """Returns Q-values, [..., O] -> [..., A]. Dueling follows Wang et al. 2016, eq. 9."""
        shared, _, outputs = self.policy_mlp(observations)
        if not self.dueling:
            return outputs
        return self.value_mlp(shared)[-1] + outputs - tf.reduce_mean(outputs, -1, keepdims=True)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "observation_size": self.observation_size,
            "num_actions": self.num_actions,
            "hidden_sizes": list(self.hidden_sizes),
            "dueling": self.dueling,
            "init_w": self.init_w,
            "seed": self.seed,
            "prefix": self.prefix,
        }


class _Factorized:
    """The distribution of `MultiDiscrete` actions [..., D], whose dimensions are independent."""

    def __init__(self, dimensions: Sequence[Any]) -> None:
        self._dimensions = dimensions

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        return tf.add_n([x.log_prob(actions[..., n]) for n, x in enumerate(self._dimensions)])

    def entropy(self) -> tf.Tensor:
        return tf.add_n([dimension.entropy() for dimension in self._dimensions])


@keras.saving.register_keras_serializable("tfrl")
class ActorCriticNetwork(keras.Model):
    """A policy and a critic of states, each with two hidden layers. They share no weights.

    Args:
        observation_size: The length O of an observation.
        num_actions: The number A of discrete actions, or the length of a continuous one.
        hidden_sizes: The units in each of the two hidden layers.
        continuous: Whether the policy is a diagonal Gaussian, whose deviations are learned but do
            not depend on the state. Otherwise it is categorical.
        seed: The seed of the initial weights.
        choices: For `MultiDiscrete` actions, how many each dimension has. They add up to A.
    """

    activation = "tanh"

    def __init__(
        self,
        observation_size: int,
        num_actions: int,
        hidden_sizes: Sequence[int] = (64, 64),
        continuous: bool = False,
        seed: int = 0,
        choices: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        import tensorflow_probability as tfp  # It takes two seconds, which DQN need not spend.

        super().__init__(**kwargs)
        self.observation_size, self.num_actions = observation_size, num_actions
        self.hidden_sizes, self.continuous, self.seed = list(hidden_sizes), continuous, seed
        self.choices, self._distributions = list(choices), tfp.distributions
        rng = keras.random.SeedGenerator(seed)

        def mlp(name: str, output_size: int, output_gain: float) -> _MLP:
            gains = math.sqrt(2), math.sqrt(2), output_gain
            initializers = [keras.initializers.Orthogonal(gain, rng) for gain in gains]
            widths = observation_size, *hidden_sizes, output_size
            return _MLP(name, widths, initializers, self.activation)

        self.policy_mlp = mlp("policy", num_actions, 0.01)
        self.value_mlp = mlp("value", 1, 1.0)
        if continuous:
            self.log_std = keras.Variable(tf.zeros(num_actions), name=LOG_STD)
        self.built = True

    @property
    def policy_variables(self) -> list[keras.Variable]:
        """The variables that choosing an action needs. All others are in `value_mlp`."""
        variables = list(self.policy_mlp.trainable_variables)
        return [*variables, self.log_std] if self.continuous else variables

    def call(self, observations: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the policy's logits or means [..., A], and the values [...], of [..., O]."""
        return self.policy_mlp(observations)[-1], self.value(observations)

    def distribution(self, observations: tf.Tensor) -> Any:
        """Returns the policy at [..., O], as a TFP distribution with the batch shape [...]."""
        outputs = self.policy_mlp(observations)[-1]
        if self.choices:
            by_dimension = tf.split(outputs, list(self.choices), -1)
            return _Factorized([self._distributions.Categorical(logits=x) for x in by_dimension])
        if not self.continuous:
            return self._distributions.Categorical(logits=outputs)
        normal = self._distributions.Normal(outputs, tf.exp(self.log_std.value))
        return self._distributions.Independent(normal, 1)

    def value(self, observations: tf.Tensor) -> tf.Tensor:
        """Returns the critic's value of each state. [..., O] -> [...]."""
        return self.value_mlp(observations)[-1][..., 0]

    def transitions(self, unrolls: Unrolls, discount: float) -> Transitions:
        """Returns the unrolls' rewards and discounts, with the values before and after a step."""
        discounts = tf.where(unrolls.terminated, 0.0, float(discount))
        values = self.value(unrolls.observations)
        next_values = self.value(unrolls.next_observations)
        return Transitions(unrolls.rewards, discounts, unrolls.ends, values, next_values)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "observation_size": self.observation_size,
            "num_actions": self.num_actions,
            "hidden_sizes": list(self.hidden_sizes),
            "continuous": self.continuous,
            "choices": list(self.choices),
            "seed": self.seed,
        }


def build_actor_critic(spaces: Spaces, config: ActorCriticConfig) -> ActorCriticNetwork:
    """Returns a new network for PPO or IMPALA."""
    sizes = spaces.observations, spaces.actions, (config.hidden1, config.hidden2)
    return ActorCriticNetwork(*sizes, spaces.is_continuous, config.seed, spaces.choices)
