"""Scales rows and columns for a coder that adds the same noise to every entry.

For a given rate, the total noise is least if each line is divided by the root of its size.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcomp._arrays import lines
from fedcomp._arrays.profile import LineSums
from fedcomp._arrays.tensors import Array, Shape, Tensor
from fedcomp._wire.fields import PayloadError, expect_list
from fedcomp._wire.integers import add_into, read_positions, write_dense, write_sparse

from . import normal_rounding

_LARGEST_CODE = 60
_ROOT_OF_TWO = np.float32(math.sqrt(2))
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

    def divide(self, x: Tensor) -> Tensor:
        if not self.codes.any():
            return x
        return lines.scaled(x, *lines.split(_scales(-self.codes), self.shape))

    def multiply(self, x: Tensor) -> Tensor:
        if not (self.codes.any() or self.still.any()):
            return x
        return lines.scaled(x, *self._factors()) + np.float32(0)  # 0.0, never -0.0.

    @property
    def gain(self) -> float:
        """The mean square of what :meth:`multiply` does to the entries."""
        return math.prod(np.mean(x.astype(float) ** 2) for x in self._factors() if len(x))

    def _factors(self) -> tuple[Array, Array]:
        return lines.split(_scales(self.codes) * ~self.still, self.shape)


def _scales(codes: Array) -> Array:
    return np.asarray(np.ldexp(np.where(codes & 1, _ROOT_OF_TWO, np.float32(1)), codes >> 1))


def _codes(energies: Array, size: int, noise: float) -> Array:
    """Scale all of an axis's lines if that saves more than the codes take, and else only a few."""
    codes, moves = np.zeros(len(energies), np.int32), energies > 0
    if not moves.any():
        return codes
    relative = energies[moves] / np.median(energies[moves])
    octaves = np.log2(relative) / 2
    every = np.rint(np.clip(octaves, 2 * (octaves - _NEAR), 2 * (octaves + _NEAR)))
    few = np.where(abs(octaves) > _FAR, every, 0)
    noises = [np.mean(2**c) * np.mean(relative / 2**c) / relative.mean() for c in (few, every)]
    bits = [normal_rounding.bits_for(noise / gain) for gain in noises]
    pays = size * (bits[0] - bits[1]) > _BITS_OF_A_CODE * len(relative)
    is_drowned = np.mean(relative / 2**few) * np.mean(2**few / relative) > _DROWNED
    codes[moves] = np.clip(every if pays or is_drowned else few, -_LARGEST_CODE, _LARGEST_CODE)
    return codes
