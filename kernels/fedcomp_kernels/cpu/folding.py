"""Folding on a CPU, a tile of columns at a time. See ``fedcomp_kernels.folding``."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import float32, uint32, uint64

from fedcomp_kernels import noise, parallel
from fedcomp_kernels.folding import ORTHONORMAL, ROWS, SIGNS_IN_A_WORD, shifts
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


def unfold(sums: Floats, count: int, seed: int) -> Floats:
    values = np.empty(count, float32)
    _run(_unfold, frozen(sums, float32), values, count, len(sums) // ROWS, seed)
    return values


def _run(
    loop: Callable[..., None], source: Floats, target: Floats, count: int, columns: int, seed: int
) -> None:
    layout = columns, shifts(count, columns, seed), *map(uint32, noise.keys(seed))

    def task(start: int) -> None:
        loop(source, target, start, min(start + _COLUMNS_OF_A_TASK, columns), *layout)

    parallel.each(task, range(0, columns, _COLUMNS_OF_A_TASK), count)


@inlined
def _hadamard(tile: Any, width: Any) -> None:
    """Two stages in each pass."""
    for gap in 1, 4, 16:
        for group in range(ROWS // 4):
            row = group // gap * 4 * gap + group % gap
            a, b, c, d = tile[row], tile[row + gap], tile[row + 2 * gap], tile[row + 3 * gap]
            for i in range(width):
                p, q, r, s = a[i] + b[i], a[i] - b[i], c[i] + d[i], c[i] - d[i]
                a[i], b[i], c[i], d[i] = p + r, q + s, p - r, q - s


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
    tile, words = np.empty((ROWS, _TILE_STRIDE), float32), np.empty(_TILE, uint32)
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
        _hadamard(tile, width)
        for number in range(ROWS):
            for i in range(width):
                sums[uint64(number * columns + start + i)] = tile[number, i] * ORTHONORMAL


@compiled
def _unfold(
    sums: Any, x: Any, low: int, high: int, columns: int, offsets: Any, first: Any, second: Any
) -> None:
    tile, words = np.empty((ROWS, _TILE_STRIDE), float32), np.empty(_TILE, uint32)
    for start in range(low, high, _TILE):
        width = min(_TILE, high - start)
        for number in range(ROWS):
            for i in range(width):
                tile[number, i] = sums[uint64(number * columns + start + i)]
        _hadamard(tile, width)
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
