"""What the three agents have in common: weights, a policy made of them, and its validation."""

import abc
import contextlib
from collections.abc import Sequence

import keras
import numpy as np

from tfrl.agents.config import AgentConfig
from tfrl.agents.networks import ActorCritic, QNetwork
from tfrl.agents.playing import Players, Purpose, episode_seeds, returns
from tfrl.agents.policy import Array, Policy
from tfrl.agents.task import Task
from tfrl.training.checkpoints import Arrays, Checkpoint, by_path, values
from tfrl.training.solo import StepResult


class Agent(abc.ABC):
    def __init__(
        self,
        task: Task,
        config: AgentConfig,
        network: QNetwork | ActorCritic,
        variables: Sequence[keras.Variable],
    ) -> None:
        """`variables` are all that resuming needs."""
        self.task, self.activation, self._common = task, network.activation, config
        self._acting, self._variables = by_path(network.acting), by_path(variables)
        self.resources = contextlib.ExitStack()  # What `start` opens. The caller closes it.

    def start(self, resumed: Checkpoint | None) -> None:
        """An environment's state cannot be saved, so a resumed run starts new episodes."""
        if resumed:
            resumed.restore(self._variables)
        self._key = [self._common.seed, resumed.step if resumed else 0]
        self._random = np.random.default_rng(self._key)

    @abc.abstractmethod
    def advance(self, step: int) -> StepResult: ...

    def policy(self) -> Policy:
        return Policy(self.weights(), self.task.spaces, self.activation)

    def validate(self) -> float:
        seeds = episode_seeds(Purpose.VALIDATION, [self._common.seed], self._common.valid_episodes)
        return float(returns(self.task, self.policy(), seeds).mean())

    def weights(self) -> Arrays:
        return values(self._acting)

    def state(self) -> Arrays:
        return values(self._variables)

    def _open_players(self, count: int) -> Players:
        players = Players(self.task, count, self._key)
        return self.resources.enter_context(contextlib.closing(players))

    def _annealed(self, first: float, is_on: bool, step: int) -> Array:
        return np.array(first * (1 - is_on * step / self._common.steps), np.float32)
