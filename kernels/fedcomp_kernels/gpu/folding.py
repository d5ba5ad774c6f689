"""Folding in Triton. See ``fedcomp_kernels.folding``.

A thread has one column, so a warp reads a run of each slice, and the transform stays in registers.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from fedcomp_kernels import folding
from fedcomp_kernels.operands import Difference

from .batch import gather
from .common import launch, noise_word, signed_keys

_ROWS = tl.constexpr(folding.ROWS)
_SIGNS_IN_A_WORD = tl.constexpr(folding.SIGNS_IN_A_WORD)
_ORTHONORMAL = tl.constexpr(float(folding.ORTHONORMAL))
# A GPU writes memory in sectors of this many values. Part of one takes longer than all of it.
_SECTOR, _WARP = tl.constexpr(8), tl.constexpr(32)
_TILE = 128
_VARYING = ["count", "columns", "slices", "first", "second"]


def fold(x: Any, columns: int, seed: int) -> torch.Tensor:
    values = gather([x], [None])[0] if isinstance(x, Difference) else x
    sums = torch.empty(folding.ROWS * columns, dtype=torch.float32, device=values.device)
    _launch(_fold, triton.cdiv(columns, _TILE), values, sums, seed)
    return sums


def unfold(sums: torch.Tensor, count: int, seed: int) -> torch.Tensor:
    values = torch.empty(count, dtype=torch.float32, device=sums.device)
    warps = triton.cdiv(len(sums) // folding.ROWS + _SECTOR.value, _WARP.value - _SECTOR.value)
    _launch(_unfold, triton.cdiv(warps * _WARP.value, _TILE), values, sums, seed)
    return values


def _launch(
    kernel: Any, programs: int, values: torch.Tensor, sums: torch.Tensor, seed: int
) -> None:
    count, columns = len(values), len(sums) // folding.ROWS
    slices = triton.cdiv(count, columns)
    layers = triton.cdiv(slices, folding.ROWS)
    offsets = sums.new_empty(layers * folding.ROWS, dtype=torch.int32)
    launch(_shifts, layers, sums.device, offsets, columns, *signed_keys(seed ^ folding.SHIFT_SEED))
    arguments = values, sums, offsets, count, columns, slices, *signed_keys(seed)
    launch(kernel, programs, sums.device, *arguments, TILE=_TILE)


@triton.jit(do_not_specialize=["columns", "first", "second"])
def _shifts(offsets: tl.tensor, columns: tl.tensor, first: tl.tensor, second: tl.tensor) -> None:
    """This is quicker than a copy of ``folding.shifts`` from the host."""
    number = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    words = noise_word(number, first, second).to(tl.uint64)
    tl.store(offsets + number, (words * columns.to(tl.uint64) >> 32).to(tl.int32))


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
    offsets: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Return the positions in the 64 slices from ``start``, which of them exist, and sign bits."""
    row = tl.arange(0, _ROWS)[:, None]
    width, number = columns.to(tl.uint32), start + row
    shifted = (column + tl.load(offsets + number)).to(tl.uint32)
    # Unless it is past the end of its slice, the unsigned difference is the larger of the two.
    at = number.to(tl.uint32) * width + tl.minimum(shifted, shifted - width)
    index = start // _SIGNS_IN_A_WORD * columns + column
    low, high = noise_word(index, first, second), noise_word(index + columns, first, second)
    word = tl.where(row < _SIGNS_IN_A_WORD, low ^ (low >> 16), high ^ (high >> 16))
    signs = (word << (31 - row % _SIGNS_IN_A_WORD).to(tl.uint32)) >> 31 << 31
    return at.to(tl.int32), at < tl.where(is_column, count, 0).to(tl.uint32), signs


@triton.jit
def _signed(values: tl.tensor, signs: tl.tensor) -> tl.tensor:
    return (values.to(tl.uint32, bitcast=True) ^ signs).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=_VARYING)
def _fold(
    values: tl.tensor,
    sums: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    slices: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    column = (tl.program_id(0) * TILE + tl.arange(0, TILE))[None, :]
    is_column, tile, start = column < columns, tl.zeros((_ROWS, TILE), tl.float32), slices * 0
    while start < slices:
        at, exists, signs = _layer(column, is_column, start, offsets, count, columns, first, second)
        loaded = tl.load(values + at, exists, 0, cache_modifier=".cg")  # Each is read only once.
        tile += _signed(loaded.to(tl.float32), signs)
        start += _ROWS
    places = tl.arange(0, _ROWS)[:, None] * columns + column
    tl.store(sums + places, _hadamard(tile, TILE), is_column)


@triton.jit(do_not_specialize=_VARYING)
def _unfold(
    values: tl.tensor,
    sums: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    slices: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Warps overlap by a sector's columns, so that each can write whole sectors of every slice."""
    thread = (tl.program_id(0) * TILE + tl.arange(0, TILE))[None, :]
    lane = thread % _WARP
    column = thread // _WARP * (_WARP - _SECTOR) + lane - _SECTOR
    places = tl.arange(0, _ROWS)[:, None] * columns + column
    is_column = column.to(tl.uint32) < columns.to(tl.uint32)
    tile = _hadamard(tl.load(sums + places, is_column, 0), TILE)
    start = slices * 0
    while start < slices:
        at, exists, signs = _layer(column, is_column, start, offsets, count, columns, first, second)
        is_own = (lane - (at & (_SECTOR - 1))).to(tl.uint32) < _WARP - _SECTOR
        tl.store(values + at, _signed(tile, signs), exists & is_own)
        start += _ROWS
