"""Text to pieces, in core TensorFlow string ops, so that a SavedModel can do the same.

A *piece* is a token as it was written, with the white space before it. Its *word* is the token in
lower case. Pieces therefore keep what is needed to restore case and spacing.

How a token was written, which its lower-cased id does not tell.

Pieces to extended ids, in core TensorFlow ops.

An article's unknown words get the ids V, V + 1, ... in order of first appearance.
"""

import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from tfrl.text.patterns import SPACED_CHARACTER, UNSPACED_CHARACTER
from tfrl.text.vocabulary import PAD, SPECIAL_WORDS, STOP, UNK, Vocabulary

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
_CUT = "\x01"  # A control character, so `_BLANK` has removed it from the text.


def split(texts: tf.Tensor) -> tf.RaggedTensor:
    """texts: valid UTF-8 [B] -> pieces [B, None]."""
    texts = tf.strings.regex_replace(texts, _BLANK, " ")
    marked = tf.strings.regex_replace(texts, rf"[ \n]*(?:{_TOKEN})", rf"\0{_CUT}")
    return tf.strings.split(marked, _CUT)[:, :-1]


def words(pieces: tf.Tensor, pretokenized: bool = False) -> tf.Tensor:
    """Text that came tokenized keeps its case, as its vocabulary does."""
    tokens = tf.strings.strip(pieces)
    return tokens if pretokenized else tf.strings.lower(tokens, encoding="utf-8")


# Of a whole piece. None holds inside a line of plain lower-case tokens.
_PATTERNS = {
    "capital": r"\s*\p{Lu}.*",
    "inner capital": r".*\S\p{Lu}.*",
    "digit": r".*\p{Nd}.*",
    "starts a line": r".*\n.*",
    "attached": r"\S.*",
}
NUM_SPELLING_FEATURES = len(_PATTERNS)


def spellings(pieces: tf.Tensor, pretokenized: bool) -> tf.Tensor:
    """pieces [B, S] -> bool [B, S, NUM_SPELLING_FEATURES]."""
    distinct, places = tf.unique(tf.reshape(pieces, [-1]))
    distinct = " " + distinct if pretokenized else distinct
    traits = [tf.strings.regex_full_match(distinct, f"(?s){x}") for x in _PATTERNS.values()]
    return tf.gather(tf.stack(traits, -1), tf.reshape(places, tf.shape(pieces)))


_PIECES = tf.TensorSpec([None, None], tf.string)
_UNKNOWN = -1


class Batch(NamedTuple):
    source: tf.Tensor  # [B, S]
    target: tf.Tensor  # [B, T] the summary, then STOP if there is room, then PAD.
    spellings: tf.Tensor  # bool [B, S, NUM_SPELLING_FEATURES] of the source.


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
        folded = words(tf.concat([articles, abstracts], 1), self._pretokenized)
        ids = self._ids.lookup(folded)
        ids = tf.where(ids == _UNKNOWN, self._size + _rank(folded, ids == _UNKNOWN), ids)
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
