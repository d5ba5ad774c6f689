"""Finds relations between a tensor's entries that rounding each one by itself would break."""

import math
from collections.abc import Sequence

import numpy as np

from fedcomp._arrays import backend, batches, lines, tensors
from fedcomp._arrays.tensors import Array, DType, Model, Shape, Tensor

# A relation counts if chance would give it once in 2 to the power of this.
_SURPRISE = 40
# A matrix has a positive part if at least this share of its rows, or of its columns, is positive.
_LEAST_SHARE = 1 / 32
# A vector has one if this many aligned groups of 8 values in a row are positive.
_RUN_OF_GROUPS = 7
_FIRST_FEW = 16


def is_symmetric(x: Array) -> bool:
    """Whether its last two axes hold symmetric matrices, such as covariances or Hessians."""
    if not _is_square(x.shape):
        return False
    matrices = x.reshape(-1, *x.shape[-2:])
    for part in matrices[:1, :8, :8], matrices:
        wide = tensors.widen(part)
        gap, mass = (np.abs(y).sum(dtype=float) for y in (wide - wide.swapaxes(1, 2), wide))
        if gap > _tolerance(x.dtype) * mass:
            return False
    return True


def symmetric_names(model: Model) -> set[str]:
    """Find the symmetric float tensors. Two entries rule most out, so those stay on a GPU."""
    pairs = {
        name: x.reshape(-1)[1 : x.shape[-1] + 1 : x.shape[-1] - 1] * 1
        for name, x in model.items()
        if tensors.is_float(tensors.dtype_of(x)) and _is_square(tuple(x.shape))
    }
    likely = (n for n, p in batches.fetch(pairs).items() if math.isclose(*p.tolist(), rel_tol=0.02))
    found = {name: tensors.to_host(model[name]) for name in likely}
    return {name for name, x in found.items() if tensors.can_round(x) and is_symmetric(x)}


def is_distribution(x: Array) -> bool:
    """Whether it holds probabilities, which add up to 1 along an axis or as a whole."""
    if x.reshape(-1)[:_FIRST_FEW].min() < 0 or x.min() < 0 or x.max() > 1:
        return False
    wide, tolerance = tensors.widen(x), _tolerance(x.dtype)
    totals = (wide.sum(axis, dtype=float) for axis in (None, *range(x.ndim)))
    # A row that has seen no data may be all zeros.
    return any(t.any() and ((abs(t - 1) <= tolerance) | (t == 0)).all() for t in totals)


def has_positive_part(x: Array, positives: Sequence[Array]) -> bool:
    """Whether a stretch, or some rows or columns, are positive, as variances among means are.

    ``positives`` has the count of positive entries in each row and each column.
    """
    if lines.is_vector(x.shape):
        return bool(names_with_positive_part({"": x}))
    lengths = lines.matrix_shape(x.shape)
    counts = [np.count_nonzero(c == n) for c, n in zip(positives[::-1], lengths, strict=True)]
    return _is_beyond_chance(np.array(counts), x.shape)


def names_with_positive_part(model: Model) -> set[str]:
    """Ask :func:`has_positive_part` of each tensor. Only two counts of each leave a GPU."""
    names = set(model)
    for depth in _FIRST_FEW, None:  # The start of each line rules most matrices out.
        counts = batches.fetch({name: _positive_counts(model[name], depth) for name in names})
        names = {
            name for name in names if _is_beyond_chance(counts[name], tuple(model[name].shape))
        }
    return names


def _positive_counts(x: Tensor, depth: int | None) -> Tensor:
    """Count a matrix's positive columns and rows, or the starts of a vector's positive runs."""
    xp = tensors.namespace(x)
    if not lines.is_vector(tuple(x.shape)):
        matrix = x.reshape(lines.matrix_shape(tuple(x.shape)))
        if depth and tensors.on_host(x) and x.dtype == tensors.FLOAT32:
            return np.array(backend.cpu().positive_lines(matrix, depth))
        return xp.stack([(matrix[:depth] > 0).all(0).sum(), (matrix[:, :depth] > 0).all(1).sum()])
    groups = x.reshape(-1) > 0
    for _ in range(3):  # Pairs, fours, eights.
        groups = groups[:-1:2] & groups[1::2]
    for _ in range(_RUN_OF_GROUPS - 1):
        groups = groups[:-1] & groups[1:]
    return xp.stack([groups.sum()])


def _is_beyond_chance(counts: Array, shape: Shape) -> bool:
    if lines.is_vector(shape):
        return bool(counts.any())
    for count, length in zip(counts.tolist(), lines.matrix_shape(shape), strict=True):
        share = count * length / math.prod(shape)
        if share >= _LEAST_SHARE and count * (length - math.log2(math.e / share)) >= _SURPRISE:
            return True
    return False


def _is_square(shape: Shape) -> bool:
    return len(shape) >= 2 and shape[-1] == shape[-2] > 1 and all(shape)


def _tolerance(dtype: DType) -> float:
    return 2**-6 if dtype.itemsize == 2 else 2**-15
