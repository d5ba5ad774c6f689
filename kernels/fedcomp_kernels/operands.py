"""What kernels take and give, besides plain flat arrays."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

# The length of the runs that `gather` samples.
RUN = 256
# Two float32 values below this have a finite sum, with room to spare.
FAR_FROM_OVERFLOW = 2.0**120


@dataclass(eq=False, slots=True)
class Centres:
    """The float32 centres of a lattice's cells, which kernels work out as they read the integers.

    Attributes
    ----------
    integers
        Flat. Cell j runs from j to j + 1 steps. If it ``has_zeros``, 0 stands for zero, and the
        positive cells count from 1.
    ends
        A centre up to the first number gives the third, and one from the second on the fourth.
    scales
        A factor for each row and each column, which are applied in that order, before the ends.
    """

    integers: Any
    step: float
    has_zeros: bool
    ends: tuple[float, float, float, float]
    scales: tuple[Any, Any] | None = None

    def __len__(self) -> int:
        return len(self.integers)


@dataclass(eq=False, slots=True)
class Difference:
    """``values - sign * base`` in float32, which kernels work out as they read it.

    Both are flat and in one place. ``base`` is float32 or :class:`Centres`. If ``via`` is a
    half-precision dtype, the base is rounded to it first.
    """

    values: Any
    base: Any
    sign: int
    via: np.dtype[Any] | None
    shape: tuple[int, ...]

    dtype = np.dtype(np.float32)

    def __len__(self) -> int:
        return len(self.values)


class ReplyProfile(NamedTuple):
    """Sums over an operand, which is an update, and over the reply that it came from.

    The reply is a Difference's ``values``, or else the operand itself.

    Attributes
    ----------
    peak
        The reply's largest magnitude. If that is not finite, nothing else here has a meaning.
    low, high, spread
        The reply's extremes, and the sum of its squared distances from its mean.
    unchanged, zeros, kept_zeros
        How many entries are zero in the update, in the reply, and in both.
    mass, energy
        The sums of the update's magnitudes and of its squares.
    masses, energies
        Those two sums, for each row and then for each column.
    """

    size: int
    peak: float
    low: float
    high: float
    spread: float
    unchanged: int
    zeros: int
    kept_zeros: int
    mass: float
    energy: float
    masses: NDArray[np.float64]
    energies: NDArray[np.float64]


class Axis(NamedTuple):
    """The rows, or the columns.

    Attributes
    ----------
    sizes
        The mean magnitude of each line's non-zeros.
    smallest, typical
        The least of those that are not zero, and their root mean square.
    long, one_signed
        How many lines have enough non-zeros, and how many of those have only one sign.
    """

    sizes: NDArray[np.float64]
    smallest: float
    typical: float
    long: int
    one_signed: int


class Sample(NamedTuple):
    """The number of a sample's non-zeros, their mean magnitude, and how many of them are within
    each of two given multiples of their root mean square.
    """

    non_zeros: int
    magnitude: float
    within: tuple[int, int]


class ContentSums(NamedTuple):
    """If ``squares`` is not finite, a value is not, or is huge. Nothing else then has a meaning."""

    low: float
    high: float
    total: float
    squares: float
    non_zeros: int
    rows: Axis
    columns: Axis
    sample: Sample


class FloatingGrid(NamedTuple):
    """Floats without the last ``shift`` bits of their patterns, counted from ``floor``.

    Beyond the value ``knee``, whose shortened pattern is ``knee_count``, they lie ``step`` apart.
    """

    shift: int
    floor: int
    knee: float = math.inf
    knee_count: int = 2**63 - 1
    step: float = 1.0


class WhiteningRule(NamedTuple):
    """When a sketch's lines are scaled.

    Attributes
    ----------
    far, near
        In octaves from the median line: which are always scaled, and how far from it they end.
    bits_of_a_code, drowned
        All of an axis's lines are scaled if that saves more than their codes take, or if their
        noise would otherwise average this multiple of the tensor's.
    rates
        The logarithm of a noise and a spacing, and then the bits a value at each such logarithm.
    """

    far: float
    near: float
    bits_of_a_code: float
    drowned: float
    rates: NDArray[np.float64]


class LineCodes(NamedTuple):
    """The lines that have a code, those codes, and the lines that are all zeros.

    Attributes
    ----------
    factors
        The inverse of each line's scale.
    gain, moving
        The mean square of the entries' scales, and the share of them that are in no still line.
    """

    where: NDArray[np.int32]
    codes: NDArray[np.int32]
    still: NDArray[np.int32]
    factors: NDArray[np.float32]
    gain: float
    moving: float


@dataclass(eq=False, slots=True)
class Sketched:
    """The ``size`` values, in ``rows`` of ``width``, that a sketch stands for.

    Attributes
    ----------
    sums, seed, gain
        As for ``unfold``.
    outliers
        The positions, the integers and the step that are added to what that gives.
    lines, offset
        As for ``restore_lines``, which comes next.
    zeros
        Any positions that are then set to zero.
    """

    size: int
    rows: int
    width: int
    sums: NDArray[Any]
    seed: int
    gain: float
    outliers: tuple[NDArray[Any], NDArray[Any], float]
    lines: tuple[NDArray[Any], ...]
    offset: float = 0
    zeros: NDArray[Any] | None = None

    def __len__(self) -> int:
        return self.size


class Scaled(NamedTuple):
    """A new flat float32 array, its largest magnitude, and the sum of its squares."""

    values: Any
    peak: float
    energy: float


class Sparse(NamedTuple):
    """Ascending int32 positions, and the non-zero int32 at each."""

    positions: Any
    integers: Any


class MagnitudeStats(NamedTuple):
    """The largest magnitude, which is not finite if any value is not, and roughly their sum."""

    peak: float
    mass: float


# Which operand a segment belongs to, and a call that gives its non-zeros' positions and integers.
Segment: TypeAlias = tuple[int, Callable[[], tuple[NDArray[np.int32], NDArray[np.int32]]]]
