import keras
import numpy as np
import pytest
import tensorflow as tf

from tfrl.nn.rnn import GRU, BidirectionalGRU


@pytest.mark.parametrize("limit", [6, 4])
def test_states_and_gradients_equal_those_of_keras(limit):
    random = np.random.default_rng(0)
    own, peer = GRU("gru", 3, 5, "zeros"), keras.layers.GRU(5, return_sequences=True)
    for variable in own.variables:
        variable.assign(random.normal(size=variable.shape))
    peer.build((2, limit, 3))
    kernel, bias, recurrent, recurrent_bias = (v.numpy() for v in own.variables)
    peer.set_weights([kernel, recurrent, np.stack([bias, recurrent_bias])])
    inputs, weights = (tf.constant(random.normal(size=(6, 2, n)), tf.float32) for n in (3, 5))

    @tf.function(jit_compile=True)
    def states_and_gradients(inputs, limit):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            states = own(inputs, limit)
        return states, tape.gradient(states, [inputs, *(v.value for v in own.variables)], weights)

    states, found = states_and_gradients(inputs, tf.constant(limit))
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        wanted = tf.transpose(peer(tf.transpose(inputs[:limit], [1, 0, 2])), [1, 0, 2])
    d = tape.gradient(wanted, [inputs, *(v.value for v in peer.weights)], weights[:limit])
    np.testing.assert_allclose(states[:limit], wanted, atol=1e-5)
    np.testing.assert_allclose(own.step(inputs[2], states[1]), wanted[2], atol=1e-5)
    for ours, theirs in zip(found, [d[0], d[1], d[3][0], d[2], d[3][1]], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_both_directions_equal_those_of_keras_on_each_unpadded_sequence():
    random, own = np.random.default_rng(0), BidirectionalGRU("gru", 3, 2, "zeros")
    for variable in own.variables:
        variable.assign(random.normal(size=variable.shape))
    peer = keras.layers.Bidirectional(keras.layers.GRU(2, return_sequences=True, return_state=True))
    peer.build((1, None, 3))
    ways = ([v.numpy() for v in own.variables[n : n + 4]] for n in (0, 4))
    peer.set_weights([x for a, b, c, d in ways for x in (a, c, np.stack([b, d]))])
    inputs = random.normal(size=(5, 3, 3)).astype(np.float32)
    states, final = own(tf.constant(inputs), tf.constant([4, 2, 0]))
    for row, length in enumerate((4, 2)):
        wanted, *lasts = peer(inputs[None, :length, row])
        np.testing.assert_allclose(states[:length, row], wanted[0], atol=1e-5)
        np.testing.assert_allclose(final[row], np.concatenate(lasts, 1)[0], atol=1e-5)
    assert not final.numpy()[2].any()
