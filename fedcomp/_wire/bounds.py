"""The field for a tensor's range: its least and its greatest value, in float32 or float64."""

import math

import numpy as np

from fedcomp._arrays.tensors import DType, TensorSpec

from .fields import PayloadError, read_array, write_array


def write_bounds(low: float, high: float, dtype: DType) -> bytes:
    return write_array(np.array([low, high], TensorSpec(dtype, ()).widened().dtype))


def read_bounds(field: object, dtype: DType) -> tuple[float, float] | None:
    if field is None:
        return None
    low, high = read_array(field, TensorSpec(dtype, ()).widened().dtype, 2, "the range").tolist()
    if not -math.inf < low <= high < math.inf:
        raise PayloadError(f"a range cannot run from {low} to {high}")
    return low, high
