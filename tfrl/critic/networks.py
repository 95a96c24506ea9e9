"""The Q-networks: two small towers over candidates, or RLSeq2Seq's head over every action."""

import itertools
from collections.abc import Sequence

import keras
import tensorflow as tf

from tfrl.critic.config import NetworkConfig
from tfrl.critic.types import Episodes, Feature, Schema
from tfrl.nn.ops import dense

_OUTPUT_SCALE = 0.05  # Of Glorot's, so that Q starts near the immediate reward.


def q_network(schema: Schema, config: NetworkConfig) -> keras.Model:
    """Its input is the fields that are present in some `Episodes`, and its output Q [B, T, K]."""
    return (WideNetwork if config.is_vocabulary_wide else QNetwork)(schema, config)


class WideNetwork(keras.Model):
    """A linear head over all actions, from the state vector alone."""

    def __init__(self, schema: Schema, config: NetworkConfig) -> None:
        super().__init__(name="q_network")
        self._schema = schema
        self._config = config
        self.build(None)

    def build(self, input_shape: None) -> None:
        widths = [self._schema.state_width] * 2 + self._config.widths
        self.hidden = _hidden_layers(widths)
        self.head = self.add_weight((self._schema.action_count, widths[-1]), "zeros", name="head")
        self.bias = self.add_weight((self._schema.action_count,), "zeros", name="bias")
        if self._config.dueling_net:
            self.value = dense("value", widths[-1], 1)

    def call(self, inputs: dict[str, tf.Tensor]) -> tf.Tensor:
        """Without `actions`, Q of all of them."""
        hidden, head, bias = inputs["states"], self.head, self.bias
        for layer in self.hidden:
            hidden = layer(hidden)
        if "actions" in inputs:
            rows, biases = (tf.gather(x, inputs["actions"]) for x in (head, bias))
            q = tf.einsum("bth,btkh->btk", hidden, rows) + biases
        else:
            q = tf.einsum("bth,vh->btv", hidden, head) + bias
        if self._config.dueling_net:  # The head is linear, so its mean is that of its rows.
            mean = tf.einsum("bth,h->bt", hidden, tf.reduce_mean(head, 0)) + tf.reduce_mean(bias)
            q += self.value(hidden) - mean[..., None]
        return q


class QNetwork(keras.Model):
    """With candidates' rewards, Q = r + the informed tower's output, or just r if that ends the
    episode. Without them, Q is the blind tower's output."""

    def __init__(self, schema: Schema, config: NetworkConfig) -> None:
        super().__init__(name="q_network")
        self._schema = schema
        self._config = config
        self.build(None)

    def build(self, input_shape: None) -> None:
        self.blind = _Tower(self._schema, self._config, informed=False)
        if self._schema.rewards_known:
            self.informed = _Tower(self._schema, self._config, informed=True)

    def call(self, inputs: dict[str, tf.Tensor]) -> tf.Tensor:
        if "candidate_rewards" not in inputs:
            return self.blind(inputs)
        return inputs["candidate_rewards"] + tf.where(inputs["ends"], 0.0, self.informed(inputs))


class _Tower(keras.layers.Layer):
    def __init__(self, schema: Schema, config: NetworkConfig, informed: bool) -> None:
        super().__init__(name="informed" if informed else "blind")
        self._schema = schema
        self._config = config
        self._state_columns = _visible(schema.state_features, informed)
        self._candidate_columns = _visible(schema.candidate_features, informed)
        self.build(None)

    def build(self, input_shape: None) -> None:
        schema, units, widths = self._schema, self._config.dqn_state_units, self._config.widths
        small = keras.initializers.VarianceScaling(_OUTPUT_SCALE**2, "fan_avg", "uniform")
        self.reduce = dense("reduce", schema.state_width, units, activation="relu")
        # The first layer is two, so that a state's share is computed once for all its candidates.
        self.of_state = dense("of_state", units + len(self._state_columns), widths[0])
        self.of_candidate = dense(
            "of_candidate", len(self._candidate_columns) + 1, widths[0], use_bias=False
        )
        if schema.action_count:
            self.of_action = self.add_weight(
                (schema.action_count, widths[0]), "glorot_uniform", name="of_action"
            )
        self.hidden = _hidden_layers(widths)
        self.q = dense("q", widths[-1], 1, kernel_initializer=small)
        if self._config.dueling_net:
            self.value = dense("value", widths[0], 1, kernel_initializer="zeros")

    def call(self, inputs: dict[str, tf.Tensor]) -> tf.Tensor:
        episodes = Episodes(**inputs)
        state = [
            self.reduce(episodes.states),
            _columns(episodes.state_features, self._state_columns),
        ]
        candidate = [
            _columns(episodes.candidate_features, self._candidate_columns),
            tf.cast(episodes.ends, tf.float32)[..., None],
        ]
        of_state = self.of_state(tf.concat(state, -1))
        hidden = of_state[:, :, None] + self.of_candidate(tf.concat(candidate, -1))
        if self._schema.action_count:
            hidden += tf.gather(self.of_action, episodes.actions)
        hidden = tf.nn.relu(hidden)
        for layer in self.hidden:
            hidden = layer(hidden)
        q = self.q(hidden)[..., 0]
        if self._config.dueling_net:  # Advantages are centred under the actor's policy.
            mean = tf.reduce_sum(tf.nn.softmax(episodes.log_probabilities) * q, -1, keepdims=True)
            q += self.value(tf.nn.relu(of_state)) - mean
        return q


def _hidden_layers(widths: Sequence[int]) -> list[keras.layers.Dense]:
    return [
        dense(f"hidden_{number}", inputs, outputs, activation="relu")
        for number, (inputs, outputs) in enumerate(itertools.pairwise(widths), 1)
    ]


def _visible(features: Sequence[Feature], informed: bool) -> tuple[int, ...]:
    return tuple(i for i, feature in enumerate(features) if informed or not feature.privileged)


def _columns(features: tf.Tensor, columns: tuple[int, ...]) -> tf.Tensor:
    if len(columns) == features.shape[-1]:
        return features
    return tf.gather(features, tf.constant(columns, tf.int32), axis=-1)
