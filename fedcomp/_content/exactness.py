"""Finds the tensors that no rounding would leave fit for use."""

import math

import numpy as np

from fedcomp._arrays import backend, tensors
from fedcomp._arrays.tensors import Array, DType

from .movement import FIRST_FEW, averaging_error

# Symmetry is tried on this many lines first, which settles nearly every tensor.
_FIRST_LINES = 8


def is_discrete(x: Array) -> bool:
    """Whether a float tensor holds two values, or whole numbers give or take averaging."""
    flat, kernels = tensors.widen(x).reshape(-1), backend.cpu()
    return kernels.has_two_values(flat) or kernels.all_whole(flat, averaging_error(flat.dtype))


def has_two_values(x: Array) -> bool:
    return backend.cpu().has_two_values(tensors.widen(x).reshape(-1))


def has_structure(x: Array, *, began_at_zero: bool = False) -> bool:
    """Whether its entries stand in a relation that rounding each by itself would break.

    The gradients of a softmax add up to zero, so in a tensor that ``began_at_zero``, lines that do
    so show no constraint of the app's.
    """
    flat, tolerance = tensors.widen(x).reshape(-1), _tolerance(x.dtype)
    totals = (
        backend.cpu().common_total(flat, x.shape[axis], math.prod(x.shape[axis + 1 :]), tolerance)
        for axis in range(x.ndim * (x.ndim > 1))
    )
    has_totals = any(total is not None and (total or not began_at_zero) for total in totals)
    return has_totals or _is_symmetric(x) or _is_distribution(x)


def _is_symmetric(x: Array) -> bool:
    """Whether its last two axes hold symmetric or antisymmetric matrices, such as Hessians."""
    if x.ndim < 2 or not x.shape[-1] == x.shape[-2] > 1:
        return False
    matrices = x.reshape(-1, *x.shape[-2:])
    for part in matrices[:1, :_FIRST_LINES, :_FIRST_LINES], matrices:
        wide = tensors.widen(part)
        turned, mass = wide.swapaxes(1, 2), np.abs(wide).sum(dtype=float)
        gap = min(np.abs(y).sum(dtype=float) for y in (wide - turned, wide + turned))
        if gap > _tolerance(x.dtype) * mass:
            return False
    return bool(mass)


def _is_distribution(x: Array) -> bool:
    """Whether it holds probabilities that add up to 1 as a whole."""
    if np.count_nonzero(x.reshape(-1)[:FIRST_FEW] < 0) or x.min() < 0:
        return False
    return bool(abs(tensors.widen(x).sum(dtype=float) - 1) <= _tolerance(x.dtype))


def _tolerance(dtype: DType) -> float:
    """Return the relative error that computing such a relation may leave in this type."""
    return 2**-6 if dtype.itemsize == 2 else 2**-15
