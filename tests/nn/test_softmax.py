import numpy as np
import pytest
import tensorflow as tf

from tfrl.nn.ops import chunk_size, log_softmax_at

SHAPE = 5, 79  # Three chunks, which do not come out even.


def values_and_gradients(function, arrays, weights):
    with tf.GradientTape() as tape:
        tape.watch(arrays)
        values = function(*arrays)
        total = tf.reduce_sum(values * weights)
    return [values, *tape.gradient(total, arrays)]


@pytest.mark.parametrize("share", [0, 0.2, 0.5, 1])
def test_chunks_of_unmasked_rows_give_the_plain_softmaxs_values_and_gradients(share):
    assert chunk_size(np.prod(SHAPE)) == 132
    generator = np.random.default_rng(0)
    shapes = (*SHAPE, 4), (4, 7), (7,), (*SHAPE, 3)
    *arrays, weights = (tf.constant(generator.normal(size=s), tf.float32) for s in shapes)
    ids = tf.constant(generator.integers(0, 7, (*SHAPE, 3)), tf.int32)  # Some twice in a row.
    mask = tf.constant(generator.random(SHAPE) < share)

    def plain(inputs, kernel, bias):
        chosen = tf.gather(tf.nn.log_softmax(inputs @ kernel + bias), ids, batch_dims=2)
        return tf.where(mask[..., None], chosen, 0.0)

    ours = values_and_gradients(lambda *x: log_softmax_at(*x, ids, mask), arrays, weights)
    for found, expected in zip(ours, values_and_gradients(plain, arrays, weights), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
