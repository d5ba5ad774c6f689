"""The field for a tensor's range: its least and its greatest value, in float32 or float64."""

import math
import struct

from fedcomp._arrays.tensors import DType

from .fields import PayloadError, expect

_FLOATS, _DOUBLES = struct.Struct("<2f"), struct.Struct("<2d")


def write_bounds(low: float, high: float, dtype: DType) -> bytes:
    return (_DOUBLES if dtype.itemsize > 4 else _FLOATS).pack(low, high)


def read_bounds(field: object, dtype: DType) -> tuple[float, float] | None:
    if field is None:
        return None
    pair, data = _DOUBLES if dtype.itemsize > 4 else _FLOATS, expect(field, bytes, "the range")
    if len(data) != pair.size:
        raise PayloadError(f"the range should take {pair.size} bytes, not {len(data)}")
    low, high = pair.unpack(data)
    if not -math.inf < low <= high < math.inf:
        raise PayloadError(f"a range cannot run from {low} to {high}")
    return low, high
