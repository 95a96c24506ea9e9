"""Additive attention with coverage (Bahdanau et al. 2015; See et al. 2017, eq. 11).

N queries attend to one memory of S positions, so that hypotheses need no copies of it. B is the
batch, and W the keys' width. A name `d_x` is the gradient of the loss with respect to `x`.

Sums over the features are written as matrix products, which XLA runs faster on the CPU.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

_MASKED = -1e30


class AttentionInputs(NamedTuple):
    """The terms of the attention scores, v · tanh(key + query + coverage × coverage_key)."""

    keys: tf.Tensor  # [B, S, W]
    query: tf.Tensor  # [B, N, W]
    coverage: tf.Tensor  # [B, N, S] the sum of the earlier steps' attention.
    coverage_key: tf.Tensor  # [W]
    v: tf.Tensor  # [W]


def attend(inputs: AttentionInputs, mask: tf.Tensor) -> tf.Tensor:
    """Returns the attention [B, N, S] over the positions at which `mask` [B, S] is true."""

    @tf.custom_gradient
    def run(*parts: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
        inputs = AttentionInputs(*parts)
        attention = masked_softmax(_weighted_sums(_features(inputs), inputs.v), mask)
        return attention, lambda d: list(attend_gradient(inputs, attention, d))

    return run(*inputs)


def masked_softmax(scores: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Returns the softmax of `scores` [B, N, S] over the positions in `mask` [B, S]."""
    return tf.nn.softmax(tf.where(mask[:, None], scores, _MASKED))


def attend_gradient(
    inputs: AttentionInputs, attention: tf.Tensor, d_attention: tf.Tensor
) -> AttentionInputs:
    """Returns the gradient of each of `attend`'s inputs, given its result and that one's gradient.

    The [B, N, S, W] features are computed again: stored for every step, they would dominate memory.
    """
    d_scores = attention * (d_attention - tf.reduce_sum(attention * d_attention, -1, keepdims=True))
    features = _features(inputs)
    d_tanh = 1 - features * features
    # Reading these two large tensors takes most of the time, so one product makes two sums.
    d_query, d_coverage_key = tf.unstack(
        tf.stack([d_scores, d_scores * inputs.coverage], 2) @ d_tanh * inputs.v, axis=2
    )
    # Written anew from the features, so that XLA adds it to its total in one pass.
    d_keys = [
        d[..., None] * (1 - f * f) * inputs.v
        for d, f in zip(tf.unstack(d_scores, axis=1), tf.unstack(features, axis=1), strict=True)
    ]
    return AttentionInputs(
        keys=tf.add_n(d_keys),
        query=d_query,
        coverage=d_scores * _weighted_sums(d_tanh, inputs.coverage_key * inputs.v),
        coverage_key=tf.reduce_sum(d_coverage_key, [0, 1]),
        v=tf.reduce_sum(d_scores[:, :, None] @ features, [0, 1, 2]),
    )


def coverage_penalty(attention: tf.Tensor) -> tf.Tensor:
    """Returns the coverage losses [..., T] of `attention` [..., T, S] (See et al., eq. 12)."""
    coverage = tf.cumsum(attention, axis=-2, exclusive=True)
    return tf.reduce_sum(tf.minimum(attention, coverage), axis=-1)


def _features(inputs: AttentionInputs) -> tf.Tensor:
    coverage = inputs.coverage[..., None] * inputs.coverage_key
    return tf.tanh(inputs.keys[:, None] + inputs.query[:, :, None] + coverage)


def _weighted_sums(features: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Returns `features` [B, N, S, W] · `weights` [W], as a batch of products.

    XLA spreads a batch of products over the cores, but not a single one.
    """
    batch = tf.zeros_like(features[:, :, 0]) + weights
    return tf.einsum("bnsw,bnw->bns", features, batch)
