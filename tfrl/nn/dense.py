"""Matrix products over the last axis."""

from typing import Any

import keras
import tensorflow as tf


def dense(name: str, inputs: int, units: int, **options: Any) -> keras.layers.Dense:
    """A layer whose weights exist from the start, so that a checkpoint can fill them."""
    layer = keras.layers.Dense(units, name=name, **options)
    layer.build((None, inputs))
    return layer


def times(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """[..., I] × [I, O] in the kernel's precision -> float32 [..., O].

    It is one product. With `@`, the kernel's gradient takes many.
    """
    return tf.cast(tf.tensordot(tf.cast(inputs, kernel.dtype), kernel, 1), tf.float32)


def kernel_gradient(inputs: tf.Tensor, d_outputs: tf.Tensor, precision: tf.DType) -> tf.Tensor:
    """[..., I] and [..., O] -> the gradient [I, O] of the kernel in `times`."""
    rows = [tf.cast(tf.reshape(x, [-1, x.shape[-1]]), precision) for x in (inputs, d_outputs)]
    return tf.matmul(*rows, transpose_a=True)
