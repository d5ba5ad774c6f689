"""The sketch's passes in plain NumPy, which defines their answers.

Each takes an operand as rows of ``width`` values, of which the last may be short. The other back
ends take a list for each argument, and return a list. Their sums may differ in the last digits.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import folding, reference
from .operands import Difference, ReplyProfile, Scaled, Sparse
from .reference import Floats, materialize


def reply_sums(x: Any, width: int) -> ReplyProfile:
    return sums_of(materialize(x.values if isinstance(x, Difference) else x), materialize(x), width)


def sums_of(reply: NDArray[Any], update: NDArray[Any], width: int) -> ReplyProfile:
    """As :func:`reply_sums`, for two flat arrays, which may be float64."""
    sizes = np.zeros(-(-len(update) // width) * width)
    np.abs(update, out=sizes[: len(update)])
    matrix, low, high = sizes.reshape(-1, width), float(reply.min()), float(reply.max())
    masses = np.concatenate([matrix.sum(1), matrix.sum(0)])
    energies = np.concatenate([np.square(matrix, out=matrix).sum(1), matrix.sum(0)])
    is_still, is_zero = update == 0, reply == 0
    return ReplyProfile(
        len(update),
        max(-low, high),
        low,
        high,
        float(reply.var(dtype=float)) * len(reply),
        int(is_still.sum()),
        int(is_zero.sum()),
        int((is_still & is_zero).sum()),
        float(masses[-width:].sum()),
        float(energies[-width:].sum()),
        masses,
        energies,
    )


def find_zeros(x: Any) -> NDArray[np.int32]:
    return np.flatnonzero(materialize(x) == 0).astype(np.int32)


def scale_lines(x: Any, rows: Floats, columns: Floats) -> Scaled:
    """Multiply each value by its row's factor and then its column's. No zero stays -0.0."""
    row, column = np.divmod(np.arange(len(x)), len(columns))
    values = materialize(x) * rows[row] * columns[column] + np.float32(0)
    return Scaled(values, float(abs(values).max()), float(np.sum(values.astype(float) ** 2)))


def take_outliers(x: Floats, limit: float, step: float) -> tuple[Sparse, float]:
    """Subtract, in place, the nearest multiple of a step from each value beyond a limit.

    Return those multiples, and the energy that went. The step is under twice the limit.
    """
    where = np.flatnonzero(abs(x) > np.float32(limit))
    values, levels = x[where].astype(float), np.rint(x[where] / np.float32(step))
    x[where] -= levels * np.float32(step)
    taken = np.sum(values**2 - x[where].astype(float) ** 2)
    return Sparse(where.astype(np.int32), levels.astype(np.int32)), float(taken)


def fold_and_round(
    x: Floats, columns: int, seed: int, factor: float, length: int
) -> tuple[list[Sparse], float]:
    """Fold, and round ``factor`` times each sum to nearest.

    Return the integers in segments of this length, and their dot product with the sums.
    """
    sums = folding.fold(x, columns, seed)
    whole = Sparse(*reference.round_sparse(sums, factor, None))
    return in_segments(whole, len(sums), length), float(sums[whole[0]].astype(float) @ whole[1])


def in_segments(whole: Sparse, size: int, length: int) -> list[Sparse]:
    """Cut ``size`` integers into segments, each of whose positions count from its start."""
    if size <= length:
        return [whole]
    starts = np.arange(0, size, length, dtype=np.int32)
    cuts = np.searchsorted(whole.positions, starts[1:])
    pieces = zip(starts, *(np.split(x, cuts) for x in whole), strict=True)
    return [Sparse(positions - start, integers) for start, positions, integers in pieces]
