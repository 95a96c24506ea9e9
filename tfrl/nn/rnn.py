"""LSTMs with TensorFlow 1's weight layout, so that its checkpoints load unchanged.

One kernel multiplies [input; hidden]. Its gates are ordered input, candidate, forget, output, and
1 is added to the forget gate at run time.

A GRU whose reset gate acts after the recurrent product, as in Keras, PyTorch and cuDNN.

Gates are ordered as in Keras: keep (its "update"), reset, candidate.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfrl.nn.ops import dense, kernel_gradient, matmul, scan


class LSTMState(NamedTuple):
    cell: tf.Tensor  # [..., H]
    hidden: tf.Tensor  # [..., H]


class LSTM(keras.layers.Layer):
    """Reads a whole sequence from a zero state, with a hand-written backward pass."""

    def __init__(
        self, units: int, initializer: keras.Initializer, name: str, precision: str = "float32"
    ) -> None:
        super().__init__(name=name)
        self.units = units
        self._initializer = initializer
        self._precision = precision

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        rows = (input_shape[-1] or 0) + self.units
        self.kernel = self.add_weight((rows, 4 * self.units), self._initializer, name="kernel")
        self.bias = self.add_weight((4 * self.units,), "zeros", name="bias")

    def call(
        self, inputs: tf.Tensor, real: tf.Tensor, reverse: bool = False
    ) -> tuple[tf.Tensor, LSTMState]:
        """inputs: [S, B, E]; real: bool [S, B] -> hidden states [S, B, H] and the last state.

        Padded steps pass the state on unchanged.
        """
        kernel = tf.cast(tf.convert_to_tensor(self.kernel), self._precision)
        projected = matmul(inputs, kernel[: -self.units]) + self.bias
        hiddens, last_cell = _lstm_recurrence(
            projected, kernel[-self.units :], real[..., None], reverse
        )
        return hiddens, LSTMState(last_cell, hiddens[0 if reverse else -1])


class _Gates(NamedTuple):
    write: tf.Tensor
    candidate: tf.Tensor
    keep: tf.Tensor
    show: tf.Tensor


def _lstm_gates(scores: tf.Tensor) -> _Gates:
    write, candidate, keep, show = tf.split(scores, 4, axis=-1)
    return _Gates(tf.sigmoid(write), tf.tanh(candidate), tf.sigmoid(keep + 1), tf.sigmoid(show))


def lstm_step(scores: tf.Tensor, cell: tf.Tensor) -> LSTMState:
    """scores: [..., 4H], the kernel's product plus the bias."""
    gates = _lstm_gates(scores)
    cell = gates.keep * cell + gates.write * gates.candidate
    return LSTMState(cell, gates.show * tf.tanh(cell))


