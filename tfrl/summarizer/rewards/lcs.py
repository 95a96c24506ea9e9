"""The reward: F1 of the longest common subsequence with the reference, on token ids.

One row of the LCS table per prefix gives every candidate's reward exactly. R is the reference's
padded length.
"""

from typing import NamedTuple

import tensorflow as tf

from tfrl.nn.scan import scan
from tfrl.text.special import STOP, UNK


class Progress(NamedTuple):
    score: tf.Tensor  # F1 in [0, 1].
    matched_until: tf.Tensor  # The shortest start of the reference that attains the LCS.


def progress(
    reference: tf.Tensor, words: tf.Tensor, candidates: tf.Tensor
) -> tuple[Progress, Progress]:
    """Before each step [B, T], and after each of its candidates [B, T, K].

    reference: [B, R], whose STOP and PAD do not count and whose UNK counts but never matches;
    words: [B, T], what was written.
    """
    rows = _rows(reference, words)
    # The running maximum would change neither a row's peak nor where it is first reached.
    after = _raised(rows[:, :, None], reference[:, None, None], candidates)

    total = reference_length(reference)[:, None] + tf.range(tf.shape(words)[1])
    return _read(rows, total), _read(
        after, total[..., None] + tf.cast(candidates != STOP, tf.int32)
    )


def common_lengths(reference: tf.Tensor, words: tf.Tensor) -> tf.Tensor:
    """The LCS's length after each word, [B, T]."""
    return tf.reduce_max(_raised(_rows(reference, words), reference[:, None], words), -1)


def reference_length(reference: tf.Tensor) -> tf.Tensor:
    return tf.math.count_nonzero(is_counted(reference), 1, dtype=tf.int32)


def is_counted(reference: tf.Tensor) -> tf.Tensor:
    return (reference > STOP) | (reference == UNK)


def _rows(reference: tf.Tensor, words: tf.Tensor) -> tf.Tensor:
    """The table's row before each word, [B, T, R + 1]."""
    reference.shape.assert_has_rank(2)
    width = tf.shape(reference)[1]
    up_to = tf.range(width + 1)[:, None] >= tf.range(width + 1)

    def append(row: tf.Tensor, word: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        raised = _raised(row, reference, word)
        return tf.reduce_max(tf.where(up_to, raised[:, None], 0), -1), row  # A running maximum.

    empty = tf.pad(tf.zeros_like(reference), [[0, 0], [1, 0]])
    return tf.transpose(scan(append, empty, tf.transpose(words))[1], [1, 0, 2])


def _raised(row: tf.Tensor, reference: tf.Tensor, word: tf.Tensor) -> tf.Tensor:
    """row[j] is the LCS with the reference's first j words. Raise it where `word` extends one."""
    matches = (reference == word[..., None]) & (reference > STOP)
    raised = tf.maximum(row[..., 1:], tf.where(matches, row[..., :-1] + 1, 0))
    return tf.concat([tf.zeros_like(raised[..., :1]), raised], -1)


def _read(rows: tf.Tensor, both_lengths: tf.Tensor) -> Progress:
    common = tf.reduce_max(rows, -1)
    score = 2 * tf.cast(common, tf.float32) / tf.cast(tf.maximum(both_lengths, 1), tf.float32)
    places = tf.range(tf.shape(rows)[-1])
    return Progress(
        score, tf.reduce_min(tf.where(rows == common[..., None], places, places[-1]), -1)
    )
