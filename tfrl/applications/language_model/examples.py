"""Sentences as padded ids."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tfrl.text.tokenized import Integers
from tfrl.text.vocabulary import PAD, SPECIAL_WORDS, STOP, UNK, Vocabulary


class Examples:
    """Each sentence's targets: its words and STOP, in rows of at most `longest`.

    A longer sentence is truncated or, with `keep_all`, divided into passages of like length. Each
    passage is then a row, and only the last ends in STOP.
    """

    def __init__(
        self,
        sentences: Sequence[Sequence[str]],
        vocabulary: Vocabulary,
        longest: int,
        keep_all: bool = False,
    ) -> None:
        ids = {word: i for i, word in enumerate(vocabulary.counts, len(SPECIAL_WORDS))}
        whole = [[*(ids.get(word, UNK) for word in words), STOP] for words in sentences]
        if keep_all:
            rows = [passage for row in whole for passage in _passages(row, longest)]
        else:
            rows = [row[:longest] for row in whole]
        self.lengths = np.array([len(row) for row in rows])
        self._ids = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
        self._starts = np.cumsum(self.lengths) - self.lengths
        self.cut = 0 if keep_all else sum(len(row) > longest for row in whole)
        self.unknown_rate = float((self._ids == UNK).sum() / max((self._ids != STOP).sum(), 1))

    def __len__(self) -> int:
        return len(self.lengths)

    def padded(self, indices: Integers, width: int) -> Integers:
        """[B] -> [B, T]."""
        real = np.arange(width) < self.lengths[indices, None]
        places = np.where(real, self._starts[indices, None] + np.arange(width), 0)
        return np.where(real, self._ids[places], PAD).astype(np.int32)


def _passages(row: list[int], longest: int) -> list[list[int]]:
    count = math.ceil(len(row) / longest)
    return [row[n * len(row) // count : (n + 1) * len(row) // count] for n in range(count)]
