"""Scales rows and columns for a coder that adds the same noise to every entry.

For a given rate, the total noise is least if each line is divided by the root of its size.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedcomp._arrays import backend, lines, tensors
from fedcomp._arrays.profile import LineSums
from fedcomp._arrays.tensors import Array, Shape, Tensor
from fedcomp._wire.fields import PayloadError, expect_list
from fedcomp._wire.integers import add_into, read_positions, write_dense, write_sparse

from . import normal_rounding

_LARGEST_CODE = 60
_CODES = np.arange(-_LARGEST_CODE, _LARGEST_CODE + 1)
_SCALES = np.ldexp(np.where(_CODES & 1, math.sqrt(2), 1).astype(np.float32), _CODES >> 1)
# In octaves from the median line: which lines are always scaled, and how far from it they end.
_FAR, _NEAR = 3.5, 1.5
_BITS_OF_A_CODE = 2
# All lines are scaled if their noise would otherwise average this multiple of the tensor's.
_DROWNED = 6


@dataclass(frozen=True, eq=False)
class Whitening:
    """Each array has the rows and then, unless the tensor is a vector, the columns.

    A line's scale is 2 to the power of half its code. A line that is ``still`` is all zeros, and
    gets no noise.
    """

    shape: Shape
    codes: Array
    still: Array

    @classmethod
    def choose(cls, shape: Shape, sums: tuple[LineSums, LineSums], noise: float) -> "Whitening":
        codes = [_codes(axis.energy, math.prod(shape), noise) for axis in sums]
        return cls(shape, np.concatenate(codes), np.concatenate([x.mass == 0 for x in sums]))

    @classmethod
    def read(cls, field: object, shape: Shape) -> "Whitening":
        count = lines.count(shape)
        codes, still = np.zeros(count, np.int32), np.zeros(count, bool)
        if field is not None:
            coded, positions = expect_list(field, 2, "the scales")
            add_into(codes, coded)
            still[read_positions(positions, count)] = True
        if codes.min(initial=0) < -_LARGEST_CODE or codes.max(initial=0) > _LARGEST_CODE:
            raise PayloadError(f"a scale's code is beyond {_LARGEST_CODE}")
        return cls(shape, codes, still)

    def write(self) -> list[Any] | None:
        if not (self.codes.any() or self.still.any()):
            return None
        still = write_sparse(np.flatnonzero(self.still), None, len(self.still))
        return [write_dense(self.codes), still]

    def divide(self, x: Tensor) -> tuple[Tensor, Array, float]:
        """Return the whitened tensor as float32, its peaks and its energy."""
        return lines.scaled_with_sums(x, *lines.split(_scales(-self.codes), self.shape))

    def restore(self, x: Array) -> float:
        """Undo :meth:`divide` in place, and return the peak."""
        return lines.scale_in_place(x, *self._factors)

    @property
    def gain(self) -> float:
        """The mean square of what :meth:`restore` does to the entries."""
        return math.prod(tensors.energy(x) / len(x) for x in self._factors if len(x))

    @functools.cached_property
    def _factors(self) -> tuple[Array, Array]:
        return lines.split(_scales(self.codes) * ~self.still, self.shape)


class _Sums(NamedTuple):
    """Over the lines that move: squared scales, energies, and their quotients both ways."""

    scales: float
    energy: float
    whitened: float
    inverses: float


def _scales(codes: Array) -> Array:
    return np.asarray(_SCALES.take(codes + _LARGEST_CODE))


def _codes(energies: Array, size: int, noise: float) -> Array:
    """Scale all of an axis's lines if that saves more than the codes take, and else only a few."""
    moving = energies[energies > 0]
    if not (count := len(moving)):
        return np.zeros(len(energies), np.int32)
    moving.partition(count // 2)
    both, sums = backend.cpu().line_codes(energies, moving[count // 2], _FAR, _NEAR)
    few, every = (_Sums(*x) for x in sums.tolist())
    gains = (x.scales * x.whitened / count / x.energy for x in (few, every))
    bits = [normal_rounding.bits_for(noise / gain) for gain in gains]
    pays = size * (bits[0] - bits[1]) > _BITS_OF_A_CODE * count
    is_drowned = few.whitened * few.inverses > _DROWNED * count**2
    return np.asarray(both[int(pays or is_drowned)].clip(-_LARGEST_CODE, _LARGEST_CODE))
