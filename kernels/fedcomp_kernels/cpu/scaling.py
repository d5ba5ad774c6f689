"""Scales a tensor's rows and columns, fused with what comes before or after that.

A tensor is flat, and its rows are as long as ``columns``. The last may be short.
"""

from typing import Any

import numpy as np
from numpy import float32, int32

from fedcomp_kernels.jit import compiled, frozen
from fedcomp_kernels.operands import Difference
from fedcomp_kernels.reference import Floats, materialize

from .sums import largest_magnitude, wide_sums


def scale_lines(x: Any, rows: Floats, columns: Floats) -> tuple[Floats, float, float]:
    """Multiply an operand by each row's factor and then each column's, as it is read.

    Return the new array, its largest magnitude and the sum of its squares. No zero in it is -0.0.
    """
    if isinstance(x, Difference) and x.via is None and x.values is not None:
        terms = frozen(x.values, float32), frozen(x.base, x.base.dtype), float32(x.step)
    else:
        values = frozen(materialize(x), float32)
        terms = values, values, float32(0)
    if len(rows) * len(columns) < len(x) or len(terms[0]) != len(x):
        raise ValueError(f"{len(rows)} rows of {len(columns)} do not hold {len(x)} values")
    out = np.empty(len(x), float32)
    peak, energy = _scale_lines(*terms, frozen(rows, float32), frozen(columns, float32), out)
    return out, float(np.array(peak, int32).view(float32)), energy


def scale_in_place(x: Floats, rows: Floats, columns: Floats) -> float:
    """As :func:`scale_lines`, for an array that may be overwritten. Return its new peak."""
    if len(rows) * len(columns) < len(x):
        raise ValueError(f"{len(rows)} rows of {len(columns)} do not hold {len(x)} values")
    peak = _scale_in_place(x, frozen(rows, float32), frozen(columns, float32))
    return float(np.array(peak, int32).view(float32))


def add_weighted(total: Floats, x: Floats, weight: float) -> None:
    """Add a multiple of ``x`` in place."""
    if len(total) != len(x):
        raise ValueError(f"{len(x)} values cannot be added to {len(total)}")
    _add_weighted(total, frozen(x, float32), float32(weight))


@compiled
def _scale_lines(x: Any, base: Any, step: Any, rows: Any, columns: Any, out: Any) -> Any:
    peak, energy, width, patterns = int32(0), 0.0, len(columns), out.view(int32)
    for start in range(0, len(x), width):
        run, factor = slice(start, start + width), rows[start // width]
        values, sent, target = x[run], base[run], out[run]
        for i in range(len(values)):
            target[i] = (values[i] - float32(sent[i]) * step) * factor * columns[i] + float32(0)
        peak = largest_magnitude(patterns[run], peak)
        energy += wide_sums(target)[1]
    return peak, energy


@compiled
def _scale_in_place(x: Any, rows: Any, columns: Any) -> Any:
    peak, width, patterns = int32(0), len(columns), x.view(int32)
    for start in range(0, len(x), width):
        values, factor = x[start : start + width], rows[start // width]
        for i in range(len(values)):
            values[i] = values[i] * factor * columns[i] + float32(0)
        peak = largest_magnitude(patterns[start : start + width], peak)
    return peak


@compiled
def _add_weighted(total: Any, x: Any, weight: Any) -> None:
    for i in range(len(x)):
        total[i] += weight * x[i]
