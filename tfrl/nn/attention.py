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
    coverage: tf.Tensor  # [B, N, S] attention so far.
    coverage_key: tf.Tensor  # [W]
    v: tf.Tensor  # [W]


def attend(scoring: Scoring, real: tf.Tensor) -> tf.Tensor:
    """real: bool [B, S] -> attention [B, N, S]."""

    @tf.custom_gradient
    def run(*parts: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
        scoring = Scoring(*parts)
        attention = masked_softmax(_weighted_sums(_features(scoring), scoring.v), real)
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
    slopes = 1 - features * features
    # Passes over those two take the time, so one product makes two sums.
    d_query, d_coverage_key = tf.unstack(
        tf.stack([d_scores, d_scores * scoring.coverage], 2) @ slopes * scoring.v, axis=2
    )
    # Written anew from the features, so that XLA adds it to its total in one pass.
    d_keys = [
        d[..., None] * (1 - f * f) * scoring.v
        for d, f in zip(tf.unstack(d_scores, axis=1), tf.unstack(features, axis=1), strict=True)
    ]
    return Scoring(
        keys=tf.add_n(d_keys),
        query=d_query,
        coverage=d_scores * _weighted_sums(slopes, scoring.coverage_key * scoring.v),
        coverage_key=tf.reduce_sum(d_coverage_key, [0, 1]),
        v=tf.reduce_sum(d_scores[:, :, None] @ features, [0, 1, 2]),
    )


def coverage_penalty(attention: tf.Tensor) -> tf.Tensor:
    """See et al. 2017, eq. 12. attention: [..., T, S] -> [..., T]."""
    coverage = tf.cumsum(attention, axis=-2, exclusive=True)
    return tf.reduce_sum(tf.minimum(attention, coverage), axis=-1)


def _features(scoring: Scoring) -> tf.Tensor:
    coverage = scoring.coverage[..., None] * scoring.coverage_key
    return tf.tanh(scoring.keys[:, None] + scoring.query[:, :, None] + coverage)


def _weighted_sums(features: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """[B, N, S, W] and [W] -> [B, N, S]. XLA shares a batch of products among cores, not one."""
    batch = tf.zeros_like(features[:, :, 0]) + weights
    return tf.einsum("bnsw,bnw->bns", features, batch)
