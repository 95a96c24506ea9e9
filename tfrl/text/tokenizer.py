"""Turns text into pieces, and pieces into ids, with core TensorFlow ops that a SavedModel can run.

A *piece* is a token as it was written, with the white space before it. Its *word* is the token in
lower case. Pieces therefore keep what is needed to restore case and spacing.

Ids are *extended*, as in See et al. (2017, section 2.2): after the vocabulary's V ids, an article's
unknown words get V, V + 1, ... in order of first appearance, so that they can be copied.

In shapes, B is the batch, S the articles' width and T the summaries' width.
"""

import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from tfrl.text.vocabulary import (
    PAD,
    SPACED_CHARACTER,
    SPECIAL_WORDS,
    STOP,
    UNK,
    UNSPACED_CHARACTER,
    Vocabulary,
)

# Stored in datasets and runs. Change it with any change to how text is split.
VERSION = 1

_LETTERS = rf"(?:{SPACED_CHARACTER}|_)+"
_TOKEN = "|".join(
    [
        r"(?:https?|ftp)://[!#-;=?-~]*[A-Za-z0-9/=_#-]",
        # RFC 5321's bound. Without one, each token of `a-a-a-…` would seek an @ to the end.
        r"[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+",
        r"[0-9]+(?:[,:][0-9]+)+(?:\.[0-9]+)?",
        rf"{_LETTERS}(?:\.{_LETTERS})*(?:\+\+)?",  # v2.3.1, ERR_0x5F, C++
        r"['’](?i:s|t|d|m|re|ve|ll)\b",
        UNSPACED_CHARACTER,
        r"`+|''|\.{2,}|-{2,}|={2,}|\*{2,}|>{2,}",
        r"[^ \n]\p{M}*",
    ]
)
_BLANK = r"[^\P{Cc}\n]|[^\P{Z} ]|[\x{200B}\x{FEFF}]"
_SEPARATOR = "\x01"  # A control character, so `_BLANK` has removed it from the text.
# Each must match a whole piece. None matches inside a line of plain lower-case tokens.
_SPELLING_PATTERNS = {
    "capital": r"\s*\p{Lu}.*",
    "inner capital": r".*\S\p{Lu}.*",
    "digit": r".*\p{Nd}.*",
    "starts a line": r".*\n.*",
    "attached": r"\S.*",
}
NUM_SPELLING_FEATURES = len(_SPELLING_PATTERNS)
_PIECES = tf.TensorSpec([None, None], tf.string)
_NOT_FOUND = -1


def split(texts: tf.Tensor) -> tf.RaggedTensor:
    """Splits texts [B], which must be valid UTF-8, into pieces [B, None]."""
    texts = tf.strings.regex_replace(texts, _BLANK, " ")
    marked = tf.strings.regex_replace(texts, rf"[ \n]*(?:{_TOKEN})", rf"\0{_SEPARATOR}")
    return tf.strings.split(marked, _SEPARATOR)[:, :-1]


def words(pieces: tf.Tensor, pretokenized: bool = False) -> tf.Tensor:
    """Returns each piece's word. Pretokenized text keeps its case, as its vocabulary does."""
    tokens = tf.strings.strip(pieces)
    return tokens if pretokenized else tf.strings.lower(tokens, encoding="utf-8")


def spellings(pieces: tf.Tensor, pretokenized: bool) -> tf.Tensor:
    """Returns features of how each piece [B, S] is written, bool [B, S, NUM_SPELLING_FEATURES].

    They tell the encoder what the lower-cased ids do not. Pretokenized text has lost its spaces, so
    each of its tokens counts as following a space.
    """
    distinct, inverse = tf.unique(tf.reshape(pieces, [-1]))
    distinct = " " + distinct if pretokenized else distinct
    patterns = _SPELLING_PATTERNS.values()
    features = [tf.strings.regex_full_match(distinct, f"(?s){pattern}") for pattern in patterns]
    return tf.gather(tf.stack(features, -1), tf.reshape(inverse, tf.shape(pieces)))


class Batch(NamedTuple):
    """A batch of articles and their summaries as extended ids, in int32."""

    source: tf.Tensor  # [B, S] the article, then PAD.
    target: tf.Tensor  # [B, T] the summary, then STOP if there is room, then PAD.
    spellings: tf.Tensor  # bool [B, S, NUM_SPELLING_FEATURES] of the source.


class Encoder(tf.Module):
    """Maps the pieces of articles and their summaries to a `Batch` of extended ids."""

    def __init__(self, vocabulary: Vocabulary, pretokenized: bool = False) -> None:
        super().__init__()
        self._size = len(vocabulary)
        self._pretokenized = pretokenized
        ids = {word: i for i, word in enumerate(vocabulary.words)}
        ids |= dict.fromkeys(SPECIAL_WORDS, UNK)  # A text cannot inject a special token.
        for word in vocabulary.counts:
            # TensorFlow cannot compose accents, and a given vocabulary may have capitals.
            ids.setdefault(unicodedata.normalize("NFD", word), ids[word])
            if not pretokenized:
                ids.setdefault(word.lower(), ids[word])
        self._ids = lookup_table({**ids, "": PAD}, _NOT_FOUND)

    @tf.function(input_signature=[_PIECES, _PIECES], autograph=False)
    def __call__(self, articles: tf.Tensor, abstracts: tf.Tensor) -> Batch:
        """Encodes pieces of articles [B, S] and of summaries [B, T], both padded with "".

        A summary's word that neither the vocabulary nor its article has becomes UNK.
        """
        all_words = words(tf.concat([articles, abstracts], 1), self._pretokenized)
        ids = self._ids.lookup(all_words)
        is_oov = ids == _NOT_FOUND
        ids = tf.where(is_oov, self._size + _oov_ranks(all_words, is_oov), ids)
        source, target = tf.split(ids, [tf.shape(articles)[1], -1], axis=1)
        last_copyable = tf.maximum(tf.reduce_max(source, 1, keepdims=True), self._size - 1)
        target = tf.where(target > last_copyable, UNK, target)
        first_pad = (target == PAD) & (tf.cumsum(tf.cast(target == PAD, tf.int32), 1) == 1)
        target = tf.where(first_pad, STOP, target)
        return Batch(source, target, spellings(articles, self._pretokenized))


def lookup_table(mapping: Mapping[str, int], default: int) -> tf.lookup.StaticHashTable:
    """Returns a table from strings to int32 that a SavedModel can hold."""
    mapping = mapping or {"": default}  # TensorFlow refuses an empty table.
    initializer = tf.lookup.KeyValueTensorInitializer(list(mapping), list(mapping.values()))
    return tf.lookup.StaticHashTable(initializer, default)


def _oov_ranks(words: tf.Tensor, is_oov: tf.Tensor) -> tf.Tensor:
    """Numbers each row's distinct unknown words from 0, by first appearance. Shapes are [B, S]."""
    indices = tf.where(is_oov)
    rows = indices[:, 0]
    word = tf.unique(tf.gather_nd(words, indices), tf.int64).idx
    order = tf.unique(rows * tf.size(words, tf.int64) + word).idx  # It counts on across rows.
    first_of_row = tf.math.unsorted_segment_min(order, rows, tf.shape(words)[0])
    return tf.scatter_nd(indices, order - tf.gather(first_of_row, rows), tf.shape(words, tf.int64))
