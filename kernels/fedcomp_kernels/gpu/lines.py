"""Sums over the rows and columns of many operands, and scaling by them. See ``sketching``."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from fedcomp_kernels.operands import ReplyProfile, Scaled
from fedcomp_kernels.reference import Floats

from .batch import (
    INTEGERS,
    LENGTH,
    Batch,
    batches,
    field,
    in_order,
    locate,
    owner,
    peak_pattern,
    read,
    read_both,
    starts_of,
    views,
)
from .common import BLOCK, launch
from .transfer import download, to_device

# A program sums this many rows and columns, a few rows at a time.
_HEIGHT, _WIDTH, _ROWS_AT_ONCE = tl.constexpr(64), tl.constexpr(128), tl.constexpr(8)
# An operand's totals: the sum and the square of its reply's distances, and three counts.
_TOTALS = tl.constexpr(5)


def reply_sums(operands: Sequence[Any], widths: Sequence[int]) -> list[ReplyProfile]:
    found = batches(operands)
    layouts = [_Lines(batch, batch.own(widths)) for batch in found]
    results = iter(download(*(x for layout in layouts for x in layout.sum())))
    return in_order(found, (x.read(next(results), next(results), next(results)) for x in layouts))


class _Lines:
    """The rows and columns of a batch's members, laid end to end."""

    def __init__(self, batch: Batch, widths: NDArray[Any]) -> None:
        self._batch, self._widths, self._heights = batch, widths, -(-batch.lengths // widths)
        self._starts = starts_of(self._heights + widths)

    def sum(self) -> tuple[torch.Tensor, ...]:
        batch, device = self._batch, self._batch.device
        tiles, _ = batch.programs(
            -(-self._heights // _HEIGHT.value) * -(-self._widths // _WIDTH.value)
        )
        extremes = torch.full((len(batch.members), 3), -(2**31), dtype=torch.int32, device=device)
        totals = torch.zeros(len(batch.members), _TOTALS.value, dtype=torch.float64, device=device)
        lines = totals.new_zeros(int(self._starts[-1]), 2)
        table = batch.table(integers=[self._widths, self._heights, self._starts[:-1]])
        launch(
            _reply_sums,
            len(tiles),
            device,
            table,
            tiles,
            extremes,
            totals,
            lines,
            **batch.constants,
        )
        return extremes, totals, lines

    def read(
        self, extremes: NDArray[np.int32], totals: NDArray[Any], lines: NDArray[Any]
    ) -> Iterator[ReplyProfile]:
        peaks, lows, highs = (extremes ^ (extremes >> 31 & 0x7FFFFFFF)).view(np.float32).T.tolist()
        with np.errstate(invalid="ignore"):
            spreads = np.maximum(totals[:, 1] - totals[:, 0] ** 2 / self._batch.lengths, 0).tolist()
        counts, starts, lines = totals[:, 2:].astype(int).tolist(), self._starts, lines.T.copy()
        sums = (np.add.reduceat(lines, starts[:-1], axis=1).T / 2).tolist()  # Each is there twice.
        masses, energies = lines
        runs = itertools.starmap(slice, itertools.pairwise(starts.tolist()))
        for i, (size, own) in enumerate(zip(self._batch.lengths.tolist(), runs, strict=True)):
            numbers = size, peaks[i], -lows[i], highs[i], spreads[i], *counts[i], *sums[i]
            yield ReplyProfile._make([*numbers, masses[own], energies[own]])


def scale_lines(
    operands: Sequence[Any], rows: Sequence[Floats], columns: Sequence[Floats]
) -> list[Scaled]:
    def scale(batch: Batch) -> tuple[list[torch.Tensor], torch.Tensor, torch.Tensor]:
        factors = [x[i] for i in batch.members for x in (rows, columns)]
        starts, (blocks, firsts) = starts_of(list(map(len, factors))), batch.blocks(BLOCK)
        table = batch.table(integers=[starts[:-1:2], starts[1::2], np.diff(starts)[1::2]])
        out = torch.empty(len(blocks) * BLOCK, dtype=torch.float32, device=batch.device)
        peaks, energies = (
            out.new_zeros(len(batch.members), dtype=x) for x in (torch.int32, torch.float64)
        )
        arguments = (
            table,
            blocks,
            to_device(np.concatenate(factors), batch.device),
            out,
            peaks,
            energies,
        )
        launch(_scale_lines, len(blocks), batch.device, *arguments, **batch.constants, BLOCK=BLOCK)
        return (
            views(out, np.array(firsts) * BLOCK, batch.lengths),
            peaks.view(torch.float32),
            energies,
        )

    found = batches(operands)
    scaled = list(map(scale, found))
    numbers = (x.tolist() for x in download(*(x for _, *sums in scaled for x in sums)))
    return in_order(found, (map(Scaled, x, next(numbers), next(numbers)) for x, _, _ in scaled))


@triton.jit
def _ordered(value: tl.tensor) -> tl.tensor:
    """Return an int32 that is larger for a larger float32. The same flip of bits undoes it."""
    bits = value.to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _reply_sums(
    table: tl.tensor,
    tiles: tl.tensor,
    extremes: tl.tensor,
    totals: tl.tensor,
    lines: tl.tensor,
    X: tl.constexpr,
    BASE: tl.constexpr,
    VIA: tl.constexpr,
) -> None:
    """The sums are float64, in which no square overflows, and their order hardly matters."""
    row, tile = locate(table, tiles, 1)
    length, width = field(row, LENGTH, tl.int32), field(row, INTEGERS, tl.int32)
    height, lines = field(row, INTEGERS + 1, tl.int32), lines + 2 * tl.load(row + INTEGERS + 2)
    across = (width + _WIDTH - 1) // _WIDTH
    columns = tile % across * _WIDTH + tl.arange(0, _WIDTH)
    first, masked = tile // across * _HEIGHT, length < 0
    nothing = tl.zeros((_ROWS_AT_ONCE, _WIDTH), tl.int32)
    origin, _ = read_both(row, nothing, masked, X, None, None)  # Sums about it lose less.
    peak, low, high, still, zeros, kept_zeros = nothing, origin, origin, nothing, nothing, nothing
    distances = nothing.to(tl.float64)
    squares, masses, energies, last = (
        distances,
        distances,
        distances,
        tl.minimum(first + _HEIGHT, height),
    )
    while first < last:
        rows = first + tl.arange(0, _ROWS_AT_ONCE)
        places = rows[:, None].to(tl.int64) * width + columns[None, :]
        exists = (columns[None, :] < width) & (places < length)
        index = tl.where(exists, places.to(tl.int32), length)
        values, update = read_both(row, index, masked, X, BASE, VIA)
        is_still, is_zero = exists & (update == 0), exists & (values == 0)
        still, zeros = still + is_still.to(tl.int32), zeros + is_zero.to(tl.int32)
        kept_zeros += (is_still & is_zero).to(tl.int32)
        peak = tl.maximum(peak, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        values = tl.where(exists, values, origin)
        low, high = tl.minimum(low, values), tl.maximum(high, values)
        centred, size = (values - origin).to(tl.float64), tl.abs(update).to(tl.float64)
        distances, squares = distances + centred, squares + centred * centred
        masses, energies = masses + size, energies + size * size
        _add_lines(lines, rows, rows < height, size, size * size, 1)
        first += _ROWS_AT_ONCE
    _add_lines(lines, height + columns, columns < width, masses, energies, 0)
    extremes, totals = extremes + 3 * owner(tiles), totals + _TOTALS * owner(tiles)
    tl.atomic_max(extremes, tl.max(peak), sem="relaxed")
    tl.atomic_max(extremes + 1, _ordered(tl.min(low) * -1.0), sem="relaxed")
    tl.atomic_max(extremes + 2, _ordered(tl.max(high)), sem="relaxed")
    tl.atomic_add(totals, tl.sum(distances), sem="relaxed")
    tl.atomic_add(totals + 1, tl.sum(squares), sem="relaxed")
    tl.atomic_add(totals + 2, tl.sum(still).to(tl.float64), sem="relaxed")
    tl.atomic_add(totals + 3, tl.sum(zeros).to(tl.float64), sem="relaxed")
    tl.atomic_add(totals + 4, tl.sum(kept_zeros).to(tl.float64), sem="relaxed")


@triton.jit
def _add_lines(
    lines: tl.tensor,
    numbers: tl.tensor,
    exists: tl.tensor,
    masses: tl.tensor,
    energies: tl.tensor,
    AXIS: tl.constexpr,
) -> None:
    pairs = lines + 2 * numbers.to(tl.int64)
    tl.atomic_add(pairs, tl.sum(masses, AXIS), exists, sem="relaxed")
    tl.atomic_add(pairs + 1, tl.sum(energies, AXIS), exists, sem="relaxed")


@triton.jit
def _scale_lines(
    table: tl.tensor,
    blocks: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    peaks: tl.tensor,
    energies: tl.tensor,
    X: tl.constexpr,
    BASE: tl.constexpr,
    VIA: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, start = locate(table, blocks, BLOCK)
    lanes, width = tl.arange(0, BLOCK), field(row, INTEGERS + 2, tl.int32)
    index = start + lanes
    exists, values = (
        index < field(row, LENGTH, tl.int32),
        read(row, start, index, X, BASE, VIA, BLOCK),
    )
    values *= tl.load(factors + tl.load(row + INTEGERS) + index // width, exists, 0)
    values *= tl.load(factors + tl.load(row + INTEGERS + 1) + index % width, exists, 0)
    values = tl.where(values == 0, 0.0, values)
    tl.store(out + tl.program_id(0).to(tl.int64) * BLOCK + lanes, values)
    wide = values.to(tl.float64)
    tl.atomic_max(peaks + owner(blocks), peak_pattern(values), sem="relaxed")
    tl.atomic_add(energies + owner(blocks), tl.sum(wide * wide), sem="relaxed")
