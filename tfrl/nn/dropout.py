"""Dropout whose draws belong to a row and a step, so resuming or splitting a batch changes none."""

from typing import NamedTuple

import tensorflow as tf

from tfrl.nn.noise import Seeds, uniform


class Dropout(NamedTuple):
    """Each use within a step needs a `stream` of its own. A rate of zero costs nothing."""

    unit_rate: float = 0.0
    word_rate: float = 0.0
    seeds: Seeds | None = None

    @property
    def is_active(self) -> bool:
        return bool((self.unit_rate or self.word_rate) and self.seeds)

    def units(self, sequences: tf.Tensor, stream: int, time_axis: int = 1) -> tf.Tensor:
        """Gal and Ghahramani 2016: a sequence loses the same units throughout.

        sequences: [B, T, W], or [T, B, W] with a `time_axis` of 0.
        """
        sequences.shape.assert_has_rank(3)
        if not (self.unit_rate and self.seeds):
            return sequences
        shape = tf.gather(tf.shape(sequences), [1 - time_axis, 2])
        draws = tf.expand_dims(uniform(self.seeds, stream, shape), time_axis)
        return sequences * (tf.cast(draws >= self.unit_rate, tf.float32) / (1 - self.unit_rate))

    def words(self, ids: tf.Tensor, stream: int, unknown: int) -> tf.Tensor:
        """Some of `ids` [B, T] become `unknown`."""
        if not (self.word_rate and self.seeds):
            return ids
        return tf.where(uniform(self.seeds, stream, tf.shape(ids)) < self.word_rate, unknown, ids)


NO_DROPOUT = Dropout()
