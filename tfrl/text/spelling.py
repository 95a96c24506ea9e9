"""How a token was written, which its lower-cased id does not tell."""

import tensorflow as tf

# Of a whole piece. None holds inside a line of plain lower-case tokens.
_PATTERNS = {
    "capital": r"\s*\p{Lu}.*",
    "inner capital": r".*\S\p{Lu}.*",
    "digit": r".*\p{Nd}.*",
    "starts a line": r".*\n.*",
    "attached": r"\S.*",
}
TRAITS = len(_PATTERNS)


def spellings(pieces: tf.Tensor, pretokenized: bool) -> tf.Tensor:
    """pieces [B, S] -> bool [B, S, TRAITS]. Text that came tokenized has lost its spaces."""
    distinct, places = tf.unique(tf.reshape(pieces, [-1]))
    distinct = " " + distinct if pretokenized else distinct
    traits = [tf.strings.regex_full_match(distinct, f"(?s){x}") for x in _PATTERNS.values()]
    return tf.gather(tf.stack(traits, -1), tf.reshape(places, tf.shape(pieces)))
