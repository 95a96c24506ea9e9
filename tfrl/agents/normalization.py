"""Running statistics that bring observations and rewards to about unit size.

They are updated from the training episodes only, and are saved with the weights. Environments and
replay buffers hold raw values, so every reported return is the environment's own.
"""

import math
from collections.abc import Mapping

import numpy as np

from tfrl.agents.spaces import Array
from tfrl.training.checkpoints import Arrays

# The prefixes of the statistics' arrays in a checkpoint.
OBSERVATIONS, RETURNS = "observation_statistics/", "return_statistics/"
LIMIT = 10.0  # A normalized observation is clipped to this many standard deviations.
_EPSILON = 1e-8


def standardized(values: Array, mean: Array, std: Array) -> Array:
    """Returns (`values` − `mean`) / `std` in float32, clipped to ±10."""
    return np.asarray(np.minimum(np.maximum((values - mean) / std, -LIMIT), LIMIT), np.float32)


def reward_scale(arrays: Mapping[str, Array]) -> float:
    """Returns what a checkpoint's rewards are divided by: the returns' root mean square, or 1.

    A standard deviation would be 0 for constant rewards. Clipping would guard against that, but it
    would also shrink rare rewards, and so the values.
    """
    return math.hypot(arrays.get(f"{RETURNS}mean", 0.0), arrays.get(f"{RETURNS}std", 1.0))


class RunningMoments:
    """The mean and the standard deviation of all the rows so far (Chan et al. 1979)."""

    def __init__(self, prefix: str, shape: tuple[int, ...]) -> None:
        self._prefix, self._count = prefix, 0.0
        self.mean, self.std = np.zeros(shape), np.ones(shape)

    def update(self, rows: Array) -> None:
        """Takes in `rows` [B, T, ...]."""
        rows = rows.reshape(-1, *self.mean.shape).astype(float)
        self._count += len(rows)
        share, gap = len(rows) / self._count, rows.mean(0) - self.mean
        variance = (1 - share) * (self.std**2 + share * gap**2) + share * rows.var(0)
        self.mean = self.mean + share * gap
        self.std = np.sqrt(np.maximum(variance, _EPSILON))

    def state(self) -> Arrays:
        arrays = {"count": self._count, "mean": self.mean, "std": self.std}
        return {self._prefix + name: np.asarray(array) for name, array in arrays.items()}

    def restore(self, arrays: Arrays) -> None:
        """Takes up what `state` gave. If `arrays` has none of that, nothing changes."""
        if f"{self._prefix}count" in arrays:
            self._count = float(arrays[f"{self._prefix}count"])
            self.mean, self.std = arrays[f"{self._prefix}mean"], arrays[f"{self._prefix}std"]


class ReturnMoments(RunningMoments):
    """The moments of the discounted sum of an episode's rewards so far."""

    def __init__(self, discount: float) -> None:
        super().__init__(RETURNS, ())
        self._discount = discount
        self._sums: Array | float = 0.0

    def update_from_rewards(self, rewards: Array, ends: Array) -> None:
        """Takes in the next rewards [B, T] of B environments. `ends` marks each episode's last."""
        sums = np.zeros(rewards.shape)
        for time in range(rewards.shape[1]):
            sums[:, time] = self._discount * self._sums + rewards[:, time]
            self._sums = np.where(ends[:, time], 0.0, sums[:, time])
        self.update(sums)
