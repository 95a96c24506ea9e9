"""Takes the rule learner's training steps."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import tensorflow as tf

from tfrl.rules import propagation
from tfrl.rules.config import RuleConfig
from tfrl.rules.graph import Floats, Questions
from tfrl.rules.model import NeuralLP
from tfrl.rules.propagation import Subgraph, SubgraphBuilder
from tfrl.training.optimize import apply_gradients

_CLIP_VALUE = 5.0
_NO_CLIP_NORM = 1e18


def question_losses(
    model: NeuralLP, subgraph: Subgraph, config: RuleConfig, seed: tf.Tensor | None = None
) -> tf.Tensor:
    """Returns the loss [B] of each question of a batch. `seed` is that of dropout."""
    queries, training, min_score = subgraph.queries, config.training, config.model.scores.thr
    operators, memories = model(queries, training=True)
    scores = propagation.propagate(
        operators, memories, subgraph, config.model, training.dropout, seed
    )
    if training.loss == "likelihood":
        return propagation.likelihood_loss(scores, subgraph, min_score)
    if model.constants:
        scores += propagation.constant_scores(model.constant_weights(queries), subgraph)
    if model.answer_prior:
        scores *= propagation.prior_factors(model.prior_weights(queries), subgraph)
    sharpness = tf.fill(tf.shape(subgraph.rows), float(training.sharpness))
    if model.learn_sharpness:
        sharpness *= tf.gather(model.sharpness_factors(queries), subgraph.rows)
    return propagation.contrastive_loss(scores, subgraph, min_score, sharpness)


class _Adam(keras.Optimizer):
    """Adam that clips each element, in one kernel. Keras's dozen take a fifth of a small step."""

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        moments = self.add_optimizer_variables(variables, ["momentum", "velocity"])
        self._moments = {x.value.name: (m, v) for x, m, v in zip(variables, *moments, strict=True)}

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        momentum, velocity = self._moments[variable.name]
        beta_1, beta_2, step = 0.9, 0.999, tf.cast(self.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=momentum.value.handle,
            v=velocity.value.handle,
            beta1_power=beta_1**step,
            beta2_power=beta_2**step,
            lr=rate,
            beta1=beta_1,
            beta2=beta_2,
            epsilon=1e-8,
            grad=tf.clip_by_value(gradient, -_CLIP_VALUE, _CLIP_VALUE),
        )


class Trainer:
    """Updates a model on batches of questions. With `hide`, none may use its own triple."""

    def __init__(
        self, model: NeuralLP, config: RuleConfig, builder: SubgraphBuilder, hide: bool
    ) -> None:
        self._model, self._config, self._builder, self._hide = model, config, builder, hide
        self.optimizer = _Adam(learning_rate=0.001, name="adam")  # `epoch` sets the rate.
        self.optimizer.build(model.trainable_variables)
        self._layout = builder.build(Questions(*np.zeros((3, 1), np.int64)), hide)
        packed = tf.TensorSpec([None], tf.float64)
        self.step = tf.function(self._update, autograph=False).get_concrete_function(packed)

    def epoch(self, number: int, batches: Sequence[Questions]) -> Iterator[tuple[Floats, float]]:
        """Trains on each batch, and yields its questions' losses [B] and its gradient's norm.

        Epochs count from 1. If the norm is not finite, the update was skipped.
        """
        config = self._config.training
        rate = config.learning_rate * config.learning_rate_decay ** (number - 1)
        self.optimizer.learning_rate = rate

        def prepare(batch: Questions) -> tf.Tensor:
            return self._builder.build(batch, self._hide).pack()

        with ThreadPoolExecutor(1) as host:  # It builds the next subgraph during a step.
            futures = (host.submit(prepare, batch) for batch in batches)
            coming = next(futures, None)
            while coming:
                packed, coming = coming.result(), next(futures, None)
                losses, norm = self.step(packed)
                yield losses.numpy(), float(norm)

    def _update(self, packed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        subgraph = self._layout.unpack(packed)
        seed = tf.cast(self.optimizer.iterations, tf.int64) * 2**31 + self._config.data.seed
        with tf.GradientTape() as tape:
            losses = question_losses(self._model, subgraph, self._config, seed)
            loss = tf.reduce_mean(losses)
        variables = self._model.trainable_variables
        return losses, apply_gradients(tape, loss, variables, self.optimizer, _NO_CLIP_NORM)
