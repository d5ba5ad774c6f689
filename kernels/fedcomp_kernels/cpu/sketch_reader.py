"""Turns a sketch back into values, or adds those to a sum without writing them out."""

import math
from typing import Any

import numpy as np
from numpy import float32, int8, int32, int64

from fedcomp_kernels.folding import ROWS
from fedcomp_kernels.jit import brief, readable
from fedcomp_kernels.operands import FAR_FROM_OVERFLOW, Sketched
from fedcomp_kernels.reference import Floats

from .folding import add_unfolded, unfold
from .integers import add_multiples_at
from .updates import add_weighted
from .whitening import line_scales, restore_lines

# Nothing that is worked out from sums of one byte exceeds this multiple of their gain.
_LARGEST_UNFOLDED = ROWS * 2**7


def expand(x: Sketched) -> Floats:
    """Return the flat values. Raises ValueError unless they are finite."""
    values = unfold(x.sums, x.size, x.seed, x.gain)
    add_multiples_at(values, *x.outliers)
    if not math.isfinite(restore_lines(values, x.rows, x.width, x.lines, x.offset)):
        raise ValueError("the values are not finite")
    if x.zeros is not None:
        values[x.zeros] = 0
    return values


def is_surely_finite(x: Sketched) -> bool:
    """Whether :func:`expand` would give values far from overflow. This takes next to no time."""
    return _checked(x)[0]


def add_sketched(total: Floats, x: Sketched, weight: float) -> None:
    """As ``add_weighted`` of :func:`expand`, but for the last bits at the outliers."""
    is_safe, scales, outliers = _checked(x)
    if not is_safe or len(total) != x.size:  # A sum could hide what those two refuse.
        add_weighted(total, expand(x), weight)
        return
    kept = None if x.zeros is None else total[x.zeros]
    add_unfolded(total, weight, x, scales)
    _add_outliers(total, float(weight), *outliers, scales, x.rows, x.width)
    if kept is not None:
        total[x.zeros] = kept


def _checked(x: Sketched) -> tuple[bool, Floats, tuple[Any, Any, float]]:
    """Return :func:`is_surely_finite`, the lines' scales, and the outliers as loops take them."""
    at, levels, step = readable(x.outliers[0], int32), readable(x.outliers[1], int64), x.outliers[2]
    fits = len(at) == len(levels) and not (len(at) and at[-1] >= x.size)
    scales = line_scales(x.lines, x.rows + x.width)
    is_usual = fits and x.size <= x.rows * x.width and x.sums.dtype == int8
    is_safe = is_usual and _bound(float(x.gain), levels, float(step), scales) < FAR_FROM_OVERFLOW
    return is_safe, scales, (at, levels, float(step))


@brief
def _bound(gain: float, levels: Any, step: float, scales: Any) -> float:
    level, scale = 0.0, float32(1)
    for found in levels:
        level = max(level, abs(np.float64(found)))
    for found in scales:
        scale = max(scale, found)
    return float((_LARGEST_UNFOLDED * gain + level * step) * scale * scale)


@brief
def _add_outliers(
    total: Any, weight: float, at: Any, levels: Any, step: float, scales: Any, rows: int, width: int
) -> None:
    for i in range(len(at)):
        row, column = divmod(at[i], width)
        total[at[i]] += weight * levels[i] * step * scales[row] * scales[rows + column]
