"""Selecting by the action that was taken."""

import tensorflow as tf


def of_taken(values: tf.Tensor, taken: tf.Tensor) -> tf.Tensor:
    """values: [B, T, K, ...]; taken: [B, T] -> [B, T, ...]."""
    taken.shape.assert_has_rank(2)
    return tf.gather(values, taken, axis=2, batch_dims=2)
