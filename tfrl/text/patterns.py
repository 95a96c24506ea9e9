"""Regular expressions on which the readers, the tokenizer and the metrics must agree.

The public patterns are strings in the syntax that `regex` and TensorFlow's RE2 have in common, so
that Python code and an exported model treat text alike.
"""

import re

import regex

# Scripts that are written without spaces, and so are split into characters. It goes inside [].
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
UNSPACED_CHARACTER = rf"[{UNSPACED}]\p{{M}}*"
# A letter of any other script, a digit, or a combining mark.
SPACED_CHARACTER = rf"(?:[^\P{{L}}{UNSPACED}]|[\p{{N}}\p{{M}}])"
SENTENCE_END = "[.!?。！？]"
# Sentence tags and HTML line breaks. The `<S>` of `Vec<S>` is not a tag.
LINE_TAGS = r"\B<[sStP]>|</[sStP]>|</?p>|(?i:</?br ?/?>)"
_LINE_TAG = re.compile(LINE_TAGS, re.ASCII)
_VISIBLE = regex.compile(r"[^\p{Cc}\p{Z}\u200b\ufeff]")


def is_blank(text: str) -> bool:
    """Tells whether the tokenizer would find no token in a text."""
    return not _VISIBLE.search(text)


def clean_text(text: str) -> str:
    """Returns a stripped text with line feeds for `LINE_TAGS`, and U+FFFD for lone surrogates."""
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    parts = _LINE_TAG.split(text) if "<" in text else [text]
    return "\n".join(filter(None, map(str.strip, parts)))
