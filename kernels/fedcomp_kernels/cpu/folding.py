"""Folding on a CPU, a tile of columns at a time. See ``fedcomp_kernels.folding``."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy import float32, uint32, uint64

from fedcomp_kernels import noise, parallel
from fedcomp_kernels.folding import ORTHONORMAL, ROWS, SHIFT_SEED, SIGNS_IN_A_WORD
from fedcomp_kernels.jit import compiled, frozen, inlined
from fedcomp_kernels.reference import Floats, materialize

from .loops import noise_word

# A tile fits a second-level cache. Its rows are not a power of two apart, or they would collide.
_TILE, _TILE_STRIDE = 1024, 1040
_COLUMNS_OF_A_TASK = 8 * _TILE


def fold(x: Any, columns: int, seed: int) -> Floats:
    sums = np.empty(ROWS * columns, float32)
    _run(_fold, frozen(materialize(x), float32), sums, len(x), columns, seed)
    return sums


def unfold(sums: Any, count: int, seed: int, gain: float = 1) -> Floats:
    """The sums may be integers, and are multiplied by ``gain`` as they are read."""
    values = np.empty(count, float32)
    _run(
        partial(_unfold, float32(gain)),
        frozen(sums, sums.dtype.type),
        values,
        count,
        len(sums) // ROWS,
        seed,
    )
    return values


def _run(
    loop: Callable[..., None], source: Any, target: Floats, count: int, columns: int, seed: int
) -> None:
    offsets = _shifts(count, columns, *map(uint32, noise.keys(seed ^ SHIFT_SEED)))
    layout = columns, offsets, *map(uint32, noise.keys(seed))

    def task(start: int) -> None:
        loop(source, target, start, min(start + _COLUMNS_OF_A_TASK, columns), *layout)

    parallel.each(task, range(0, columns, _COLUMNS_OF_A_TASK), count)


@compiled
def _shifts(count: int, columns: int, first: Any, second: Any) -> Any:
    offsets = np.empty(-(-count // columns), np.int32)
    for i in range(len(offsets)):
        offsets[i] = uint64(noise_word(i, first, second)) * uint64(columns) >> uint64(32)
    return offsets


@inlined
def _three_stages(tile: Any, first: Any, gap: Any) -> None:
    """Mix eight rows. Since ``gap`` is a constant, LLVM sees that they do not overlap."""
    for column in range(_TILE):
        i, step = uint64(first + column), uint64(gap)
        j, k, m = i + step, i + uint64(2) * step, i + uint64(3) * step
        half = uint64(4) * step
        a, b, c, d = tile[i], tile[j], tile[k], tile[m]
        e, f, g, h = tile[i + half], tile[j + half], tile[k + half], tile[m + half]
        a, b, c, d, e, f, g, h = a + b, a - b, c + d, c - d, e + f, e - f, g + h, g - h
        a, b, c, d, e, f, g, h = a + c, b + d, a - c, b - d, e + g, f + h, e - g, f - h
        tile[i], tile[j], tile[k], tile[m] = a + e, b + f, c + g, d + h
        tile[i + half], tile[j + half], tile[k + half], tile[m + half] = a - e, b - f, c - g, d - h


@inlined
def _hadamard(flat_tile: Any) -> None:
    for group in range(8):
        _three_stages(flat_tile, 8 * group * _TILE_STRIDE, _TILE_STRIDE)
    for group in range(8):
        _three_stages(flat_tile, group * _TILE_STRIDE, 8 * _TILE_STRIDE)


@compiled
def _new_tile() -> Any:
    """Return it flat, starting on a cache line."""
    room = np.zeros(ROWS * _TILE_STRIDE + 16, float32)
    return room[int(np.int64(room.ctypes.data) * -1 % 64) // 4 :][: ROWS * _TILE_STRIDE]


@inlined
def _draw_signs(words: Any, width: Any, index: Any, first: Any, second: Any) -> None:
    for i in range(width):
        word = noise_word(index + i, first, second)
        words[i] = word ^ (word >> uint32(16))


@inlined
def _runs(count: Any, columns: Any, number: Any, column: Any, width: Any) -> Any:
    """A shifted slice wraps around, so a tile meets it in two runs: (tile, tensor, length)."""
    column -= columns * (column >= columns)
    origin, before_wrap = number * columns, min(width, columns - column)
    return (
        (0, origin + column, max(min(before_wrap, count - origin - column), 0)),
        (before_wrap, origin, min(width - before_wrap, count - origin)),
    )


@compiled
def _fold(
    x: Any, sums: Any, low: int, high: int, columns: int, offsets: Any, first: Any, second: Any
) -> None:
    flat_tile, words = _new_tile(), np.empty(_TILE, uint32)
    tile = flat_tile.reshape(ROWS, _TILE_STRIDE)
    for start in range(low, high, _TILE):
        width = min(_TILE, high - start)
        tile[:, :width] = 0
        for number in range(len(offsets)):
            if number % SIGNS_IN_A_WORD == 0:
                index = number // SIGNS_IN_A_WORD * columns + start
                _draw_signs(words, width, index, first, second)
            row, bit = tile[number % ROWS], uint32(1 << number % SIGNS_IN_A_WORD)
            for at, place, length in _runs(len(x), columns, number, start + offsets[number], width):
                for i in range(length):
                    value, j = x[uint64(place + i)], uint64(at + i)
                    row[j] += -value if uint32(words[j] & bit) else value
        _hadamard(flat_tile)
        for number in range(ROWS):
            for i in range(width):
                sums[uint64(number * columns + start + i)] = tile[number, i] * ORTHONORMAL


@compiled
def _unfold(
    gain: Any,
    sums: Any,
    x: Any,
    low: int,
    high: int,
    columns: int,
    offsets: Any,
    first: Any,
    second: Any,
) -> None:
    flat_tile, words = _new_tile(), np.empty(_TILE, uint32)
    tile = flat_tile.reshape(ROWS, _TILE_STRIDE)
    for start in range(low, high, _TILE):
        width = min(_TILE, high - start)
        for number in range(ROWS):
            for i in range(width):
                tile[number, i] = float32(sums[uint64(number * columns + start + i)]) * gain
        _hadamard(flat_tile)
        for number in range(len(offsets)):
            if number % SIGNS_IN_A_WORD == 0:
                index = number // SIGNS_IN_A_WORD * columns + start
                _draw_signs(words, width, index, first, second)
            row, bit = tile[number % ROWS], uint32(1 << number % SIGNS_IN_A_WORD)
            for at, place, length in _runs(len(x), columns, number, start + offsets[number], width):
                for i in range(length):
                    j = uint64(at + i)
                    value = row[j] * ORTHONORMAL
                    x[uint64(place + i)] = -value if uint32(words[j] & bit) else value
