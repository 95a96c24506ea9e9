"""Pieces to extended ids, in core TensorFlow ops.

An article's unknown words get the ids V, V + 1, ... in order of first appearance.
"""

import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from tfrl.text import tokenizer
from tfrl.text.special import PAD, SPECIAL_WORDS, STOP, UNK
from tfrl.text.spelling import spellings
from tfrl.text.vocabulary import Vocabulary

_PIECES = tf.TensorSpec([None, None], tf.string)
_UNKNOWN = -1


class Batch(NamedTuple):
    source: tf.Tensor  # [B, S]
    target: tf.Tensor  # [B, T] the summary, then STOP if there is room, then PAD.
    spellings: tf.Tensor  # bool [B, S, TRAITS] of the source.


class Encoder(tf.Module):
    def __init__(self, vocabulary: Vocabulary, pretokenized: bool = False) -> None:
        super().__init__()
        self._size = len(vocabulary)
        self._pretokenized = pretokenized
        ids = {word: i for i, word in enumerate(vocabulary.words)}
        ids |= dict.fromkeys(SPECIAL_WORDS, UNK)  # In a text they are no commands.
        for word in vocabulary.counts:
            # TensorFlow cannot compose accents, and a given vocabulary may have capitals.
            ids.setdefault(unicodedata.normalize("NFD", word), ids[word])
            if not pretokenized:
                ids.setdefault(word.lower(), ids[word])
        self._ids = lookup_table({**ids, "": PAD}, _UNKNOWN)

    @tf.function(input_signature=[_PIECES, _PIECES], autograph=False)
    def __call__(self, articles: tf.Tensor, abstracts: tf.Tensor) -> Batch:
        """articles: pieces [B, S]; abstracts: pieces [B, T]; both padded with ""."""
        words = tokenizer.words(tf.concat([articles, abstracts], 1), self._pretokenized)
        ids = self._ids.lookup(words)
        ids = tf.where(ids == _UNKNOWN, self._size + _rank(words, ids == _UNKNOWN), ids)
        source, target = tf.split(ids, [tf.shape(articles)[1], -1], axis=1)
        last_copyable = tf.maximum(tf.reduce_max(source, 1, keepdims=True), self._size - 1)
        target = tf.where(target > last_copyable, UNK, target)
        first_pad = (target == PAD) & (tf.cumsum(tf.cast(target == PAD, tf.int32), 1) == 1)
        target = tf.where(first_pad, STOP, target)
        return Batch(source, target, spellings(articles, self._pretokenized))


def lookup_table(mapping: Mapping[str, int], default: int) -> tf.lookup.StaticHashTable:
    mapping = mapping or {"": default}  # TensorFlow refuses an empty table.
    initializer = tf.lookup.KeyValueTensorInitializer(list(mapping), list(mapping.values()))
    return tf.lookup.StaticHashTable(initializer, default)


def _rank(words: tf.Tensor, counted: tf.Tensor) -> tf.Tensor:
    """Number each row's distinct `counted` words from 0, by first appearance. [B, S] -> [B, S]."""
    places = tf.where(counted)
    rows = places[:, 0]
    word = tf.unique(tf.gather_nd(words, places), tf.int64).idx
    order = tf.unique(rows * tf.size(words, tf.int64) + word).idx  # Runs on from row to row.
    first_of_row = tf.math.unsorted_segment_min(order, rows, tf.shape(words)[0])
    return tf.scatter_nd(places, order - tf.gather(first_of_row, rows), tf.shape(words, tf.int64))
