"""A policy in NumPy, and reading the best one of a run. Neither needs an environment."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from tfrl.agents.normalization import OBSERVATIONS, reward_scale, standardized
from tfrl.agents.spaces import Array, Spaces
from tfrl.errors import InputError
from tfrl.training.checkpoints import Checkpoint, Unreadable
from tfrl.training.run_dir import RunDir

if TYPE_CHECKING:
    from tfrl.agents.envs import EnvFactory

# The weights that acting needs, by their names in checkpoints.
LAYERS = ("policy0", "policy1", "policy2")
LOG_STD = "log_deviation"
MEAN, STD = f"{OBSERVATIONS}mean", f"{OBSERVATIONS}std"  # Only if observations are normalized.

Layers = list[tuple[Array, Array]]  # Each one's kernel and bias.


class NumpyPolicy:
    """The forward pass of an agent's networks, without TensorFlow's cost per call.

    It takes observations as `Spaces.encode` gives them, and normalizes them if the run does.
    """

    def __init__(self, weights: Mapping[str, Array], spaces: Spaces, activation: str) -> None:
        self.spaces, self.is_dqn = spaces, activation == "relu"
        self.layers = [(weights[f"{name}/kernel"], weights[f"{name}/bias"]) for name in LAYERS]
        self.statistics = (weights[MEAN], weights[STD]) if MEAN in weights else None
        self._weights = weights
        self._log_std = weights[LOG_STD] if spaces.is_continuous else np.zeros(0)

    def outputs(self, observations: Array) -> Array:
        """Returns Q-values, logits, or the means of a Gaussian. [..., O] -> [..., A]."""
        return self._forward(self.layers, self._normalized(observations))

    def greedy(self, observations: Array) -> Array:
        """Returns the best actions. [B, O] -> [B], or [B, D] if an action has D dimensions."""
        outputs = self.outputs(observations)
        return outputs if self.spaces.is_continuous else self._argmax(outputs)

    def sample(self, observations: Array, rng: np.random.Generator) -> Array:
        """Draws actions from the policy, in the shape that `greedy` has."""
        outputs = self.outputs(observations)
        if self.spaces.is_continuous:
            noise = rng.standard_normal(outputs.shape, np.float32)
            return np.asarray(outputs + np.exp(self._log_std) * noise)
        return self._argmax(outputs + rng.gumbel(size=outputs.shape))

    def log_probs(self, observations: Array, actions: Array) -> Array:
        """Returns log π(action | observation). [..., O] and [...] or [..., D] -> [...]."""
        outputs = self.outputs(observations)
        if self.spaces.is_continuous:
            noise = (actions - outputs) * np.exp(-self._log_std)
            return np.asarray(-((noise**2 + math.log(math.tau)) / 2 + self._log_std).sum(-1))
        if not self.spaces.choices:
            return _log_softmax_at(outputs, actions)
        logits = self.spaces.by_dimension(outputs)
        return np.asarray(sum(map(_log_softmax_at, logits, np.moveaxis(actions, -1, 0))))

    def values(self, observations: Array) -> Array:
        """Returns the critic's value or DQN's highest Q-value, in raw rewards. [B, O] -> [B]."""
        weights, inputs = self._weights, self._normalized(observations)
        names = [f"value{n}" for n in range(len(LAYERS)) if f"value{n}/kernel" in weights]
        critic = [(weights[f"{name}/kernel"], weights[f"{name}/bias"]) for name in names]
        if not self.is_dqn:
            values = self._forward(critic, inputs)
        else:
            values = self._forward(self.layers, inputs)
            if critic:  # A dueling network's, which shares the first layer.
                state_values = self._forward([self.layers[0], *critic], inputs)
                values = state_values + values - values.mean(-1, keepdims=True)
        return np.asarray(values.max(-1) * reward_scale(weights))

    def _normalized(self, observations: Array) -> Array:
        return standardized(observations, *self.statistics) if self.statistics else observations

    def _forward(self, layers: Layers, hidden: Array) -> Array:
        for kernel, bias in layers[:-1]:
            hidden = hidden @ kernel + bias
            hidden = np.maximum(hidden, 0) if self.is_dqn else np.tanh(hidden)
        kernel, bias = layers[-1]
        return np.asarray(hidden @ kernel + bias)

    def _argmax(self, scores: Array) -> Array:
        if not self.spaces.choices:
            return np.asarray(scores.argmax(-1))
        return np.stack([each.argmax(-1) for each in self.spaces.by_dimension(scores)], -1)


def _log_softmax_at(logits: Array, actions: Array) -> Array:
    action_logits = np.take_along_axis(logits, actions[..., None], -1)[..., 0]
    return np.asarray(action_logits - np.logaddexp.reduce(logits, -1))


def load_best_policy(run: RunDir) -> tuple[NumpyPolicy, Checkpoint]:
    """Returns the policy of an agent's run that validated best, and its checkpoint."""
    best = run.best()
    try:
        spaces = msgspec.convert(best.metadata["spaces"], Spaces)
        return NumpyPolicy(best.arrays, spaces, best.metadata["activation"]), best
    except (KeyError, msgspec.ValidationError):
        path = run.best_checkpoints.path(best.step)
        raise Unreadable(f"{path} holds no policy. Restore the run's own.") from None


def load_for_env(
    run: RunDir, env_factory: "EnvFactory", remedy: str = "Change --env or --exp_name."
) -> tuple[NumpyPolicy, Checkpoint]:
    """Loads the best policy, and refuses spaces of another size or kind. Bounds may differ."""
    policy, best = load_best_policy(run)
    if str(policy.spaces) != str(env_factory.spaces):
        raise InputError(
            f"{run.path} was trained with {policy.spaces}, but {env_factory.id} has"
            f" {env_factory.spaces}. {remedy}"
        )
    if env_factory.normalizes_observations and not policy.statistics:
        raise InputError(
            f"{env_factory.id} normalizes its observations, but {run.path} has saved no statistics"
            " for that, so its policy would play wrongly. Train a new run, with another --exp_name."
        )
    return policy, best
