"""The probability of an unknown word's spelling.

The network gives one probability to all unknown words together. Without a share of that for each
spelling, a line of nonsense would be likelier than a line of rare words that the network knows.
"""

import collections
import itertools
import math
import sys
from collections.abc import Iterable

_EDGE = ""  # Stands before a word's first character, and after its last.
_SYMBOLS = sys.maxunicode + 2  # All characters, and the edge.


class SpellingModel:
    """A model of each character given the one before it, with Witten-Bell smoothing.

    Each of `words` counts once, since unknown words resemble rare words more than frequent ones.
    """

    def __init__(self, words: Iterable[str]) -> None:
        self._after: dict[str, collections.Counter[str]] = collections.defaultdict(
            collections.Counter
        )
        self._anywhere = collections.Counter[str]()
        for word in words:
            for before, character in itertools.pairwise([_EDGE, *word, _EDGE]):
                self._after[before][character] += 1
                self._anywhere[character] += 1

    def log_probability(self, word: str) -> float:
        """Returns the natural logarithm of the probability that an unknown word is this one."""
        total = 0.0
        for before, character in itertools.pairwise([_EDGE, *word, _EDGE]):
            probability = 1 / _SYMBOLS
            for counts in filter(None, (self._anywhere, self._after.get(before))):
                smoothed = counts[character] + len(counts) * probability
                probability = smoothed / (counts.total() + len(counts))
            total += math.log(probability)
        return total
