"""Mixes a model's weights into one vector of sums that are close to normal, alike on every client.

Mixing is linear, so the sum of the clients' vectors is that of their updates, mixed. No value
stands out in it, which lets it be summed in few bits.
"""

import math
from collections.abc import Iterator
from typing import Annotated

import msgspec
import numpy as np

from fedcomp._arrays import backend, tensors
from fedcomp._arrays.tensors import Array
from fedcomp_kernels import noise
from fedcomp_kernels.folding import ROWS

_Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e38)]
# A length is kept this share inside its bound, which covers the rounding of float32 mixing.
MARGIN = 2.0**-10
# A normal sum whose root mean square is within this part of the range hardly ever wraps around.
_FULLEST = 1 / 3


class Mixing(msgspec.Struct, array_like=True, frozen=True):
    """One round's terms for the mixed vector.

    Attributes
    ----------
    scales
        What each mixed tensor is divided by. All then get the same noise.
    columns
        The vector has 64 times as many sums.
    width
        The bits of each sum. A client's own integers may wrap around, if their total does not.
    top
        Under clipping, the largest magnitude of a client's integers, so that no total can wrap.
    """

    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
    scales: list[_Positive]
    columns: Annotated[int, msgspec.Meta(ge=1)]
    step: _Positive
    width: Annotated[int, msgspec.Meta(ge=2, le=32)]
    top: Annotated[int, msgspec.Meta(ge=1, le=2**21)] | None = None

    @property
    def count(self) -> int:
        return ROWS * self.columns

    def to_integers(self, flat: Array, seed: int, bound: float | None) -> Array:
        """Mix and round. What the integers decode to is no longer than any ``bound``."""
        for turn, (_, columns) in enumerate(self._passes(len(flat))):
            (flat,) = backend.cpu().fold([flat], [columns], [self.seed + turn])
        sums, draws = flat.astype(float) / self.step, noise.uniform(seed, len(flat))
        if not np.isfinite(sums).all():
            raise ValueError("its update is too large to be summed")
        if bound is None or self.top is None:
            wrapped = np.fmod(np.floor(sums + draws), 2.0**self.width)
            return centred(wrapped.astype(np.int64), self.width)
        # Rounding lengthens the vector, so it is shortened until its integers fit.
        limit, margin = bound * (1 - MARGIN) / self.step, MARGIN
        while True:
            integers = np.floor(sums + draws).clip(-self.top, self.top)
            if (length := math.sqrt(tensors.energy(integers))) <= limit:
                return np.asarray(integers, np.int64)
            sums *= limit / length * (1 - margin)
            margin = min(2 * margin, 1)

    def to_values(self, totals: Array, size: int) -> Array:
        """Undo :meth:`to_integers` for a total of them, up to the factor ``step``."""
        flat = totals.astype(np.float32)
        for turn, (count, _) in reversed(list(enumerate(self._passes(size)))):
            flat = backend.cpu().unfold(flat, count, self.seed + turn)
        return flat

    def has_wrapped(self, totals: Array) -> bool:
        """Totals that did not fit are spread over the whole range."""
        spread = math.sqrt(tensors.energy(totals.astype(float)) / len(totals))
        return self.top is None and spread > _FULLEST * 2 ** (self.width - 1)

    def _passes(self, size: int) -> Iterator[tuple[int, int]]:
        """Yield each one's count of values, and its columns. Each spreads a value 64 ways."""
        columns = full_columns(size)
        for _ in range(max(math.ceil(math.log(size, ROWS)), 2) - 1):
            yield size, columns
            size = ROWS * columns
        yield size, self.columns


def full_columns(size: int) -> int:
    """Return the columns with which mixing is a rotation, and so keeps every length."""
    return -(-size // ROWS)


def centred(sums: Array, width: int) -> Array:
    """Read the low bits of each as a signed number."""
    half = 1 << (width - 1)
    return np.asarray((sums + half) % (2 * half) - half)
