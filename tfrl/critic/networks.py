"""The critic's Q-network, as a Keras model.

Shapes: B episodes, T steps, K candidate actions per step, V actions in all.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
import msgspec
import tensorflow as tf

from tfrl.critic.types import Episodes, Feature, Schema
from tfrl.nn.ops import dense

# A tower's output layer starts at this share of Glorot's scale, so that Q starts near the reward.
_OUTPUT_SCALE = 0.05


@keras.saving.register_keras_serializable(package="tfrl")
class Critic(keras.Model):
    """Estimates the Q-value of each candidate action, at each step of a batch of episodes.

    By default it scores a candidate from the state vector, the schema's features and the action's
    id, with one of two small towers. If the candidates' rewards r are given, the `informed` tower
    answers: Q is r plus its output, or r alone for an action that ends the episode. Otherwise Q is
    the output of the `blind` tower, which sees no privileged feature.

        critic = Critic(Schema("toy", state_width=8, max_steps=5, candidates=3, action_count=10))
        q = critic({"states": states, "actions": actions})  # [B, T, 8], [B, T, K] -> [B, T, K]

    Its weights exist as soon as it is constructed.

    Args:
        schema: The sizes and features of the episodes.
        hidden_units: The width of each hidden layer.
        state_units: The width that a tower reduces the state vector to.
        dueling: Whether Q is a state's value plus an action's advantage (Wang et al. 2016).
        vocabulary_wide: Whether to use RLSeq2Seq's network in place of the towers: a linear head
            over all `schema.action_count` actions, from the state vector alone.
        name: The start of every variable's path.
    """

    def __init__(
        self,
        schema: Schema,
        hidden_units: Sequence[int] = (64, 64),
        *,
        state_units: int = 16,
        dueling: bool = False,
        vocabulary_wide: bool = False,
        name: str = "q_network",
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        if not hidden_units:
            raise ValueError("hidden_units needs at least one width, as in (64, 64).")
        if vocabulary_wide and not schema.action_count:
            raise ValueError("vocabulary_wide=True needs a schema with an action_count.")
        self.schema = schema
        self.hidden_units = tuple(hidden_units)
        self.state_units = state_units
        self.dueling = dueling
        self.vocabulary_wide = vocabulary_wide
        self.build(None)

    def build(self, input_shape: object) -> None:
        """Creates the layers. The schema gives every size, so `input_shape` is not used."""
        schema, width = self.schema, self.hidden_units[-1]
        if self.vocabulary_wide:
            widths = [schema.state_width, schema.state_width, *self.hidden_units]
            self.hidden = _hidden_layers(widths)
            self.head = self.add_weight((schema.action_count, width), "zeros", name="head")
            self.bias = self.add_weight((schema.action_count,), "zeros", name="bias")
            if self.dueling:
                self.value = dense("value", width, 1)
        else:
            options = (schema, self.hidden_units, self.state_units, self.dueling)
            self.blind = _Tower(*options, informed=False)
            if schema.rewards_known:
                self.informed = _Tower(*options, informed=True)

    def call(
        self, inputs: Episodes | Mapping[str, tf.Tensor], training: bool | None = None
    ) -> tf.Tensor:
        """Returns Q, [B, T, K], for `Episodes` or for a dictionary of their fields.

        A vocabulary-wide network that is given no `actions` returns Q of them all, [B, T, V].
        `training` changes nothing, since the network has no dropout.
        """
        fields = inputs._asdict() if isinstance(inputs, Episodes) else inputs
        episodes = Episodes(**{"actions": None, **fields})
        if self.vocabulary_wide:
            return self._vocabulary_q(episodes.states, episodes.actions)
        if episodes.ends is None:
            episodes = episodes._replace(ends=tf.zeros_like(episodes.actions, tf.bool))
        if episodes.candidate_rewards is None:
            return self.blind(episodes)
        if not self.schema.rewards_known:
            raise ValueError("candidate_rewards needs a schema with rewards_known=True.")
        return episodes.candidate_rewards + tf.where(episodes.ends, 0.0, self.informed(episodes))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "schema": msgspec.json.decode(msgspec.json.encode(self.schema)),  # Only JSON's types.
            "hidden_units": list(self.hidden_units),
            "state_units": self.state_units,
            "dueling": self.dueling,
            "vocabulary_wide": self.vocabulary_wide,
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(**{**config, "schema": msgspec.convert(config["schema"], Schema)})

    def _vocabulary_q(self, states: tf.Tensor, actions: tf.Tensor | None) -> tf.Tensor:
        hidden = states
        for layer in self.hidden:
            hidden = layer(hidden)
        if actions is None:
            q = tf.einsum("bth,vh->btv", hidden, self.head) + self.bias
        else:
            rows, biases = tf.gather(self.head, actions), tf.gather(self.bias, actions)
            q = tf.einsum("bth,btkh->btk", hidden, rows) + biases
        if self.dueling:  # The head is linear, so the mean advantage comes from its mean row.
            mean = tf.einsum("bth,h->bt", hidden, tf.reduce_mean(self.head, 0))
            q += self.value(hidden) - (mean + tf.reduce_mean(self.bias))[..., None]
        return q


class _Tower(keras.layers.Layer):
    """A perceptron over each pair of a state and a candidate.

    Only an `informed` tower sees the privileged features.
    """

    def __init__(
        self, schema: Schema, widths: Sequence[int], state_units: int, dueling: bool, informed: bool
    ) -> None:
        super().__init__(name="informed" if informed else "blind")
        self._schema, self._widths = schema, widths
        self._state_units, self._dueling = state_units, dueling
        self._state_columns = _visible_columns(schema.state_features, informed)
        self._candidate_columns = _visible_columns(schema.candidate_features, informed)
        self.build(None)

    def build(self, input_shape: object) -> None:
        schema, units, width = self._schema, self._state_units, self._widths[0]
        small = keras.initializers.VarianceScaling(_OUTPUT_SCALE**2, "fan_avg", "uniform")
        self.reduce = dense("reduce", schema.state_width, units, activation="relu")
        # The first layer is split, so that a state's part is computed once for all its candidates.
        self.of_state = dense("of_state", units + len(self._state_columns), width)
        candidate_width = len(self._candidate_columns) + 1  # The last input is `ends`.
        self.of_candidate = dense("of_candidate", candidate_width, width, use_bias=False)
        if schema.action_count:
            shape = (schema.action_count, width)
            self.of_action = self.add_weight(shape, "glorot_uniform", name="of_action")
        self.hidden = _hidden_layers(self._widths)
        self.q = dense("q", self._widths[-1], 1, kernel_initializer=small)
        if self._dueling:
            self.value = dense("value", width, 1, kernel_initializer="zeros")

    def call(self, episodes: Episodes) -> tf.Tensor:
        state = self.reduce(episodes.states)  # [B, T, state_units]
        if self._state_columns:
            state = tf.concat([state, _select(episodes.state_features, self._state_columns)], -1)
        candidates = tf.cast(episodes.ends, state.dtype)[..., None]  # [B, T, K, 1]
        if self._candidate_columns:
            features = _select(episodes.candidate_features, self._candidate_columns)
            candidates = tf.concat([features, candidates], -1)
        of_state = self.of_state(state)
        hidden = of_state[:, :, None] + self.of_candidate(candidates)
        if self._schema.action_count:
            hidden += tf.gather(self.of_action, episodes.actions)
        hidden = tf.nn.relu(hidden)
        for layer in self.hidden:
            hidden = layer(hidden)
        q = self.q(hidden)[..., 0]
        if self._dueling:  # Advantages are centred under the actor's policy, by default uniform.
            logits = episodes.log_probabilities
            policy = tf.nn.softmax(tf.zeros_like(q) if logits is None else logits)
            q += self.value(tf.nn.relu(of_state)) - tf.reduce_sum(policy * q, -1, keepdims=True)
        return q


def _hidden_layers(widths: Sequence[int]) -> list[keras.layers.Dense]:
    """Returns ReLU layers that lead from the first of `widths` through each of the others."""
    return [
        dense(f"hidden_{number}", inputs, outputs, activation="relu")
        for number, (inputs, outputs) in enumerate(itertools.pairwise(widths), 1)
    ]


def _visible_columns(features: Sequence[Feature], informed: bool) -> tuple[int, ...]:
    return tuple(i for i, feature in enumerate(features) if informed or not feature.privileged)


def _select(features: tf.Tensor | None, columns: tuple[int, ...]) -> tf.Tensor:
    """Returns these columns of the last axis."""
    if features is None:
        raise ValueError("Give the state_features and candidate_features that the schema lists.")
    return features if len(columns) == features.shape[-1] else tf.gather(features, columns, axis=-1)
