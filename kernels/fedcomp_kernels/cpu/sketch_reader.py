"""Turns a sketch back into values, or adds those to a sum without writing them out."""

import math
from typing import Any

import numpy as np
from numpy import float32, int8, int32, int64

from fedcomp_kernels.folding import ROWS
from fedcomp_kernels.jit import brief, readable, writable
from fedcomp_kernels.operands import Sketched
from fedcomp_kernels.reference import Floats

from .folding import add_unfolded, unfold
from .integers import add_multiples_at
from .updates import add_weighted
from .whitening import line_scales, restore_lines

# Nothing that is worked out from sums of one byte exceeds this multiple of their gain.
_LARGEST_UNFOLDED = ROWS * 2**7
_SAFE = 2.0**120


def expand(x: Sketched) -> Floats:
    """Return the flat values. Raises ValueError unless they are finite."""
    values = unfold(x.sums, x.size, x.seed, x.gain)
    add_multiples_at(values, *x.outliers)
    if not math.isfinite(restore_lines(values, x.rows, x.width, x.lines, x.offset)):
        raise ValueError("the values are not finite")
    if x.zeros is not None:
        values[x.zeros] = 0
    return values


def add_sketched(total: Floats, x: Sketched, weight: float) -> None:
    """As ``add_weighted`` of :func:`expand`, but for the last bits at the outliers."""
    at, levels = readable(x.outliers[0], int32), readable(x.outliers[1], int64)
    fits = len(at) == len(levels) and not (len(at) and at[-1] >= x.size)
    if not (fits and len(total) == x.size <= x.rows * x.width):
        raise ValueError(f"a sketch's parts do not fit {len(total)} values")
    scales, step = line_scales(x.lines, x.rows + x.width), float(x.outliers[2])
    if x.sums.dtype != int8 or not _is_surely_finite(float(x.gain), levels, step, scales):
        add_weighted(total, expand(x), weight)
        return
    kept = None if x.zeros is None else total[x.zeros]
    add_unfolded(total, weight, x, scales)
    _add_outliers(writable(total), float(weight), at, levels, step, scales, x.rows, x.width)
    if kept is not None:
        total[x.zeros] = kept


@brief
def _is_surely_finite(gain: float, levels: Any, step: float, scales: Any) -> bool:
    """A sum would hide a value that overflows, which :func:`expand` must refuse."""
    level, scale = 0.0, float32(1)
    for found in levels:
        level = max(level, abs(np.float64(found)))
    for found in scales:
        scale = max(scale, found)
    return bool((_LARGEST_UNFOLDED * gain + level * step) * scale * scale < _SAFE)


@brief
def _add_outliers(
    total: Any, weight: float, at: Any, levels: Any, step: float, scales: Any, rows: int, width: int
) -> None:
    for i in range(len(at)):
        row, column = divmod(at[i], width)
        total[at[i]] += weight * levels[i] * step * scales[row] * scales[rows + column]
