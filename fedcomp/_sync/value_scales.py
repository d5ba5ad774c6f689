"""Measures how the sizes of a tensor's values differ, by row, by column and one by one."""

import math

import numpy as np

from fedcomp._arrays import backend, lines
from fedcomp._arrays.lines import LineScales
from fedcomp._arrays.tensors import Array, Shape

# A line is out of scale at this factor from the median line, or at its square if it is short.
_OUT_OF_SCALE, _SHORT_LINE = 8, 8
# A line is far from zero if its magnitude is this many times its spread.
_FAR_FROM_ZERO = 4
# Under this share of lines, each up to this far from zero, do not make a whole matrix mixed.
_FEW_LINES, _LARGEST_OFFSET = 1 / 32, 2**10
# The share of its entries that a smooth distribution may have below these fractions of its mean.
_SMALL_SHARES = {2**-4: 0.25, 2**-8: 0.03, 2**-12: 0.004}


def line_sums(x: Array) -> list[Array]:
    """Return six sums for each row, and unless it is a vector for each column.

    They are the count of non-zeros, but at least 1; the sums of magnitudes, values and squares; and
    the true counts of positive values and of non-zeros.
    """
    rows, columns = backend.cpu().line_sums(x.reshape(-1), lines.matrix_shape(x.shape)[1])
    found = [rows] if lines.is_vector(x.shape) else [rows, columns]
    return [np.vstack([np.maximum(sums[0], 1), sums[1:], sums[0]]) for sums in found]


def offsets(counts: Array, _: Array, totals: Array, squares: Array, *others: Array) -> Array:
    """Return each line's magnitude over its spread, or 1 if it is not far from zero."""
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.sqrt(squares / np.maximum(squares - totals**2 / counts, 2.0**-100 * squares))
        # A few random values lie close together by chance.
        by_chance = (1000 * len(counts)) ** (1 / (counts - 1))
    return np.where(ratios > _FAR_FROM_ZERO * by_chance, ratios, 1)


def without_few_offsets(x: Array, sums: list[Array]) -> Array | None:
    """Centre the lines that are far from zero, if they are a small part of a matrix.

    Trained embeddings have a few such columns. A step that resolves their spread serves them.
    """
    ratios = [offsets(*axis) for axis in sums]
    axes = [axis for axis, found in enumerate(ratios) if found.max() > 1]
    if lines.is_vector(x.shape) or len(axes) != 1:
        return None
    (counts, _, totals, squares, *_), is_far = sums[axes[0]], ratios[axes[0]] > 1
    is_minor = is_far.mean() < _FEW_LINES and squares[is_far].sum() < squares.sum() / 2
    if (
        not is_minor
        or ratios[axes[0]].max() > _LARGEST_OFFSET
        or counts[is_far].min() < counts.max()
    ):
        return None
    centres = np.expand_dims(np.where(is_far, totals / counts, 0).astype(x.dtype), 1 - axes[0])
    return np.asarray(x.reshape(lines.matrix_shape(x.shape)) - centres).reshape(x.shape)


def even_scales(x: Array, sums: list[Array], earlier: LineScales | None) -> LineScales | None:
    """Return scales that make a tensor even, or None if it is.

    One axis is scaled at a time, since a large row makes the columns look uneven too.
    """
    scales, means = LineScales.none(x.shape), [axis[1] / axis[0] for axis in sums]
    if not _misfits(x.shape, means):
        return None
    if earlier and not _misfits(x.shape, _line_means(earlier.divide(x))):
        return earlier
    for _ in range(3):
        if not (misfits := _misfits(x.shape, means, tolerance=1 / 4 if scales else 1)):
            break
        axis = max(misfits, key=misfits.__getitem__)
        exponents = _exponents(means[axis])
        scales = scales.plus(axis, np.where(abs(exponents) >= 1.5, np.rint(exponents), 0))
        means = _line_means(scales.divide(x))
    return scales


def _line_means(x: Array) -> list[Array]:
    with np.errstate(over="ignore", invalid="ignore"):
        return [np.nan_to_num(sums[1] / sums[0]) for sums in line_sums(x)]


def _misfits(shape: Shape, means: list[Array], tolerance: float = 1) -> dict[int, float]:
    """Return each axis that has a line out of scale, with how many octaves the worst is off."""
    found = {}
    for axis, length in enumerate(lines.matrix_shape(shape)[::-1][: len(means)]):
        limit = _OUT_OF_SCALE * tolerance if length >= _SHORT_LINE else _OUT_OF_SCALE**2
        if (worst := float(abs(_exponents(means[axis])).max())) > math.log2(max(limit, 2**1.5)):
            found[axis] = worst
    return found


def _exponents(means: Array) -> Array:
    """Return how many octaves each line is from the median one. Zero lines are none."""
    logs = np.log2(means, where=means > 0, out=np.zeros_like(means))
    return np.where(means > 0, logs - np.median(logs[means > 0] if means.any() else 0), 0)


def is_mixed(magnitudes: Array) -> bool:
    """Whether more entries are small than a smooth distribution of their mean would have."""
    if not len(magnitudes):
        return False
    mean = magnitudes.mean(dtype=float)

    def below(fraction: float) -> int:
        return int(np.count_nonzero(magnitudes < fraction * mean))

    for fraction, share in _SMALL_SHARES.items():
        allowed = share * len(magnitudes)
        if below(fraction) > allowed + 2 * math.sqrt(allowed) + 1:
            return True
    # A few small values, with nothing between them and the rest.
    return below(1 / 4) < 2 * below(1 / 64)
