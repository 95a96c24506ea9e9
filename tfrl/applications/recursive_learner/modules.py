"""Reducers and translators, and what an action does with them.

Shapes: B episodes, L positions, V tokens, R reducers. Action 0 stops and 1 is the identity. The
translators follow, and then each reducer at the first window, each at the second, and so on.
"""

from typing import NamedTuple

import keras
import tensorflow as tf

from tfrl.applications.recursive_learner.config import Architecture
from tfrl.applications.recursive_learner.problems import WINDOW

STOP, IDENTITY, FIRST_TRANSLATOR = 0, 1, 2
_TOKEN_WIDTH = 42
_WIDTH = WINDOW * _TOKEN_WIDTH


class State(NamedTuple):
    vectors: tf.Tensor  # [B, L, V] probabilities, and zeros on padding.
    lengths: tf.Tensor  # [B]
    logits: tf.Tensor  # [B, V] of the last module; with one token left, that token's.


class Modules:
    def __init__(
        self, config: Architecture, tokens: int, random: keras.random.SeedGenerator
    ) -> None:
        self.reducers, self.first_reducer = config.reducers, FIRST_TRANSLATOR + config.translators
        self._translators, self._tokens = config.translators, tokens
        self.variables: list[keras.Variable] = []

        def layers(name: str, count: int, rows: int, columns: int, bound: float) -> list[tf.Tensor]:
            kernel = keras.random.uniform((count, rows, columns), -bound, bound, seed=random)
            parts = {"kernel": kernel, "bias": tf.zeros([count, columns])}
            self.variables += [keras.Variable(x, name=f"{name}_{k}") for k, x in parts.items()]
            return self.variables[-2:]

        # One input of a token's vector is on at a time, so its weights start large.
        self._token = layers("reducer_token", config.reducers, tokens, _TOKEN_WIDTH, 1.0)
        self._hidden = layers("reducer_hidden", config.reducers, _WIDTH, _WIDTH, _WIDTH**-0.5)
        self._output = layers("reducer_output", config.reducers, _WIDTH, tokens, _WIDTH**-0.5)
        if config.translators:
            self._translator = layers("translator", config.translators, tokens, tokens, 1.0)

    def start(self, tokens: tf.Tensor) -> State:
        vectors = tf.one_hot(tokens, self._tokens)
        return State(vectors, tf.reduce_sum(tf.cast(tokens >= 0, tf.int32), 1), 0 * vectors[:, 0])

    def apply(self, state: State, actions: tf.Tensor) -> State:
        """actions: [B]. Stopping, the identity and reducing a single token change nothing."""
        actions.shape.assert_has_rank(1)
        reduces = (actions >= self.first_reducer) & (state.lengths >= WINDOW)
        state = _either(reduces, self._reduced(state, actions - self.first_reducer), state)
        if not self._translators:
            return state
        translates = (actions >= FIRST_TRANSLATOR) & (actions < self.first_reducer)
        return _either(translates, self._translated(state, actions - FIRST_TRANSLATOR), state)

    def _reduced(self, state: State, choices: tf.Tensor) -> State:
        starts, places = choices[:, None] // self.reducers, tf.range(state.vectors.shape[1])
        window = tf.one_hot(starts + tf.range(WINDOW), state.vectors.shape[1]) @ state.vectors
        (kernel, bias), shape = self._token, [self.reducers, -1, _WIDTH]
        hidden = tf.reshape(tf.einsum("bwv,rvh->rbwh", window, kernel) + bias[:, None, None], shape)
        for kernel, bias in (self._hidden, self._output):
            hidden = tf.nn.relu(hidden) @ kernel + bias[:, None]
        chosen = tf.one_hot(choices % self.reducers, self.reducers, axis=0)[..., None]
        logits = tf.reduce_sum(chosen * hidden, 0)
        later = tf.pad(state.vectors[:, WINDOW - 1 :], [[0, 0], [0, WINDOW - 1], [0, 0]])
        rest = tf.where((places == starts)[..., None], tf.nn.softmax(logits)[:, None], later)
        vectors = tf.where((places < starts)[..., None], state.vectors, rest)
        return State(vectors, state.lengths - (WINDOW - 1), logits)

    def _translated(self, state: State, choices: tf.Tensor) -> State:
        chosen = tf.one_hot(choices, self._translators)
        kernel, bias = (tf.tensordot(chosen, part.value, 1) for part in self._translator)
        logits = state.vectors @ kernel + bias[:, None]
        real = tf.sequence_mask(state.lengths, state.vectors.shape[1], tf.float32)[..., None]
        return State(real * tf.nn.softmax(logits), state.lengths, logits[:, 0])


def _either(condition: tf.Tensor, new: State, old: State) -> State:
    return State(
        tf.where(condition[:, None, None], new.vectors, old.vectors),
        tf.where(condition, new.lengths, old.lengths),
        tf.where(condition[:, None], new.logits, old.logits),
    )
