"""An article with its summaries, and what every reader does to their text.

What the tokenizer, ROUGE and Lead must agree on, in a syntax that RE2 and `regex` share.
"""

import re

import regex

# In a syntax that RE2 shares, since an exported model removes them too. `Vec<S>` has no tag.
LINE_TAGS = r"\B<[sStP]>|</[sStP]>|</?p>|(?i:</?br ?/?>)"
_LINE_TAG = re.compile(LINE_TAGS, re.ASCII)
_VISIBLE = regex.compile(r"[^\p{Cc}\p{Z}\u200b\ufeff]")


def is_blank(text: str) -> bool:
    """Whether the tokenizer would find nothing in it."""
    return not _VISIBLE.search(text)


def clean_text(text: str) -> str:
    """Sentence tags and HTML line breaks become line feeds, and halves of characters U+FFFD."""
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    parts = _LINE_TAG.split(text) if "<" in text else [text]
    return "\n".join(filter(None, map(str.strip, parts)))


# Written without spaces, and so split into characters. Goes inside a character class.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
# A letter, digit or mark of any other script.
SPACED_CHARACTER = rf"(?:[^\P{{L}}{UNSPACED}]|[\p{{N}}\p{{M}}])"
UNSPACED_CHARACTER = rf"[{UNSPACED}]\p{{M}}*"
SENTENCE_END = "[.!?。！？]"
