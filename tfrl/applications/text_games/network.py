"""The agent's network. Shapes: T decisions, B games, C candidates, H units."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfrl.applications.text_games.config import Architecture
from tfrl.applications.text_games.observations import FIELD_WORDS, Observation
from tfrl.nn.ops import dense, scan
from tfrl.nn.rnn import GRU, BidirectionalGRU
from tfrl.text.vocabulary import PAD

_HEAD_UNITS = 16
_NEVER = -1e9


class Judgement(NamedTuple):
    log_policy: tf.Tensor  # [T, B, C]
    values: tf.Tensor  # [T, B]
    state: tf.Tensor  # [B, H] after the last decision.


class Network:
    def __init__(self, config: Architecture, words: int, seed: int = 0) -> None:
        uniform = keras.initializers.GlorotUniform(random := keras.random.SeedGenerator(seed))
        start = keras.random.normal((words, config.emb_dim), stddev=0.5, seed=random)
        self.embedding = keras.Variable(start, name="embedding")
        *self._fields, self._candidate = (
            BidirectionalGRU(name, config.emb_dim, config.text_size, uniform)
            for name in (*FIELD_WORDS, "candidate")
        )
        text, self.width = 2 * config.text_size, config.hidden_size
        self._across = GRU("across", text * len(self._fields), self.width, uniform)
        shapes = {
            "value_hidden": (self.width, _HEAD_UNITS),
            "value": (_HEAD_UNITS, 1),
            "score_state": (self.width, _HEAD_UNITS),
            "score_candidate": (text, _HEAD_UNITS),
            "score": (_HEAD_UNITS, 1),
        }
        self._dense = {
            k: dense(k, *shape, kernel_initializer=uniform) for k, shape in shapes.items()
        }
        layers: tuple[Any, ...] = (
            *self._fields,
            self._candidate,
            self._across,
            *self._dense.values(),
        )
        self.variables = [self.embedding, *(v for layer in layers for v in layer.variables)]

    def __call__(self, seen: Observation, state: tf.Tensor) -> Judgement:
        """seen: [T, B, ...]; state: [B, H] before the first decision."""
        seen.candidates.shape.assert_has_rank(4)
        texts = tf.concat(list(map(self._read, self._fields, seen.fields)), -1)
        last, states = scan(lambda before, x: (self._across.step(x, before),) * 2, state, texts)
        layer, candidates = self._dense, self._read(self._candidate, seen.candidates)
        values = layer["value"](tf.nn.relu(layer["value_hidden"](states)))[..., 0]
        both = layer["score_state"](states)[:, :, None] + layer["score_candidate"](candidates)
        scores = tf.where(is_offered(seen), layer["score"](tf.nn.relu(both))[..., 0], _NEVER)
        return Judgement(tf.nn.log_softmax(scores), values, last)

    def _read(self, gru: BidirectionalGRU, words: tf.Tensor) -> tf.Tensor:
        """[..., words] -> [..., 2 × text size], which is zero for an empty text."""
        by_time = tf.transpose(tf.reshape(words, [-1, words.shape[-1]]))
        lengths = tf.reduce_sum(tf.cast(by_time != PAD, tf.int32), 0)
        final = gru(tf.gather(self.embedding.value, by_time), lengths)[1]
        return tf.reshape(final, [*words.shape[:-1], final.shape[-1]])


def is_offered(seen: Observation) -> tf.Tensor:
    return seen.candidates[..., 0] != PAD
