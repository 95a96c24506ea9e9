"""Which examples make up a batch, and the width that it is padded to."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfrl.text.tokenized import Integers

_WORTHWHILE_SAVING = 0.05  # Of all padded tokens; a width costs one more compilation.


class BatchIndices(NamedTuple):
    indices: Integers
    width: int


def bucket_widths(lengths: Integers, most: int) -> list[int]:
    """At most `most` widths, added greedily while each saves enough padding."""
    counts = np.bincount(lengths)
    present = np.flatnonzero(counts)

    def padded(widths: list[int]) -> int:
        return int(counts[present] @ np.array(widths)[np.searchsorted(widths, present)])

    widths = [int(present[-1])]
    while len(widths) < most:
        best = min((sorted([*widths, int(width)]) for width in present), key=padded)
        if padded(best) > (1 - _WORTHWHILE_SAVING) * padded(widths):
            break
        widths = best
    return widths


class BucketSampler:
    """Endless shuffled epochs. The seed fixes each step's batch, so resuming needs no state."""

    def __init__(
        self,
        lengths: Integers,
        target_lengths: Integers,
        batch_size: int,
        buckets: int,
        seed: int,
        window: int = 100,
    ) -> None:
        """`window` batches' examples are sorted together: by bucket, then by target length."""
        self._lengths = lengths
        self._target_lengths = target_lengths
        self._batch_size = batch_size
        self._seed = seed
        self._widths = bucket_widths(lengths, buckets)
        if len(self._widths) == 1 and not np.ptp(target_lengths):
            window = 1  # Sorting would save nothing.
        self._window_batches = max(1, min(window, len(lengths) // batch_size))
        self._epoch = functools.lru_cache(2)(self._shuffle_epoch)
        self._window = functools.lru_cache(1)(self._sort_window)

    def __getitem__(self, step: int) -> BatchIndices:
        window, place = divmod(step, self._window_batches)
        indices = self._window(window)[place]
        longest = self._lengths[indices].max()
        return BatchIndices(indices, next(width for width in self._widths if width >= longest))

    def _shuffle_epoch(self, epoch: int) -> Integers:
        return np.random.default_rng([self._seed, 0, epoch]).permutation(len(self._lengths))

    def _sort_window(self, window: int) -> Integers:
        size = self._window_batches * self._batch_size
        epochs, places = np.divmod(window * size + np.arange(size), len(self._lengths))
        indices = np.concatenate(
            [self._epoch(int(e))[places[epochs == e]] for e in np.unique(epochs)]
        )
        buckets = np.searchsorted(self._widths, self._lengths[indices])
        # Every other bucket runs backward, so that a batch across two has like targets too.
        order = np.lexsort([self._target_lengths[indices] * (-1) ** buckets, buckets])
        batches = indices[order].reshape(-1, self._batch_size)
        return np.random.default_rng([self._seed, 1, window]).permutation(batches)


def in_order(lengths: Integers, batch_size: int) -> Iterator[tuple[BatchIndices, int]]:
    """Batches of one shape, each with its number of real rows. The last is filled by repeats."""
    batch_size = min(batch_size, len(lengths))
    width = int(lengths.max())
    for first in range(0, len(lengths), batch_size):
        indices = np.minimum(first + np.arange(batch_size), len(lengths) - 1)
        yield BatchIndices(indices, width), min(batch_size, len(lengths) - first)
