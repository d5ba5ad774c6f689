"""Fits a lattice to a tensor. Where the one that clients hold will do, it stays."""

import math

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, DType
from fedcomp._content.movement import FIRST_FEW
from fedcomp._content.weights import Content
from fedcomp._wire.steps import finest_step, step_code

from . import float_bits
from .lattices import EXACT, WHOLE, Cells, Floating, Lattice

# Within this many bits of a type's own precision, exact values are about as short.
_SPARE_BITS = 2
# A lattice that is up to this many octaves finer than is needed stays.
_OCTAVES_TO_SPARE = 2


def exact_lattice(x: Array) -> Lattice:
    """Whole numbers that are floats are counted, since their bit patterns differ widely."""
    first = x.reshape(-1)[:FIRST_FEW]
    if not (tensors.is_float(x.dtype) and x.size and (first == np.rint(first)).all()):
        return EXACT
    is_same = tensors.identical(WHOLE.values(WHOLE.integers(x), x.dtype), x.reshape(-1))
    return WHOLE if is_same else EXACT


def fine_lattice(x: Array, bits: int, largest_step: float, old: Lattice | None = None) -> Lattice:
    """Return one whose error is under 2^-bits of each value, and under half of ``largest_step``.

    It is the exact one if the tensor's type is hardly more precise than that.
    """
    wide, peak, kept = tensors.widen(x), tensors.peak(x), bits - 1
    precision = float_bits.mantissa_bits(x.dtype) - _SPARE_BITS
    if kept > precision or not largest_step > peak * 2.0**-precision:
        return EXACT
    shift = float_bits.mantissa_bits(wide.dtype) - kept
    knee = math.frexp(min(largest_step, 2.0**100))[1] - 1 + kept
    patterns = float_bits.magnitudes(wide)
    least = int(patterns.min(where=patterns > 0, initial=float_bits.largest(wide.dtype)))
    at_knee = float_bits.pattern_of_power(knee, wide.dtype)
    if min(least, at_knee) < 1 << float_bits.mantissa_bits(wide.dtype):
        return EXACT  # Subnormal numbers have too few bits to lose any.
    floor = (min(least, at_knee) >> shift) - 1
    if isinstance(old, Floating) and (old.shift, old.knee is None) == (shift, False):
        is_knee_near = 0 <= knee - (old.knee or 0) <= _OCTAVES_TO_SPARE
        if is_knee_near and old.floor <= floor:
            return old
    return Floating(shift, floor, knee)


def cell_lattice(dtype: DType, content: Content, step: float, old: Lattice | None) -> Cells | None:
    """Return None if the tensor's type cannot tell the cells apart, or the smallest from zero."""
    scales, peak = content.scales, max(-content.low, content.high)
    least = 2.0 ** int(scales.rows.min() + scales.columns.min()) if scales else 1
    smallest = 2.0**-23 if dtype == np.float16 else 2.0**-120
    if step < 2**_SPARE_BITS * finest_step(peak) or step * least < smallest:
        return None
    wanted = step, scales, content.has_zeros
    if isinstance(old, Cells) and (old.step, old.scales, old.has_zeros) == wanted:
        return old
    return Cells(step_code(step), scales, has_zeros=content.has_zeros)
