"""The base class of DQN, PPO and IMPALA: their environments, statistics and validation."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tfrl.agents.config import AgentConfig
from tfrl.agents.envs import EnvFactory
from tfrl.agents.networks import ActorCriticNetwork, DQNNetwork
from tfrl.agents.normalization import (
    OBSERVATIONS,
    ReturnMoments,
    RunningMoments,
    reward_scale,
    standardized,
)
from tfrl.agents.policy import NumpyPolicy
from tfrl.agents.rollouts import Collector, Phase, Unrolls, episode_returns, episode_seeds
from tfrl.agents.spaces import Array
from tfrl.training.checkpoints import Arrays, Checkpoint, by_path
from tfrl.training.loop import Progress, VariableLearner


class Agent(VariableLearner):
    """A learner that acts in an environment. A subclass supplies the network and `step`."""

    def __init__(
        self,
        env_factory: EnvFactory,
        config: AgentConfig,
        network: DQNNetwork | ActorCriticNetwork,
        others: Sequence[keras.Model | keras.Optimizer],
        num_envs: int = 0,
    ) -> None:
        """Takes the network that acts, and the `others` whose variables resuming needs too.

        `num_envs` is the number of environments that it plays in this process.
        """
        self.env_factory, self.config, self._num_envs = env_factory, config, num_envs
        self.network, self.model_variables = network, by_path(network.variables)
        self.other_variables = by_path(v for owner in others for v in owner.variables)
        self._observations = self._returns = None
        if config.normalize_observations:
            self._observations = RunningMoments(OBSERVATIONS, (env_factory.spaces.observations,))
        if config.normalize_rewards or env_factory.normalizes_rewards:
            self._returns = ReturnMoments(config.discount_rate)
        self._statistics = [each for each in (self._observations, self._returns) if each]
        self.resources = contextlib.ExitStack()  # What `start` opens. The caller closes it.

    def start(self, step: int) -> None:
        """Opens the environments, to play from `step` on.

        An environment's state cannot be saved, so a resumed run starts new episodes.
        """
        self._rng = np.random.default_rng([self.config.seed, step])
        if self._num_envs:
            self._collector = Collector(self.env_factory, self._num_envs, [self.config.seed, step])
            self.resources.callback(self._collector.close)

    def restore(self, checkpoint: Checkpoint) -> None:
        super().restore(checkpoint)
        for statistics in self._statistics:
            statistics.restore(checkpoint.arrays)
        self.start(checkpoint.step)

    def take_weights(self, arrays: Arrays) -> None:
        """Takes up another run's best checkpoint. One of tfrl 0.1 has no critic, so that stays."""
        for name in self.model_variables.keys() & arrays.keys():
            self.model_variables[name].assign(arrays[name])
        for statistics in self._statistics:
            statistics.restore(arrays)

    def weights(self) -> Arrays:
        statistics = {name: x for each in self._statistics for name, x in each.state().items()}
        return super().weights() | statistics

    def metadata(self, progress: Progress) -> dict[str, Any]:
        spaces = dataclasses.asdict(self.env_factory.spaces)
        return {"spaces": spaces, "activation": self.network.activation, "has_values": True}

    def policy(self) -> NumpyPolicy:
        """Returns a copy of the policy as it is now."""
        return NumpyPolicy(self.weights(), self.env_factory.spaces, self.network.activation)

    def evaluate(self, policy: NumpyPolicy | None = None) -> dict[str, float]:
        """Returns the greedy mean return of its own or another policy, always on the same seeds."""
        seeds = episode_seeds(Phase.VALIDATION, [self.config.seed], self.config.valid_episodes)
        returns = episode_returns(self.env_factory, (policy or self.policy()).greedy, seeds)
        return {"valid/return": float(returns.mean())}

    def _update_statistics(self, unrolls: Unrolls) -> None:
        """Takes new experience into the statistics that normalize."""
        if self._observations:
            self._observations.update(unrolls.observations)
        if self._returns:
            self._returns.update_from_rewards(unrolls.rewards, unrolls.ends)

    def _normalized(self, raw: Unrolls) -> Unrolls:
        """Returns experience as the networks learn from it."""
        if moments := self._observations:
            raw = raw._replace(
                observations=standardized(raw.observations, moments.mean, moments.std),
                next_observations=standardized(raw.next_observations, moments.mean, moments.std),
            )
        if self._returns:
            raw = raw._replace(rewards=raw.rewards / reward_scale(self._returns.state()))
        return raw

    def _schedule(self, initial: float, is_annealed: bool, step: int) -> Array:
        """Returns `initial`, or if `is_annealed` a value that falls linearly to 0 at the end."""
        value = initial * (1 - step / self.config.steps) if is_annealed else initial
        return np.array(value, np.float32)
