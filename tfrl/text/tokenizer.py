"""Text to pieces, in core TensorFlow string ops, so that a SavedModel can do the same.

A *piece* is a token as it was written, with the white space before it. Its *word* is the token in
lower case. Pieces therefore keep what is needed to restore case and spacing.
"""

import tensorflow as tf

from tfrl.text.scripts import SPACED_CHARACTER, UNSPACED_CHARACTER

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
