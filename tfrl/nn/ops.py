"""Matrix products over the last axis.

A loop over time that XLA can compile and differentiate.

A softmax over a large vocabulary, read at a few words and computed for real rows only.

Real rows are packed to the front and taken in chunks, so the work follows their number while the
compiled shape does not. Only the logits are kept for the backward pass.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import keras
import tensorflow as tf


def dense(name: str, inputs: int, units: int, **options: Any) -> keras.layers.Dense:
    """A layer whose weights exist from the start, so that a checkpoint can fill them."""
    layer = keras.layers.Dense(units, name=name, **options)
    layer.build((None, inputs))
    return layer


def matmul(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """[..., I] × [I, O] in the kernel's precision -> float32 [..., O].

    It is one product. With `@`, the kernel's gradient takes many.
    """
    return tf.cast(tf.tensordot(tf.cast(inputs, kernel.dtype), kernel, 1), tf.float32)


def kernel_gradient(inputs: tf.Tensor, d_outputs: tf.Tensor, precision: tf.DType) -> tf.Tensor:
    """[..., I] and [..., O] -> the gradient [I, O] of the kernel in `times`."""
    rows = [tf.cast(tf.reshape(x, [-1, x.shape[-1]]), precision) for x in (inputs, d_outputs)]
    return tf.matmul(*rows, transpose_a=True)


def along_last_axis(ids: tf.Tensor) -> tf.Tensor:
    """Returns the scatter indices [B, M, K, 3] that address `ids` [B, M, K] in a [B, M, V]."""
    shape = tf.shape(ids)
    rows = tf.broadcast_to(tf.range(shape[0])[:, None, None], shape)
    columns = tf.broadcast_to(tf.range(shape[1])[None, :, None], shape)
    return tf.stack([rows, columns, ids], -1)


State = TypeVar("State")


def scan(
    step: Callable[[State, Any], tuple[State, Any]],
    state: State,
    inputs: Any,
    *,
    reverse: bool = False,
    limit: tf.Tensor | None = None,
) -> tuple[State, Any]:
    """Run `state, output = step(state, inputs[t])` along the first axis, and stack the outputs.

    `state`, `inputs` and the outputs may be nested. Unlike `tf.scan`, the state itself is not
    stacked, and outputs may have a structure of their own. Steps from `limit` on are left out,
    and their outputs are zero: it saves their work without a new shape to compile.
    """
    length = tf.shape(tf.nest.flatten(inputs)[0])[0]
    end = length if limit is None else limit
    sources = tf.nest.map_structure(lambda x: _array(x[0], length).unstack(x), inputs)
    # Only its shapes and types are used, so a graph drops this extra step.
    _, sample = step(state, tf.nest.map_structure(lambda x: x[0], inputs))
    sinks = [_array(output, length) for output in tf.nest.flatten(sample)]

    def body(count: tf.Tensor, state: State, sinks: list[tf.TensorArray]) -> Any:
        time = end - 1 - count if reverse else count
        state, outputs = step(state, tf.nest.map_structure(lambda x: x.read(time), sources))
        pairs = zip(sinks, tf.nest.flatten(outputs), strict=True)
        return count + 1, state, [sink.write(time, output) for sink, output in pairs]

    _, state, sinks = tf.while_loop(
        lambda count, *_: count < end, body, (0, state, sinks), maximum_iterations=length
    )
    return state, tf.nest.pack_sequence_as(sample, [sink.stack() for sink in sinks])


def _array(element: tf.Tensor, length: tf.Tensor) -> tf.TensorArray:
    return tf.TensorArray(element.dtype, length, element_shape=element.shape)


# Each chunk reads the kernel and adds to its gradient, which costs about as much as 50 rows.
_FEWEST_ROWS, _MOST_CHUNKS = 128, 8


def chunk_size(rows: int) -> int:
    return -(-rows // min(max(rows // _FEWEST_ROWS, 1), _MOST_CHUNKS))


def log_softmax_at(
    inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, words: tf.Tensor, real: tf.Tensor
) -> tf.Tensor:
    """inputs: [..., H]; kernel: [H, V]; words: [..., K]; real: bool [...] -> [..., K], or 0."""
    rows = real.shape.num_elements()
    size = chunk_size(rows)
    chunks = -(-rows // size)
    flags = tf.reshape(tf.cast(real, tf.int32), [rows])
    count, ahead = tf.reduce_sum(flags), tf.cumsum(flags, exclusive=True)
    places = tf.where(flags == 1, ahead, count + tf.range(rows) - ahead)

    def packed(x: tf.Tensor) -> tf.Tensor:
        flat = tf.scatter_nd(
            places[:, None], tf.reshape(x, [rows, -1]), [chunks * size, x.shape[-1]]
        )
        return tf.reshape(flat, [chunks, size, -1])

    chosen = _by_chunks(packed(inputs), kernel, bias, packed(words), (count + size - 1) // size)
    chosen = tf.gather(tf.reshape(chosen, [chunks * size, -1]), places)
    return tf.where(real[..., None], tf.reshape(chosen, words.shape), 0.0)


def _by_chunks(
    inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, words: tf.Tensor, limit: tf.Tensor
) -> tf.Tensor:
    """inputs: [C, R, H]; words: [C, R, K]. Chunks from `limit` on are left out."""
    rows = tf.broadcast_to(tf.range(words.shape[1])[:, None], words.shape[1:])

    @tf.custom_gradient
    def run(
        inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor
    ) -> tuple[Any, Callable[..., Any]]:
        def forward(nothing: tuple[()], chunk: Any) -> Any:
            x, asked = chunk
            logits = matmul(x, kernel) + bias
            total = tf.reduce_logsumexp(logits, -1, keepdims=True)
            return nothing, (tf.gather(logits, asked, batch_dims=1) - total, logits, total)

        _, (chosen, logits, totals) = scan(forward, (), (inputs, words), limit=limit)

        def gradient(d_chosen: tf.Tensor) -> tuple[tf.Tensor, ...]:
            def backward(sums: Any, chunk: Any) -> Any:
                x, asked, scores, total, d = chunk
                d_scores = tf.exp(scores - total) * -tf.reduce_sum(d, -1, keepdims=True)
                d_scores = tf.tensor_scatter_nd_add(d_scores, tf.stack([rows, asked], -1), d)
                d_kernel = tf.cast(kernel_gradient(x, d_scores, kernel.dtype), tf.float32)
                d_x = tf.matmul(tf.cast(d_scores, kernel.dtype), kernel, transpose_b=True)
                sums = sums[0] + d_kernel, sums[1] + tf.reduce_sum(d_scores, 0)
                return sums, tf.cast(d_x, tf.float32)

            zeros = tf.zeros_like(kernel, tf.float32), tf.zeros_like(bias)
            chunks = inputs, words, logits, totals, d_chosen
            (d_kernel, d_bias), d_inputs = scan(backward, zeros, chunks, limit=limit)
            return d_inputs, tf.cast(d_kernel, kernel.dtype), d_bias

        return chosen, gradient

    return run(inputs, kernel, tf.convert_to_tensor(bias))
