"""What a client and the server exchange. protos/critic/v1/critic.proto describes each field.

What the server accepts. Everything here raises `Invalid`, and changes nothing.
"""

import base64
import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tfrl.protos.critic.v1 import critic_pb2 as pb
from tfrl.rpc.codec import InvalidMessage, decode_array, encode_array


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


MAX_MAGNITUDE = 1e6  # Squared errors of larger values would swamp or overflow the learner.
MAX_FEATURES = 256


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


def is_bounded(array: Any) -> bool:
    return bool((np.abs(array) <= MAX_MAGNITUDE).all())


_DTYPES = {pb.Tensor.FLOAT32: np.float32, pb.Tensor.INT32: np.int32, pb.Tensor.BOOL: np.bool_}
_TYPE_OF_KIND = {
    "f": pb.Tensor.FLOAT32,
    "i": pb.Tensor.INT32,
    "u": pb.Tensor.INT32,
    "b": pb.Tensor.BOOL,
}
_MAX_RANK = 4
_MAX_AXIS = 2**24


def pack(values: ArrayLike, name: str) -> pb.Tensor:
    try:
        array = np.asarray(values)
        kind = _TYPE_OF_KIND[array.dtype.kind]
    except (KeyError, ValueError):
        raise InvalidMessage(f"{name} must be an array of numbers or booleans.") from None
    with np.errstate(over="ignore"):  # The server refuses what becomes infinite.
        sent: NDArray[Any] = array.astype(_DTYPES[kind], copy=False)
    if kind == pb.Tensor.INT32 and sent is not array and (sent != array).any():
        raise InvalidMessage(f"{name} must fit in int32.")
    return pb.Tensor(type=kind, shape=array.shape, data=encode_array(sent))


def unpack(tensor: pb.Tensor, name: str) -> NDArray[Any]:
    if tensor.type not in _DTYPES or len(tensor.shape) > _MAX_RANK:
        raise InvalidMessage(f"{name} needs a known type and at most {_MAX_RANK} axes.")
    # An empty tensor needs no data, so its other axes need a bound of their own.
    if math.prod(size for size in tensor.shape if size) > _MAX_AXIS:
        raise InvalidMessage(f"{name} has the shape {list(tensor.shape)}, which is too large.")
    return decode_array(tensor.data, tensor.shape, name, _DTYPES[tensor.type], must_be_finite=False)


def pack_episodes(episodes: Episodes) -> pb.Episodes:
    return pb.Episodes(**{name: pack(array, name) for name, array in episodes.present().items()})


def unpack_episodes(message: pb.Episodes) -> Episodes:
    given = {field.name: unpack(tensor, field.name) for field, tensor in message.ListFields()}
    return Episodes(*(given.get(name) for name in Episodes._fields))


def pack_schema(schema: Schema) -> pb.Schema:
    fields = dict(vars(schema))
    try:
        for name in ("state_features", "candidate_features"):
            fields[name] = [pb.Feature(**feature._asdict()) for feature in fields[name]]
        return pb.Schema(**fields)
    except (TypeError, ValueError, AttributeError) as error:
        raise InvalidMessage(
            f"The schema needs a name, sizes from 0 and `Feature`s: {error}"
        ) from None


def unpack_schema(message: pb.Schema) -> Schema:
    fields = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    for name in ("state_features", "candidate_features"):
        if len(fields[name]) > MAX_FEATURES:
            raise InvalidMessage(f"A schema has at most {MAX_FEATURES} features of each kind.")
        fields[name] = tuple(Feature(f.name, f.privileged) for f in fields[name])
    return Schema(**fields)


def schema_as_text(schema: Schema) -> str:
    """Return the form in which a checkpoint's JSON metadata holds a schema."""
    return base64.b64encode(pack_schema(schema).SerializeToString()).decode()


def schema_from_text(text: str) -> Schema:
    return unpack_schema(pb.Schema.FromString(base64.b64decode(text)))


def pack_status(status: Status, critic_id: str) -> pb.Status:
    return pb.Status(**status._asdict(), critic_id=critic_id)


def unpack_status(message: pb.Status) -> Status:
    return Status(*(getattr(message, name) for name in Status._fields))
