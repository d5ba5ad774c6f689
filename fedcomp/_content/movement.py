"""Compares a tensor with an earlier one: has it stood still, been nudged, or been replaced?"""

import numpy as np

from fedcomp._arrays import backend, tensors
from fedcomp._arrays.sampling import sample
from fedcomp._arrays.tensors import Array, DType
from fedcomp._tuning import CONTENT

# Checks of a whole tensor try this many values first, which settles nearly all of them.
FIRST_FEW = 64
# The bits of each type that averaging equal copies leaves as they were.
_STEADY_BITS = {"float16": 9, "bfloat16": 6, "float32": 20, "float64": 48}


def barely_differs(x: Array, reference: Array) -> bool:
    """Whether averaging copies of ``reference`` could have given ``x``."""
    tolerance = max(averaging_error(x.dtype), averaging_error(reference.dtype))
    new, old = (tensors.widen(y).reshape(-1) for y in (x, reference))
    return backend.cpu().all_near(new, old, tolerance)


def averaging_error(dtype: DType) -> float:
    """Return the share of a value by which averaging its copies may change it."""
    return 2.0 ** -_STEADY_BITS[tensors.dtype_name(dtype)]


def is_nudge(change: float, variance: float) -> bool:
    """Compare the energy of a change with the variance of the values that it led to."""
    return change < CONTENT.nudge * variance


def was_nudged(x: Array, before: Array) -> bool:
    """As :func:`is_nudge`, on a sample. A tensor that is as it was counts as nudged."""
    new, old = sample(x), sample(before)
    change = float(np.mean((new - old) ** 2))
    return not change or is_nudge(change, float(new.var()))


def change_sums(x: Array, before: Array) -> tuple[float, float]:
    """Return the mean magnitude and the energy of the difference between two tensors."""
    new, old = (tensors.widen(y).reshape(-1) for y in (x, before))
    if new.dtype == old.dtype == tensors.FLOAT32:
        mass, energy = backend.cpu().change_sums(new, old)
    else:
        change = new - old
        mass, energy = float(np.abs(change).sum()), tensors.energy(change)
    return mass / x.size, energy / x.size
