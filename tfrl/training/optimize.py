"""One optimizer step that a non-finite gradient cannot spoil."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrl.training.distribute import DataParallel, compiled

Scalars = dict[str, tf.Tensor]


def adam(
    name: str, variables: Sequence[keras.Variable], rate: float, epsilon: float = 1e-7
) -> keras.Optimizer:
    """Its state exists from the start, so that a checkpoint can fill it."""
    optimizer = keras.optimizers.Adam(rate, epsilon=epsilon, name=name)
    optimizer.build(variables)
    return optimizer


def moments(optimizers: Sequence[keras.Optimizer]) -> dict[str, keras.Variable]:
    """What resuming needs of them, by name. Their rates come from the settings instead."""
    variables = [v for one in optimizers for v in one.variables if v is not one.learning_rate]
    return {variable.path: variable for variable in variables}


def apply_gradients(
    tape: tf.GradientTape,
    loss: tf.Tensor,
    variables: Sequence[keras.Variable],
    optimizer: keras.Optimizer,
    max_norm: float,
) -> tf.Tensor:
    """Apply the clipped gradient, and return its norm before clipping.

    If the loss or the gradient is not finite, nothing changes and the norm is not finite either.
    """
    return _apply(loss, _gradients(tape, loss, variables), variables, optimizer, max_norm)


def in_turn(
    update: Callable[..., Scalars], inputs: tuple[Any, ...], names: Sequence[str]
) -> Scalars:
    """`update(*inputs[n])` for each n in order, as one loop. Returns its float figures, stacked."""
    signature = dict.fromkeys(names, tf.float32)
    return dict(
        tf.map_fn(
            lambda x: update(*x), inputs, parallel_iterations=1, fn_output_signature=signature
        )
    )


def make_train_step(
    loss_of: Callable[[Any], tuple[tf.Tensor, Scalars]],
    shares: DataParallel,
    optimizer: keras.Optimizer,
    max_norm: float,
) -> Callable[[Any], Scalars]:
    """`descend` on a batch's mean loss. It adds `total_loss` and `gradient_norm` to the figures."""
    variables = shares.variables

    def slopes(inputs: Any) -> tuple[list[tf.Tensor], Scalars]:
        with tf.GradientTape() as tape:
            tape.watch([variable.value for variable in variables])
            loss, figures = loss_of(inputs)
        return _gradients(tape, loss, variables), figures | {"total_loss": loss}

    def apply(gradients: list[tf.Tensor], figures: Scalars) -> Scalars:
        norm = _apply(figures["total_loss"], gradients, variables, optimizer, max_norm)
        return figures | {"gradient_norm": norm}

    if shares.is_whole:
        return compiled(lambda inputs: apply(*slopes(inputs)))
    mean_slopes, compiled_apply = shares.averaged(slopes), compiled(apply)
    return lambda inputs: dict(compiled_apply(*mean_slopes(inputs)))


def _gradients(
    tape: tf.GradientTape, loss: tf.Tensor, variables: Sequence[keras.Variable]
) -> list[tf.Tensor]:
    gradients = tape.gradient(
        loss, [v.value for v in variables], unconnected_gradients=tf.UnconnectedGradients.ZERO
    )
    # An embedding's sparse gradient repeats rows, which both the norm and Keras would get wrong.
    return [tf.convert_to_tensor(gradient) for gradient in gradients]


def _apply(
    loss: tf.Tensor,
    gradients: list[tf.Tensor],
    variables: Sequence[keras.Variable],
    optimizer: keras.Optimizer,
    max_norm: float,
) -> tf.Tensor:
    # One sum, since XLA takes a tenth of a second to compile each.
    norm = tf.norm(tf.concat([tf.reshape(gradient, [-1]) for gradient in gradients], 0))
    clipped, _ = tf.clip_by_global_norm(gradients, max_norm, norm)
    norm = tf.where(tf.math.is_finite(loss), norm, float("nan"))

    def apply() -> None:
        optimizer.apply(clipped, variables)

    tf.cond(tf.math.is_finite(norm), apply, lambda: None)
    return norm
