"""A GRU whose reset gate acts after the recurrent product, as in Keras, PyTorch and cuDNN.

Gates are ordered as in Keras: keep (its "update"), reset, candidate.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfrl.nn.dense import dense, kernel_gradient, times
from tfrl.nn.scan import scan


class GRU:
    """Reads a whole sequence from a zero state, with a hand-written backward pass."""

    def __init__(self, name: str, inputs: int, units: int, initializer: keras.Initializer) -> None:
        self._input, self._recurrent = (
            dense(f"{name}_{part}", rows, 3 * units, kernel_initializer=initializer)
            for part, rows in (("input", inputs), ("recurrent", units))
        )
        self.variables: list[keras.Variable] = self._input.variables + self._recurrent.variables

    def __call__(self, inputs: tf.Tensor, limit: tf.Tensor | None = None) -> tf.Tensor:
        """inputs: [T, B, E] -> states [T, B, H], which are zero from step `limit` on."""
        kernel, bias = map(tf.convert_to_tensor, self._recurrent.variables)
        return _recur(_affine(self._input, inputs), kernel, bias, limit)

    def step(self, inputs: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        """inputs: [B, E]; state: [B, H] -> the next state."""
        keep, _, candidate = _gates(_affine(self._input, inputs), _affine(self._recurrent, state))
        return keep * state + (1 - keep) * candidate


class BidirectionalGRU:
    """Padding changes neither direction's states."""

    def __init__(self, name: str, inputs: int, units: int, initializer: keras.Initializer) -> None:
        self._forward, self._backward = (
            GRU(f"{name}_{way}", inputs, units, initializer) for way in ("forward", "backward")
        )
        self.variables = self._forward.variables + self._backward.variables

    def __call__(self, inputs: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """inputs: [T, B, E]; lengths: [B] -> states [T, B, 2H], and the two final ones [B, 2H]."""
        lengths.shape.assert_has_rank(1)
        longest = tf.reduce_max(lengths)
        forward = self._forward(inputs, longest)
        backward = self._backward(tf.reverse_sequence(inputs, lengths, 0, 1), longest)
        is_last = tf.one_hot(lengths - 1, tf.shape(inputs)[0], axis=0)[..., None]
        final = tf.reduce_sum(is_last * tf.concat([forward, backward], -1), 0)
        return tf.concat([forward, tf.reverse_sequence(backward, lengths, 0, 1)], -1), final


def _affine(layer: keras.layers.Dense, inputs: tf.Tensor) -> tf.Tensor:
    return times(inputs, tf.convert_to_tensor(layer.kernel)) + layer.bias


def _gates(outer: tf.Tensor, inner: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The input's scores and the state's, [..., 3H] each -> keep, reset, candidate."""
    outers, inners = tf.split(outer, 3, -1), tf.split(inner, 3, -1)
    keep, reset = tf.sigmoid(outers[0] + inners[0]), tf.sigmoid(outers[1] + inners[1])
    return keep, reset, tf.tanh(outers[2] + reset * inners[2])


def _recur(
    outer: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, limit: tf.Tensor | None
) -> tf.Tensor:
    """outer: [T, B, 3H]; kernel: [H, 3H] -> [T, B, H]."""
    units = kernel.shape[0]
    zeros = tf.zeros_like(outer[0, :, :units])

    @tf.custom_gradient
    def run(outer: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
        def forward(state: tf.Tensor, outer_t: tf.Tensor) -> tuple[tf.Tensor, Any]:
            inner_t = times(state, kernel) + bias
            keep, _, candidate = _gates(outer_t, inner_t)
            new = keep * state + (1 - keep) * candidate
            return new, (inner_t, new)

        _, (inner, states) = scan(forward, zeros, outer, limit=limit)

        def gradient(d_states: tf.Tensor) -> tuple[tf.Tensor, ...]:
            transposed, before = tf.transpose(kernel), tf.concat([zeros[None], states[:-1]], 0)

            def backward(d_state: tf.Tensor, step: Any) -> tuple[tf.Tensor, Any]:
                outer_t, inner_t, state, d_output = step
                keep, reset, candidate = _gates(outer_t, inner_t)
                d_state += d_output
                d_keep = d_state * (state - candidate) * keep * (1 - keep)
                d_candidate = d_state * (1 - keep) * (1 - candidate * candidate)
                d_reset = d_candidate * inner_t[:, -units:] * reset * (1 - reset)
                d_outer = tf.concat([d_keep, d_reset, d_candidate], -1)
                d_inner = tf.concat([d_keep, d_reset, d_candidate * reset], -1)
                return d_state * keep + times(d_inner, transposed), (d_outer, d_inner)

            steps = outer, inner, before, tf.convert_to_tensor(d_states)
            _, (d_outer, d_inner) = scan(backward, zeros, steps, reverse=True, limit=limit)
            d_kernel = kernel_gradient(before, d_inner, kernel.dtype)
            return d_outer, d_kernel, tf.reduce_sum(d_inner, [0, 1])

        return states, gradient

    return run(outer, kernel, bias)
