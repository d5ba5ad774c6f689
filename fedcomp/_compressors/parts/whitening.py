"""Scales rows and columns for a coder that adds the same noise to every entry.

For a given rate, the total noise is least if each line is divided by the root of its size. A line's
scale is 2 to the power of half its code. A *still* line is all zeros, and gets no noise.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fedcomp._arrays import backend, lines
from fedcomp._arrays.profile import LineSums
from fedcomp._arrays.tensors import Array, Shape
from fedcomp._wire.fields import PayloadError, expect_list
from fedcomp._wire.integers import read_positions, read_sparse, write_sparse

from . import normal_rounding

_LARGEST_CODE = 60
_CODES = np.arange(-_LARGEST_CODE, _LARGEST_CODE + 1)
_SCALES = np.ldexp(np.where(_CODES & 1, math.sqrt(2), 1).astype(np.float32), _CODES >> 1)
# In octaves from the median line: which lines are always scaled, and how far from it they end.
_FAR, _NEAR = 3.5, 1.5
_BITS_OF_A_CODE = 2
# All lines are scaled if their noise would otherwise average this multiple of the tensor's.
_DROWNED = 6


class Whitening(NamedTuple):
    """How one tensor is scaled.

    Attributes
    ----------
    factors
        Those of the rows and of the columns, which whiten it.
    gain
        The mean square of what :func:`restore` does to the entries.
    moving
        The share of the entries that are in no still line.
    """

    field: list[Any] | None
    factors: tuple[Array, Array]
    gain: float
    moving: float


class _Axis(NamedTuple):
    codes: Array
    gain: float
    moving: float


def choose(shape: Shape, sums: tuple[LineSums, LineSums], noise: float) -> Whitening:
    rows, columns = (_choose_axis(axis.energy, math.prod(shape), noise) for axis in sums)
    codes, moving = np.concatenate([rows.codes, columns.codes]), rows.moving * columns.moving
    (where,), field = codes.nonzero(), None
    if len(where) or moving < 1:
        (still,) = (
            np.concatenate([x.mass == 0 for x in sums]).nonzero() if moving < 1 else [where[:0]]
        )
        field = [
            write_sparse(where, codes[where], len(codes)),
            write_sparse(still, None, len(codes)),
        ]
    factors = lines.factors(_SCALES.take(_LARGEST_CODE - codes), shape)
    return Whitening(field, factors, rows.gain * columns.gain, moving)


def restore(x: Array, field: object, shape: Shape, offset: float) -> float:
    """Undo the whitening of a flat float32 array in place, and add an offset. Return the peak."""
    scales = np.ones(count := lines.count(shape), np.float32)
    if field is not None:
        coded, still = expect_list(field, 2, "the scales")
        where, codes = read_sparse(coded, count)
        places = (codes + _LARGEST_CODE).astype(np.uint64)  # A negative one becomes huge.
        if np.count_nonzero(places > 2 * _LARGEST_CODE):
            raise PayloadError(f"a scale's code is beyond {_LARGEST_CODE}")
        scales[where] = _SCALES[places]
        if still != b"":
            scales[read_positions(still, count)] = 0
    return backend.cpu().scale_in_place(x, *lines.factors(scales, shape), offset)


def _choose_axis(energies: Array, size: int, noise: float) -> _Axis:
    """Scale all of an axis's lines if that saves more than the codes take, and else only a few."""
    moving = energies[energies > 0]
    if not (count := len(moving)):
        return _Axis(np.zeros(len(energies), np.int32), 1, 1)
    moving.partition(count // 2)
    codes, sums = backend.cpu().line_codes(energies, moving[count // 2], _FAR, _NEAR)
    # Over the lines that move: squared scales, energies, and their quotients both ways.
    few, every = (
        normal_rounding.bits_for(noise * count * energy / scales / whitened)
        for scales, energy, whitened, _ in sums
    )
    *_, whitened, inverses = sums[0]
    pays = size * (few - every) > _BITS_OF_A_CODE * count
    chosen = int(pays or whitened * inverses > _DROWNED * count**2)
    return _Axis(codes[chosen], sums[chosen][0] / len(energies), count / len(energies))
