"""Chooses the examples of each batch, and the width to which the batch is padded."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfrl.text.tokenized import Integers

_MIN_SAVING = 0.05  # The share of tokens that one more width must save, since it is compiled apart.


class BatchIndices(NamedTuple):
    """The examples of one batch, and the number of tokens to which each is padded."""

    indices: Integers
    width: int


def bucket_widths(lengths: Integers, max_buckets: int) -> list[int]:
    """Returns ascending widths to pad to. They are added greedily, while each saves enough."""
    counts = np.bincount(lengths)
    present = np.flatnonzero(counts)

    def padded_tokens(widths: list[int]) -> int:
        return int(counts[present] @ np.array(widths)[np.searchsorted(widths, present)])

    widths = [int(present[-1])]
    while len(widths) < max_buckets:
        best = min((sorted([*widths, int(width)]) for width in present), key=padded_tokens)
        if padded_tokens(best) > (1 - _MIN_SAVING) * padded_tokens(widths):
            break
        widths = best
    return widths


class BucketSampler:
    """Endless shuffled epochs, in batches of examples that have similar lengths.

    `sampler[step]` depends only on the seed and the step, so a resumed run needs no state.

    Args:
        lengths: The length of each example's source, [N].
        target_lengths: The length of each example's target, [N].
        batch_size: The examples in a batch. A batch may span two epochs.
        buckets: The largest number of different widths.
        seed: The seed of the order.
        window: The number of batches whose examples are sorted together, by bucket and then by
            target length. The batches of a window are shuffled again.
    """

    def __init__(
        self,
        lengths: Integers,
        target_lengths: Integers,
        batch_size: int,
        buckets: int,
        seed: int,
        window: int = 100,
    ) -> None:
        self._lengths, self._target_lengths = lengths, target_lengths
        self._batch_size, self._seed = batch_size, seed
        self._widths = bucket_widths(lengths, buckets)
        if len(self._widths) == 1 and not np.ptp(target_lengths):
            window = 1  # Sorting would save nothing.
        self._window_batches = max(1, min(window, len(lengths) // batch_size))
        self._epoch = functools.lru_cache(2)(self._shuffle_epoch)
        self._window = functools.lru_cache(1)(self._sort_window)

    def __getitem__(self, step: int) -> BatchIndices:
        window, position = divmod(step, self._window_batches)
        indices = self._window(window)[position]
        longest = self._lengths[indices].max()
        return BatchIndices(indices, next(width for width in self._widths if width >= longest))

    def _shuffle_epoch(self, epoch: int) -> Integers:
        return np.random.default_rng([self._seed, 0, epoch]).permutation(len(self._lengths))

    def _sort_window(self, window: int) -> Integers:
        """Returns the examples of a window's batches, [batches, batch_size]."""
        size = self._window_batches * self._batch_size
        epochs, positions = np.divmod(window * size + np.arange(size), len(self._lengths))
        parts = [self._epoch(int(epoch))[positions[epochs == epoch]] for epoch in np.unique(epochs)]
        indices = np.concatenate(parts)
        buckets = np.searchsorted(self._widths, self._lengths[indices])
        # Every other bucket runs backward, so that a batch across two has similar targets too.
        order = np.lexsort([self._target_lengths[indices] * (-1) ** buckets, buckets])
        batches = indices[order].reshape(-1, self._batch_size)
        return np.random.default_rng([self._seed, 1, window]).permutation(batches)


def in_order(lengths: Integers, batch_size: int) -> Iterator[tuple[BatchIndices, int]]:
    """Yields the examples in order, in batches of one shape, each with its number of new examples.

    The last batch is filled up by repeating the last example.
    """
    batch_size = min(batch_size, len(lengths))
    width = int(lengths.max())
    for start in range(0, len(lengths), batch_size):
        indices = np.minimum(start + np.arange(batch_size), len(lengths) - 1)
        yield BatchIndices(indices, width), min(batch_size, len(lengths) - start)
