"""What kernels take and give, besides plain flat arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

# The length of the runs that `gather` samples.
RUN = 256


@dataclass(frozen=True, eq=False)
class Difference:
    """``values - base * step`` in float32, which kernels work out as they read it.

    Both arrays are flat and in one place. ``values`` is None for zeros. ``base`` holds integers
    or float32. If ``via`` is a half-precision dtype, the product is rounded to it first.
    """

    values: Any
    base: Any
    step: float
    via: np.dtype[Any] | None
    shape: tuple[int, ...]

    dtype = np.dtype(np.float32)

    def __len__(self) -> int:
        return len(self.base)


class MagnitudeStats(NamedTuple):
    """The largest magnitude, which is not finite if any value is not, and roughly their sum."""

    peak: float
    mass: float


# Which operand a segment belongs to, and a call that gives its non-zeros' positions and integers.
Segment: TypeAlias = tuple[int, Callable[[], tuple[NDArray[np.int32], NDArray[np.int32]]]]
