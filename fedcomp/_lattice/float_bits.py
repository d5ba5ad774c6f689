"""The bits of a float's magnitude, as an integer: nearly its logarithm, and exactly reversible."""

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


def largest(dtype: DType) -> int:
    return int(magnitudes(np.array(np.finfo(dtype).max))[0])


def from_magnitudes(patterns: Array, dtype: DType) -> Array:
    """Undo :func:`magnitudes`, stopping at zero and at the largest finite value."""
    return np.clip(patterns, 0, largest(dtype)).astype(tensors.pattern_type(dtype)).view(dtype)
