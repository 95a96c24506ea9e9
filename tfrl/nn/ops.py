"""Matrix products, a loop over time and a large softmax, in forms that XLA runs fast."""

from collections.abc import Callable
from typing import Any, TypeVar

import keras
import tensorflow as tf


def dense(name: str, inputs: int, units: int, **options: Any) -> keras.layers.Dense:
    """Returns a built `Dense` layer, so that a checkpoint can fill its weights before any call."""
    layer = keras.layers.Dense(units, name=name, **options)
    layer.build((None, inputs))
    return layer


def matmul(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Returns `inputs` [..., I] × `kernel` [I, O] as float32, computed in the kernel's precision.

    Its gradient for the kernel is one product, where that of `@` would be a batch of them.
    """
    inputs = tf.cast(inputs, kernel.dtype)
    # `tensordot` takes several times as long to trace, and a recurrent step has many products.
    is_matrix = inputs.shape.rank == 2
    product = tf.matmul(inputs, kernel) if is_matrix else tf.tensordot(inputs, kernel, 1)
    return tf.cast(product, tf.float32)


def kernel_gradient(inputs: tf.Tensor, d_outputs: tf.Tensor, precision: tf.DType) -> tf.Tensor:
    """Returns the gradient [I, O] of `matmul`'s kernel, given `d_outputs` [..., O]."""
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
    """Runs `state, output = step(state, inputs[t])` along the first axis, and stacks the outputs.

    `state`, `inputs` and the outputs may be nested. Unlike `tf.scan`, the state itself is not
    stacked, and outputs may have a structure of their own. Steps from `limit` on are left out,
    and their outputs are zero, which saves their work without a new shape to compile.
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

    def goes_on(count: tf.Tensor, *_: Any) -> Any:
        # XLA knows the trip count of a loop with one bound, and not of a loop with two. Without
        # it, a GPU waits for the host at every step.
        return True if limit is None else count < limit

    _, state, sinks = tf.while_loop(goes_on, body, (0, state, sinks), maximum_iterations=length)
    return state, tf.nest.pack_sequence_as(sample, [sink.stack() for sink in sinks])


def _array(element: tf.Tensor, length: tf.Tensor) -> tf.TensorArray:
    return tf.TensorArray(element.dtype, length, element_shape=element.shape)


# Each chunk reads the kernel and adds to its gradient, which costs about as much as 50 rows.
_MIN_CHUNK_ROWS, _MAX_CHUNKS = 128, 8


def chunk_size(rows: int) -> int:
    """Returns how many of so many rows `log_softmax_at` takes at a time."""
    return -(-rows // min(max(rows // _MIN_CHUNK_ROWS, 1), _MAX_CHUNKS))


def log_softmax_at(
    inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, ids: tf.Tensor, mask: tf.Tensor
) -> tf.Tensor:
    """Returns log softmax(`inputs` × `kernel` + `bias`) at `ids`, or 0 where `mask` is false.

    `inputs` is [..., H], `kernel` [H, V], `mask` [...], and `ids` and the result are [..., K].
    The rows in the mask are packed to the front and taken in chunks, so the work follows their
    number while the compiled shape does not. Only the logits are kept for the backward pass.
    """
    rows = mask.shape.num_elements()
    if rows is None:  # Chunks need a static shape.
        everything = tf.nn.log_softmax(matmul(inputs, kernel) + bias)
        return tf.where(
            mask[..., None], tf.gather(everything, ids, batch_dims=mask.shape.rank), 0.0
        )
    size = chunk_size(rows)
    chunks = -(-rows // size)
    is_kept = tf.reshape(tf.cast(mask, tf.int32), [rows])
    count, kept_before = tf.reduce_sum(is_kept), tf.cumsum(is_kept, exclusive=True)
    packed_rows = tf.where(is_kept == 1, kept_before, count + tf.range(rows) - kept_before)

    def packed(x: tf.Tensor) -> tf.Tensor:
        flat = tf.scatter_nd(
            packed_rows[:, None], tf.reshape(x, [rows, -1]), [chunks * size, x.shape[-1]]
        )
        return tf.reshape(flat, [chunks, size, -1])

    log_probs = _by_chunks(packed(inputs), kernel, bias, packed(ids), (count + size - 1) // size)
    log_probs = tf.gather(tf.reshape(log_probs, [chunks * size, -1]), packed_rows)
    return tf.where(mask[..., None], tf.reshape(log_probs, ids.shape), 0.0)


def _by_chunks(
    inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, ids: tf.Tensor, limit: tf.Tensor
) -> tf.Tensor:
    """Returns log-probabilities for `limit` of C chunks. `inputs`: [C, R, H]; `ids`: [C, R, K]."""
    rows = tf.broadcast_to(tf.range(ids.shape[1])[:, None], ids.shape[1:])

    @tf.custom_gradient
    def run(
        inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor
    ) -> tuple[Any, Callable[..., Any]]:
        def forward(no_state: tuple[()], chunk: Any) -> Any:
            x, chunk_ids = chunk
            logits = matmul(x, kernel) + bias
            log_normalizer = tf.reduce_logsumexp(logits, -1, keepdims=True)
            log_probs = tf.gather(logits, chunk_ids, batch_dims=1) - log_normalizer
            return no_state, (log_probs, logits, log_normalizer)

        _, (log_probs, logits, log_normalizers) = scan(forward, (), (inputs, ids), limit=limit)

        def gradient(d_log_probs: tf.Tensor) -> tuple[tf.Tensor, ...]:
            def backward(sums: Any, chunk: Any) -> Any:
                x, chunk_ids, chunk_logits, log_normalizer, d = chunk
                probs = tf.exp(chunk_logits - log_normalizer)
                d_logits = probs * -tf.reduce_sum(d, -1, keepdims=True)
                d_logits = tf.tensor_scatter_nd_add(d_logits, tf.stack([rows, chunk_ids], -1), d)
                d_kernel = tf.cast(kernel_gradient(x, d_logits, kernel.dtype), tf.float32)
                d_x = tf.matmul(tf.cast(d_logits, kernel.dtype), kernel, transpose_b=True)
                sums = sums[0] + d_kernel, sums[1] + tf.reduce_sum(d_logits, 0)
                return sums, tf.cast(d_x, tf.float32)

            zeros = tf.zeros_like(kernel, tf.float32), tf.zeros_like(bias)
            chunks = inputs, ids, logits, log_normalizers, d_log_probs
            (d_kernel, d_bias), d_inputs = scan(backward, zeros, chunks, limit=limit)
            return d_inputs, tf.cast(d_kernel, kernel.dtype), d_bias

        return log_probs, gradient

    return run(inputs, kernel, tf.convert_to_tensor(bias))
