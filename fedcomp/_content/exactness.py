"""Finds the tensors that no rounding would leave fit for use."""

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, DType

from .movement import FIRST_FEW, barely_differs


def is_discrete(x: Array) -> bool:
    """Whether a float tensor holds two values, or whole numbers give or take averaging."""
    flat = tensors.widen(x).reshape(-1)
    parts = flat[:FIRST_FEW], flat
    return has_two_values(flat) or all(barely_differs(part, np.rint(part)) for part in parts)


def has_two_values(x: Array) -> bool:
    parts = x.reshape(-1)[:FIRST_FEW], x
    return all(((part == part.min()) | (part == part.max())).all() for part in parts)


def has_structure(x: Array) -> bool:
    """Whether its entries stand in a relation that rounding each by itself would break."""
    return _is_symmetric(x) or _is_distribution(x)


def _is_symmetric(x: Array) -> bool:
    """Whether its last two axes hold symmetric matrices, such as covariances or Hessians."""
    if x.ndim < 2 or not x.shape[-1] == x.shape[-2] > 1:
        return False
    matrices = x.reshape(-1, *x.shape[-2:])
    for part in matrices[:1, :8, :8], matrices:
        wide = tensors.widen(part)
        gap, mass = (np.abs(y).sum(dtype=float) for y in (wide - wide.swapaxes(1, 2), wide))
        if gap > _tolerance(x.dtype) * mass:
            return False
    return bool(mass)


def _is_distribution(x: Array) -> bool:
    """Whether it holds probabilities, which add up to 1 along an axis or as a whole."""
    if x.reshape(-1)[:FIRST_FEW].min() < 0 or x.min() < 0 or x.max() > 1:
        return False
    wide, tolerance = tensors.widen(x), _tolerance(x.dtype)
    totals = (wide.sum(axis, dtype=float) for axis in (None, *range(x.ndim)))
    # A row that has seen no data may be all zeros.
    return any(t.any() and ((abs(t - 1) <= tolerance) | (t == 0)).all() for t in totals)


def _tolerance(dtype: DType) -> float:
    """Return the relative error that computing such a relation may leave in this type."""
    return 2**-6 if dtype.itemsize == 2 else 2**-15
