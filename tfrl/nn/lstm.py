"""LSTMs with TensorFlow 1's weight layout, so that its checkpoints load unchanged.

One kernel multiplies [input; hidden]. Its gates are ordered input, candidate, forget, output, and
1 is added to the forget gate at run time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfrl.nn.dense import kernel_gradient, times
from tfrl.nn.scan import scan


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
        projected = times(inputs, kernel[: -self.units]) + self.bias
        hiddens, last_cell = _recur(projected, kernel[-self.units :], real[..., None], reverse)
        return hiddens, LSTMState(last_cell, hiddens[0 if reverse else -1])


class _Gates(NamedTuple):
    write: tf.Tensor
    candidate: tf.Tensor
    keep: tf.Tensor
    show: tf.Tensor


def _gates(scores: tf.Tensor) -> _Gates:
    write, candidate, keep, show = tf.split(scores, 4, axis=-1)
    return _Gates(tf.sigmoid(write), tf.tanh(candidate), tf.sigmoid(keep + 1), tf.sigmoid(show))


def lstm_step(scores: tf.Tensor, cell: tf.Tensor) -> LSTMState:
    """scores: [..., 4H], the kernel's product plus the bias."""
    gates = _gates(scores)
    cell = gates.keep * cell + gates.write * gates.candidate
    return LSTMState(cell, gates.show * tf.tanh(cell))


def _recur(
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
            scores = projected_t + times(state.hidden, kernel)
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
                d_hidden = tf.where(real_t, times(d_scores, transposed), d_hidden)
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
    write, candidate, keep, show = _gates(scores)
    squashed = tf.tanh(keep * cell_before + write * candidate)
    d_cell += d_hidden * show * (1 - squashed * squashed)
    d_scores = [
        d_cell * candidate * write * (1 - write),
        d_cell * write * (1 - candidate * candidate),
        d_cell * cell_before * keep * (1 - keep),
        d_hidden * squashed * show * (1 - show),
    ]
    return tf.concat(d_scores, -1), d_cell * keep
