"""A ring buffer of fixed-shape items, sampled uniformly or by error (Schaul et al. 2016)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
_MIN_ERROR = 1e-3  # So that every item can be drawn.
_ERRORS, _ADDED = "_errors", "_added"


class Sample(NamedTuple):
    """A batch of B items from a `ReplayBuffer`. `items` holds their fields by name."""

    items: Arrays
    ids: NDArray[np.int64]  # [B] the items' numbers in order of arrival.
    weights: NDArray[np.float32]  # [B] importance weights, whose expectation is 1.


class ReplayBuffer:
    """Holds the newest `capacity` items, each a set of named arrays. It is not thread-safe.

    An item is drawn in proportion to its last error to the power `priority_exponent`, so 0 samples
    uniformly. The first `add` fixes the fields and their shapes. `added` counts all items so far.
    """

    def __init__(self, capacity: int, priority_exponent: float = 0.0) -> None:
        self._capacity = capacity
        self._exponent = priority_exponent
        self._fields: Arrays = {}
        self._errors = np.zeros(capacity)
        self._size = 0
        self.added = 0

    def __len__(self) -> int:
        return self._size

    def add(self, items: Mapping[str, NDArray[Any]]) -> None:
        """Adds the items along each array's first axis, with the highest priority so far."""
        count = len(next(iter(items.values())))
        slots = (self.added + np.arange(count))[-self._capacity :] % self._capacity
        for name, array in items.items():
            if name not in self._fields:
                self._fields[name] = np.zeros((self._capacity, *array.shape[1:]), array.dtype)
            self._fields[name][slots] = array[-self._capacity :]
        self._errors[slots] = self._errors.max() or 1.0
        self.added += count
        self._size = min(self._size + count, self._capacity)

    def sample(self, count: int, rng: np.random.Generator) -> Sample:
        """Draws `count` items, with replacement."""
        oldest = self.added - self._size
        if self._exponent:
            priorities = self._errors[self._slots()] ** self._exponent
            probabilities = priorities / priorities.sum()
            offsets = rng.choice(self._size, count, p=probabilities)
            weights = 1 / (self._size * probabilities[offsets])
        else:
            offsets, weights = rng.integers(self._size, size=count), np.ones(count)
        ids = oldest + offsets
        items = {name: array[ids % self._capacity] for name, array in self._fields.items()}
        return Sample(items, ids, weights.astype(np.float32))

    def update_priorities(self, ids: NDArray[np.int64], errors: NDArray[np.floating]) -> None:
        """Records the errors of sampled items, except of those that were replaced meanwhile."""
        is_stored = ids >= self.added - self._size
        self._errors[ids[is_stored] % self._capacity] = np.abs(errors[is_stored]) + _MIN_ERROR

    def state(self) -> Arrays:
        """Returns a copy of everything in the buffer, oldest first, for a checkpoint."""
        arrays = {**self._fields, _ERRORS: self._errors}
        oldest_first = {name: array[self._slots()] for name, array in arrays.items()}
        return oldest_first | {_ADDED: np.array(self.added)}

    def restore(self, state: Arrays) -> None:
        """Fills an empty buffer from `state`. A smaller buffer keeps the newest items."""
        items = dict(state)
        errors = items.pop(_ERRORS)
        self.added = int(items.pop(_ADDED)) - len(errors)
        if len(errors):
            self.add(items)
            self._errors[self._slots()] = errors[-self._capacity :]

    def _slots(self) -> NDArray[np.int64]:
        """Returns the positions of the stored items, oldest first."""
        return np.arange(self.added - self._size, self.added) % self._capacity
