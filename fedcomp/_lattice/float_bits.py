"""The bits of a float's magnitude, as an integer: nearly its logarithm, and exactly reversible."""

import functools

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, DType

_MANTISSAS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}


def mantissa_bits(dtype: DType) -> int:
    return _MANTISSAS[tensors.dtype_name(dtype)]


def magnitudes(x: Array) -> Array:
    """Return them flat, for float32 or float64."""
    patterns = tensors.patterns(x)
    return patterns & np.iinfo(patterns.dtype).max


def pattern_of_power(exponent: int, dtype: DType) -> int:
    """Return that of a power of two, which is not above 0 if that is no normal number."""
    return exponent + np.finfo(dtype).maxexp - 1 << mantissa_bits(dtype)


@functools.cache
def largest(dtype: DType) -> int:
    return int(magnitudes(np.array(np.finfo(dtype).max))[0])


def from_magnitudes(patterns: Array, dtype: DType) -> Array:
    """Undo :func:`magnitudes`, stopping at zero and at the largest finite value."""
    return np.clip(patterns, 0, largest(dtype)).astype(tensors.pattern_type(dtype)).view(dtype)
