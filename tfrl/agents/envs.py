"""Gymnasium environments: making them, collecting unrolls in them, and evaluating a policy."""

import contextlib
import enum
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from tfrl.agents.config import DEFAULT_TIME_LIMIT
from tfrl.agents.policy import Array, Spaces
from tfrl.errors import Error, InputError
from tfrl.training.imports import blamed, users_module

ActionFunction = Callable[[Array], Array]  # From observations [B, O] to actions [B] or [B, A].
_SEEDS_PER_PHASE = 2**29


class EnvFactory:
    """Makes copies of the environment that `--env` names, and refuses unsupported spaces."""

    def __init__(self, env_id: str, max_episode_steps: int = 0) -> None:
        self.id = env_id
        module, _, self.name = env_id.rpartition(":")
        try:
            if module:
                users_module(module)
            with contextlib.closing(gymnasium.make(self.name, disable_env_checker=True)) as env:
                own_limit = env.spec.max_episode_steps if env.spec else None
                observation_space, action_space = env.observation_space, env.action_space
        except Exception as error:
            raise InputError(
                f"--env={env_id} cannot be made: {type(error).__name__}: {str(error).rstrip('.')}."
                " Give a Gymnasium id like CartPole-v1, or module:Name-v0 for a module in the"
                " current folder or on PYTHONPATH that registers Name-v0."
            ) from error
        self.time_limit = max_episode_steps or own_limit or DEFAULT_TIME_LIMIT
        self.spaces = _to_spaces(env_id, observation_space, action_space)

    def make(self) -> gymnasium.Env[Any, Any]:
        """Returns a new copy of the environment, with its time limit."""
        # The copy that `__init__` made has already given any warnings.
        with blamed(self.id), warnings.catch_warnings(action="ignore"):
            return gymnasium.make(self.name, self.time_limit, disable_env_checker=True)


def _to_spaces(
    env_id: str, observations: gymnasium.Space[Any], actions: gymnasium.Space[Any]
) -> Spaces:
    if not _is_vector(observations):
        raise InputError(
            f"--env={env_id} has the observation space {_describe(observations)}, but only a Box of"
            " one dimension is supported. Register it with gymnasium.wrappers.FlattenObservation."
        )
    size = gymnasium.spaces.flatdim(observations)
    if isinstance(actions, Discrete):
        return Spaces(size, int(actions.n), int(actions.start))
    if isinstance(actions, Box) and _is_vector(actions) and actions.low.dtype.kind == "f":
        low, high = tuple(actions.low.tolist()), tuple(actions.high.tolist())
        return Spaces(size, len(low), 0, low, high)
    raise InputError(
        f"--env={env_id} has the action space {_describe(actions)}, but only Discrete and a Box of"
        " floats in one dimension are supported. Register it with an ActionWrapper that takes"
        " those."
    )


def _is_vector(space: gymnasium.Space[Any]) -> bool:
    return isinstance(space, Box) and len(space.shape) == 1 and all(space.shape)


def _describe(space: gymnasium.Space[Any]) -> str:
    if isinstance(space, Box):
        return f"Box of shape {space.shape} and type {space.dtype}"
    return type(space).__name__


class Phase(enum.IntEnum):
    """What an episode is played for."""

    TRAINING = 0
    VALIDATION = 1
    TEST = 2


def episode_seeds(phase: Phase, key: Sequence[int], count: int) -> list[int]:
    """Returns seeds for `env.reset` that depend on `key`, and that no other phase can get.

    Each phase has a range of its own, and all of them fit an int32.
    """
    first = int(np.random.default_rng([phase, *key]).integers(_SEEDS_PER_PHASE))
    return [phase * _SEEDS_PER_PHASE + (first + n) % _SEEDS_PER_PHASE for n in range(count)]