def _lstm_recurrence(
    projected: tf.Tensor, kernel: tf.Tensor, real: tf.Tensor, reverse: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """projected: [S, B, 4H]; kernel: [H, 4H]; real: [S, B, 1] -> hiddens [S, B, H], last cell.

    The backward loop carries only the state's gradient. The kernel's is one product after it.
    """
    units = kernel.shape[0]
    zeros = tf.zeros_like(projected[0, :, :units])

    @tf.custom_gradient
    def run(projected: tf.Tensor, kernel: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
        def forward(state: LSTMState, step: Any) -> tuple[LSTMState, Any]:
            projected_t, real_t = step
            scores = projected_t + matmul(state.hidden, kernel)
            new = lstm_step(scores, state.cell)
            new = LSTMState(*(tf.where(real_t, a, b) for a, b in zip(new, state, strict=True)))
            return new, (scores, state.cell, new.hidden)

        last, (scores, cells_before, hiddens) = scan(
            forward, LSTMState(zeros, zeros), (projected, real), reverse=reverse
        )

        def gradient(d_hiddens: tf.Tensor, d_last_cell: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            transposed = tf.transpose(kernel)

            def backward(d_state: LSTMState, step: Any) -> tuple[LSTMState, tf.Tensor]:
                scores_t, cell_before, d_output, real_t = step
                d_hidden = d_state.hidden + d_output
                d_scores, d_cell = lstm_step_gradient(scores_t, cell_before, d_state.cell, d_hidden)
                d_scores = tf.where(real_t, d_scores, 0.0)
                d_cell = tf.where(real_t, d_cell, d_state.cell)
                d_hidden = tf.where(real_t, matmul(d_scores, transposed), d_hidden)
                return LSTMState(d_cell, d_hidden), d_scores

            steps = (scores, cells_before, tf.convert_to_tensor(d_hiddens), real)
            _, d_scores = scan(backward, LSTMState(d_last_cell, zeros), steps, reverse=not reverse)
            shifted = [hiddens[1:], zeros[None]] if reverse else [zeros[None], hiddens[:-1]]
            return d_scores, kernel_gradient(tf.concat(shifted, 0), d_scores, kernel.dtype)

        return (hiddens, last.cell), gradient

    hiddens, last_cell = run(projected, kernel)
    return hiddens, last_cell


def lstm_step_gradient(
    scores: tf.Tensor, cell_before: tf.Tensor, d_cell: tf.Tensor, d_hidden: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """From the gradient of a step's new state, those of its gate scores and its previous cell."""
    write, candidate, keep, show = _lstm_gates(scores)
    squashed = tf.tanh(keep * cell_before + write * candidate)
    d_cell += d_hidden * show * (1 - squashed * squashed)
    d_scores = [
        d_cell * candidate * write * (1 - write),
        d_cell * write * (1 - candidate * candidate),
        d_cell * cell_before * keep * (1 - keep),
        d_hidden * squashed * show * (1 - show),
    ]
    return tf.concat(d_scores, -1), d_cell * keep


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
        return _gru_recurrence(_affine(self._input, inputs), kernel, bias, limit)

    def step(self, inputs: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        """inputs: [B, E]; state: [B, H] -> the next state."""
        keep, _, candidate = _gru_gates(
            _affine(self._input, inputs), _affine(self._recurrent, state)
        )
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
    return matmul(inputs, tf.convert_to_tensor(layer.kernel)) + layer.bias


def _gru_gates(outer: tf.Tensor, inner: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The input's scores and the state's, [..., 3H] each -> keep, reset, candidate."""
    outers, inners = tf.split(outer, 3, -1), tf.split(inner, 3, -1)
    keep, reset = tf.sigmoid(outers[0] + inners[0]), tf.sigmoid(outers[1] + inners[1])
    return keep, reset, tf.tanh(outers[2] + reset * inners[2])


def _gru_recurrence(
    outer: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, limit: tf.Tensor | None
) -> tf.Tensor:
    """outer: [T, B, 3H]; kernel: [H, 3H] -> [T, B, H]."""
    units = kernel.shape[0]
    zeros = tf.zeros_like(outer[0, :, :units])

    @tf.custom_gradient
    def run(outer: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
        def forward(state: tf.Tensor, outer_t: tf.Tensor) -> tuple[tf.Tensor, Any]:
            inner_t = matmul(state, kernel) + bias
            keep, _, candidate = _gru_gates(outer_t, inner_t)
            new = keep * state + (1 - keep) * candidate
            return new, (inner_t, new)

        _, (inner, states) = scan(forward, zeros, outer, limit=limit)

        def gradient(d_states: tf.Tensor) -> tuple[tf.Tensor, ...]:
            transposed, before = tf.transpose(kernel), tf.concat([zeros[None], states[:-1]], 0)

            def backward(d_state: tf.Tensor, step: Any) -> tuple[tf.Tensor, Any]:
                outer_t, inner_t, state, d_output = step
                keep, reset, candidate = _gru_gates(outer_t, inner_t)
                d_state += d_output
                d_keep = d_state * (state - candidate) * keep * (1 - keep)
                d_candidate = d_state * (1 - keep) * (1 - candidate * candidate)
                d_reset = d_candidate * inner_t[:, -units:] * reset * (1 - reset)
                d_outer = tf.concat([d_keep, d_reset, d_candidate], -1)
                d_inner = tf.concat([d_keep, d_reset, d_candidate * reset], -1)
                return d_state * keep + matmul(d_inner, transposed), (d_outer, d_inner)

            steps = outer, inner, before, tf.convert_to_tensor(d_states)
            _, (d_outer, d_inner) = scan(backward, zeros, steps, reverse=True, limit=limit)
            d_kernel = kernel_gradient(before, d_inner, kernel.dtype)
            return d_outer, d_kernel, tf.reduce_sum(d_inner, [0, 1])

        return states, gradient

    return run(outer, kernel, bias)
