"""Random draws, and dropout, as functions of a seed, the step and an example's row in the batch.

Resuming a run, or splitting its batch over devices, therefore changes no draw. B is the batch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

_PHILOX, _PER_COUNT = 1, 4  # Each value of its counter gives four numbers.
_BLOCK = 64


class Seeds(NamedTuple):
    """What fixes one step's draws, as int64 tensors or arrays."""

    key: tf.Tensor  # [1]
    rows: tf.Tensor  # [B, 1] consecutive indices in the global batch.


def seeds_of(key: Sequence[int], first_row: int, rows: int) -> Seeds:
    """Returns the seeds of `rows` rows from `first_row` on. `key` is like (seed, use, step)."""
    philox_key = np.random.default_rng(key).integers(2**62, size=1)
    return Seeds(philox_key, first_row + np.arange(rows)[:, None])


def next_seeds(generator: keras.random.SeedGenerator) -> Seeds:
    """Returns new seeds for a whole batch, and advances a Keras layer's generator."""
    seed, count = tf.unstack(tf.cast(generator.next(), tf.int64))
    return Seeds((seed * 2**31 + count)[None], tf.zeros([1, 1], tf.int64))


def uniform(seeds: Seeds, stream: int | tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Returns uniform draws on [0, 1) of `shape` [B, ...]. Each `stream` gives other draws."""
    size = tf.reduce_prod(shape[1:])
    counts = -(-size // _PER_COUNT)
    counter = [seeds.rows[0, 0] * tf.cast(counts, tf.int64), tf.cast(stream, tf.int64)]
    draws = tf.raw_ops.StatelessRandomUniformV2(
        shape=[shape[0], counts * _PER_COUNT],
        key=tf.cast(seeds.key, tf.uint64),
        counter=tf.cast(counter, tf.uint64),
        alg=_PHILOX,
    )
    return tf.reshape(draws[:, :size], shape)


def draw(seeds: Seeds, stream: int | tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Returns indices [B, N], each drawn in proportion to its entry in `weights` [B, N, W].

    It draws a block and then an index in it, since noise for every index would take most of a step.
    """
    shape = tf.shape(weights)
    padded = tf.pad(weights, [[0, 0], [0, 0], [0, -shape[2] % _BLOCK]])
    blocks = tf.reshape(padded, [shape[0], weights.shape[1], -1, _BLOCK])
    noise = gumbel(seeds, stream, tf.stack([shape[0], shape[1], _BLOCK + tf.shape(blocks)[2]]))
    block = tf.argmax(tf.math.log(tf.reduce_sum(blocks, -1)) + noise[..., _BLOCK:], -1, tf.int32)
    in_block = tf.math.log(tf.gather(blocks, block, batch_dims=2)) + noise[..., :_BLOCK]
    return block * _BLOCK + tf.argmax(in_block, -1, tf.int32)


def gumbel(seeds: Seeds, stream: int | tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Returns Gumbel noise: the argmax of log p plus this noise is a draw from p."""
    return -tf.math.log(-tf.math.log(uniform(seeds, stream, shape) + 1e-20))


class Dropout(NamedTuple):
    """One step's dropout of units and of words, which does nothing without `seeds`.

    Each use within a step needs a `stream` of its own. A rate of zero costs nothing.
    """

    unit_rate: float = 0.0
    word_rate: float = 0.0
    seeds: Seeds | None = None

    @property
    def is_active(self) -> bool:
        return bool((self.unit_rate or self.word_rate) and self.seeds)

    def units(self, sequences: tf.Tensor, stream: int, time_axis: int = 1) -> tf.Tensor:
        """Drops the same units at every step of a sequence (Gal and Ghahramani 2016).

        `sequences` is [B, T, W], or [T, B, W] with a `time_axis` of 0.
        """
        sequences.shape.assert_has_rank(3)
        if not (self.unit_rate and self.seeds):
            return sequences
        shape = tf.gather(tf.shape(sequences), [1 - time_axis, 2])
        draws = tf.expand_dims(uniform(self.seeds, stream, shape), time_axis)
        return sequences * (tf.cast(draws >= self.unit_rate, tf.float32) / (1 - self.unit_rate))

    def words(self, ids: tf.Tensor, stream: int, unknown: int) -> tf.Tensor:
        """Replaces some of `ids` [B, T] by the id `unknown`."""
        if not (self.word_rate and self.seeds):
            return ids
        return tf.where(uniform(self.seeds, stream, tf.shape(ids)) < self.word_rate, unknown, ids)


NO_DROPOUT = Dropout()
