"""A Gymnasium environment by its id: making copies of it, and what its spaces must be."""

import contextlib
import warnings
from typing import Any

import gymnasium

from tfrl.agents.config import USUAL_TIME_LIMIT
from tfrl.agents.policy import Spaces
from tfrl.errors import InputError
from tfrl.training.imports import blamed, users_module

Environment = gymnasium.Env[Any, Any]


class Task:
    def __init__(self, env: str, max_episode_steps: int = 0) -> None:
        self.id = env
        module, _, self.name = env.rpartition(":")
        try:
            if module:
                users_module(module)
            with contextlib.closing(gymnasium.make(self.name, disable_env_checker=True)) as made:
                own_limit = made.spec and made.spec.max_episode_steps
                observations, actions = made.observation_space, made.action_space
        except Exception as error:
            raise InputError(
                f"--env={env} cannot be made: {type(error).__name__}: {str(error).rstrip('.')}."
                " Give a Gymnasium id like CartPole-v1, or module:Name-v0 for a module in the"
                " current folder or on PYTHONPATH that registers Name-v0."
            ) from error
        self.time_limit = max_episode_steps or own_limit or USUAL_TIME_LIMIT
        self.spaces = _spaces(env, observations, actions)

    def make(self) -> Environment:
        with blamed(self.id), warnings.catch_warnings(action="ignore"):  # The first copy gave them.
            return gymnasium.make(self.name, self.time_limit, disable_env_checker=True)


def _spaces(env: str, observations: gymnasium.Space[Any], actions: gymnasium.Space[Any]) -> Spaces:
    if not _is_vector(observations):
        raise InputError(
            f"--env={env} has the observation space {_named(observations)}, but only a Box of one"
            " dimension is supported. Register it with gymnasium.wrappers.FlattenObservation."
        )
    size = gymnasium.spaces.flatdim(observations)
    if isinstance(actions, gymnasium.spaces.Discrete):
        return Spaces(size, int(actions.n), int(actions.start))
    if (
        isinstance(actions, gymnasium.spaces.Box)
        and _is_vector(actions)
        and actions.low.dtype.kind == "f"
    ):
        low, high = (tuple(bound.tolist()) for bound in (actions.low, actions.high))
        return Spaces(size, len(low), 0, low, high)
    raise InputError(
        f"--env={env} has the action space {_named(actions)}, but only Discrete and a Box of floats"
        " in one dimension are supported. Register it with an ActionWrapper that takes those."
    )


def _is_vector(space: gymnasium.Space[Any]) -> bool:
    return isinstance(space, gymnasium.spaces.Box) and len(space.shape) == 1 and all(space.shape)


def _named(space: gymnasium.Space[Any]) -> str:
    if isinstance(space, gymnasium.spaces.Box):
        return f"Box of shape {space.shape} and type {space.dtype}"
    return type(space).__name__
