"""Codes values so that each one's error is small beside both its change and itself.

The change in each value's bit pattern is rounded stochastically to a few leading bits, as a float
would keep it, but never to a step that would keep too few bits of the value. Signs, zeros and ones
travel as marks.
"""

import math
from typing import Any

import numpy as np

from fedcomp._arrays.tensors import Array
from fedcomp._sync import float_bits
from fedcomp._wire.fields import PayloadError, expect_int
from fedcomp._wire.integers import add_into, write_dense
from fedcomp_kernels import noise

_FLIPPED, _BORN, _ZERO, _ONE = -1, 1, 2, 3
# With no bits after the leading one, the noise is about this share of the change's energy.
_NOISE = 0.1


def bits_for(noise_limit: float) -> int:
    """Return how many bits of a change to keep after its leading one, for this share of noise."""
    return max(math.ceil(math.log(_NOISE / noise_limit, 4)), 0) if noise_limit < _NOISE else 0


def write_relative(x: Array, sent: Array, bits: int, value_bits: int, seed: int) -> list[Any]:
    """Keep ``bits`` of each change and ``value_bits`` of each value, after their leading ones.

    Both arrays are flat, finite, and either float32 or float64.
    """
    marks = np.zeros(len(x), np.int8)
    marks[(sent == 0) & (x > 0)] = _BORN
    marks[(x < 0) != (sent < 0)] = _FLIPPED
    marks[(x == 0) & (sent != 0)] = _ZERO
    marks[(x == 1) & (sent != 1)] = _ONE
    new, is_born = float_bits.magnitudes(x).astype(np.int64), (sent == 0) & (abs(marks) == 1)
    anchor = int(np.median(new[is_born])) if is_born.any() else 0
    old = np.where(is_born, anchor, float_bits.magnitudes(sent).astype(np.int64))
    change = np.where(marks < _ZERO, new - old, 0)
    size, way = np.abs(change), np.sign(change)
    coarsest = float_bits.mantissa_bits(x.dtype) - max(value_bits, bits)
    shifts = np.clip(np.frexp(size)[1] - 1 - bits, 0, coarsest)
    finest = int(shifts.min(where=size > 0, initial=coarsest))
    shifts = np.maximum(shifts, finest).astype(np.int64)
    units = size >> shifts
    is_up = noise.uniform(seed, len(x)) < np.ldexp(size - (units << shifts), -shifts)
    # Where one neighbour would be zero, or would leave (-1, 1), the other is taken.
    result = old + way * ((units + is_up) << shifts)
    bound = np.array(1 if np.abs(x).max() <= 1 else np.finfo(x.dtype).max, x.dtype)
    is_up ^= (
        (result != new) & (size > 0) & ((result <= 0) | (result >= float_bits.magnitudes(bound)))
    )
    codes = way * (((shifts - finest) << bits) + units + is_up)
    marked = [anchor, write_dense(marks.astype(np.int32))] if marks.any() else []
    return [bits, finest, coarsest, *marked, write_dense(codes)]


def read_relative(fields: list[Any], sent: Array) -> Array:
    if len(fields) not in (4, 6):
        raise PayloadError(f"relative values should have 4 or 6 items, not {len(fields)}")
    bits = expect_int(fields[0], 0, float_bits.mantissa_bits(sent.dtype), "the bits")
    coarsest = expect_int(fields[2], 0, float_bits.mantissa_bits(sent.dtype), "the coarsest shift")
    finest = expect_int(fields[1], 0, coarsest, "the finest shift")
    marks, old = np.zeros(len(sent), np.int32), float_bits.magnitudes(sent).astype(np.int64)
    if len(fields) == 6:
        add_into(marks, fields[4])
        anchor = expect_int(fields[3], 0, float_bits.largest(sent.dtype), "the anchor")
        old[(sent == 0) & (abs(marks) == 1)] = anchor
    codes = add_into(np.zeros(len(sent), np.int64), fields[-1])
    size = np.abs(codes)
    octaves = np.clip((size >> bits) - 1, 0, coarsest - finest)
    change = np.sign(codes) * ((size - (octaves << bits)) << (octaves + finest))
    values = float_bits.from_magnitudes(old + change, sent.dtype)
    np.negative(values, out=values, where=(sent < 0) != (marks == _FLIPPED))
    values[marks == _ZERO], values[marks == _ONE] = 0, 1
    return values
