"""What the critic's client and server exchange, and its conversion to and from protocol buffers.

protos/critic/v1/critic.proto describes each field. Shapes: B episodes, T steps, K candidate actions
per step.
"""

import base64
import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tfrl.protos.critic.v1 import critic_pb2 as pb
from tfrl.rpc.codec import InvalidMessage, decode_array, encode_array

MAX_MAGNITUDE = 1e6  # Squared errors of larger values would swamp or overflow the learner.
_MAX_FEATURES = 256
_MAX_RANK = 4
_MAX_VALUES = 2**24  # Of one tensor.
_DTYPES = {pb.Tensor.FLOAT32: np.float32, pb.Tensor.INT32: np.int32, pb.Tensor.BOOL: np.bool_}
# By NumPy's letter for a kind of number. Unsigned integers are sent as signed ones.
_TENSOR_TYPES = {np.dtype(dtype).kind: code for code, dtype in _DTYPES.items()}
_TENSOR_TYPES["u"] = pb.Tensor.INT32


class Feature(NamedTuple):
    """One input of the critic. A privileged one is known only in training, like a reference."""

    name: str
    privileged: bool = False


@dataclasses.dataclass(frozen=True)
class Schema:
    """What the episodes of one critic look like. The first client to connect fixes it.

    Attributes:
        reward: A name for the reward, so that a client that means another one is refused.
        state_width: The length of a state vector.
        max_steps: The length of the longest episode.
        candidates: The number of candidate actions at each step of an episode that is added.
        action_count: The number of action ids, each of which gets weights of its own. With 0, the
            critic ignores the ids, and knows a candidate only by its features.
        state_features: The columns of `Episodes.state_features`.
        candidate_features: The columns of `Episodes.candidate_features`.
        rewards_known: Whether episodes that are added give every candidate's reward.
    """

    reward: str
    state_width: int
    max_steps: int
    candidates: int
    action_count: int = 0
    state_features: tuple[Feature, ...] = ()
    candidate_features: tuple[Feature, ...] = ()
    rewards_known: bool = False


class Episodes(NamedTuple):
    """A batch of episodes, as NumPy arrays, or as tensors inside a graph.

    A query needs `states`, `actions`, and the features that the schema lists. A whole episode, from
    which the critic can learn, also has `lengths`, `taken` and `rewards`.
    """

    states: Any  # [B, T, state_width]
    actions: Any  # [B, T, K] the candidates' ids.
    state_features: Any = None  # [B, T, features]
    candidate_features: Any = None  # [B, T, K, features]
    log_probabilities: Any = None  # [B, T, K] the actor's; uniform by default.
    ends: Any = None  # [B, T, K] whether a candidate ends the episode; false by default.
    candidate_rewards: Any = None  # [B, T, K] the reward that each candidate would get.
    lengths: Any = None  # [B]
    taken: Any = None  # [B, T] the chosen candidate's index, from 0 to K − 1.
    rewards: Any = None  # [B, T] the chosen candidate's.

    def present(self) -> dict[str, Any]:
        """Returns the fields that are not None, by name."""
        return {name: value for name, value in self._asdict().items() if value is not None}


class Estimates(NamedTuple):
    """The critic's answer to a query."""

    q: NDArray[np.float32]  # [B, T, K]
    returns: NDArray[np.float32] | None  # [B, T] the Q(λ) returns G, for whole episodes.


class BestActions(NamedTuple):
    """The actions with the highest Q-values in each state, best first."""

    actions: NDArray[np.int32]  # [B, T, top_k]
    q: NDArray[np.float32]  # [B, T, top_k]


class Status(NamedTuple):
    """How far a critic has come."""

    updates: int = 0
    episodes: int = 0  # All that were ever added.
    replay_size: int = 0
    lag: int = 0  # The updates that the learner owes.
    loss: float = 0.0  # Of the last update.


class Field(NamedTuple):
    """The type and shape of one array."""

    dtype: type
    shape: tuple[Any, ...]  # Sizes, with None for one that may vary.


