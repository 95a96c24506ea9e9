"""A trained policy in NumPy."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
LAYERS = ("policy0", "policy1", "policy2")
LOG_DEVIATION = "log_deviation"


@dataclasses.dataclass(frozen=True)
class Spaces:
    observations: int
    actions: int  # How many there are, or how many numbers a continuous one has.
    first_action: int = 0
    low: tuple[float, ...] = ()  # Only continuous actions have bounds.
    high: tuple[float, ...] = ()

    @property
    def is_continuous(self) -> bool:
        return bool(self.low)

    def for_environment(self, actions: Array) -> list[Any]:
        """Learning sees the actions as they were drawn, unclipped and counted from 0."""
        if self.is_continuous:
            return list(np.clip(actions, self.low, self.high).astype(np.float32))
        return list((actions + self.first_action).tolist())

    def __str__(self) -> str:
        kind = "action dimensions" if self.is_continuous else "discrete actions"
        return f"{self.observations} observed numbers and {self.actions} {kind}"


class Policy:
    """Its outputs are Q-values, logits, or the means of a Gaussian."""

    def __init__(self, weights: Mapping[str, Array], spaces: Spaces, activation: str) -> None:
        self.spaces = spaces
        self._layers = [(weights[f"{name}/kernel"], weights[f"{name}/bias"]) for name in LAYERS]
        self._log_deviation = weights[LOG_DEVIATION] if spaces.is_continuous else np.zeros(0)
        self._is_relu = activation == "relu"

    def outputs(self, observations: Array) -> Array:
        """[B, O] -> [B, A]."""
        for kernel, bias in self._layers[:-1]:
            scores = observations @ kernel + bias
            observations = np.maximum(scores, 0) if self._is_relu else np.tanh(scores)
        kernel, bias = self._layers[-1]
        return np.asarray(observations @ kernel + bias)

    def best(self, observations: Array) -> Array:
        outputs = self.outputs(observations)
        return outputs if self.spaces.is_continuous else outputs.argmax(-1)

    def sample(self, observations: Array, random: np.random.Generator) -> Array:
        outputs = self.outputs(observations)
        if self.spaces.is_continuous:
            noise = random.standard_normal(outputs.shape, np.float32)
            return np.asarray(outputs + np.exp(self._log_deviation) * noise)
        return np.asarray((outputs + random.gumbel(size=outputs.shape)).argmax(-1))

    def log_probabilities(self, observations: Array, actions: Array) -> Array:
        """Of what `sample` drew. [..., O] and [...] or [..., A] -> [...]."""
        outputs = self.outputs(observations)
        if self.spaces.is_continuous:
            noise = (actions - outputs) * np.exp(-self._log_deviation)
            return np.asarray(-((noise**2 + math.log(math.tau)) / 2 + self._log_deviation).sum(-1))
        taken = np.take_along_axis(outputs, actions[..., None], -1)[..., 0]
        return np.asarray(taken - np.logaddexp.reduce(outputs, -1))
