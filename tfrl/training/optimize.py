"""Gradient updates, which clip by the global norm and skip a gradient that is not finite."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrl.training.checkpoints import by_path
from tfrl.training.compiling import compiled
from tfrl.training.distribute import DataParallel

Scalars = dict[str, tf.Tensor]
_LARGE = 2**18  # The elements of a gradient that is not worth copying.


@contextlib.contextmanager
def seeded_initializers(seed: int) -> Iterator[None]:
    """Makes the weights that are created in the block a function of `seed`.

    Keras seeds each initializer from Python's `random`, whose state is put back afterwards.
    """
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


def adam(
    name: str, variables: Sequence[keras.Variable], rate: float, epsilon: float = 1e-7
) -> keras.Optimizer:
    """Returns a built Adam optimizer, whose state a checkpoint can fill."""
    optimizer = keras.optimizers.Adam(rate, epsilon=epsilon, name=name)
    optimizer.build(variables)
    return optimizer


def moments(optimizers: Sequence[keras.Optimizer]) -> dict[str, keras.Variable]:
    """Returns the optimizers' state by path, without the learning rates, which are settings."""
    return by_path(v for one in optimizers for v in one.variables if v is not one.learning_rate)


def apply_gradients(
    tape: tf.GradientTape,
    loss: tf.Tensor,
    variables: Sequence[keras.Variable],
    optimizer: keras.Optimizer,
    max_norm: float,
) -> tf.Tensor:
    """Applies the clipped gradient of `loss`, and returns its norm before clipping.

    If the loss or the gradient is not finite, nothing changes and the norm is not finite either.
    """
    return _apply(loss, _gradients(tape, loss, variables), variables, optimizer, max_norm)


def map_updates(
    update: Callable[..., Scalars], inputs: tuple[Any, ...], names: Sequence[str]
) -> Scalars:
    """Calls `update` on each row of `inputs` in one graph loop, and stacks its metrics `names`."""
    signature = dict.fromkeys(names, tf.float32)
    return dict(
        tf.map_fn(
            lambda x: update(*x), inputs, parallel_iterations=1, fn_output_signature=signature
        )
    )


def make_train_step(
    loss_fn: Callable[[Any], tuple[tf.Tensor, Scalars]],
    parallel: DataParallel,
    optimizer: keras.Optimizer,
    max_norm: float,
) -> Callable[[Any], Scalars]:
    """Returns a compiled function that takes one gradient step on a batch.

    `loss_fn` returns the batch's mean loss and its metrics. The step returns those metrics, with
    `total_loss` and `gradient_norm`.
    """
    variables = [variable for variable in parallel.variables if variable.trainable]

    def gradients_of(inputs: Any) -> tuple[list[tf.Tensor], Scalars]:
        with tf.GradientTape() as tape:
            tape.watch([variable.value for variable in variables])
            loss, metrics = loss_fn(inputs)
        return _gradients(tape, loss, variables), metrics | {"total_loss": loss}

    def apply(gradients: list[tf.Tensor], metrics: Scalars) -> Scalars:
        norm = _apply(metrics["total_loss"], gradients, variables, optimizer, max_norm)
        return metrics | {"gradient_norm": norm}

    if parallel.is_whole:
        return compiled(lambda inputs: apply(*gradients_of(inputs)))
    mean_gradients_of, compiled_apply = parallel.averaged(gradients_of), compiled(apply)
    return lambda inputs: dict(compiled_apply(*mean_gradients_of(inputs)))


def _gradients(
    tape: tf.GradientTape, loss: tf.Tensor, variables: Sequence[keras.Variable]
) -> list[tf.Tensor]:
    gradients = tape.gradient(
        loss, [v.value for v in variables], unconnected_gradients=tf.UnconnectedGradients.ZERO
    )
    # An embedding's sparse gradient repeats rows, which both the norm and Keras would get wrong.
    return [tf.convert_to_tensor(gradient) for gradient in gradients]


def _global_norm(gradients: list[tf.Tensor]) -> tf.Tensor:
    """Returns the norm of all the gradients as one vector.

    XLA takes a tenth of a second to compile each shape's sum, so the small ones are joined first.
    Joining the large ones would take as much memory again.
    """
    small: list[tf.Tensor] = []
    large: list[tf.Tensor] = []
    for gradient in gradients:
        is_large = (gradient.shape.num_elements() or 0) >= _LARGE
        (large if is_large else small).append(tf.reshape(gradient, [-1]))
    parts = [tf.concat(small, 0), *large] if small else large
    return tf.sqrt(tf.add_n([tf.reduce_sum(x * x) for x in parts]))


def _apply(
    loss: tf.Tensor,
    gradients: list[tf.Tensor],
    variables: Sequence[keras.Variable],
    optimizer: keras.Optimizer,
    max_norm: float,
) -> tf.Tensor:
    norm = _global_norm(gradients)
    clipped, _ = tf.clip_by_global_norm(gradients, max_norm, norm)
    norm = tf.where(tf.math.is_finite(loss), norm, float("nan"))

    def apply() -> None:
        optimizer.apply(clipped, variables)

    tf.cond(tf.math.is_finite(norm), apply, lambda: None)
    return norm
