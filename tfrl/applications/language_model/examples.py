"""Sentences as padded ids."""

import itertools
from collections.abc import Sequence

import numpy as np

from tfrl.text.special import PAD, SPECIAL_WORDS, STOP, UNK
from tfrl.text.tokenized import Integers
from tfrl.text.vocabulary import Vocabulary


class Examples:
    """Each sentence's targets: its words and STOP, cut to `longest`."""

    def __init__(
        self, sentences: Sequence[Sequence[str]], vocabulary: Vocabulary, longest: int
    ) -> None:
        ids = {word: i for i, word in enumerate(vocabulary.counts, len(SPECIAL_WORDS))}
        rows = [[*(ids.get(word, UNK) for word in words), STOP][:longest] for words in sentences]
        self.lengths = np.array([len(row) for row in rows])
        self._ids = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
        self._starts = np.cumsum(self.lengths) - self.lengths
        self.cut = int(sum(row[-1] != STOP for row in rows))
        self.unknown_rate = float((self._ids == UNK).sum() / max((self._ids != STOP).sum(), 1))

    def __len__(self) -> int:
        return len(self.lengths)

    def padded(self, indices: Integers, width: int) -> Integers:
        """[B] -> [B, T]."""
        real = np.arange(width) < self.lengths[indices, None]
        places = np.where(real, self._starts[indices, None] + np.arange(width), 0)
        return np.where(real, self._ids[places], PAD).astype(np.int32)
