"""Folded sums on one shared grid, which secure aggregation can add."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedcomp._arrays import backend, lines
from fedcomp._arrays.tensors import Array, Shape
from fedcomp._sync.folding.shared import SharedFold, read_lines, write_lines
from fedcomp._wire.fields import PayloadError, expect_int, expect_list
from fedcomp_kernels.folding import ROWS

# The grid reaches at least this many standard deviations of a client's sums.
_LEAST_REACH = 2
# A tensor is not folded if this share of its rows or columns were still or weak in the first sum,
# or the second share of its other entries stood still, as under a mask.
_MANY_LINES, _MASKED = 1 / 4, 1 / 20
_WEAK = 2.0**-10  # A line's energy, over the mean.


@dataclass(frozen=True)
class SummedFold:
    """What a plan has beyond blocks, if every client of the round can fold.

    Attributes
    ----------
    suspects
        Each folded tensor's lines that did not move in the first round. A client adds 1 for each
        that it moves, and one that nobody moved gets no noise.
    whole
        The short tensors that are on the coarse grid.
    """

    shared: SharedFold = field(default_factory=lambda: SharedFold(0, {}))
    suspects: Mapping[str, Array] = field(default_factory=dict)
    whole: frozenset[str] = frozenset()

    def __contains__(self, name: str) -> bool:
        return name in self.shared.columns

    def sums(self, name: str) -> int:
        return ROWS * self.shared.columns[name]

    def count(self, name: str) -> int:
        """Return how many integers a folded tensor takes."""
        return self.sums(name) + int(np.count_nonzero(self.suspects[name]))

    def write(self, names: Sequence[str]) -> list[Any]:
        marks = [
            write_lines(self.suspects[n]) if n in self else int(n in self.whole) for n in names
        ]
        return [self.shared.write(names), marks]

    @classmethod
    def read(cls, note: object, shapes: Mapping[str, Shape]) -> "SummedFold":
        fold, marks = expect_list(note, 2, "the fold")
        shared, suspects, whole = SharedFold.read(fold, list(shapes)), {}, set()
        pairs = zip(shapes.items(), expect_list(marks, len(shapes), "the marks"), strict=True)
        for (name, shape), mark in pairs:
            if name not in shared.columns:
                whole |= {name} if expect_int(mark, 0, 1, "a mark") else set()
            elif lines.is_vector(shape) or ROWS * shared.columns[name] > math.prod(shape):
                raise PayloadError(f"the fold does not fit tensor {name!r}")
            else:
                suspects[name] = read_lines(mark, shape)
        return cls(shared, suspects, frozenset(whole))


def fold_within(update: Array, columns: int, seed: int, reach: float) -> tuple[Array, float]:
    """Fold as large a share of an update as fits a grid that ends at ``reach``. Return both.

    The few sums beyond it will be clipped, so all are raised by what that takes from a normal sum.
    """
    sums = backend.cpu().fold(update.reshape(-1), columns, seed)
    if not (spread := math.sqrt(backend.cpu().dot(sums, sums) / len(sums))):
        return sums, 1
    share = min(reach / spread / _LEAST_REACH, 1)
    gain = 1.0
    for _ in range(3):
        gain = 1 / math.erf(reach / (gain * share * spread * math.sqrt(2)))
    return sums * np.float32(gain * share), share


def moved_lines(update: Array) -> Array:
    has_moved = update.reshape(lines.matrix_shape(update.shape)) != 0
    return np.concatenate([has_moved.any(axis=1), has_moved.any(axis=0)])


def survey(change: Array, positions: Array) -> Array | None:
    """Return the suspects among a matrix's lines, from a sample of a sum. None means no fold."""
    rows, columns = lines.matrix_shape(change.shape)
    squares = change.reshape(-1)[positions].astype(float) ** 2
    places, energies = np.divmod(positions, columns), []
    for at, count in zip(places, (rows, columns), strict=True):
        seen = np.bincount(at, minlength=count)
        energies.append(np.bincount(at, squares, count) / np.maximum(seen, 1))
        if np.mean(energies[-1][seen > 0] <= _WEAK * squares.mean()) > _MANY_LINES:
            return None
    in_moving_lines = squares[(energies[0][places[0]] > 0) & (energies[1][places[1]] > 0)]
    return None if np.mean(in_moving_lines == 0) > _MASKED else np.concatenate(energies) == 0
