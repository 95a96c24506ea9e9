"""What an article tells about its own words, which is all there is to know of an unknown one."""

import tensorflow as tf

from tfrl.text.encoder import Batch
from tfrl.text.spelling import TRAITS

COUNT = 4 + TRAITS


def of(batch: Batch) -> tf.Tensor:
    """Each word's count, whether it is new, its place and its spelling. [B, S, COUNT]."""
    place = tf.range(tf.shape(batch.source)[1])
    same = batch.source[:, :, None] == batch.source[:, None]
    count = tf.reduce_sum(tf.cast(same, tf.float32), -1)
    is_new = ~tf.reduce_any(same & (place[:, None] > place), -1)
    depth = tf.math.log1p(tf.cast(place, tf.float32)) / 3 - 1 + tf.zeros_like(count)
    columns = [tf.math.log(count), count > 1, is_new, depth, *tf.unstack(batch.spellings, axis=2)]
    return tf.stack([tf.cast(column, tf.float32) for column in columns], -1)
