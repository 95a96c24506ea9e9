"""How summaries are written: their length, their repetition, and what is not from the article."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfrl.text.rouge import count_words, unicode_words


class Habits(NamedTuple):
    words: float  # The mean. The rest are shares of all n-grams of their size.
    repeated_words: float
    repeated_triples: float
    novel_words: float
    novel_pairs: float
    novel_triples: float


def habits(articles: Sequence[str], summaries: Sequence[str]) -> Habits:
    total, repeated, novel = np.zeros((3, 3))
    for article, summary in zip(articles, summaries, strict=True):
        source, written = unicode_words(article.lower()), unicode_words(summary.lower())
        for index in range(3):
            known, grams = set(_grams(source, index + 1)), _grams(written, index + 1)
            total[index] += len(grams)
            repeated[index] += len(grams) - len(set(grams))
            novel[index] += sum(gram not in known for gram in grams)
    total = np.maximum(total, 1)
    return Habits(
        count_words(summaries), *(repeated / total)[::2].tolist(), *(novel / total).tolist()
    )


def _grams(words: list[str], size: int) -> list[tuple[str, ...]]:
    return list(zip(*(words[start:] for start in range(size)), strict=False))
