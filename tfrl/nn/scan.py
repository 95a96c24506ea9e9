"""A loop over time that XLA can compile and differentiate."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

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
