"""Tests of a flat float32 or float64 tensor, which end at the first value that fails them."""

import math
from typing import Any

import numpy as np
from numpy import float64
from numpy.typing import NDArray

from fedcomp_kernels.jit import brief, compiled, readable


def all_near(x: NDArray[Any], reference: NDArray[Any], tolerance: float) -> bool:
    """Whether each value is within this share of its reference."""
    if len(x) != len(reference):
        raise ValueError(f"{len(x)} values cannot be compared with {len(reference)}")
    kind = np.result_type(x, reference).type
    return _all_near(readable(x, kind), readable(reference, kind), tolerance)


def all_whole(x: NDArray[Any], tolerance: float) -> bool:
    """Whether each value is within this share of a whole number."""
    return _all_whole(readable(x), tolerance)


def has_two_values(x: NDArray[Any]) -> bool:
    """Whether it has at most two. NaN equals nothing."""
    return _has_two_values(readable(x))


def common_total(x: NDArray[Any], length: int, stride: int, tolerance: float) -> float | None:
    """Return what all the lines along an axis add up to, if two or more do and none differs.

    A line has ``length`` values, which are ``stride`` apart. Lines of zeros are passed over.
    """
    total = _common_total(readable(x), length, stride, tolerance)
    return None if math.isnan(total) else total


@compiled
def _all_near(x: Any, reference: Any, tolerance: float) -> bool:
    for i in range(len(x)):  # noqa: SIM110 (Numba compiles no generator)
        if not abs(x[i] - reference[i]) <= tolerance * abs(reference[i]):
            return False
    return True


@brief
def _all_whole(x: Any, tolerance: float) -> bool:
    for value in x:  # noqa: SIM110
        if not abs(value - np.rint(value)) <= tolerance * abs(np.rint(value)):
            return False
    return True


@brief
def _has_two_values(x: Any) -> bool:
    other = 0
    for i in range(len(x)):
        other = other or (i if x[i] != x[0] else 0)
        if x[i] != x[0] and x[i] != x[other]:
            return False
    return True


@brief
def _common_total(x: Any, length: int, stride: int, tolerance: float) -> float:
    lines, first, first_slack = 0, 0.0, 0.0
    for line in range(len(x) // length):
        start, total, squares = line // stride * length * stride + line % stride, 0.0, 0.0
        for value in x[start : start + length * stride : stride]:
            total, squares = total + float64(value), squares + float64(value) ** 2
        if squares > 0:
            lines, slack = lines + 1, tolerance * max(math.sqrt(squares), abs(total))
            if lines == 1:
                first, first_slack = total, slack
            if abs(total - first) > slack + first_slack:
                return math.nan
    return math.nan if lines < 2 else first * (abs(first) > first_slack)
