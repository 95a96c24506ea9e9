"""The bytes that both services send, against Python's own `struct`."""

import struct

import numpy as np
import pytest

from tfrl.rpc.codec import InvalidMessage, decode_array, encode_array


@pytest.mark.parametrize(("dtype", "letter"), [(">f4", "f"), ("<i4", "i"), (bool, "?")])
def test_arrays_travel_row_major_and_little_endian(dtype, letter):
    array = np.array([[0, 3], [1, 0], [2, 5]], dtype).T
    data = struct.pack(f"<6{letter}", 0, 1, 2, 3, 0, 5)
    assert encode_array(array) == data
    np.testing.assert_array_equal(decode_array(data, (2, 3), "x", dtype), array, strict=True)


def test_every_byte_but_zero_is_a_well_formed_true():
    assert decode_array(b"\0\1\xff", [3], "x", bool).view(np.uint8).tolist() == [0, 1, 1]


def test_a_wrong_size_and_a_value_that_is_not_finite_are_refused():
    data = struct.pack("<2f", 1, np.inf)
    for shape in [(1,), (3,), (2**40, 2**40)]:
        with pytest.raises(InvalidMessage, match="x has 8 bytes"):
            decode_array(data, shape, "x")
    with pytest.raises(InvalidMessage, match="x must be finite"):
        decode_array(data, (2,), "x")
    assert decode_array(data, (2,), "x", must_be_finite=False).tolist() == [1, np.inf]
