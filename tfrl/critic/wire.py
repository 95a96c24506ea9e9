"""Arrays and schemas as protocol buffers, and back."""

import base64
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tfrl.critic.types import MAX_FEATURES, Episodes, Feature, Invalid, Schema, Status
from tfrl.protos.critic.v1 import critic_pb2 as pb

_DTYPES = {pb.Tensor.FLOAT32: "<f4", pb.Tensor.INT32: "<i4", pb.Tensor.BOOL: "u1"}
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
        raise Invalid(f"{name} must be an array of numbers or booleans.") from None
    with np.errstate(over="ignore"):  # The server refuses what becomes infinite.
        sent = array.astype(_DTYPES[kind], copy=False)
    if kind == pb.Tensor.INT32 and sent is not array and (sent != array).any():
        raise Invalid(f"{name} must fit in int32.")
    return pb.Tensor(type=kind, shape=array.shape, data=sent.tobytes())


def unpack(tensor: pb.Tensor, name: str) -> NDArray[Any]:
    if tensor.type not in _DTYPES or len(tensor.shape) > _MAX_RANK:
        raise Invalid(f"{name} needs a known type and at most {_MAX_RANK} axes.")
    dtype, shape, data = np.dtype(_DTYPES[tensor.type]), list(tensor.shape), tensor.data
    # An empty tensor needs no data, so its other axes need a bound of their own.
    if math.prod(shape) * dtype.itemsize != len(data) or math.prod(filter(None, shape)) > _MAX_AXIS:
        raise Invalid(f"{name} has {len(data)} bytes, which do not fit the shape {shape}.")
    array = np.frombuffer(data, dtype).reshape(shape)
    return array != 0 if tensor.type == pb.Tensor.BOOL else array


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
        raise Invalid(f"The schema needs a name, sizes from 0 and `Feature`s: {error}") from None


def unpack_schema(message: pb.Schema) -> Schema:
    fields = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    for name in ("state_features", "candidate_features"):
        if len(fields[name]) > MAX_FEATURES:
            raise Invalid(f"A schema has at most {MAX_FEATURES} features of each kind.")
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
