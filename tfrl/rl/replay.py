"""A ring buffer of fixed-shape items, sampled uniformly or by error (Schaul et al. 2016)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
_SMALLEST_ERROR = 1e-3  # So that every item can be drawn.
_ERRORS, _ADDED = "_errors", "_added"


class Sample(NamedTuple):
    items: Arrays
    ids: NDArray[np.int64]  # [B] the items' numbers in order of arrival.
    weights: NDArray[np.float32]  # [B] undo the priorities' bias; their expectation is 1.


class ReplayBuffer:
    """Not thread-safe. The first `add` fixes the fields and their shapes."""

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
        """Each array's first axis counts items. New ones get the highest priority so far."""
        count = len(next(iter(items.values())))
        slots = (self.added + np.arange(count))[-self._capacity :] % self._capacity
        for name, array in items.items():
            if name not in self._fields:
                self._fields[name] = np.zeros((self._capacity, *array.shape[1:]), array.dtype)
            self._fields[name][slots] = array[-self._capacity :]
        self._errors[slots] = self._errors.max() or 1.0
        self.added += count
        self._size = min(self._size + count, self._capacity)

    def sample(self, count: int, generator: np.random.Generator) -> Sample:
        oldest = self.added - self._size
        if self._exponent:
            priorities = self._errors[self._slots()] ** self._exponent
            chances = priorities / priorities.sum()
            places = generator.choice(self._size, count, p=chances)
            weights = 1 / (self._size * chances[places])
        else:
            places, weights = generator.integers(self._size, size=count), np.ones(count)
        ids = oldest + places
        items = {name: array[ids % self._capacity] for name, array in self._fields.items()}
        return Sample(items, ids, weights.astype(np.float32))

    def update_priorities(self, ids: NDArray[np.int64], errors: NDArray[np.floating]) -> None:
        """Items that were replaced since they were sampled are passed over."""
        held = ids >= self.added - self._size
        self._errors[ids[held] % self._capacity] = np.abs(errors[held]) + _SMALLEST_ERROR

    def state(self) -> Arrays:
        """A copy of everything, oldest first."""
        arrays = {**self._fields, _ERRORS: self._errors}
        return {name: a[self._slots()] for name, a in arrays.items()} | {
            _ADDED: np.array(self.added)
        }

    def restore(self, state: Arrays) -> None:
        """Fill an empty buffer. One of another capacity keeps the newest items."""
        items = dict(state)
        errors = items.pop(_ERRORS)
        self.added = int(items.pop(_ADDED)) - len(errors)
        if len(errors):
            self.add(items)
            self._errors[self._slots()] = errors[-self._capacity :]

    def _slots(self) -> NDArray[np.int64]:
        return np.arange(self.added - self._size, self.added) % self._capacity
