"""Playing an environment: unrolls to learn from, and whole episodes that score a policy."""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrl.agents.envs import Env, EnvFactory
from tfrl.agents.spaces import Array, Spaces
from tfrl.errors import Error
from tfrl.training.imports import explaining_env_errors

ActionFunction = Callable[[Array], Array]  # From observations [B, O] to actions [B] or [B, D].
_SEEDS_PER_PHASE = 2**29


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
    actions: Array  # [B, T], or [B, T, D].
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
            actions = np.zeros((*shape, len(spaces.choices)) if spaces.choices else shape, np.int32)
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
        with explaining_env_errors(self._env_id):
            first = [env.reset(seed=seed)[0] for env, seed in zip(self._envs, seeds, strict=True)]
        self._observations = np.array([_encode(env_factory, each) for each in first])
        # A plain vector needs no work, and is checked only in the first observations.
        self._encode = functools.partial(_encode, env_factory) if self._spaces.parts else np.asarray

    def collect(self, act: ActionFunction, length: int) -> tuple[Unrolls, list[EpisodeStats]]:
        """Takes `length` steps in each copy. Returns them, and the episodes that ended in them."""
        observations = self._observations
        unrolls, episodes = Unrolls.zeros(self._spaces, len(observations), length), []
        with explaining_env_errors(self._env_id), np.errstate(invalid="ignore", over="ignore"):
            for t in range(length):
                unrolls.observations[:, t] = observations
                unrolls.actions[:, t] = actions = act(observations)
                for n, action in enumerate(self._spaces.to_env_actions(actions)):
                    observation, reward, terminated, truncated, _ = self._envs[n].step(action)
                    observations[n], reward = (
                        self._encode(observation),
                        _number(self._env_id, reward),
                    )
                    unrolls.next_observations[n, t], unrolls.rewards[n, t] = observations[n], reward
                    self._returns[n] += reward
                    self._lengths[n] += 1
                    if terminated or truncated:
                        unrolls.terminated[n, t], unrolls.ends[n, t] = terminated, True
                        episodes.append(EpisodeStats(self._returns[n], self._lengths[n]))
                        self._returns[n], self._lengths[n] = 0.0, 0
                        observations[n] = self._encode(self._envs[n].reset()[0])
        _check_finite(self._env_id, "an observation", unrolls.observations)
        _check_finite(self._env_id, "an observation", unrolls.next_observations)
        _check_finite(self._env_id, "a reward", unrolls.rewards)
        return unrolls, episodes

    def close(self) -> None:
        for env in self._envs:
            env.close()


def episode_returns(env_factory: EnvFactory, act: ActionFunction, seeds: Sequence[int]) -> Array:
    """Plays one whole episode per seed, and gives the undiscounted return of each."""
    with contextlib.closing(env_factory.make()) as env, explaining_env_errors(env_factory.id):
        returns = np.array([sum(play(env_factory, env, act, seed)) for seed in seeds])
    _check_finite(env_factory.id, "a reward", returns)
    return returns


def play(env_factory: EnvFactory, env: Env, act: ActionFunction, seed: int) -> Iterator[float]:
    """Plays one episode in `env`. It yields 0 after the reset, and then each step's reward."""
    spaces = env_factory.spaces
    observation, terminated, truncated = env.reset(seed=seed)[0], False, False
    yield 0.0
    while not (terminated or truncated):
        inputs = _encode(env_factory, observation) if spaces.parts else observation
        [action] = spaces.to_env_actions(act(np.asarray(inputs, np.float32)[None]))
        observation, reward, terminated, truncated, _ = env.step(action)
        yield _number(env_factory.id, reward)


def _encode(env_factory: EnvFactory, observation: Any) -> Array:
    spaces = env_factory.spaces
    try:
        return spaces.encode(observation).reshape(spaces.observations)
    except (TypeError, ValueError, LookupError) as error:
        raise Error(
            f"{env_factory.id} gave an observation outside its space of"
            f" {spaces.describe_observations()}: {error!r}. Make them agree."
        ) from None


def _number(env_id: str, reward: Any) -> float:
    """Returns a reward as a float. It may be an array with one element."""
    if not isinstance(reward, np.ndarray):
        return float(reward)
    if reward.size != 1:
        raise Error(f"{env_id} gave a reward of shape {reward.shape}. Make it one number.")
    return float(reward.item())


def _check_finite(env_id: str, what: str, array: Array) -> None:
    if not np.isfinite(array).all():
        raise Error(f"{env_id} gave {what} that is not finite. Fix the environment.")
