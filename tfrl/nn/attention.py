"""Additive attention with coverage (Bahdanau et al. 2015; See et al. 2017, eq. 11)."""

import keras
import tensorflow as tf

from tfrl.nn.dense import dense

_MASKED = -1e30


class AdditiveAttention(keras.layers.Layer):
    """Several queries may attend to one memory, so that hypotheses need no copies of it."""

    def __init__(self, width: int, coverage: bool, name: str) -> None:
        super().__init__(name=name)
        self.width = width
        self.coverage = coverage
        self.build(None)

    def build(self, input_shape: None) -> None:
        self.key = dense("key", self.width, self.width, use_bias=False)
        self.query = dense("query", self.width, self.width)
        self.score = self.add_weight((self.width,), "glorot_uniform", name="score")
        # Present even when unused, so that coverage can be switched on in the middle of a run.
        self.coverage_key = self.add_weight((self.width,), "glorot_uniform", name="coverage_key")

    def call(
        self, query: tf.Tensor, keys: tf.Tensor, real: tf.Tensor, covered: tf.Tensor
    ) -> tf.Tensor:
        """query: [B, N, W]; keys: [B, S, W] from `key`; real: [B, S]; covered -> [B, N, S]."""
        features = keys[:, None] + self.query(query)[:, :, None]  # [B, N, S, W]
        if self.coverage:
            features += covered[..., None] * self.coverage_key
        scores = tf.reduce_sum(tf.tanh(features) * self.score, -1)
        return tf.nn.softmax(tf.where(real[:, None], scores, _MASKED))


def coverage_penalty(attention: tf.Tensor) -> tf.Tensor:
    """See et al. 2017, eq. 12. attention: [..., T, S] -> [..., T]."""
    covered = tf.cumsum(attention, axis=-2, exclusive=True)
    return tf.reduce_sum(tf.minimum(attention, covered), axis=-1)