def layout(schema: Schema, batch: int | None, steps: int | None, k: int | None) -> dict[str, Field]:
    """Returns the type and shape of each field of `Episodes`, given B, T and K."""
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


def is_bounded(array: ArrayLike) -> bool:
    """Tells whether every value is finite, and small enough for the server to accept."""
    return bool((np.abs(array) <= MAX_MAGNITUDE).all())


def pack(values: ArrayLike, name: str) -> pb.Tensor:
    """Returns an array as a message of float32, int32 or booleans. An error calls it `name`."""
    try:
        array = np.asarray(values)
        kind = _TENSOR_TYPES[array.dtype.kind]
    except (KeyError, ValueError):
        raise InvalidMessage(f"{name} must be an array of numbers or booleans.") from None
    with np.errstate(over="ignore"):  # The server refuses what becomes infinite.
        sent: NDArray[Any] = array.astype(_DTYPES[kind], copy=False)
    if kind == pb.Tensor.INT32 and sent is not array and (sent != array).any():
        raise InvalidMessage(f"{name} must fit in int32.")
    return pb.Tensor(type=kind, shape=array.shape, data=encode_array(sent))


def unpack(tensor: pb.Tensor, name: str) -> NDArray[Any]:
    """Returns the array in a message, and refuses a malformed one. An error calls it `name`."""
    if tensor.type not in _DTYPES or len(tensor.shape) > _MAX_RANK:
        raise InvalidMessage(f"{name} needs a known type and at most {_MAX_RANK} axes.")
    # An empty tensor needs no data, so its other axes need a bound of their own.
    if math.prod(size for size in tensor.shape if size) > _MAX_VALUES:
        raise InvalidMessage(f"{name} has the shape {list(tensor.shape)}, which is too large.")
    return decode_array(tensor.data, tensor.shape, name, _DTYPES[tensor.type], must_be_finite=False)


def pack_episodes(episodes: Episodes) -> pb.Episodes:
    """Returns the message for the fields that are present."""
    return pb.Episodes(**{name: pack(array, name) for name, array in episodes.present().items()})


def unpack_episodes(message: pb.Episodes) -> Episodes:
    """Returns a message's arrays. The server checks them against its schema afterwards."""
    given = {field.name: unpack(tensor, field.name) for field, tensor in message.ListFields()}
    return Episodes(*(given.get(name) for name in Episodes._fields))


def pack_schema(schema: Schema) -> pb.Schema:
    """Returns a schema's message, and refuses fields of the wrong type."""
    fields = dict(vars(schema))
    try:
        for name in ("state_features", "candidate_features"):
            fields[name] = [pb.Feature(**feature._asdict()) for feature in fields[name]]
        return pb.Schema(**fields)
    except (TypeError, ValueError, AttributeError) as error:
        needs = "The schema needs a name, sizes from 0 and `Feature`s"
        raise InvalidMessage(f"{needs}: {error}") from None


def unpack_schema(message: pb.Schema) -> Schema:
    """Returns the schema in a message, and refuses one with too many features."""
    fields = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    for name in ("state_features", "candidate_features"):
        if len(fields[name]) > _MAX_FEATURES:
            raise InvalidMessage(f"A schema has at most {_MAX_FEATURES} features of each kind.")
        fields[name] = tuple(Feature(f.name, f.privileged) for f in fields[name])
    return Schema(**fields)


def schema_as_text(schema: Schema) -> str:
    """Returns the form in which a checkpoint's JSON metadata holds a schema."""
    return base64.b64encode(pack_schema(schema).SerializeToString()).decode()


def schema_from_text(text: str) -> Schema:
    """Returns the schema that `schema_as_text` encoded."""
    return unpack_schema(pb.Schema.FromString(base64.b64decode(text)))


def unpack_status(message: pb.Status) -> Status:
    """Returns a status message's counts, without the critic's id."""
    return Status(*(getattr(message, name) for name in Status._fields))
