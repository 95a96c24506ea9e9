"""Recurrent layers with hand-written backward passes, which XLA runs faster than derived ones.

The backward loops carry only the state's gradient, and a kernel's gradient is one product after
them. Sequences are time-major: T is the steps, B the batch, E the input's width and H the state's.
A name `d_x` is the gradient of the loss with respect to `x`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfrl.nn.ops import dense, kernel_gradient, matmul, scan


class LSTMState(NamedTuple):
    """The two parts of an LSTM's state, each [..., H]."""

    cell: tf.Tensor
    hidden: tf.Tensor


class LSTM(keras.Layer):
    """An LSTM that reads a whole sequence from a zero state.

    Its weights have TensorFlow 1's layout, so that such checkpoints load unchanged. One kernel
    multiplies [input; hidden], its gates are ordered input, candidate, forget, output, and 1 is
    added to the forget gate's logits at run time. `precision` is that of the matrix products.
    """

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
        self, inputs: tf.Tensor, padding_mask: tf.Tensor, reverse: bool = False
    ) -> tuple[tf.Tensor, LSTMState]:
        """Returns the hidden states [T, B, H] and the final state, given `inputs` [T, B, E].

        Steps at which `padding_mask` [T, B] is false pass the state on unchanged.
        """
        kernel = tf.cast(tf.convert_to_tensor(self.kernel), self._precision)
        projected = matmul(inputs, kernel[: -self.units]) + self.bias
        hiddens, last_cell = _lstm_recurrence(
            projected, kernel[-self.units :], padding_mask[..., None], reverse
        )
        return hiddens, LSTMState(last_cell, hiddens[0 if reverse else -1])


def lstm_step(logits: tf.Tensor, cell: tf.Tensor) -> LSTMState:
    """Returns the next state, given the gates' logits [..., 4H] and the previous cell [..., H]."""
    input_gate, candidate, forget_gate, output_gate = _lstm_gates(logits)
    cell = forget_gate * cell + input_gate * candidate
    return LSTMState(cell, output_gate * tf.tanh(cell))


