"""An environment's spaces as checkpoints store them, and conversions to and from networks.

It needs only NumPy, so that a trained policy can act where Gymnasium is not installed.
"""

import dataclasses
import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclasses.dataclass(frozen=True)
class Part:
    """One array of an observation. A network reads numbers as they are, and categories one-hot."""

    path: tuple[str | int, ...]  # The keys that lead to it through `Dict`s and `Tuple`s.
    shape: tuple[int, ...]
    categories: tuple[int, ...] = ()  # For each entry, how many values it has, if it is discrete.
    starts: tuple[int, ...] = ()  # And the lowest of those.

    @property
    def size(self) -> int:
        """How many of the network's inputs it takes."""
        return sum(self.categories) or math.prod(self.shape)

    def encode(self, observation: Any) -> Array:
        """Returns this part of an observation as [size], or of a batch of them as [B, size]."""
        given = np.asarray(functools.reduce(operator.getitem, self.path, observation), float)
        batch = given.shape[: max(given.ndim - len(self.shape), 0)]
        if given.shape != (*batch, *self.shape) or len(batch) > 1:
            raise ValueError(f"{self} has the shape {given.shape}")
        flat = given.reshape(*batch, math.prod(self.shape))
        if not self.categories:
            return flat.astype(np.float32)
        offsets = np.repeat(flat - self.starts, self.categories, -1)
        one_hot = offsets == np.concatenate([np.arange(count) for count in self.categories])
        if one_hot.sum() != flat.size:
            raise ValueError(f"{self} has a value that is out of range")
        return np.asarray(one_hot, np.float32)

    def __str__(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)


@dataclasses.dataclass(frozen=True)
class Spaces:
    """An environment's observation and action spaces."""

    observations: int  # The number of the network's inputs.
    actions: (
        int  # The number of its outputs: the discrete actions, or the length of a continuous one.
    )
    first_action: int = 0
    low: tuple[float, ...] = ()  # Only continuous actions have bounds.
    high: tuple[float, ...] = ()
    choices: tuple[int, ...] = ()  # For `MultiDiscrete`, how many actions each dimension has.
    first_choices: tuple[int, ...] = ()
    parts: tuple[Part, ...] = ()  # There are none if an observation is one vector.

    @property
    def is_continuous(self) -> bool:
        return bool(self.low)

    @property
    def all_parts(self) -> tuple[Part, ...]:
        """The parts, with a plain vector as one."""
        return self.parts or (Part((), (self.observations,)),)

    def encode(self, observation: Any) -> Array:
        """Returns the network's inputs [O] for an observation, or [B, O] for a batch of them.

        It raises `ValueError`, `TypeError` or `LookupError` for anything outside the space.
        """
        return np.concatenate([part.encode(observation) for part in self.all_parts], -1)

    def by_dimension(self, logits: Array) -> list[Array]:
        """Splits the logits [..., A] of `MultiDiscrete` actions into those of each dimension."""
        return np.split(logits, np.cumsum(self.choices)[:-1], -1)

    def to_env_actions(self, actions: Array) -> list[Any]:
        """Returns a batch of the policy's actions as `env.step` takes them.

        Learning uses the actions as they were sampled: not clipped, and counted from 0.
        """
        if self.is_continuous:
            return list(np.clip(actions, self.low, self.high).astype(np.float32))
        if self.choices:
            return list(actions + np.array(self.first_choices))
        return list((actions + self.first_action).tolist())

    def describe_observations(self) -> str:
        """Returns words that differ for any two spaces that a network would read differently."""
        described = []
        for part in self.parts:
            kind = f"{part.categories} categories from {part.starts}" if part.starts else "numbers"
            described.append(f"{part} of shape {part.shape} with {kind}")
        return ", ".join(described) or f"{self.observations} observed numbers"

    def __str__(self) -> str:
        kind = "action dimensions" if self.is_continuous else "discrete actions"
        count = " × ".join(map(str, self.choices)) or self.actions
        return f"{self.describe_observations()} and {count} {kind}"
