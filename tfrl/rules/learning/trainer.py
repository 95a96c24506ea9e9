"""The training step, and an epoch of them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrl.rules.config import RunConfig
from tfrl.rules.data.graph import Floats, Questions
from tfrl.rules.learning.model import Controller
from tfrl.rules.learning.plan import Plan, Planner
from tfrl.rules.learning.propagation import contrastive_loss, likelihood_loss, propagate
from tfrl.training.optimize import apply_gradients

_ELEMENT_LIMIT = 5.0
_NO_NORM_LIMIT = 1e18


class _Adam(keras.optimizers.Adam):
    """Clips each element, and updates in one kernel: Keras's dozen take a fifth of a small step."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        index, step = self._get_variable_index(variable), tf.cast(self.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].value.handle,
            v=self._velocities[index].value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=rate,
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=tf.clip_by_value(gradient, -_ELEMENT_LIMIT, _ELEMENT_LIMIT),
        )


class Trainer:
    def __init__(self, model: Controller, config: RunConfig, planner: Planner, hide: bool) -> None:
        self._model, self._config, self._planner, self._hide = model, config, planner, hide
        self.optimizer = _Adam(epsilon=1e-8, name="adam")
        self.optimizer.build(model.trainable_variables)
        self._layout = planner.plan(Questions(*np.zeros((3, 1), np.int64)), hide)
        packed = tf.TensorSpec([None], tf.float64)
        self.step = tf.function(self._update, autograph=False).get_concrete_function(packed)

    def epoch(self, number: int, batches: Sequence[Questions]) -> Iterator[Floats]:
        """Train on each batch, and yield its questions' losses, or NaN if it was skipped.

        Epochs count from 1.
        """
        if not batches:
            return
        config = self._config.training
        rate = config.learning_rate * config.learning_rate_decay ** (number - 1)
        self.optimizer.learning_rate = rate

        def planned(batch: Questions) -> tf.Tensor:
            return pack(self._planner.plan(batch, self._hide))

        with ThreadPoolExecutor(1) as host:
            coming = host.submit(planned, batches[0])
            for following in [*batches[1:], None]:
                plan = coming.result()
                if following is not None:
                    coming = host.submit(planned, following)
                yield self.step(plan).numpy()

    def _update(self, packed: tf.Tensor) -> tf.Tensor:
        plan = unpack(packed, self._layout)
        config, floor = self._config.training, self._config.model.scores.thr
        seed = tf.cast(self.optimizer.iterations, tf.int64) * 2**31 + self._config.data.seed
        with tf.GradientTape() as tape:
            operators, memories = self._model(plan.queries)
            scores = propagate(operators, memories, plan, self._config.model, config.dropout, seed)
            if config.loss == "contrastive":
                losses = contrastive_loss(scores, plan, floor, config.sharpness)
            else:
                losses = likelihood_loss(scores, plan, floor)
            loss = tf.reduce_mean(losses)
        norm = apply_gradients(
            tape, loss, self._model.trainable_variables, self.optimizer, _NO_NORM_LIMIT
        )
        return tf.where(tf.math.is_finite(norm), losses, float("nan"))


def pack(plan: Plan) -> tf.Tensor:
    """Its arrays' sizes, then their values: one argument, and one copy to the device.

    They are whole numbers, held as float64 because a GPU has no kernel that splits int64.
    """
    arrays = [array.ravel() for array in tf.nest.flatten(plan) if array is not None]
    return tf.convert_to_tensor(
        np.concatenate([[array.size for array in arrays], *arrays], dtype=float)
    )


def unpack(packed: tf.Tensor, layout: Plan) -> Plan:
    count = sum(array is not None for array in tf.nest.flatten(layout))
    parts = iter(tf.split(packed[count:], tf.cast(packed[:count], tf.int32), num=count))

    def like(array: Any) -> tf.Tensor:
        shape = [-1, *array.shape[1:]] if array.ndim else []
        return tf.cast(tf.reshape(next(parts), shape), array.dtype)

    plan: Plan = tf.nest.map_structure(lambda x: x if x is None else like(x), layout)
    return plan
