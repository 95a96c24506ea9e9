"""What a client and the server exchange. protos/critic/v1/critic.proto describes each field.

What the server accepts. Everything here raises `Invalid`, and changes nothing.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfrl.critic.config import CriticConfig
from tfrl.errors import InputError


class Feature(NamedTuple):
    name: str
    privileged: bool = False


@dataclasses.dataclass(frozen=True)
class Schema:
    reward: str
    state_width: int
    max_steps: int
    candidates: int
    action_count: int = 0
    state_features: tuple[Feature, ...] = ()
    candidate_features: tuple[Feature, ...] = ()
    rewards_known: bool = False


class Episodes(NamedTuple):
    """Arrays, or tensors inside a graph. Optional fields are None."""

    states: Any  # [B, T, state_width]
    actions: Any  # [B, T, K]
    state_features: Any = None  # [B, T, features]
    candidate_features: Any = None  # [B, T, K, features]
    log_probabilities: Any = None  # [B, T, K]
    ends: Any = None  # [B, T, K]
    candidate_rewards: Any = None  # [B, T, K]
    lengths: Any = None  # [B]
    taken: Any = None  # [B, T]
    rewards: Any = None  # [B, T]

    def present(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


class Estimates(NamedTuple):
    q: NDArray[Any]  # [B, T, K]
    returns: NDArray[Any] | None  # [B, T], for whole episodes.


class BestActions(NamedTuple):
    actions: NDArray[Any]  # [B, T, top_k]
    q: NDArray[Any]  # [B, T, top_k]


class Status(NamedTuple):
    updates: int = 0
    episodes: int = 0
    replay_size: int = 0
    lag: int = 0
    loss: float = 0.0


MAX_CANDIDATES_PER_CALL = 2**20  # B × T × K
MAX_WIDE_VALUES = 2**26  # B × T × action_count, when the best of all actions are asked for.
MAX_MAGNITUDE = 1e6  # Squared errors of larger values would swamp or overflow the learner.
MAX_REPLAY_BYTES = 16 * 2**30
_SCHEMA_RANGES = {
    "state_width": (1, 2**14),
    "max_steps": (1, 2**11),
    "candidates": (1, 2**12),
    "action_count": (0, 2**20),
}
MAX_FEATURES = 256
_LONGEST_NAME = 256
_MAX_WEIGHTS = 2**26  # Of the layers whose sizes a schema sets.
_MAX_UNITS_PER_UPDATE = 2**28  # Of one layer, over a batch's steps and candidates.
_MAX_PADDED_BYTES = 2**28
_OUTCOME = ("lengths", "taken", "rewards")


class Invalid(InputError):
    """A request that breaks the protocol."""


class Field(NamedTuple):
    dtype: type
    shape: tuple[Any, ...]


def layout(schema: Schema, batch: int | None, steps: int | None, k: int | None) -> dict[str, Field]:
    """The type and shape of each field of `Episodes`."""
    return {
        "states": Field(np.float32, (batch, steps, schema.state_width)),
        "actions": Field(np.int32, (batch, steps, k)),
        "state_features": Field(np.float32, (batch, steps, len(schema.state_features))),
        "candidate_features": Field(np.float32, (batch, steps, k, len(schema.candidate_features))),
        "log_probabilities": Field(np.float32, (batch, steps, k)),
        "ends": Field(np.bool_, (batch, steps, k)),
        "candidate_rewards": Field(np.float32, (batch, steps, k)),
        "lengths": Field(np.int32, (batch,)),
        "taken": Field(np.int32, (batch, steps)),
        "rewards": Field(np.float32, (batch, steps)),
    }


def check_schema(schema: Schema, config: CriticConfig) -> None:
    if config.network.is_wide and not schema.action_count:
        raise Invalid(
            "This critic has --dqn_network=vocabulary, which needs an action_count. Give a trainer"
            " the same flag."
        )
    if config.uses_true_q and not schema.rewards_known:
        raise Invalid("This critic learns true Q-values, which need rewards_known.")
    for name, (low, high) in _SCHEMA_RANGES.items():
        if not low <= getattr(schema, name) <= high:
            raise Invalid(f"{name} must be from {low} to {high}, but is {getattr(schema, name)}.")
    features = schema.state_features + schema.candidate_features
    if max(map(len, [schema.reward, *(feature.name for feature in features)])) > _LONGEST_NAME:
        raise Invalid(f"A schema's names have at most {_LONGEST_NAME} characters.")
    _check_network(schema, config)
    size = _bytes(schema, config.dqn_replay_buffer_size)
    if size > MAX_REPLAY_BYTES:
        raise Invalid(
            f"Replay would take {size / 2**30:.0f} GiB, and the limit is"
            f" {MAX_REPLAY_BYTES // 2**30}. Lower the server's --dqn_replay_buffer_size."
        )


def _check_network(schema: Schema, config: CriticConfig) -> None:
    is_wide, width = config.network.is_wide, max(config.network.widths)
    reduced = schema.state_width if is_wide else config.network.dqn_state_units
    if schema.state_width * reduced + schema.action_count * width > _MAX_WEIGHTS:
        raise Invalid(
            f"The network would have over {_MAX_WEIGHTS:,} weights. Lower state_width, action_count"
            " or the server's --dqn_layers."
        )
    per_step = schema.candidates * (width + len(schema.candidate_features)) + schema.state_width
    if config.dqn_batch_size * schema.max_steps * per_step > _MAX_UNITS_PER_UPDATE:
        raise Invalid(
            "An update would take too much memory. Lower max_steps, candidates or the server's"
            " --dqn_batch_size."
        )


def _bytes(schema: Schema, episodes: int) -> int:
    fields = layout(schema, episodes, schema.max_steps, schema.candidates).values()
    return sum(np.dtype(field.dtype).itemsize * math.prod(field.shape) for field in fields)


def is_bounded(array: Any) -> bool:
    return bool((np.abs(array) <= MAX_MAGNITUDE).all())


def checked(episodes: Episodes, schema: Schema) -> Episodes:
    """`episodes` with defaults for the inputs that it may leave out."""
    given = episodes.present()
    if episodes.actions is None or episodes.actions.ndim != 3 or not episodes.actions.size:
        raise Invalid("actions must have the shape [B, T, K], with no empty axis.")
    batch, steps, k = episodes.actions.shape
    if episodes.actions.size > MAX_CANDIDATES_PER_CALL or steps > schema.max_steps:
        raise Invalid(
            f"A call has at most {schema.max_steps} steps and {MAX_CANDIDATES_PER_CALL} candidates"
            f" in all, but actions has the shape {episodes.actions.shape}."
        )
    if 0 < len(given.keys() & _OUTCOME) < len(_OUTCOME):
        raise Invalid("Give all of lengths, taken and rewards, or none.")
    if "candidate_rewards" in given and not schema.rewards_known:
        raise Invalid("candidate_rewards is given, but the schema does not have rewards_known.")

    for name, field in layout(schema, batch, steps, k).items():
        if name in given:
            _check_array(name, given[name], field)
        elif name == "log_probabilities":
            given[name] = np.full(field.shape, -math.log(k), field.dtype)
        elif name == "ends" or not math.prod(field.shape):
            given[name] = np.zeros(field.shape, field.dtype)
        elif name not in (*_OUTCOME, "candidate_rewards"):
            raise Invalid(f"{name} is missing.")
    ranges = {
        "actions": (0, (schema.action_count or 2**31) - 1),
        "lengths": (1, steps),
        "taken": (0, k - 1),
        "log_probabilities": (-MAX_MAGNITUDE, 1e-3),
    }
    for name, (low, high) in ranges.items():
        if name in given and not low <= given[name].min() <= given[name].max() <= high:
            raise Invalid(f"{name} must be from {low} to {high}.")
    return Episodes(**given)


def check_top_k(count: int, episodes: Episodes, schema: Schema, config: CriticConfig) -> None:
    if not config.network.is_wide:
        raise Invalid("The best of all actions need a critic with --dqn_network=vocabulary.")
    states = math.prod(episodes.states.shape[:2])
    if count > schema.action_count or states * count > MAX_CANDIDATES_PER_CALL:
        raise Invalid(
            f"top_k is at most {min(schema.action_count, MAX_CANDIDATES_PER_CALL // states)}."
        )
    if states * schema.action_count > MAX_WIDE_VALUES:
        raise Invalid(
            f"With top_k, a call has at most {MAX_WIDE_VALUES // schema.action_count} states."
        )


def checked_for_replay(episodes: Episodes, schema: Schema) -> Episodes:
    """Whole episodes, padded to the schema's most steps."""
    episodes = checked(episodes, schema)
    batch, steps, k = episodes.actions.shape
    if episodes.lengths is None:
        raise Invalid("Replay takes whole episodes: give lengths, taken and rewards.")
    if schema.rewards_known and episodes.candidate_rewards is None:
        raise Invalid("The schema has rewards_known, but candidate_rewards is missing.")
    if k != schema.candidates:
        raise Invalid(f"The schema has {schema.candidates} candidates per step, not {k}.")
    is_many = batch * schema.max_steps * k > MAX_CANDIDATES_PER_CALL
    if is_many or _bytes(schema, batch) > _MAX_PADDED_BYTES:
        raise Invalid(f"{batch} episodes are too many for one call. Send them in several.")

    def padded(array: Any) -> Any:
        widths = [(0, schema.max_steps - steps if axis == 1 else 0) for axis in range(array.ndim)]
        return np.pad(array, widths) if steps < schema.max_steps else array

    return Episodes(**{name: padded(array) for name, array in episodes.present().items()})


def _check_array(name: str, array: Any, field: Field) -> None:
    if array.dtype != field.dtype or array.shape != field.shape:
        raise Invalid(
            f"{name} must be {np.dtype(field.dtype)} {list(field.shape)}, but is {array.dtype}"
            f" {list(array.shape)}."
        )
    if field.dtype is np.float32 and not is_bounded(array):
        raise Invalid(f"{name} must be finite and within ±{MAX_MAGNITUDE:g}.")
