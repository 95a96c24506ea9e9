"""The tensor codec of both gRPC services: NumPy arrays as the bytes of a message, and back.

An array travels in row-major order and little-endian, and a boolean takes one byte. The bytes say
nothing of shape or type: the critic's messages state those, and IMPALA's two ends agree on them.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tfrl.errors import InputError


class InvalidMessage(InputError):
    """A message breaks its service's protocol. A server answers it with INVALID_ARGUMENT."""


def encode_array(array: NDArray[Any]) -> bytes:
    """Returns the array's values, in its own type."""
    return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()


def decode_array(
    data: bytes,
    shape: Sequence[int],
    name: str,
    dtype: DTypeLike = np.float32,
    *,
    must_be_finite: bool = True,
) -> NDArray[Any]:
    """Returns the array that `data` holds, which may be a read-only view of it.

    The size is checked before anything is allocated, so a hostile `shape` costs no memory. `name`
    is the field that an `InvalidMessage` names.
    """
    is_boolean = np.dtype(dtype) == np.bool_
    encoded_type = np.dtype(np.uint8 if is_boolean else dtype).newbyteorder("<")
    size = math.prod(shape) * encoded_type.itemsize
    if len(data) != size:
        raise InvalidMessage(
            f"{name} has {len(data)} bytes, but its shape {list(shape)} takes {size}."
        )
    array = np.frombuffer(data, encoded_type).reshape(shape).astype(dtype, copy=False)
    if must_be_finite and not np.isfinite(array).all():
        raise InvalidMessage(f"{name} must be finite.")
    return array
