"""Range codes a dense matrix of integers. ``docs/format.md`` specifies the stream.

An update's entry is about as large as its row's scale times its column's. Both are estimated from
the entries so far, in float64 operations that give the same bits everywhere.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros
from numpy import float64, int32, int64, uint64
from numpy.typing import NDArray

from fedcomp_kernels.jit import compiled, inlined, readable

from . import rangecoder
from .rangecoder import (
    FRESH,
    WORDS_PER_ENTRY,
    finish,
    get,
    get_number,
    get_plain,
    put,
    put_number,
    put_plain,
    start_reading,
)

# No stream of the range coder starts with this byte.
MARK = b"\xc1"

_COLUMN_BITS = 22
# A level is about twice the log2 of the expected magnitude, from 2^-10. Each has 128 models.
_LEVELS, _LEVEL_OF_ONE = 96, 20
_ZEROS = _LEVELS * 128
_SIGNS = _ZEROS + _LEVELS
_MODELS = _SIGNS + 27


def encode(integers: NDArray[Any], columns: int) -> bytes:
    """Code flat int32 values, taken as rows of fewer than 2^22. The last row may be short."""
    flat = readable(integers, int32)
    return MARK + rangecoder.written(
        lambda out: _encode(flat, columns, np.full(_MODELS, FRESH, int32), out), len(flat) // 4
    )


def decode(
    data: bytes, size: int, *, with_values: bool = True
) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
    """Return the positions and values of the non-zeros among ``size`` integers."""
    integers, models = np.zeros(size, int64), np.full(_MODELS, FRESH, int32)
    used = _decode(rangecoder.as_words(data[1:]), models, integers)
    if used < 0 or not with_values:
        raise ValueError("the stream's rows do not fit the tensor")
    if 4 * used < len(data) - 1:
        raise ValueError("the stream has bytes left over")
    positions = np.flatnonzero(integers != 0)
    return positions, integers[positions]


@inlined
def _begin_row(total: Any, done: Any, columns: Any) -> Any:
    """Return the prior's weight, what turns a column's sum into its share, and the row's sums."""
    mean = (total + 1.0) / (done + 8.0)
    prior = 2.0 * max(mean, 1.0)
    return prior, 1.0 / (total / columns + prior), prior, prior / mean


@inlined
def _level(expected: Any) -> Any:
    fixed = uint64(min(expected, 2.0**37) * 2048.0) | uint64(2)
    exponent = 63 - int64(leading_zeros(fixed))
    return 2 * (exponent - 1) + int64((fixed >> uint64(exponent - 1)) & uint64(1))


@inlined
def _tamed(magnitude: Any, expected: Any) -> Any:
    """One outlier must not set the scale of all that follows."""
    return min(float64(magnitude), 32.0 * (expected + 1.0))


@inlined
def _number_models(level: Any) -> Any:
    """Return where the range coder's ``kind`` and ``average`` put this level's models."""
    exponent = max(level - _LEVEL_OF_ONE, 0) >> 1
    return 128 * (level - exponent), 16 * exponent


@inlined
def _sign_model(integers: Any, at: Any, column: Any, columns: Any) -> Any:
    left = np.sign(integers[at - 1]) if column else 0
    above = np.sign(integers[at - columns]) if at >= columns else 0
    corner = np.sign(integers[at - columns - 1]) if column and at >= columns else 0
    return _SIGNS + 13 + 9 * left + 3 * above + corner


@compiled
def _encode(integers: Any, columns: int, models: Any, out: Any) -> int:
    """Return the number of words written, or -1 if ``out`` is too short."""
    coder = put_plain((uint64(0), uint64(2**64 - 1), 0), out, columns, _COLUMN_BITS)
    sums, total = np.zeros(columns, float64), 0.0
    for start in range(0, len(integers), columns):
        prior, to_share, found, shares = _begin_row(total, start, columns)
        for column in range(min(columns, len(integers) - start)):
            if coder[2] + WORDS_PER_ENTRY > len(out):
                return -1
            share, value = (sums[column] + prior) * to_share, int64(integers[start + column])
            expected = share * found / shares
            level = _level(expected)
            shares += share
            coder = put(coder, out, models, _ZEROS + level, value != 0)
            if value:
                kind, average = _number_models(level)
                coder, _ = put_number(coder, out, models, kind, average, abs(value))
                model = _sign_model(integers, start + column, column, columns)
                coder = put(coder, out, models, model, value < 0)
                size = _tamed(abs(value), expected)
                sums[column], total, found = sums[column] + size, total + size, found + size
    return int(finish(coder, out))


@compiled
def _decode(words: Any, models: Any, integers: Any) -> int:
    """Return the number of words read, or -1 if the rows or a magnitude cannot be right."""
    coder, width = get_plain(start_reading(words), words, uint64(0), _COLUMN_BITS)
    columns = int(int64(width))
    if columns < 1 or columns > len(integers):
        return -1
    sums, total = np.zeros(columns, float64), 0.0
    for start in range(0, len(integers), columns):
        prior, to_share, found, shares = _begin_row(total, start, columns)
        for column in range(min(columns, len(integers) - start)):
            share = (sums[column] + prior) * to_share
            expected = share * found / shares
            level = _level(expected)
            shares += share
            coder, is_set = get(coder, words, models, _ZEROS + level)
            if is_set:
                kind, average = _number_models(level)
                coder, _, number = get_number(coder, words, models, kind, average)
                if number > uint64(2**31):
                    return -1
                model = _sign_model(integers, start + column, column, columns)
                coder, negative = get(coder, words, models, model)
                magnitude = int64(number)
                integers[start + column] = -magnitude if negative else magnitude
                size = _tamed(magnitude, expected)
                sums[column], total, found = sums[column] + size, total + size, found + size
    return int(coder[2])
