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

    def divide(self, x: Tensor) -> tuple[Tensor, float, float]:
        """Return the whitened tensor as float32, its peak and its energy."""
        return lines.scaled_with_sums(x, *lines.split(_scales(-self.codes), self.shape))

    def restore(self, x: Array) -> float:
        """Undo :meth:`divide` in place, and return the peak."""
        return lines.scale_in_place(x, *self._factors())

    @property
    def gain(self) -> float:
        """The mean square of what :meth:`restore` does to the entries."""
        return math.prod(np.mean(x.astype(float) ** 2) for x in self._factors() if len(x))

    def _factors(self) -> tuple[Array, Array]:
        return lines.split(_scales(self.codes) * ~self.still, self.shape)


def _scales(codes: Array) -> Array:
    return np.asarray(_SCALES.take(codes + _LARGEST_CODE))


def _codes(energies: Array, size: int, noise: float) -> Array:
    """Scale all of an axis's lines if that saves more than the codes take, and else only a few."""
    codes, moves = np.zeros(len(energies), np.int32), energies > 0
    if not moves.any():
        return codes
    moving = energies[moves]
    relative = moving / np.partition(moving, len(moving) // 2)[len(moving) // 2]
    octaves = np.log2(relative) / 2
    every = np.rint(2 * octaves - octaves.clip(-2 * _NEAR, 2 * _NEAR))
    few = np.where(abs(octaves) > _FAR, every, 0)
    scales, count = np.exp2([few, every]), len(relative)
    whitened = (relative / scales).sum(axis=1)
    gains = scales.sum(axis=1) * whitened / count / relative.sum()
    bits = [normal_rounding.bits_for(noise / gain) for gain in gains]
    pays = size * (bits[0] - bits[1]) > _BITS_OF_A_CODE * len(relative)
    is_drowned = whitened[0] * (scales[0] / relative).sum() > _DROWNED * count**2
    codes[moves] = np.clip(every if pays or is_drowned else few, -_LARGEST_CODE, _LARGEST_CODE)
    return codes
