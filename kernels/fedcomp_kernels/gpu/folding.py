"""Folding in Triton. See ``fedcomp_kernels.folding``.

A thread has one column, so a warp reads a run of each slice, and the transform stays in registers.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from fedcomp_kernels import folding
from fedcomp_kernels.operands import Difference

from .batch import gather
from .common import launch, noise_word, signed_keys
from .transfer import to_device

_ROWS = tl.constexpr(folding.ROWS)
_SIGNS_IN_A_WORD = tl.constexpr(folding.SIGNS_IN_A_WORD)
_ORTHONORMAL = tl.constexpr(float(folding.ORTHONORMAL))
_TILE = 128
_VARYING = ["count", "columns", "slices", "first", "second"]


def fold(x: Any, columns: int, seed: int) -> torch.Tensor:
    values = gather([x], [None])[0] if isinstance(x, Difference) else x
    sums = torch.empty(folding.ROWS * columns, dtype=torch.float32, device=values.device)
    _launch(_fold, values, sums, seed)
    return sums


def unfold(sums: torch.Tensor, count: int, seed: int) -> torch.Tensor:
    values = torch.empty(count, dtype=torch.float32, device=sums.device)
    _launch(_unfold, values, sums, seed)
    return values


def _launch(kernel: Any, values: torch.Tensor, sums: torch.Tensor, seed: int) -> None:
    count, columns = len(values), len(sums) // folding.ROWS
    shifts = folding.shifts(count, columns, seed)
    offsets = to_device(np.pad(shifts, (0, -len(shifts) % folding.ROWS)), sums.device)
    arguments = values, sums, offsets, count, columns, len(shifts), *signed_keys(seed)
    launch(kernel, triton.cdiv(columns, _TILE), sums.device, *arguments, TILE=_TILE)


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
    return at.to(tl.int32), at < tl.where(column < columns, count, 0).to(tl.uint32), signs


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
    tile, start = tl.zeros((_ROWS, TILE), tl.float32), slices * 0
    while start < slices:
        at, exists, signs = _layer(column, start, offsets, count, columns, first, second)
        tile += _signed(tl.load(values + at, exists, 0).to(tl.float32), signs)
        start += _ROWS
    places = tl.arange(0, _ROWS)[:, None] * columns + column
    tl.store(sums + places, _hadamard(tile, TILE), column < columns)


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
    column = (tl.program_id(0) * TILE + tl.arange(0, TILE))[None, :]
    places = tl.arange(0, _ROWS)[:, None] * columns + column
    tile, start = _hadamard(tl.load(sums + places, column < columns, 0), TILE), slices * 0
    while start < slices:
        at, exists, signs = _layer(column, start, offsets, count, columns, first, second)
        tl.store(values + at, _signed(tile, signs), exists)
        start += _ROWS
