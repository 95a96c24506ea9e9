"""A policy in NumPy, and reading the best one of a run. Neither needs an environment."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tfrl.training.checkpoints import Checkpoint, Unreadable
from tfrl.training.run_dir import RunDir

Array = NDArray[Any]
# The weights that acting needs, by their names in checkpoints.
LAYERS = ("policy0", "policy1", "policy2")
LOG_STD = "log_deviation"


@dataclasses.dataclass(frozen=True)
class Spaces:
    """An environment's observation and action spaces, in the form that checkpoints store."""

    observations: int  # The length of an observation.
    actions: int  # How many discrete actions there are, or the length of a continuous one.
    first_action: int = 0
    low: tuple[float, ...] = ()  # Only continuous actions have bounds.
    high: tuple[float, ...] = ()

    @property
    def is_continuous(self) -> bool:
        return bool(self.low)

    def to_env_actions(self, actions: Array) -> list[Any]:
        """Returns a batch of the policy's actions as `env.step` takes them.

        Learning uses the actions as they were sampled: not clipped, and counted from 0.
        """
        if self.is_continuous:
            return list(np.clip(actions, self.low, self.high).astype(np.float32))
        return list((actions + self.first_action).tolist())

    def __str__(self) -> str:
        kind = "action dimensions" if self.is_continuous else "discrete actions"
        return f"{self.observations} observed numbers and {self.actions} {kind}"


class NumpyPolicy:
    """The forward pass of an agent's policy network, without TensorFlow's cost per call."""

    def __init__(self, weights: Mapping[str, Array], spaces: Spaces, activation: str) -> None:
        self.spaces = spaces
        self._layers = [(weights[f"{name}/kernel"], weights[f"{name}/bias"]) for name in LAYERS]
        self._log_std = weights[LOG_STD] if spaces.is_continuous else np.zeros(0)
        self._is_relu = activation == "relu"

    def outputs(self, observations: Array) -> Array:
        """Returns Q-values, logits, or the means of a Gaussian. [..., O] -> [..., A]."""
        hidden = observations
        for kernel, bias in self._layers[:-1]:
            hidden = hidden @ kernel + bias
            hidden = np.maximum(hidden, 0) if self._is_relu else np.tanh(hidden)
        kernel, bias = self._layers[-1]
        return np.asarray(hidden @ kernel + bias)

    def greedy(self, observations: Array) -> Array:
        """Returns the best actions. [B, O] -> [B], or [B, A] if they are continuous."""
        outputs = self.outputs(observations)
        return outputs if self.spaces.is_continuous else outputs.argmax(-1)

    def sample(self, observations: Array, rng: np.random.Generator) -> Array:
        """Draws actions from the policy. [B, O] -> [B], or [B, A] if they are continuous."""
        outputs = self.outputs(observations)
        if self.spaces.is_continuous:
            noise = rng.standard_normal(outputs.shape, np.float32)
            return np.asarray(outputs + np.exp(self._log_std) * noise)
        return np.asarray((outputs + rng.gumbel(size=outputs.shape)).argmax(-1))

    def log_probs(self, observations: Array, actions: Array) -> Array:
        """Returns log π(action | observation). [..., O] and [...] or [..., A] -> [...]."""
        outputs = self.outputs(observations)
        if self.spaces.is_continuous:
            noise = (actions - outputs) * np.exp(-self._log_std)
            return np.asarray(-((noise**2 + math.log(math.tau)) / 2 + self._log_std).sum(-1))
        action_logits = np.take_along_axis(outputs, actions[..., None], -1)[..., 0]
        return np.asarray(action_logits - np.logaddexp.reduce(outputs, -1))


def load_best_policy(run: RunDir) -> tuple[NumpyPolicy, Checkpoint]:
    """Returns the policy of an agent's run that validated best, and its checkpoint."""
    best = run.best()
    try:
        spaces = msgspec.convert(best.metadata["spaces"], Spaces)
        return NumpyPolicy(best.arrays, spaces, best.metadata["activation"]), best
    except (KeyError, msgspec.ValidationError):
        path = run.best_checkpoints.path(best.step)
        raise Unreadable(f"{path} holds no policy. Restore the run's own.") from None
