"""The losses on the reference, and the plain way to feed the decoder for them."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfrl.nn.attention import coverage_penalty
from tfrl.summarizer.model.decoder import Memory
from tfrl.summarizer.model.pointer_generator import Emission, PointerGenerator
from tfrl.summarizer.pages import Page
from tfrl.text.special import PAD

Figures = dict[str, Any]  # Scalars to log.
Key = tuple[int, ...]  # Fixes a step's random draws.


class ReferenceLosses(NamedTuple):
    """Each example's mean over its real steps, [B]."""

    likelihood: tf.Tensor  # −log P
    coverage: tf.Tensor


def reference_losses(
    model: PointerGenerator, memory: Memory, target: tf.Tensor, emission: Emission
) -> ReferenceLosses:
    real = tf.cast(target != PAD, tf.float32)
    share = real / tf.reduce_sum(real, 1, keepdims=True)
    log_p = model.log_probabilities(emission, memory, target[..., None], target != PAD)[..., 0]
    return ReferenceLosses(
        -tf.reduce_sum(share * log_p, 1),
        tf.reduce_sum(share * coverage_penalty(emission.attention), 1),
    )


class TeacherForcing:
    def __init__(self, model: PointerGenerator) -> None:
        self._model = model

    def plan(self, page: Page, step: int, key: Key) -> tuple[Any, Figures]:
        """Plain Python before the step. Returns `follow`'s last argument."""
        return (), {}

    def follow(
        self, memory: Memory, target: tf.Tensor, samples: list[tf.Tensor], plan: Any
    ) -> list[Emission]:
        """The emissions along the target, then along each sample."""
        return self._model.follow(memory, [target, *samples])
