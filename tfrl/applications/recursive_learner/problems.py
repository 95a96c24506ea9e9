"""Expressions with a source and a target language, as padded arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrl.applications.recursive_learner.expressions import Rows
from tfrl.applications.recursive_learner.languages import SYMBOLS, Pair

WINDOW = 3  # A reducer's tokens.


class Problems(NamedTuple):
    tokens: Any  # [B, L], with -1 as padding.
    targets: Any  # [B] languages.
    answers: Any  # [B] tokens.

    def rows(self, places: Any) -> "Problems":
        return Problems(*(part[places] for part in self))


def posed(rows: Rows, pairs: Sequence[Pair], terms: int) -> Problems:
    """Every expression in every pair, pair by pair, with room for `terms`."""
    symbols = np.full((len(rows), max(2 * terms - 1, WINDOW)), -1)
    for padded, row in zip(symbols, rows, strict=True):
        padded[: len(row) - 1] = row[:-1]
    answers = np.array([row[-1] for row in rows])
    parts = (
        np.concatenate([np.where(symbols < 0, -1, symbols + SYMBOLS * p.source) for p in pairs]),
        np.repeat([pair.target for pair in pairs], len(rows)),
        np.concatenate([answers + SYMBOLS * pair.target for pair in pairs]),
    )
    return Problems(*(part.astype(np.int32) for part in parts))


class Curriculum:
    """One more length is unlocked every `every` episodes, however well the others are solved."""

    def __init__(self, by_terms: Mapping[int, Rows], pairs: Sequence[Pair], every: int) -> None:
        self._lengths, self._every = sorted(by_terms), every
        rows = [row for terms in self._lengths for row in by_terms[terms]]
        self._problems = posed(rows, pairs, self._lengths[-1])
        self._counts = np.array([len(by_terms[terms]) for terms in self._lengths])
        self._pairs = len(pairs)

    def longest(self, episode: int) -> int:
        return self._lengths[min(episode // self._every, len(self._lengths) - 1)]

    def sample(self, episode: int, count: int, random: np.random.Generator) -> Problems:
        """Uniform over the unlocked lengths, and only as wide as the longest of those."""
        longest, counts = self.longest(episode), self._counts
        kinds = random.integers(self._lengths.index(longest) + 1, size=count)
        places = (counts.cumsum() - counts)[kinds] + random.integers(counts[kinds])
        some = self._problems.rows(places + counts.sum() * random.integers(self._pairs, size=count))
        return some._replace(tokens=some.tokens[:, : 2 * longest - 1])
