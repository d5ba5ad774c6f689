"""Shows the server where no client changed a weight, so that mixing's noise can stay out of there.

A client gives a random number for each row, column and sampled entry that it changed, and 0 for
the others. Their total is uniform if anybody changed it, and so says nothing of who or how many.
"""

import hashlib
from typing import NamedTuple

import numpy as np

from fedcomp._arrays import lines
from fedcomp._arrays.tensors import Array, Shape

# A line that changed is taken for still once in 2 to the power of this.
WIDTH = 12
_SAMPLED = 128


class Moved(NamedTuple):
    """Which rows and columns did, and the share of the entries within them that did not."""

    rows: Array
    columns: Array
    still_share: float

    @property
    def block(self) -> Array:
        return np.outer(self.rows, self.columns)


def count(shape: Shape) -> int:
    return sum(lines.matrix_shape(shape)) + _SAMPLED


def write(update: Array, shape: Shape, seed: int) -> Array:
    """The numbers follow from the update, which the server does not know."""
    changed = (update != 0).reshape(lines.matrix_shape(shape))
    flags = np.concatenate([changed.any(1), changed.any(0), changed[_sample(shape)]])
    secret = hashlib.shake_128(str(seed).encode() + update.tobytes())
    numbers = np.frombuffer(secret.digest(2 * len(flags)), "<u2").astype(np.int64)
    return np.where(flags, numbers % 2**WIDTH, 0)


def read(totals: Array, shape: Shape) -> Moved:
    rows, columns, entries = np.split(totals != 0, np.cumsum(lines.matrix_shape(shape)))
    at = _sample(shape)
    inside = entries[rows[at[0]] & columns[at[1]]]
    return Moved(rows, columns, np.count_nonzero(~inside) / max(len(inside), 1))


def _sample(shape: Shape) -> tuple[Array, Array]:
    """Steps of two irrational numbers cover a matrix evenly, whatever pattern it has."""
    turns, (rows, columns) = np.arange(_SAMPLED), lines.matrix_shape(shape)
    return (turns * 2**0.5 % 1 * rows).astype(int), (turns * 3**0.5 % 1 * columns).astype(int)
