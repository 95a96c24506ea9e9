"""One optimizer step that a non-finite gradient cannot spoil."""

from collections.abc import Sequence

import keras
import tensorflow as tf


def descend(
    tape: tf.GradientTape,
    loss: tf.Tensor,
    variables: Sequence[keras.Variable],
    optimizer: keras.Optimizer,
    max_norm: float,
) -> tf.Tensor:
    """Apply the clipped gradient, and return its norm before clipping.

    If the loss or the gradient is not finite, nothing changes and the norm is not finite either.
    """
    gradients = tape.gradient(
        loss, [v.value for v in variables], unconnected_gradients=tf.UnconnectedGradients.ZERO
    )
    # An embedding's sparse gradient repeats rows, which both the norm and Keras would get wrong.
    clipped, norm = tf.clip_by_global_norm([tf.convert_to_tensor(g) for g in gradients], max_norm)
    norm = tf.where(tf.math.is_finite(loss), norm, float("nan"))

    def apply() -> None:
        optimizer.apply(clipped, variables)

    tf.cond(tf.math.is_finite(norm), apply, lambda: None)
    return norm