class Unrolls(NamedTuple):
    """T consecutive transitions from each of B environments. They may span several episodes."""

    observations: Array  # [B, T, O]
    actions: Array  # [B, T], or [B, T, A] if continuous.
    rewards: Array  # [B, T]
    terminated: Array  # [B, T]
    ends: Array  # [B, T] terminated, or truncated by the time limit.
    next_observations: Array  # [B, T, O] before any reset.

    @staticmethod
    def zeros(spaces: Spaces, count: int, length: int) -> "Unrolls":
        """Returns `count` unrolls of `length` steps, with the shapes and types for `spaces`."""
        shape = count, length
        observations = np.zeros((*shape, spaces.observations), np.float32)
        if spaces.is_continuous:
            actions: Array = np.zeros((*shape, spaces.actions), np.float32)
        else:
            actions = np.zeros(shape, np.int32)
        rewards, flags = np.zeros(shape, np.float32), np.zeros(shape, bool)
        return Unrolls(observations, actions, rewards, flags, flags.copy(), observations.copy())


class EpisodeStats(NamedTuple):
    """The undiscounted return and the length of an episode that has ended."""

    total: float
    length: int

    def metrics(self) -> dict[str, float]:
        """Returns the row that is logged for this episode."""
        return {"episode/return": self.total, "episode/length": self.length}


class Collector:
    """Steps several copies of an environment, and resets each one when its episode ends."""

    def __init__(self, env_factory: EnvFactory, count: int, key: Sequence[int]) -> None:
        self._env_id, self._spaces = env_factory.id, env_factory.spaces
        self._envs = [env_factory.make() for _ in range(count)]
        self._returns, self._lengths = [0.0] * count, [0] * count
        seeds = episode_seeds(Phase.TRAINING, key, count)
        with blamed(self._env_id):
            first = [env.reset(seed=seed)[0] for env, seed in zip(self._envs, seeds, strict=True)]
        if any(np.shape(observation) != (self._spaces.observations,) for observation in first):
            raise Error(
                f"{self._env_id} gave an observation of shape {np.shape(first[0])}, but its space"
                f" has ({self._spaces.observations},). Make them agree."
            )
        self._observations = np.array(first, np.float32)

    def collect(self, act: ActionFunction, length: int) -> tuple[Unrolls, list[EpisodeStats]]:
        """Takes `length` steps in each copy. Returns them, and the episodes that ended in them."""
        observations = self._observations
        unrolls, episodes = Unrolls.zeros(self._spaces, len(observations), length), []
        with blamed(self._env_id), np.errstate(invalid="ignore", over="ignore"):
            for t in range(length):
                unrolls.observations[:, t] = observations
                unrolls.actions[:, t] = actions = act(observations)
                for n, action in enumerate(self._spaces.to_env_actions(actions)):
                    observations[n], reward, terminated, truncated, _ = self._envs[n].step(action)
                    unrolls.next_observations[n, t], unrolls.rewards[n, t] = observations[n], reward
                    self._returns[n] += float(reward)
                    self._lengths[n] += 1
                    if terminated or truncated:
                        unrolls.terminated[n, t], unrolls.ends[n, t] = terminated, True
                        episodes.append(EpisodeStats(self._returns[n], self._lengths[n]))
                        self._returns[n], self._lengths[n] = 0.0, 0
                        observations[n] = self._envs[n].reset()[0]
        _check_finite(self._env_id, "an observation", unrolls.observations)
        _check_finite(self._env_id, "an observation", unrolls.next_observations)
        _check_finite(self._env_id, "a reward", unrolls.rewards)
        return unrolls, episodes

    def close(self) -> None:
        for env in self._envs:
            env.close()


def episode_returns(env_factory: EnvFactory, act: ActionFunction, seeds: Sequence[int]) -> Array:
    """Plays one whole episode per seed, and gives the undiscounted return of each."""
    returns = np.zeros(len(seeds))
    with contextlib.closing(env_factory.make()) as env, blamed(env_factory.id):
        for n, seed in enumerate(seeds):
            observation, terminated, truncated = env.reset(seed=seed)[0], False, False
            while not (terminated or truncated):
                actions = act(np.asarray(observation, np.float32)[None])
                [action] = env_factory.spaces.to_env_actions(actions)
                observation, reward, terminated, truncated, _ = env.step(action)
                returns[n] += float(reward)
    _check_finite(env_factory.id, "a reward", returns)
    return returns


def _check_finite(env_id: str, what: str, array: Array) -> None:
    if not np.isfinite(array).all():
        raise Error(f"{env_id} gave {what} that is not finite. Fix the environment.")
