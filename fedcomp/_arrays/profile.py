"""Sums over a reply and its update, taken a block at a time wherever the tensors are."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fedcomp_kernels import parallel
from fedcomp_kernels.operands import Difference

from . import backend, batches, lines, tensors
from .tensors import Array, Model, Tensor

# The first fits a processor's cache. The second bounds a GPU's extra memory, and its counts are
# exact in float32.
_HOST_BLOCK, _DEVICE_BLOCK = 2**16, 2**24
_TOTALS = 7
# A first guess, which suits any peak up to 2^40 times as large.
_USUAL_UNIT = 2.0**-20


class LineSums(NamedTuple):
    """For each row or each column: the sum of magnitudes, and that of squares."""

    mass: Array
    energy: Array

    @property
    def moving_share(self) -> float:
        """The share of the lines that have any non-zero, or 1 if there are no lines."""
        return np.count_nonzero(self.mass) / len(self.mass) if len(self.mass) else 1


@dataclass(frozen=True)
class ReplyProfile:
    """What decides how a tensor of a reply travels.

    Attributes
    ----------
    low, high, spread
        The reply's extremes, and the sum of its squared distances from its mean.
    rows, columns
        The update's sums. A vector has no columns.
    unchanged, zeros, kept_zeros
        How many entries did not move, came back as zero, and did both.
    """

    size: int
    low: float
    high: float
    spread: float
    rows: LineSums
    columns: LineSums
    unchanged: int
    zeros: int
    kept_zeros: int

    @functools.cached_property
    def mass(self) -> float:
        return float(self.rows.mass.sum())

    @functools.cached_property
    def energy(self) -> float:
        return float(self.rows.energy.sum())


def profiles(reply: Model, updates: Model) -> dict[str, ReplyProfile]:
    """Profile each update and its reply, waiting for a GPU once. All must be finite."""
    fused = [
        name
        for name, update in updates.items()
        if tensors.on_host(update) and tensors.dtype_of(update).itemsize <= 4
    ]
    size = sum(tensors.size_of(updates[name]) for name in fused)
    results = parallel.each(lambda name: _in_one_pass(reply[name], updates[name]), fused, size)
    found = dict(zip(fused, results, strict=True))
    found |= _by_blocks(reply, {name: x for name, x in updates.items() if name not in found})
    return {name: found[name] for name in updates}


def _in_one_pass(reply: Tensor, update: Tensor) -> ReplyProfile:
    shape, units = tuple(update.shape), [_USUAL_UNIT, _USUAL_UNIT]
    operands = [tensors.kernels_for(x)[1] for x in (tensors.to_host(reply), update)]
    for _ in range(2):
        totals, rows, columns, peak = backend.cpu().reply_sums(
            operands[0], operands[1], lines.matrix_shape(shape)[1], units[0], units[1]
        )
        peaks = max(-totals[0], totals[1]), peak
        if all(
            not x or unit / 2 <= x <= unit * 2**40 for x, unit in zip(peaks, units, strict=True)
        ):
            break
        units = list(map(_unit, peaks))
    by_column = columns[:, :0] if lines.is_vector(shape) else columns
    return _profile(math.prod(shape), totals.tolist(), rows, by_column, *units)


def _by_blocks(reply: Model, updates: Model) -> dict[str, ReplyProfile]:
    """Use the operations that NumPy and torch share, for float64 and for tensors on a GPU."""
    peaks = [
        batches.magnitude_stats_all(model) for model in ({n: reply[n] for n in updates}, updates)
    ]
    units = {name: [_unit(found[name].peak) for found in peaks] for name in updates}
    sums = batches.fetch({name: _sums(reply[name], u, *units[name]) for name, u in updates.items()})
    return {
        name: _read(found.astype(float), tuple(updates[name].shape), *units[name])
        for name, found in sums.items()
    }


def update_sums(update: Tensor) -> tuple[LineSums, LineSums]:
    """Return the sums of an update's rows and columns."""
    found = profiles({"": update}, {"": update})[""]
    return found.rows, found.columns


def _unit(peak: float) -> float:
    """Tensors are divided by a power of two near their peak, so that their squares fit."""
    return 2.0 ** min(max(math.frexp(peak)[1], -100), 100)


def _sums(reply: Tensor, update: Tensor, reply_unit: float, unit: float) -> Tensor:
    """Return one vector: each block's totals, then the sums of the rows and of the columns."""
    is_host, shape = tensors.on_host(update), tuple(update.shape)
    xp = tensors.namespace(update)
    totals, masses, energies, columns = [], [], [], [0, 0]
    origin = _part(reply, slice(1), (1, 1))  # Sums about a value nearby lose less to an offset.
    for where, block in lines.blocks(shape, _HOST_BLOCK if is_host else _DEVICE_BLOCK):
        x, u = _part(reply, where, block), _part(update, where, block)
        centred, is_zero, is_still = (x - origin) / reply_unit, x == 0, u == 0
        counts = is_still, is_zero, is_zero & is_still
        numbers = [x.min(), x.max(), centred.sum(), (centred * centred).sum()]
        totals += [*numbers, *(xp.count_nonzero(found) for found in counts)]
        magnitudes = abs(u) / unit
        squares = magnitudes * magnitudes
        masses.append(magnitudes.sum(1))
        energies.append(squares.sum(1))
        if not lines.is_vector(shape):
            columns = [columns[0] + magnitudes.sum(0), columns[1] + squares.sum(0)]
    stacked = np.array(totals, float) if is_host else xp.stack([total.float() for total in totals])
    return xp.concatenate(
        [stacked, *masses, *energies, *([] if lines.is_vector(shape) else columns)]
    )


def _part(x: Tensor, where: slice, shape: tuple[int, int]) -> Tensor:
    if not isinstance(x, Difference):
        return tensors.widen(x.reshape(-1)[where]).reshape(shape)
    return tensors.materialize(replace(x, values=x.values[where], base=x.base[where], shape=shape))


def _read(sums: Array, shape: tuple[int, ...], reply_unit: float, unit: float) -> ReplyProfile:
    size, (rows, columns) = math.prod(shape), lines.matrix_shape(shape)
    columns = 0 if lines.is_vector(shape) else columns
    totals, by_row, by_column = np.split(
        sums, len(sums) - np.array([2 * (rows + columns), 2 * columns])
    )
    lows, highs, *others = totals.reshape(-1, _TOTALS).T
    merged = [float(lows.min()), float(highs.max()), *np.sum(others, axis=1).tolist()]
    return _profile(size, merged, by_row.reshape(2, -1), by_column.reshape(2, -1), reply_unit, unit)


def _profile(
    size: int, totals: list[float], rows: Array, columns: Array, reply_unit: float, unit: float
) -> ReplyProfile:
    low, high, total, square, *counts = totals
    by_row, by_column = (LineSums(x[0] * unit, x[1] * unit**2) for x in (rows, columns))
    spread = max(square - total**2 / size, 0) * reply_unit**2
    return ReplyProfile(size, low, high, spread, by_row, by_column, *map(int, counts))
