"""Stepping environments: unrolls to learn from, and whole episodes to be judged by."""

import contextlib
import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tfrl.agents.policy import Array, Policy, Spaces
from tfrl.agents.task import Task
from tfrl.errors import Error
from tfrl.training.imports import blamed

_SEEDS_EACH = 2**29


class Purpose(enum.IntEnum):
    TRAINING, VALIDATION, TEST = range(3)


def episode_seeds(purpose: Purpose, key: Sequence[int], count: int) -> list[int]:
    """Each purpose has a range of its own, and all fit an int32."""
    first = int(np.random.default_rng([purpose, *key]).integers(_SEEDS_EACH))
    return [purpose * _SEEDS_EACH + (first + n) % _SEEDS_EACH for n in range(count)]


class Unrolls(NamedTuple):
    observations: Array  # [B, T, O]
    actions: Array  # [B, T], or [B, T, A] if continuous.
    rewards: Array  # [B, T]
    terminated: Array  # [B, T]
    ends: Array  # [B, T] terminated, or cut by the time limit.
    next_observations: Array  # [B, T, O] before any reset.


class Episode(NamedTuple):
    total: float
    length: int

    def row(self) -> dict[str, float]:
        return {"episode/return": self.total, "episode/length": self.length}


def blank_unrolls(spaces: Spaces, count: int, length: int) -> Unrolls:
    shape = count, length
    observations = np.zeros((*shape, spaces.observations), np.float32)
    if spaces.is_continuous:
        actions: Array = np.zeros((*shape, spaces.actions), np.float32)
    else:
        actions = np.zeros(shape, np.int32)
    rewards, flags = np.zeros(shape, np.float32), np.zeros(shape, bool)
    return Unrolls(observations, actions, rewards, flags, flags.copy(), observations.copy())


class Players:
    """Copies of an environment, each of which starts a new episode when one ends."""

    def __init__(self, task: Task, count: int, key: Sequence[int]) -> None:
        self._task, self._copies = task, [task.make() for _ in range(count)]
        self._totals, self._lengths = [0.0] * count, [0] * count
        seeds = episode_seeds(Purpose.TRAINING, key, count)
        with blamed(task.id):
            firsts = [env.reset(seed=s)[0] for env, s in zip(self._copies, seeds, strict=True)]
        self._observations = _observed(task, firsts)

    def play(self, choose: Callable[[Array], Array], length: int) -> tuple[Unrolls, list[Episode]]:
        """`choose` maps observations [B, O] to actions. Also returns the episodes that ended."""
        spaces, now = self._task.spaces, self._observations
        unrolls, episodes = blank_unrolls(spaces, len(now), length), []
        with blamed(self._task.id), np.errstate(invalid="ignore", over="ignore"):
            for t in range(length):
                unrolls.observations[:, t] = now
                unrolls.actions[:, t] = actions = choose(now)
                for n, action in enumerate(spaces.for_environment(actions)):
                    now[n], reward, terminated, truncated, _ = self._copies[n].step(action)
                    unrolls.next_observations[n, t], unrolls.rewards[n, t] = now[n], reward
                    self._totals[n] += float(reward)
                    self._lengths[n] += 1
                    if terminated or truncated:
                        unrolls.terminated[n, t], unrolls.ends[n, t] = terminated, True
                        episodes.append(Episode(self._totals[n], self._lengths[n]))
                        self._totals[n], self._lengths[n] = 0.0, 0
                        now[n] = self._copies[n].reset()[0]
        _check_finite(self._task, "an observation", unrolls.observations, unrolls.next_observations)
        _check_finite(self._task, "a reward", unrolls.rewards)
        return unrolls, episodes

    def close(self) -> None:
        for env in self._copies:
            env.close()


def returns(task: Task, policy: Policy, seeds: Sequence[int]) -> Array:
    """Of one episode per seed, taking the best action at each step."""
    totals = np.zeros(len(seeds))
    with contextlib.closing(task.make()) as env, blamed(task.id):
        for n, seed in enumerate(seeds):
            observation, terminated, truncated = env.reset(seed=seed)[0], False, False
            while not (terminated or truncated):
                best = policy.best(np.asarray(observation, np.float32)[None])
                [action] = task.spaces.for_environment(best)
                observation, reward, terminated, truncated, _ = env.step(action)
                totals[n] += float(reward)
    _check_finite(task, "a reward", totals)
    return totals


def _observed(task: Task, observations: list[Array]) -> Array:
    if any(np.shape(x) != (task.spaces.observations,) for x in observations):
        raise Error(
            f"{task.id} gave an observation of shape {np.shape(observations[0])}, but its space has"
            f" ({task.spaces.observations},). Make them agree."
        )
    return np.array(observations, np.float32)


def _check_finite(task: Task, what: str, *arrays: Array) -> None:
    if not all(np.isfinite(array).all() for array in arrays):
        raise Error(f"{task.id} gave {what} that is not finite. Fix the environment.")
