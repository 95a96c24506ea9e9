"""Sequences as numbers. Everything else knows a sequence by its place here."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import regex

OFFSETS = 3  # The previous, the current and the next word are a token's features.
_NUMBER = regex.compile(r"[-+]?[.,]?\d[\d.,]*")
_EDGE = "<edge>"


class Sentence(NamedTuple):
    tokens: tuple[str, ...]
    labels: tuple[str, ...] = ()  # Nothing if it is unlabelled.


def word_of(token: str) -> str:
    return "<number>" if _NUMBER.fullmatch(token) else token


def ranked_labels(sentences: Sequence[Sentence]) -> list[str]:
    counts = collections.Counter(label for sentence in sentences for label in sentence.labels)
    return sorted(counts, key=lambda label: (-counts[label], label))


class Sheet:
    def __init__(self, sentences: Sequence[Sentence], labels: Sequence[str]) -> None:
        self.sentences, self.label_names = sentences, labels
        ids, columns = {_EDGE: 0}, {label: number for number, label in enumerate(labels)}
        self.words = [
            np.array([ids.setdefault(word_of(token), len(ids)) for token in sentence.tokens])
            for sentence in sentences
        ]
        self.labels = [np.array([columns[x] for x in one.labels], int) for one in sentences]
        self.lexicon, self.lengths = list(ids), np.array([len(x) for x in self.words])

    def features(self, words: Any) -> Any:
        """[..., T], with zeros as padding -> [..., T, 3]: offset × lexicon size + word."""
        wide = np.pad(words, [(0, 0)] * (words.ndim - 1) + [(1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(wide, OFFSETS, -1)
        return windows + len(self.lexicon) * np.arange(OFFSETS)

    def feature_name(self, feature: int) -> str:
        offset, word = divmod(feature, len(self.lexicon))
        return f"{offset - 1}:{self.lexicon[word]}"


def padded(rows: Sequence[Any], places: Sequence[int]) -> Any:
    array = np.zeros((len(places), max(len(rows[place]) for place in places)), int)
    for row, place in zip(array, places, strict=True):
        row[: len(rows[place])] = rows[place]
    return array
