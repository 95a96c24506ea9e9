"""The built-in rewards, on token ids and in [0, 1].

Each takes references [B, R] and summaries [B, T], and scores the summary up to each step, [B, T].
STOP and PAD do not count, and a reference's UNK counts but never matches.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from tfrl.summarizer.objectives.config import BUILT_IN_REWARDS
from tfrl.summarizer.rewards import lcs
from tfrl.text.special import STOP

_BLEU_ORDER = 4


def rouge_l(reference: tf.Tensor, words: tf.Tensor) -> tf.Tensor:
    common = lcs.common_lengths(reference, words)
    return _f1(tf.cast(common, tf.float32), *_lengths(reference, words))


def rouge_n(order: int, reference: tf.Tensor, words: tf.Tensor) -> tf.Tensor:
    counts = (tf.maximum(length - order + 1, 0) for length in _lengths(reference, words))
    return _f1(_matches(order, reference, words), *counts)


def bleu(reference: tf.Tensor, words: tf.Tensor) -> tf.Tensor:
    """Sentence BLEU, with 1 added to the counts of longer n-grams (Lin and Och 2004)."""
    wanted, written = _lengths(reference, words)
    product = 1.0
    for order in range(1, _BLEU_ORDER + 1):
        added, total = float(order > 1), tf.maximum(written - order + 1, 1)
        product *= (_matches(order, reference, words) + added) / (total + added)
    brevity = tf.exp(tf.minimum(1 - wanted / tf.maximum(written, 1), 0))
    return brevity * product ** (1 / _BLEU_ORDER)


def _lengths(reference: tf.Tensor, words: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    wanted = tf.cast(lcs.reference_length(reference)[:, None], tf.float32)
    return wanted, tf.cumsum(tf.cast(words > STOP, tf.float32), 1)


def _f1(common: tf.Tensor, wanted: tf.Tensor, written: tf.Tensor) -> tf.Tensor:
    return 2 * common / tf.maximum(wanted + written, 1)


def _matches(order: int, reference: tf.Tensor, words: tf.Tensor) -> tf.Tensor:
    """An n-gram matches while the summary has had it no more often than the reference."""

    def same(others: tf.Tensor) -> tf.Tensor:
        """Whether the n-grams that end at two places are equal, [B, T, R]."""
        ends = single = (words[:, :, None] == others[:, None]) & (words[:, :, None] > STOP)
        for _ in range(order - 1):
            ends = single & tf.pad(ends, [[0, 0], [1, 0], [1, 0]])[:, :-1, :-1]
        return tf.cast(ends, tf.float32)

    so_far = tf.reduce_sum(tf.linalg.band_part(same(words), -1, 0), 2)
    is_match = (so_far > 0) & (so_far <= tf.reduce_sum(same(reference), 2))
    return tf.cumsum(tf.cast(is_match, tf.float32), 1)


_FUNCTIONS = rouge_l, functools.partial(rouge_n, 1), functools.partial(rouge_n, 2), bleu
SCORES: dict[str, Callable[..., tf.Tensor]] = dict(zip(BUILT_IN_REWARDS, _FUNCTIONS, strict=True))
