"""The one test for a weight, and the scales of its rows and columns, or "lines"."""

import math
from typing import NamedTuple

import numpy as np

from fedcomp._arrays import backend, lines, tensors
from fedcomp._arrays.lines import LineScales
from fedcomp._arrays.sampling import stride_for
from fedcomp._arrays.tensors import Array
from fedcomp._tuning import CONTENT


class Content(NamedTuple):
    """What a finite float tensor's values show.

    Attributes
    ----------
    spread
        Their standard deviation.
    scales
        Powers of two for the lines that are far smaller than the rest, if there are any.
    magnitude
        The mean magnitude of the non-zeros, once those scales are divided out.
    is_weight
        Whether it is a matrix or kernel, spread about zero, and of even scale once its lines are
        allowed for. That training nudges it remains to be seen.
    """

    low: float
    high: float
    spread: float
    has_zeros: bool
    scales: LineScales | None
    magnitude: float
    is_weight: bool

    @property
    def has_both_signs(self) -> bool:
        return self.low < 0 < self.high


class _LineSums(NamedTuple):
    """Each has an item for every row, or for every column."""

    non_zeros: Array
    mass: Array
    total: Array
    squares: Array
    positives: Array


def examine(x: Array, earlier: LineScales | None = None) -> Content:
    """Look at a whole tensor. Its ``earlier`` scales are kept if they still fit."""
    x = tensors.widen(x)
    sums, stride = _line_sums(x), stride_for(x.shape)
    scales = _scales(x, sums, earlier)
    even = np.abs(x.reshape(-1)[::stride], dtype=float)
    even = even / scales.sample(stride) if scales else even
    if has_zeros := bool(sums[0].non_zeros.sum() < x.size):
        # The sample may have missed the few non-zeros.
        even = even[even > 0] if even.any() else np.abs(x[x != 0], dtype=float)
    magnitude = float(even.sum()) / max(len(even), 1)
    is_weight = (
        x.size >= CONTENT.smallest_weight
        and not lines.is_vector(x.shape)
        and magnitude > 0
        and all(map(_is_about_zero, sums))
        and _is_even(even)
    )
    low, high = float(x.min()), float(x.max())
    return Content(low, high, _spread(x, sums[0]), has_zeros, scales, magnitude, is_weight)


def _is_even(magnitudes: Array) -> bool:
    """Whether neither half of the values, nor a small share, lies far below the rest.

    In a spread about zero, the magnitude below which a share lies is in proportion to that share.
    """
    typical = math.sqrt(tensors.energy(magnitudes) / len(magnitudes))
    return all(
        np.count_nonzero(magnitudes <= 2 * share * typical / CONTENT.unevenness)
        <= share * len(magnitudes)
        for share in (1 / 2, CONTENT.small_share)
    )


def _line_sums(x: Array) -> list[_LineSums]:
    """Return the sums of the rows, and unless it is a vector those of the columns."""
    found = backend.cpu().line_sums(x.reshape(-1), lines.matrix_shape(x.shape)[1])
    return [_LineSums(*sums) for sums in found[: 1 if lines.is_vector(x.shape) else 2]]


def _spread(x: Array, rows: _LineSums) -> float:
    energy, mean = rows.squares.sum() / x.size, rows.total.sum() / x.size
    # Far from zero, the difference of these two would be all rounding.
    return math.sqrt(energy - mean**2) if mean**2 < energy / 2 else float(x.std(dtype=float))


def _is_about_zero(axis: _LineSums) -> bool:
    """Whether both signs occur in the tensor, and in nearly all of its long lines."""
    if axis.positives.sum() in (0, axis.non_zeros.sum()):
        return False
    is_long = axis.non_zeros >= CONTENT.shortest_line
    has_one_sign = (axis.positives == 0) | (axis.positives == axis.non_zeros)
    return bool(
        np.count_nonzero(is_long & has_one_sign)
        <= CONTENT.one_signed_lines * np.count_nonzero(is_long)
    )


def _scales(x: Array, sums: list[_LineSums], earlier: LineScales | None) -> LineScales | None:
    """Scale one axis at a time, since a large row makes the columns look uneven too."""
    if not _has_small_lines(sums):
        return None
    if earlier and not _has_small_lines(_line_sums(earlier.divide(x))):
        return earlier
    scales, margin = LineScales.none(x.shape), 1 - math.log2(CONTENT.unevenness)
    for _ in sums:
        octaves = list(map(_octaves, sums))
        axis = int(np.argmax([np.mean(found < margin) for found in octaves]))
        scales = scales.plus(axis, np.where(octaves[axis] < margin, np.rint(octaves[axis]), 0))
        if not _has_small_lines(sums := _line_sums(scales.divide(x))):
            break
    return scales


def _has_small_lines(sums: list[_LineSums]) -> bool:
    sizes = (x[x > 0] for x in map(_sizes, sums))
    return any(len(x) and (CONTENT.unevenness * x.min()) ** 2 * len(x) < x @ x for x in sizes)


def _sizes(axis: _LineSums) -> Array:
    """Return the mean magnitude of each line's non-zeros."""
    return np.asarray(axis.mass / np.maximum(axis.non_zeros, 1))


def _octaves(axis: _LineSums) -> Array:
    """Return how far each line's size is from the root mean square of all of those."""
    is_used, octaves = axis.mass > 0, np.zeros(len(axis.mass))
    if is_used.any():
        sizes = _sizes(axis)[is_used]
        octaves[is_used] = np.log2(sizes) - math.log2(np.mean(sizes**2)) / 2
    return octaves
