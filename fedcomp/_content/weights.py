"""The one test for a weight, and the scales of its rows and columns, or "lines"."""

import math
from typing import NamedTuple

import numpy as np

from fedcomp._arrays import backend, lines, tensors
from fedcomp._arrays.lines import LineScales
from fedcomp._arrays.sampling import stride_for
from fedcomp._arrays.tensors import Array
from fedcomp._tuning import CONTENT
from fedcomp_kernels.operands import Axis, ContentSums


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


def examine(x: Array, earlier: LineScales | None = None) -> Content | None:
    """Return None if it cannot be rounded. Its ``earlier`` scales are kept if they still fit."""
    sums = _sums(x := tensors.widen(x))
    if not (sums.squares < math.inf and tensors.in_lossy_range(max(-sums.low, sums.high))):
        return None
    scales, evened = _scales(x, sums, earlier)
    if sums.non_zeros and not evened.sample.non_zeros:  # The sample has missed the few there are.
        evened = _sums(x, stride=1)
    count, magnitude, (below_half, below_few) = evened.sample
    is_weight = (
        x.size >= CONTENT.smallest_weight
        and not lines.is_vector(x.shape)
        and sums.low < 0 < sums.high
        and all(a.one_signed <= CONTENT.one_signed_lines * a.long for a in _axes(x, sums))
        and below_half <= count / 2
        and below_few <= CONTENT.small_share * count
    )
    has_zeros = sums.non_zeros < x.size
    return Content(sums.low, sums.high, _spread(x, sums), has_zeros, scales, magnitude, is_weight)


def _sums(x: Array, stride: int | None = None) -> ContentSums:
    """The sample shows whether half of the non-zeros, or a small share, lie far below the rest.

    In a spread about zero, the magnitude below which a share lies is in proportion to that share.
    """
    width, stride = lines.matrix_shape(x.shape)[1], stride or stride_for(x.shape)
    factors = 1 / CONTENT.unevenness, 2 * CONTENT.small_share / CONTENT.unevenness
    return backend.cpu().content_sums(x.reshape(-1), width, CONTENT.shortest_line, stride, factors)


def _axes(x: Array, sums: ContentSums) -> list[Axis]:
    """Return the rows, and unless it is a vector the columns."""
    return [sums.rows] if lines.is_vector(x.shape) else [sums.rows, sums.columns]


def _spread(x: Array, sums: ContentSums) -> float:
    energy, mean = sums.squares / x.size, sums.total / x.size
    # Far from zero, the difference of these two would be all rounding.
    return math.sqrt(energy - mean**2) if mean**2 < energy / 2 else float(x.std(dtype=float))


def _scales(
    x: Array, sums: ContentSums, earlier: LineScales | None
) -> tuple[LineScales | None, ContentSums]:
    """Return any scales, and the sums once those are divided out.

    One axis is scaled at a time, since a large row makes the columns look uneven too.
    """
    if not _has_small_lines(axes := _axes(x, sums)):
        return None, sums
    kept = earlier and _sums(earlier.divide(x))
    if kept and kept.squares < math.inf and not _has_small_lines(_axes(x, kept)):
        return earlier, kept
    scales, margin = LineScales.none(x.shape), 1 - math.log2(CONTENT.unevenness)
    for _ in axes:
        octaves = list(map(_octaves, axes))
        axis = int(np.argmax([np.mean(found < margin) for found in octaves]))
        scales = scales.plus(axis, np.where(octaves[axis] < margin, np.rint(octaves[axis]), 0))
        if not _has_small_lines(axes := _axes(x, sums := _sums(scales.divide(x)))):
            break
    return scales, sums


def _has_small_lines(axes: list[Axis]) -> bool:
    return any(CONTENT.unevenness * axis.smallest < axis.typical for axis in axes)


def _octaves(axis: Axis) -> Array:
    """Return how far each line's size is from the typical one."""
    is_used, octaves = axis.sizes > 0, np.zeros(len(axis.sizes))
    octaves[is_used] = np.log2(axis.sizes[is_used] / axis.typical)
    return octaves
