"""Tasks, and playing them. Worker processes run this."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from numpy.typing import NDArray

from tfrl.applications.evolution.benchmark import Entry
from tfrl.applications.evolution.genes import Genes, Layout
from tfrl.applications.evolution.programs import Program
from tfrl.errors import Error, InputError
from tfrl.training.imports import blamed, users_module
from tfrl.training.processes import Map

# A program, an action that is always taken, or None for random play.
Player = Program | int | None
_BATCH_EPISODES = 10  # Each batch seeds its environment, which takes ALE 0.13 s.


class Task(NamedTuple):
    name: str
    env: str
    head: int
    inputs: int
    actions: int
    max_steps: int
    module: str  # The user's, which registers `env`; or nothing.

    def program(self, layout: Layout, genes: Genes) -> Program:
        return Program(layout, genes, self.head, self.inputs, self.actions)


class Match(NamedTuple):
    task: Task
    players: Sequence[Player]
    episodes: int  # For each player.
    key: Sequence[int]
    render: bool = False


def task_of(entry: Entry, max_steps: int, module: str) -> Task:
    env = _environment(entry.env, module, False)
    observations, actions = env.observation_space, env.action_space
    if not isinstance(actions, gymnasium.spaces.Discrete):
        raise InputError(f"{entry.env} has no discrete actions, which a program needs. Wrap it.")
    if not isinstance(observations, gymnasium.spaces.Box):
        raise InputError(
            f"{entry.env} observes no Box. Register it with gymnasium.wrappers.FlattenObservation."
        )
    return Task(*entry, math.prod(observations.shape), int(actions.n), max_steps, module)


def returns(matches: Sequence[Match], mapped: Map) -> list[NDArray[np.float64]]:
    """[players, episodes] for each match. They do not depend on which worker plays what."""
    batches = []
    for match in matches:
        size = max(_BATCH_EPISODES // match.episodes, 1)
        batches += [
            match._replace(players=match.players[n : n + size], key=[*match.key, n])
            for n in range(0, len(match.players), size)
        ]
    rows = (row for batch in mapped(_play, batches) for row in batch)
    return [np.array([next(rows) for _ in match.players]) for match in matches]


def _play(match: Match) -> list[list[float]]:
    task, random = match.task, np.random.default_rng(match.key)
    env = _environment(task.env, task.module, match.render)
    choices = [_chooser(player, task.actions, random) for player in match.players]
    with blamed(task.env):
        env.reset(seed=int(random.integers(2**31)))
        return [[_episode(env, task, choose) for _ in range(match.episodes)] for choose in choices]


def _chooser(player: Player, actions: int, random: np.random.Generator) -> Callable[[Any], int]:
    if isinstance(player, Program):
        return lambda seen: player(seen.ravel() / np.float64(255 if seen.dtype == np.uint8 else 1))
    return lambda _: int(random.integers(actions)) if player is None else player


def _episode(env: Any, task: Task, choose: Callable[[Any], int]) -> float:
    total, (seen, _), first = 0.0, env.reset(), int(env.action_space.start)
    for _ in range(task.max_steps):
        seen, reward, terminated, truncated, _ = env.step(first + choose(seen))
        total += float(reward)
        if terminated or truncated:
            break
    if not math.isfinite(total):
        raise Error(f"{task.env} paid a return of {total}. Mend its rewards.")
    return total


@functools.lru_cache(16)
def _environment(env: str, module: str, render: bool) -> gymnasium.Env[Any, Any]:
    if ":" in env:
        raise InputError(f"{env}: a file may not run code. Name that module with --env_module.")
    options: dict[str, Any] = {"render_mode": "human"} if render else {}
    try:
        if module:
            users_module(module)
        if env.startswith("ALE/"):
            import ale_py

            ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
            options["obs_type"] = "ram"
        return gymnasium.make(env, disable_env_checker=True, **options)
    except Exception as error:
        raise InputError(
            f"{env} cannot be made: {type(error).__name__}: {str(error).rstrip('.')}. Give a"
            " Gymnasium id like CartPole-v1 or ALE/Pong-v5, and --env_module for your own."
        ) from error
