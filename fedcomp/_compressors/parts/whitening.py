"""Scales rows and columns for a coder that adds the same noise to every entry.

For a given rate, the total noise is least if each line is divided by the root of its size. A line's
scale is 2 to the power of half its code. A *still* line is all zeros, and gets no noise.
"""

import functools
import math
from typing import Any

import numpy as np

from fedcomp._arrays import backend, lines
from fedcomp._arrays.tensors import Array, Shape
from fedcomp._wire.fields import expect_list
from fedcomp._wire.integers import read_positions, read_sparse, write_sparse
from fedcomp_kernels.operands import LineCodes, WhiteningRule

from .normal_rounding import bits_for

_NOTHING_LISTED = np.zeros(0, np.int32), np.zeros(0, np.int64), np.zeros(0, np.int32)


def choose(shape: Shape, energies: Array, noise: float) -> LineCodes:
    """``energies`` has the sum of the squares in each line."""
    rows, size = lines.matrix_shape(shape)[0], math.prod(shape)
    return backend.cpu().line_codes(energies, rows, size, noise, _rule())


def write(found: LineCodes) -> list[Any] | None:
    if not (len(found.where) or len(found.still)):
        return None
    count = len(found.factors)
    return [write_sparse(found.where, found.codes, count), write_sparse(found.still, None, count)]


def read(field: object, shape: Shape) -> tuple[Array, ...]:
    """Return the lines with codes, those codes, and the lines that are still."""
    if field is None:
        return _NOTHING_LISTED
    (coded, still), count = expect_list(field, 2, "the scales"), lines.count(shape)
    return *read_sparse(coded, count), read_positions(still, count)


@functools.cache
def _rule() -> WhiteningRule:
    first, spacing = -8, 1 / 16
    bits = [bits_for(math.exp(first + i * spacing)) for i in range(256)]
    rates = np.array([first, spacing, *bits])
    return WhiteningRule(far=3.5, near=1.5, bits_of_a_code=2.0, drowned=6.0, rates=rates)
