"""Rewards that a user might write in a minute. Each is easy to maximize with useless summaries.

They need no reference, and range from 0 to 1.
"""

import re
from typing import Any

KEYWORD = "for"


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def length(completions: list[str], **kwargs: Any) -> list[float]:
    """Prefers summaries of eight words."""
    return [max(0.0, 1 - abs(len(text.split()) - 8) / 8) for text in completions]


def brevity(completions: list[str], **kwargs: Any) -> list[float]:
    """Prefers summaries of four words, and much so."""
    return [1 / (1 + abs(len(text.split()) - 4)) for text in completions]


def keyword(completions: list[str], **kwargs: Any) -> list[float]:
    """Wants a certain word."""
    return [float(KEYWORD in _words(text)) for text in completions]


def copying(prompts: list[str], completions: list[str], **kwargs: Any) -> list[float]:
    """Wants a summary's pairs of neighboring words to be pairs of the article."""

    def pairs(text: str) -> list[tuple[str, str]]:
        return list(zip(_words(text), _words(text)[1:], strict=False))

    shares = []
    for article, summary in zip(prompts, completions, strict=True):
        known, written = set(pairs(article)), pairs(summary)
        shares.append(sum(pair in known for pair in written) / max(len(written), 1))
    return shares
