"""Makes copies of the user's Gymnasium environment, and reads its spaces.

Gymnasium's normalizing wrappers keep their statistics inside each copy, where no checkpoint has
them. So they are taken out, and the agent normalizes in their place.
"""

import contextlib
import json
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from tfrl.agents.config import DEFAULT_TIME_LIMIT
from tfrl.agents.spaces import Part, Spaces
from tfrl.errors import InputError
from tfrl.training.imports import explaining_env_errors, users_module

Env = gymnasium.Env[Any, Any]
EnvFunction = Callable[..., Env]
_MAX_INPUTS = 2**20  # Of the network, after categories have become one-hot vectors.


class EnvFactory:
    """Makes copies of an environment, and refuses unsupported spaces.

    Args:
        env: What `--env` takes, or a function that returns a new environment.
        max_episode_steps: The time limit, or 0 for the environment's own.
        env_kwargs: A JSON object with the keyword arguments of the environment, or "".
    """

    def __init__(
        self, env: str | EnvFunction, max_episode_steps: int = 0, env_kwargs: str = ""
    ) -> None:
        self._has_given_limit = bool(max_episode_steps)
        self.kwargs = _parse_kwargs(env_kwargs)
        self.function = None if isinstance(env, str) else env
        self.id: str = env if isinstance(env, str) else getattr(env, "__name__", "The function")
        module, _, name = self.id.rpartition(":")
        self.name: str = name
        try:
            if module:
                users_module(module)
            first = self._construct(None)
            own_limit = _time_limit(first)
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
            if self.function:
                raise InputError(f"{self.id} makes no Gymnasium environment: {cause}.") from error
            raise InputError(
                f"--env={env} cannot be made: {cause}. Give a Gymnasium id like CartPole-v1, or"
                " module:Name-v0 for a module in the current folder or on PYTHONPATH that"
                f" registers Name-v0.{' Check --env_kwargs too.' if self.kwargs else ''}"
            ) from error
        with contextlib.closing(first):
            if self.function:  # A run knows it by its wrappers, its class and its arguments.
                kwargs = first.spec.kwargs if first.spec else {}
                plain = {k: x for k, x in kwargs.items() if isinstance(x, str | int | float)}
                self.id, self.name = f"{first}{plain or ''}", type(first.unwrapped).__name__
            layers = list(_layers(first))
            self.normalizes_observations = _has(layers, wrappers.NormalizeObservation)
            self.normalizes_rewards = _has(layers, wrappers.NormalizeReward)
            self.metadata = first.metadata
            bare = _without_normalization(first)
            self.spaces = _to_spaces(self.id, bare.observation_space, bare.action_space)
        self.time_limit = max_episode_steps or own_limit or DEFAULT_TIME_LIMIT

    def make(self, **options: Any) -> Env:
        """Returns a new copy of the environment, with its time limit."""
        # The copy that `__init__` made has already given any warnings.
        with explaining_env_errors(self.id), warnings.catch_warnings(action="ignore"):
            return _without_normalization(self._construct(self.time_limit, **options))

    def _construct(self, time_limit: int | None, **options: Any) -> Env:
        kwargs = self.kwargs | options
        if not self.function:
            return gymnasium.make(self.name, time_limit, disable_env_checker=True, **kwargs)
        env = self.function(**kwargs)
        if time_limit and self._has_given_limit:
            env = _without_time_limit(env)
        return wrappers.TimeLimit(env, time_limit) if time_limit else env


def _parse_kwargs(text: str) -> dict[str, Any]:
    try:
        kwargs = json.loads(text or "{}")
    except (ValueError, RecursionError):
        kwargs = None
    if not isinstance(kwargs, dict):
        raise InputError(
            f"--env_kwargs={text[:80]} is not a JSON object. Write it like"
            """ --env_kwargs='{"is_slippery": false}'."""
        )
    return kwargs


# Wrappers.


def _layers(env: Env) -> Iterator[Env]:
    """Yields the wrappers from the outermost one inwards, and then the environment itself."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from _layers(env.env)


def _has(layers: list[Env], kind: type) -> bool:
    return any(isinstance(layer, kind) for layer in layers)


def _time_limit(env: Env) -> int | None:
    """Returns the environment's own limit. Only a registered one has a `spec` that tells it."""
    limits = [x._max_episode_steps for x in _layers(env) if isinstance(x, wrappers.TimeLimit)]
    return min(limits, default=env.spec.max_episode_steps if env.spec else None)


