"""Folding in Triton. See ``fedcomp_kernels.folding``.

A thread has one column, so a warp reads a run of each slice, and the transform stays in registers.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from fedcomp_kernels import folding
from fedcomp_kernels.operands import Difference, Sparse

from .batch import (
    INTEGERS,
    KEYS,
    LENGTH,
    VALUES,
    Batch,
    address,
    batches,
    field,
    gather,
    in_order,
    locate,
    starts_of,
    views,
)
from .common import launch, noise_word, signed_keys
from .sparse import round_nearest

_ROWS = tl.constexpr(folding.ROWS)
_SIGNS_IN_A_WORD = tl.constexpr(folding.SIGNS_IN_A_WORD)
_ORTHONORMAL = tl.constexpr(float(folding.ORTHONORMAL))
# A GPU writes memory in sectors of this many values. Part of one takes longer than all of it.
_SECTOR, _WARP = tl.constexpr(8), tl.constexpr(32)
_TILE = 128


def fold(
    operands: Sequence[Any], columns: Sequence[int], seeds: Sequence[int]
) -> list[torch.Tensor]:
    def fold_batch(batch: Batch) -> list[torch.Tensor]:
        counts = batch.own(columns)
        starts, (tiles, _) = starts_of(folding.ROWS * counts), batch.programs(-(-counts // _TILE))
        sums = torch.empty(int(starts[-1]), dtype=torch.float32, device=batch.device)
        shift_keys = [_shift_keys(seeds[i]) for i in batch.members]
        table = batch.table(seeds, integers=[counts, starts[:-1], shift_keys])
        launch(_fold, len(tiles), batch.device, table, tiles, sums, batch.constants["X"], _TILE)
        return views(sums, starts, folding.ROWS * counts)

    if any(isinstance(x, Difference) for x in operands):
        operands = gather(operands, [None] * len(operands))
    found = batches(operands)
    return in_order(found, map(fold_batch, found))


def fold_and_round(
    arrays: Sequence[torch.Tensor],
    columns: Sequence[int],
    seeds: Sequence[int],
    factors: Sequence[float],
    length: int,
) -> list[tuple[list[Sparse], float]]:
    """The segments stay on the device."""
    return round_nearest(fold(arrays, columns, seeds), factors, length)


def unfold(sums: torch.Tensor, count: int, seed: int) -> torch.Tensor:
    values, columns = sums.new_empty(count), len(sums) // folding.ROWS
    warps = triton.cdiv(columns + _SECTOR.value, _WARP.value - _SECTOR.value)
    keys = *signed_keys(seed), *signed_keys(seed ^ folding.SHIFT_SEED)
    arguments = values, sums, count, columns, *keys, _TILE
    launch(_unfold, triton.cdiv(warps * _WARP.value, _TILE), sums.device, *arguments)
    return values


def _shift_keys(seed: int) -> int:
    """Return both in one integer."""
    low, high = signed_keys(seed ^ folding.SHIFT_SEED)
    return high << 32 | low % 2**32


@triton.jit
def _hadamard(tile: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Each stage pairs neighbours and moves that bit of the row to the top, so all end in place."""
    for _ in tl.static_range(6):
        even, odd = tl.split(tl.permute(tl.reshape(tile, (_ROWS // 2, 2, TILE)), (0, 2, 1)))
        tile = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (2, 0, 1)), (_ROWS, TILE))
    return tile * _ORTHONORMAL


@triton.jit
def _layer(
    column: tl.tensor,
    is_column: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    keys: tl.tuple,
) -> tuple[tl.tensor, ...]:
    """Return the positions in the 64 slices from ``start``, which of them exist, and sign bits."""
    row = tl.arange(0, _ROWS)[:, None]
    width, number = columns.to(tl.uint32), start + row
    shift = noise_word(number, keys[2], keys[3]).to(tl.uint64) * width.to(tl.uint64) >> 32
    shifted = column.to(tl.uint32) + shift.to(tl.uint32)
    # Unless it is past the end of its slice, the unsigned difference is the larger of the two.
    at = number.to(tl.uint32) * width + tl.minimum(shifted, shifted - width)
    index = start // _SIGNS_IN_A_WORD * columns + column
    low, high = noise_word(index, keys[0], keys[1]), noise_word(index + columns, keys[0], keys[1])
    word = tl.where(row < _SIGNS_IN_A_WORD, low ^ (low >> 16), high ^ (high >> 16))
    signs = (word << (31 - row % _SIGNS_IN_A_WORD).to(tl.uint32)) >> 31 << 31
    return at.to(tl.int32), at < tl.where(is_column, count, 0).to(tl.uint32), signs


@triton.jit
def _signed(values: tl.tensor, signs: tl.tensor) -> tl.tensor:
    return (values.to(tl.uint32, bitcast=True) ^ signs).to(tl.float32, bitcast=True)


@triton.jit
def _fold(
    table: tl.tensor, tiles: tl.tensor, sums: tl.tensor, X: tl.constexpr, TILE: tl.constexpr
) -> None:
    row, first = locate(table, tiles, TILE)
    values, count = address(row, VALUES, X), field(row, LENGTH, tl.int32)
    columns, both = field(row, INTEGERS, tl.int32), tl.load(row + INTEGERS + 2)
    low, high = field(row, KEYS, tl.int32), field(row, KEYS + 1, tl.int32)
    keys = low, high, both.to(tl.int32), (both >> 32).to(tl.int32)
    column, slices = (first + tl.arange(0, TILE))[None, :], (count - 1) // columns + 1
    is_column, tile, start = column < columns, tl.zeros((_ROWS, TILE), tl.float32), slices * 0
    while start < slices:
        at, exists, signs = _layer(column, is_column, start, count, columns, keys)
        loaded = tl.load(values + at, exists, 0, cache_modifier=".cg")  # Each is read only once.
        tile += _signed(loaded.to(tl.float32), signs)
        start += _ROWS
    places = tl.arange(0, _ROWS)[:, None] * columns + column
    tl.store(sums + tl.load(row + INTEGERS + 1) + places, _hadamard(tile, TILE), is_column)


@triton.jit(do_not_specialize=["count", "columns", "first", "second", "third", "fourth"])
def _unfold(
    values: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    fourth: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Warps overlap by a sector's columns, so that each can write whole sectors of every slice."""
    thread = (tl.program_id(0) * TILE + tl.arange(0, TILE))[None, :]
    lane = thread % _WARP
    column = thread // _WARP * (_WARP - _SECTOR) + lane - _SECTOR
    places = tl.arange(0, _ROWS)[:, None] * columns + column
    is_column = column.to(tl.uint32) < columns.to(tl.uint32)
    tile = _hadamard(tl.load(sums + places, is_column, 0), TILE)
    keys, slices = (first, second, third, fourth), (count - 1) // columns + 1
    start = slices * 0
    while start < slices:
        at, exists, signs = _layer(column, is_column, start, count, columns, keys)
        is_own = (lane - (at & (_SECTOR - 1))).to(tl.uint32) < _WARP - _SECTOR
        tl.store(values + at, _signed(tile, signs), exists & is_own)
        start += _ROWS
