"""What the trainer asks of an objective, and the maximum-likelihood one."""

from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tfrl.nn.attention import coverage_penalty
from tfrl.summarizer.model import Emission, PointerGenerator
from tfrl.text.encoder import Batch
from tfrl.text.special import PAD

Figures = dict[str, Any]  # Scalars to log.


class Objective(Protocol):
    def experience(self, batch: Batch, step: int) -> tuple[Any, Figures]:
        """Plain Python before the step, where sampling and RPCs belong. Returns `loss`'s input."""

    def loss(self, batch: Batch, experience: Any) -> tuple[tf.Tensor, Figures]:
        """Inside the compiled step: the scalar to minimise."""


class ReferenceLosses(NamedTuple):
    """Each example's mean over its real steps, [B]."""

    likelihood: tf.Tensor  # −log P
    coverage: tf.Tensor


def reference_losses(model: PointerGenerator, batch: Batch, emission: Emission) -> ReferenceLosses:
    real = tf.cast(batch.target != PAD, tf.float32)
    share = real / tf.reduce_sum(real, 1, keepdims=True)
    log_p = model.log_probabilities(emission, batch.source, batch.target[..., None])[..., 0]
    return ReferenceLosses(
        -tf.reduce_sum(share * log_p, 1),
        tf.reduce_sum(share * coverage_penalty(emission.attention), 1),
    )


class MaximumLikelihood:
    def __init__(self, model: PointerGenerator, cov_loss_wt: float) -> None:
        self._model = model
        self._cov_loss_wt = cov_loss_wt

    def experience(self, batch: Batch, step: int) -> tuple[Any, Figures]:
        return (), {}

    def loss(self, batch: Batch, experience: Any) -> tuple[tf.Tensor, Figures]:
        (emission,) = self._model.follow(self._model.encode(batch.source), [batch.target])
        return self.loss_of(batch, emission)

    def loss_of(self, batch: Batch, emission: Emission) -> tuple[tf.Tensor, Figures]:
        likelihood, coverage = map(tf.reduce_mean, reference_losses(self._model, batch, emission))
        if not self._model.config.coverage:
            return likelihood, {"loss": likelihood}
        figures = {"loss": likelihood, "coverage_loss": coverage}
        return likelihood + self._cov_loss_wt * coverage, figures