def lstm_step_gradient(
    logits: tf.Tensor, previous_cell: tf.Tensor, d_cell: tf.Tensor, d_hidden: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the gradients of `lstm_step`'s two arguments, given those of its result."""
    input_gate, candidate, forget_gate, output_gate = _lstm_gates(logits)
    tanh_cell = tf.tanh(forget_gate * previous_cell + input_gate * candidate)
    d_cell += d_hidden * output_gate * (1 - tanh_cell * tanh_cell)
    d_logits = [
        d_cell * candidate * input_gate * (1 - input_gate),
        d_cell * input_gate * (1 - candidate * candidate),
        d_cell * previous_cell * forget_gate * (1 - forget_gate),
        d_hidden * tanh_cell * output_gate * (1 - output_gate),
    ]
    return tf.concat(d_logits, -1), d_cell * forget_gate


def _lstm_gates(logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the input gate, the candidate, the forget gate and the output gate."""
    i, g, f, o = tf.split(logits, 4, axis=-1)
    return tf.sigmoid(i), tf.tanh(g), tf.sigmoid(f + 1), tf.sigmoid(o)


def _lstm_recurrence(
    projected: tf.Tensor, kernel: tf.Tensor, mask: tf.Tensor, reverse: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the hidden states [T, B, H] and the final cell.

    `projected` [T, B, 4H] is the inputs' term of the logits, `kernel` [H, 4H] the recurrent
    kernel, and `mask` is [T, B, 1].
    """
    units = kernel.shape[0]
    zeros = tf.zeros_like(projected[0, :, :units])

    @tf.custom_gradient
    def run(projected: tf.Tensor, kernel: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
        def forward(state: LSTMState, step: Any) -> tuple[LSTMState, Any]:
            projected_t, mask_t = step
            logits = projected_t + matmul(state.hidden, kernel)
            new = lstm_step(logits, state.cell)
            new = LSTMState(*(tf.where(mask_t, a, b) for a, b in zip(new, state, strict=True)))
            return new, (logits, state.cell, new.hidden)

        last, (logits, previous_cells, hiddens) = scan(
            forward, LSTMState(zeros, zeros), (projected, mask), reverse=reverse
        )

        def gradient(d_hiddens: tf.Tensor, d_last_cell: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            transposed = tf.transpose(kernel)

            def backward(d_state: LSTMState, step: Any) -> tuple[LSTMState, tf.Tensor]:
                logits_t, previous_cell, d_output, mask_t = step
                d_hidden = d_state.hidden + d_output
                d_logits, d_cell = lstm_step_gradient(
                    logits_t, previous_cell, d_state.cell, d_hidden
                )
                d_logits = tf.where(mask_t, d_logits, 0.0)
                d_cell = tf.where(mask_t, d_cell, d_state.cell)
                d_hidden = tf.where(mask_t, matmul(d_logits, transposed), d_hidden)
                return LSTMState(d_cell, d_hidden), d_logits

            steps = (logits, previous_cells, tf.convert_to_tensor(d_hiddens), mask)
            _, d_logits = scan(backward, LSTMState(d_last_cell, zeros), steps, reverse=not reverse)
            shifted = [hiddens[1:], zeros[None]] if reverse else [zeros[None], hiddens[:-1]]
            return d_logits, kernel_gradient(tf.concat(shifted, 0), d_logits, kernel.dtype)

        return (hiddens, last.cell), gradient

    hiddens, last_cell = run(projected, kernel)
    return hiddens, last_cell


class GRU(keras.Layer):
    """A GRU that reads a whole sequence from a zero state.

    As in Keras, PyTorch and cuDNN, its reset gate acts after the recurrent product. The gates are
    ordered as in Keras: update, reset, candidate. It has its weights once it is constructed.
    """

    def __init__(self, name: str, inputs: int, units: int, initializer: keras.Initializer) -> None:
        super().__init__(name=name)
        self.input_fc = dense(f"{name}_input", inputs, 3 * units, kernel_initializer=initializer)
        self.state_fc = dense(f"{name}_recurrent", units, 3 * units, kernel_initializer=initializer)
        self.built = True

    def call(self, inputs: tf.Tensor, limit: tf.Tensor | None = None) -> tf.Tensor:
        """Returns the states [T, B, H] for `inputs` [T, B, E], or zeros from step `limit` on."""
        kernel, bias = map(tf.convert_to_tensor, (self.state_fc.kernel, self.state_fc.bias))
        return _gru_recurrence(_affine(self.input_fc, inputs), kernel, bias, limit)

    def step(self, inputs: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        """Returns the state that follows `state` [B, H], given `inputs` [B, E]."""
        projected, recurrent = _affine(self.input_fc, inputs), _affine(self.state_fc, state)
        update, _, candidate = _gru_gates(projected, recurrent)
        return update * state + (1 - update) * candidate


class BidirectionalGRU(keras.Layer):
    """Two GRUs that read a sequence in opposite directions. Padding changes neither's states."""

    def __init__(self, name: str, inputs: int, units: int, initializer: keras.Initializer) -> None:
        super().__init__(name=name)
        self.forward_gru = GRU(f"{name}_forward", inputs, units, initializer)
        self.backward_gru = GRU(f"{name}_backward", inputs, units, initializer)
        self.built = True

    def call(self, inputs: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns all states [T, B, 2H] and the final ones [B, 2H]. `lengths` is [B]."""
        lengths.shape.assert_has_rank(1)
        longest = tf.reduce_max(lengths)
        forward = self.forward_gru(inputs, longest)
        backward = self.backward_gru(tf.reverse_sequence(inputs, lengths, 0, 1), longest)
        is_last = tf.one_hot(lengths - 1, tf.shape(inputs)[0], axis=0)[..., None]
        final = tf.reduce_sum(is_last * tf.concat([forward, backward], -1), 0)
        return tf.concat([forward, tf.reverse_sequence(backward, lengths, 0, 1)], -1), final


def _affine(layer: keras.layers.Dense, inputs: tf.Tensor) -> tf.Tensor:
    return matmul(inputs, tf.convert_to_tensor(layer.kernel)) + layer.bias


def _gru_gates(projected: tf.Tensor, recurrent: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Returns the update gate, reset gate and candidate, from the input's and the state's terms."""
    x, h = tf.split(projected, 3, -1), tf.split(recurrent, 3, -1)
    update, reset = tf.sigmoid(x[0] + h[0]), tf.sigmoid(x[1] + h[1])
    return update, reset, tf.tanh(x[2] + reset * h[2])


def _gru_recurrence(
    projected: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, limit: tf.Tensor | None
) -> tf.Tensor:
    """Returns the states [T, B, H], given the inputs' term [T, B, 3H] and the recurrent weights."""
    units = kernel.shape[0]
    zeros = tf.zeros_like(projected[0, :, :units])

    @tf.custom_gradient
    def run(
        projected: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor
    ) -> tuple[Any, Callable[..., Any]]:
        def forward(state: tf.Tensor, projected_t: tf.Tensor) -> tuple[tf.Tensor, Any]:
            recurrent_t = matmul(state, kernel) + bias
            update, _, candidate = _gru_gates(projected_t, recurrent_t)
            new = update * state + (1 - update) * candidate
            return new, (recurrent_t, new)

        _, (recurrent, states) = scan(forward, zeros, projected, limit=limit)

        def gradient(d_states: tf.Tensor) -> tuple[tf.Tensor, ...]:
            transposed, previous = tf.transpose(kernel), tf.concat([zeros[None], states[:-1]], 0)

            def backward(d_state: tf.Tensor, step: Any) -> tuple[tf.Tensor, Any]:
                projected_t, recurrent_t, state, d_output = step
                update, reset, candidate = _gru_gates(projected_t, recurrent_t)
                d_state += d_output
                d_update = d_state * (state - candidate) * update * (1 - update)
                d_candidate = d_state * (1 - update) * (1 - candidate * candidate)
                d_reset = d_candidate * recurrent_t[:, -units:] * reset * (1 - reset)
                d_projected = tf.concat([d_update, d_reset, d_candidate], -1)
                d_recurrent = tf.concat([d_update, d_reset, d_candidate * reset], -1)
                d_previous = d_state * update + matmul(d_recurrent, transposed)
                return d_previous, (d_projected, d_recurrent)

            steps = projected, recurrent, previous, tf.convert_to_tensor(d_states)
            _, (d_projected, d_recurrent) = scan(backward, zeros, steps, reverse=True, limit=limit)
            d_kernel = kernel_gradient(previous, d_recurrent, kernel.dtype)
            return d_projected, d_kernel, tf.reduce_sum(d_recurrent, [0, 1])

        return states, gradient

    return run(projected, kernel, bias)
