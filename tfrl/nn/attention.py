"""Additive attention with coverage (Bahdanau et al. 2015; See et al. 2017, eq. 11).

N queries attend to one memory, so that hypotheses need no copies of it. W is the keys' width.
Sums over the features are written as matrix products, which XLA runs faster on the CPU.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

_MASKED = -1e30


class Scoring(NamedTuple):
    """Everything behind the scores v·tanh(key + query + covered × coverage_key)."""

    keys: tf.Tensor  # [B, S, W]
    query: tf.Tensor  # [B, N, W]
    covered: tf.Tensor  # [B, N, S] attention so far.
    coverage_key: tf.Tensor  # [W]
    v: tf.Tensor  # [W]


def attend(scoring: Scoring, real: tf.Tensor) -> tf.Tensor:
    """real: bool [B, S] -> attention [B, N, S]."""

    @tf.custom_gradient
    def run(*parts: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
        scoring = Scoring(*parts)
        attention = masked_softmax(tf.tensordot(_features(scoring), scoring.v, 1), real)
        return attention, lambda d: list(attend_gradient(scoring, attention, d))

    return run(*scoring)


def masked_softmax(scores: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """scores: [B, N, S]; real: bool [B, S]."""
    return tf.nn.softmax(tf.where(real[:, None], scores, _MASKED))


def attend_gradient(scoring: Scoring, attention: tf.Tensor, d_attention: tf.Tensor) -> Scoring:
    """The gradient of each of `attend`'s inputs.

    The [B, N, S, W] features are computed again: stored for every step, they would dominate memory.
    """
    d_scores = attention * (d_attention - tf.reduce_sum(attention * d_attention, -1, keepdims=True))
    features = _features(scoring)
    d_inner = d_scores[..., None] * (1 - features * features) * scoring.v
    return Scoring(
        keys=tf.add_n(tf.unstack(d_inner, axis=1)),
        query=(tf.ones_like(d_scores)[:, :, None] @ d_inner)[:, :, 0],
        covered=tf.tensordot(d_inner, scoring.coverage_key, 1),
        coverage_key=tf.tensordot(scoring.covered, d_inner, 3),
        v=tf.tensordot(d_scores, features, 3),
    )


def coverage_penalty(attention: tf.Tensor) -> tf.Tensor:
    """See et al. 2017, eq. 12. attention: [..., T, S] -> [..., T]."""
    covered = tf.cumsum(attention, axis=-2, exclusive=True)
    return tf.reduce_sum(tf.minimum(attention, covered), axis=-1)


def _features(scoring: Scoring) -> tf.Tensor:
    coverage = scoring.covered[..., None] * scoring.coverage_key
    return tf.tanh(scoring.keys[:, None] + scoring.query[:, :, None] + coverage)
