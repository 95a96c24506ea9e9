"""What the server accepts: the limits on schemas and episodes, which bound its memory.

Each function raises `InvalidMessage`, and changes nothing. Shapes: B episodes, T steps, K candidate
actions per step.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfrl.critic.config import CriticConfig
from tfrl.critic.types import MAX_MAGNITUDE, Episodes, Field, Schema, is_bounded, layout
from tfrl.rpc.codec import InvalidMessage

_MAX_CANDIDATES = 2**20  # B × T × K, in one call.
_MAX_Q_VALUES = 2**26  # B × T × action_count, when the best of all actions are asked for.
_MAX_REPLAY_BYTES = 16 * 2**30
_SCHEMA_RANGES = {
    "state_width": (1, 2**14),
    "max_steps": (1, 2**11),
    "candidates": (1, 2**12),
    "action_count": (0, 2**20),
}
_MAX_NAME_LENGTH = 256
_MAX_WEIGHTS = 2**26  # Of the layers whose sizes a schema sets.
_MAX_UNITS_PER_UPDATE = 2**28  # Of one layer, over a batch's steps and candidates.
_MAX_PADDED_BYTES = 2**28  # Of one insert.
_OUTCOME = ("lengths", "taken", "rewards")  # The fields that make an episode whole.


def check_schema(schema: Schema, config: CriticConfig) -> None:
    """Refuses a schema that does not suit the settings, or that would take too much memory."""
    network = config.network
    if network.is_vocabulary_wide and not schema.action_count:
        raise InvalidMessage(
            "This critic has --dqn_network=vocabulary, which needs an action_count. Give a trainer"
            " the same flag."
        )
    if config.uses_true_q and not schema.rewards_known:
        raise InvalidMessage("This critic learns true Q-values, which need rewards_known.")
    for name, (low, high) in _SCHEMA_RANGES.items():
        size = getattr(schema, name)
        if not low <= size <= high:
            raise InvalidMessage(f"{name} must be from {low} to {high}, but is {size}.")
    names = [feature.name for feature in schema.state_features + schema.candidate_features]
    if any(len(name) > _MAX_NAME_LENGTH for name in (schema.reward, *names)):
        raise InvalidMessage(f"A schema's names have at most {_MAX_NAME_LENGTH} characters.")

    width = max(network.hidden_units)
    state_units = schema.state_width if network.is_vocabulary_wide else network.dqn_state_units
    if schema.state_width * state_units + schema.action_count * width > _MAX_WEIGHTS:
        raise InvalidMessage(
            f"The network would have over {_MAX_WEIGHTS:,} weights. Lower state_width, action_count"
            " or the server's --dqn_layers."
        )
    per_step = schema.candidates * (width + len(schema.candidate_features)) + schema.state_width
    if config.dqn_batch_size * schema.max_steps * per_step > _MAX_UNITS_PER_UPDATE:
        raise InvalidMessage(
            "An update would take too much memory. Lower max_steps, candidates or the server's"
            " --dqn_batch_size."
        )
    replay_bytes = _padded_bytes(schema, config.dqn_replay_buffer_size)
    if replay_bytes > _MAX_REPLAY_BYTES:
        raise InvalidMessage(
            f"Replay would take {replay_bytes / 2**30:.0f} GiB, and the limit is"
            f" {_MAX_REPLAY_BYTES // 2**30}. Lower the server's --dqn_replay_buffer_size."
        )


def validate_episodes(episodes: Episodes, schema: Schema) -> Episodes:
    """Checks every type, shape and range, and returns the episodes with their defaults added."""
    given = episodes.present()
    if episodes.actions is None or episodes.actions.ndim != 3 or not episodes.actions.size:
        raise InvalidMessage("actions must have the shape [B, T, K], with no empty axis.")
    batch, steps, k = episodes.actions.shape
    if episodes.actions.size > _MAX_CANDIDATES or steps > schema.max_steps:
        raise InvalidMessage(
            f"A call has at most {schema.max_steps} steps and {_MAX_CANDIDATES} candidates"
            f" in all, but actions has the shape {episodes.actions.shape}."
        )
    if 0 < len(given.keys() & _OUTCOME) < len(_OUTCOME):
        raise InvalidMessage("Give all of lengths, taken and rewards, or none.")
    if "candidate_rewards" in given and not schema.rewards_known:
        raise InvalidMessage("candidate_rewards is given, but the schema lacks rewards_known.")

    for name, field in layout(schema, batch, steps, k).items():
        if name in given:
            _check_array(name, given[name], field)
        elif name == "log_probabilities":
            given[name] = np.full(field.shape, -math.log(k), field.dtype)
        elif name == "ends" or not math.prod(field.shape):
            given[name] = np.zeros(field.shape, field.dtype)
        elif name not in (*_OUTCOME, "candidate_rewards"):
            raise InvalidMessage(f"{name} is missing.")
    ranges = {
        "actions": (0, (schema.action_count or 2**31) - 1),
        "lengths": (1, steps),
        "taken": (0, k - 1),
        "log_probabilities": (-MAX_MAGNITUDE, 1e-3),
    }
    for name, (low, high) in ranges.items():
        if name in given and not low <= given[name].min() <= given[name].max() <= high:
            raise InvalidMessage(f"{name} must be from {low} to {high}.")
    return Episodes(**given)


def check_top_k(count: int, episodes: Episodes, schema: Schema, config: CriticConfig) -> None:
    """Refuses a query for each state's `count` best actions that the critic cannot answer."""
    if not config.network.is_vocabulary_wide:
        raise InvalidMessage("The best of all actions need a critic with --dqn_network=vocabulary.")
    states = math.prod(episodes.states.shape[:2])
    max_count = min(schema.action_count, _MAX_CANDIDATES // states)
    if count > max_count:
        raise InvalidMessage(f"top_k is at most {max_count}.")
    max_states = _MAX_Q_VALUES // schema.action_count
    if states > max_states:
        raise InvalidMessage(f"With top_k, a call has at most {max_states} states.")


def validate_for_replay(episodes: Episodes, schema: Schema) -> Episodes:
    """Checks that the episodes are whole, and returns them padded to the schema's `max_steps`."""
    episodes = validate_episodes(episodes, schema)
    batch, steps, k = episodes.actions.shape
    if episodes.lengths is None:
        raise InvalidMessage("Replay takes whole episodes: give lengths, taken and rewards.")
    if schema.rewards_known and episodes.candidate_rewards is None:
        raise InvalidMessage("The schema has rewards_known, but candidate_rewards is missing.")
    if k != schema.candidates:
        raise InvalidMessage(f"The schema has {schema.candidates} candidates per step, not {k}.")
    has_too_many = batch * schema.max_steps * k > _MAX_CANDIDATES
    if has_too_many or _padded_bytes(schema, batch) > _MAX_PADDED_BYTES:
        raise InvalidMessage(f"{batch} episodes are too many for one call. Send them in several.")

    def pad(array: NDArray[Any]) -> NDArray[Any]:
        widths = [(0, schema.max_steps - steps if axis == 1 else 0) for axis in range(array.ndim)]
        return np.pad(array, widths) if steps < schema.max_steps else array

    return Episodes(**{name: pad(array) for name, array in episodes.present().items()})


def _check_array(name: str, array: NDArray[Any], field: Field) -> None:
    if array.dtype != field.dtype or array.shape != field.shape:
        raise InvalidMessage(
            f"{name} must be {np.dtype(field.dtype)} {list(field.shape)}, but is {array.dtype}"
            f" {list(array.shape)}."
        )
    if field.dtype is np.float32 and not is_bounded(array):
        raise InvalidMessage(f"{name} must be finite and within ±{MAX_MAGNITUDE:g}.")


def _padded_bytes(schema: Schema, episodes: int) -> int:
    """Returns the memory that this many episodes take in replay."""
    fields = layout(schema, episodes, schema.max_steps, schema.candidates).values()
    return sum(np.dtype(field.dtype).itemsize * math.prod(field.shape) for field in fields)