def _without_time_limit(env: Env) -> Env:
    if isinstance(env, gymnasium.Wrapper):
        env.env = _without_time_limit(env.env)
    return env.env if isinstance(env, wrappers.TimeLimit) else env


def _without_normalization(env: Env) -> Env:
    """Returns the environment without its normalizing wrappers, or those that clip their output."""
    if not isinstance(env, gymnasium.Wrapper):
        return env
    inner = list(_layers(env.env))
    is_dropped = isinstance(env, wrappers.NormalizeObservation | wrappers.NormalizeReward)
    if _has(inner, wrappers.NormalizeObservation) and _changes_observed_values(env):
        shape = env.env.observation_space.shape or ()
        usual = np.linspace(-3, 3, np.prod(shape), dtype=np.float32).reshape(shape)
        is_dropped = _check_only_clips(env, env.get_wrapper_attr("observation"), usual)
    if _has(inner, wrappers.NormalizeReward) and isinstance(env, gymnasium.RewardWrapper):
        is_dropped = _check_only_clips(env, np.vectorize(env.reward), np.linspace(-1, 1, 5))
    env.env = _without_normalization(env.env)
    return env.env if is_dropped else env


def _changes_observed_values(env: Env) -> bool:
    """Tells whether a wrapper may do more to observations than to rearrange or convert them."""
    only_rearranges = wrappers.FlattenObservation, wrappers.ReshapeObservation
    is_harmless = (*only_rearranges, wrappers.DtypeObservation, wrappers.NormalizeObservation)
    return isinstance(env, gymnasium.ObservationWrapper) and not isinstance(env, is_harmless)


def _check_only_clips(wrapper: Env, transform: Callable[[Any], Any], usual: Any) -> bool:
    """Returns True if `transform` leaves the `usual` values alone, and otherwise refuses it."""
    if not np.array_equal(transform(usual), usual):
        raise InputError(
            f"The wrapper {type(wrapper).__name__} changes values that a Normalize wrapper has"
            " normalized, so a saved policy could not repeat it. Make the Normalize wrapper the"
            " outer one of the two."
        )
    return True


# Spaces.


def _to_spaces(env_id: str, observations: Space[Any], actions: Space[Any]) -> Spaces:
    parts = tuple(_parts(env_id, observations, ()))
    size = sum(part.size for part in parts)
    if not 0 < size <= _MAX_INPUTS:
        raise InputError(
            f"--env={env_id} has observations of {size:,} numbers, with categories as one-hot"
            f" vectors. The networks take 1 to {_MAX_INPUTS:,}, so wrap it."
        )
    parts = () if parts == (Part((), (size,)),) else parts
    if isinstance(actions, Discrete):
        return Spaces(size, int(actions.n), int(actions.start), parts=parts)
    is_vector = len(actions.shape or ()) == 1 and all(actions.shape or ())
    if isinstance(actions, MultiDiscrete) and is_vector:
        choices, starts = tuple(actions.nvec.tolist()), tuple(actions.start.tolist())
        return Spaces(size, sum(choices), choices=choices, first_choices=starts, parts=parts)
    if isinstance(actions, Box) and is_vector and actions.low.dtype.kind == "f":
        low, high = tuple(actions.low.tolist()), tuple(actions.high.tolist())
        return Spaces(size, len(low), 0, low, high, parts=parts)
    raise InputError(
        f"--env={env_id} has the action space {_describe(actions)}, but only Discrete, and in one"
        " dimension MultiDiscrete and a Box of floats, are supported. Register it with an"
        " ActionWrapper that takes those."
    )


def _parts(env_id: str, space: Space[Any], path: tuple[str | int, ...]) -> Iterator[Part]:
    if isinstance(space, Dict | Tuple):
        members = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
        for key, member in members:
            yield from _parts(env_id, member, (*path, key))
    elif isinstance(space, Box | MultiBinary):
        yield Part(path, tuple(map(int, space.shape)))
    elif isinstance(space, Discrete):
        yield Part(path, (), (int(space.n),), (int(space.start),))
    elif isinstance(space, MultiDiscrete):
        counts, starts = (tuple(x.ravel().tolist()) for x in (space.nvec, space.start))
        yield Part(path, space.shape, counts, starts)
    else:
        raise InputError(
            f"--env={env_id} has the observation space {_describe(space)}, which has no fixed"
            " size. Register it with an ObservationWrapper that gives numbers."
        )


def _describe(space: Space[Any]) -> str:
    if isinstance(space, Box):
        return f"Box of shape {space.shape} and type {space.dtype}"
    return type(space).__name__
