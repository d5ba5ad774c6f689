"""Folding on a CPU, a tile of columns at a time. See ``fedcomp_kernels.folding``."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import float32, float64, int32, uint32, uint64
from numpy.typing import NDArray

from fedcomp_kernels import noise, parallel
from fedcomp_kernels.folding import ORTHONORMAL, ROWS, SHIFT_SEED, SIGNS_IN_A_WORD
from fedcomp_kernels.jit import compiled, inlined, readable, writable
from fedcomp_kernels.operands import Sketched, Sparse
from fedcomp_kernels.reference import Floats
from fedcomp_kernels.sketching import in_segments
from fedcomp_kernels.vectors import LANES, convert, full, load, prefetch, rint, store, total, view

from .loops import append_beyond, noise_word
from .reading import materialize

# A tile fits a second-level cache, and eight of its rows the first. They are not a power of two
# apart, or they would collide there.
_TILE, _TILE_STRIDE = 512, 528
_COLUMNS_OF_A_TASK = 32 * _TILE
_SHIFT_SEED, _SPLITMIX = uint64(SHIFT_SEED), tuple(map(uint64, noise.SPLITMIX))


def fold(operands: Sequence[Any], columns: Sequence[int], seeds: Sequence[int]) -> list[Floats]:
    found = [np.empty(ROWS * count, float32) for count in columns]
    for x, sums, count, seed in zip(operands, found, columns, seeds, strict=True):
        _run(_fold, (readable(materialize(x), float32), sums), len(x), count, seed)
    return found


def fold_and_round(
    arrays: Sequence[Floats],
    columns: Sequence[int],
    seeds: Sequence[int],
    factors: Sequence[float],
    length: int,
) -> list[tuple[list[Sparse], float]]:
    """This never holds all the sums."""
    found = []
    for x, count, seed, factor in zip(arrays, columns, seeds, factors, strict=True):
        tasks = _run(_fold_and_round, (readable(x, float32), float(factor)), len(x), count, seed)
        positions, integers, ends, overlaps = zip(*tasks, strict=True)
        whole = Sparse(_by_row(positions, ends), _by_row(integers, ends))
        found.append((in_segments(whole, ROWS * count, length), sum(overlaps)))
    return found


def unfold(sums: Any, count: int, seed: int, gain: float = 1) -> Floats:
    """The sums may be integers, and are multiplied by ``gain`` as they are read."""
    values = np.empty(count, float32)
    arguments = float(gain), readable(sums), values
    _run(_unfold, arguments, count, len(sums) // ROWS, seed)
    return values


def add_unfolded(total: Floats, weight: float, x: Sketched, scales: Floats) -> None:
    """Add a multiple of what ``unfold`` and ``restore_lines`` give, without writing that out.

    ``scales`` has a factor for each row, and then for each column.
    """
    terms = float(weight), float(x.gain), float(x.offset), x.rows, x.width
    arguments = writable(total), readable(x.sums), scales, terms
    _run(_add_unfolded, arguments, len(total), len(x.sums) // ROWS, x.seed)


def _run(
    loop: Callable[..., Any], arguments: tuple[Any, ...], count: int, columns: int, seed: int
) -> list[Any]:
    """Call a loop for each range of columns."""
    halves = seed >> 32, seed & 2**32 - 1  # They have one type, whatever the seed's size.
    if columns <= _COLUMNS_OF_A_TASK:
        return [loop(*arguments, 0, columns, columns, halves)]

    def task(start: int) -> Any:
        return loop(*arguments, start, min(start + _COLUMNS_OF_A_TASK, columns), columns, halves)

    return parallel.each(task, range(0, columns, _COLUMNS_OF_A_TASK), count)


def _by_row(lists: Sequence[NDArray[np.int32]], ends: Sequence[Any]) -> NDArray[np.int32]:
    """Merge the tasks' lists, given where each row ends in each."""
    if len(lists) == 1:
        return lists[0]
    tasks = [(items, [0, *each.tolist()]) for items, each in zip(lists, ends, strict=True)]
    return np.concatenate([x[at[row] : at[row + 1]] for row in range(ROWS) for x, at in tasks])


@compiled
def _largest_zero(factor: Any) -> Any:
    """Return the largest float32 whose product with a positive factor rounds to zero."""
    value = np.nextafter(float32(0.5) / factor * float32(1 + 2**-21), float32(np.inf))
    while value * factor > 0.5:
        value = np.nextafter(value, float32(0))
    return value


@compiled
def _layout(count: int, columns: int, halves: Any) -> Any:
    """Return the columns, each slice's shift, and the keys of the signs."""
    seed = uint64(halves[0]) << uint64(32) | uint64(halves[1])
    offsets, (first, second) = np.empty(-(-count // columns), np.int32), _keys(seed ^ _SHIFT_SEED)
    for i in range(len(offsets)):
        offsets[i] = uint64(noise_word(i, first, second)) * uint64(columns) >> uint64(32)
    return columns, offsets, *_keys(seed)


@inlined
def _keys(seed: Any) -> Any:
    """As ``noise.keys``."""
    z = seed + _SPLITMIX[0]
    z = (z ^ z >> uint64(30)) * _SPLITMIX[1]
    z = (z ^ z >> uint64(27)) * _SPLITMIX[2]
    z ^= z >> uint64(31)
    return uint32(z), uint32(z >> uint64(32))


@inlined
def _three_stages(tile: Any, row: Any, gap: Any, width: Any) -> None:
    """Mix eight rows that are ``gap`` apart."""
    step = gap * _TILE_STRIDE
    for i in range(row * _TILE_STRIDE, row * _TILE_STRIDE + width, LANES):
        a, b = _butterfly(load(tile, i, LANES), load(tile, i + step, LANES))
        c, d = _butterfly(load(tile, i + 2 * step, LANES), load(tile, i + 3 * step, LANES))
        e, f = _butterfly(load(tile, i + 4 * step, LANES), load(tile, i + 5 * step, LANES))
        g, h = _butterfly(load(tile, i + 6 * step, LANES), load(tile, i + 7 * step, LANES))
        a, b, c, d, e, f, g, h = a + c, b + d, a - c, b - d, e + g, f + h, e - g, f - h
        for k, mixed in enumerate((a + e, b + f, c + g, d + h, a - e, b - f, c - g, d - h)):
            store(tile, i + k * step, LANES, mixed)


@inlined
def _butterfly(a: Any, b: Any) -> Any:
    return a + b, a - b


@compiled
def _new_tile() -> Any:
    """Return it flat, starting on a cache line."""
    room = np.empty(ROWS * _TILE_STRIDE + 16, float32)
    return room[int(np.int64(room.ctypes.data) * -1 % 64) // 4 :][: ROWS * _TILE_STRIDE]


@inlined
def _draw_signs(words: Any, number: Any, start: Any, width: Any, layout: Any) -> None:
    """Draw new words for a tile's columns, if this slice is the first to need them."""
    columns, _, first, second = layout
    index = number // SIGNS_IN_A_WORD * columns + start
    for i in range(0 if number % SIGNS_IN_A_WORD else width):
        word = noise_word(index + i, first, second)
        words[i] = word ^ (word >> uint32(16))


@inlined
def _signed(values: Any, words: Any, number: Any) -> Any:
    """Negate the values whose words have this slice's bit."""
    signs = words << 31 - number % SIGNS_IN_A_WORD & 1 << 31
    return view(view(values, uint32) ^ signs, float32)


@inlined
def _runs(count: Any, columns: Any, number: Any, column: Any, width: Any) -> Any:
    """A shifted slice wraps around, so a tile meets it in two runs: (tile, tensor, length)."""
    column -= columns * (column >= columns)
    origin, before_wrap = number * columns, min(width, columns - column)
    return (
        (0, origin + column, max(min(before_wrap, count - origin - column), 0)),
        (before_wrap, origin, min(width - before_wrap, count - origin)),
    )


@inlined
def _fold_tile(tile: Any, words: Any, x: Any, start: Any, width: Any, layout: Any) -> None:
    """Add up the slices and mix the rows, each eight as soon as they are whole and in cache."""
    columns, offsets, _, _ = layout
    slices = -(-len(offsets) // ROWS) * ROWS
    for number in range(slices):
        _draw_signs(words, number, start, width, layout)
        row = number % ROWS * _TILE_STRIDE
        for i in range(0, width if number < ROWS else 0, LANES):
            store(tile, row + i, LANES, full(float32(0)))
        column = start + (offsets[number] if number < len(offsets) else 0)
        for at, place, length in _runs(len(x), columns, number, column, width):
            for i in range(0, length, LANES):
                count, j = length - i, row + at + i
                values = _signed(load(x, place + i, count), load(words, at + i, count), number)
                store(tile, j, count, load(tile, j, count) + values)
        if number >= slices - ROWS and number % 8 == 7:
            _three_stages(tile, number % ROWS - 7, 1, width)
    for group in range(8):
        _three_stages(tile, group, 8, width)


@inlined
def _take_row(tile: Any, row: Any, width: Any, sums: Any) -> None:
    for i in range(0, width, LANES):
        store(sums, i, width - i, load(tile, row * _TILE_STRIDE + i, LANES) * ORTHONORMAL)


@compiled
def _fold(x: Any, sums: Any, low: int, high: int, columns: int, halves: Any) -> None:
    tile, words, layout = _new_tile(), np.empty(_TILE, uint32), _layout(len(x), columns, halves)
    for start in range(low, high, _TILE):
        width = min(_TILE, high - start)
        _fold_tile(tile, words, x, start, width, layout)
        for row in range(ROWS):
            _take_row(tile, row, width, sums[row * columns + start :])


@compiled
def _fold_and_round(x: Any, factor: float, low: int, high: int, columns: int, halves: Any) -> Any:
    """Return positions, integers, where each row ends in those, and the dot product."""
    tile, words, layout = _new_tile(), np.empty(_TILE, uint32), _layout(len(x), columns, halves)
    limit = _largest_zero(float32(factor))
    # Each row has its own part of both lists. Pages that are never written take no memory.
    room, block = (high - low + 3) | LANES, np.empty(_TILE, float32)
    places, sums = np.empty(ROWS * room, int32), np.empty(ROWS * room, float32)
    ends = np.arange(ROWS) * room
    for start in range(low, high, _TILE):
        width = min(_TILE, high - start)
        _fold_tile(tile, words, x, start, width, layout)
        for row in range(ROWS):
            _take_row(tile, row, width, block)
            at, end = row * columns + start, uint64(ends[row])
            ends[row] = append_beyond(limit, block, width, at, places, sums, end)
    # A kernel that uses an array's own sum takes SciPy's import with it into every process.
    counts, length = ends - np.arange(ROWS) * room, 0
    for row in range(ROWS):
        length += counts[row]
        ends[row] = length
    positions, integers = np.empty(length, int32), np.empty(length, int32)
    overlap, done = full(0.0), 0
    for row in range(ROWS):
        for i in range(0, counts[row], LANES):
            at, count = row * room + i, counts[row] - i
            found = load(sums, at, count)
            levels = rint(found * factor)
            store(positions, done + i, count, load(places, at, count))
            store(integers, done + i, count, convert(levels, int32))
            overlap += convert(found, float64) * convert(levels, float64)
        done += counts[row]
    return positions, integers, ends, total(overlap)


@inlined
def _unfold_tile(tile: Any, sums: Any, gain: float, start: Any, width: Any, columns: Any) -> None:
    for row in range(ROWS):
        for i in range(0, width, LANES):
            found = convert(load(sums, row * columns + start + i, width - i), float32)
            store(tile, row * _TILE_STRIDE + i, LANES, found * gain)
        if row % 8 == 7:
            _three_stages(tile, row - 7, 1, width)
    for group in range(8):
        _three_stages(tile, group, 8, width)


@inlined
def _unfolded(tile: Any, words: Any, number: Any, at: Any, count: Any) -> Any:
    """Return a vector of a slice's values."""
    values = load(tile, number % ROWS * _TILE_STRIDE + at, count) * ORTHONORMAL
    return _signed(values, load(words, at, count), number)


@compiled
def _unfold(gain: float, sums: Any, x: Any, low: int, high: int, columns: int, halves: Any) -> None:
    tile, words = _new_tile(), np.empty(_TILE, uint32)
    layout = _layout(len(x), columns, halves)
    for start in range(low, high, _TILE):
        width = min(_TILE, high - start)
        _unfold_tile(tile, sums, gain, start, width, columns)
        for number, shift in enumerate(layout[1]):
            _draw_signs(words, number, start, width, layout)
            for at, place, length in _runs(len(x), columns, number, start + shift, width):
                for i in range(0, length, LANES):
                    count = length - i
                    store(x, place + i, count, _unfolded(tile, words, number, at + i, count))


@compiled
def _add_unfolded(
    x: Any, sums: Any, scales: Any, terms: Any, low: int, high: int, columns: int, halves: Any
) -> None:
    tile, words, gain = _new_tile(), np.empty(_TILE, uint32), terms[1]
    layout = _layout(len(x), columns, halves)
    for start in range(low, high, _TILE):
        width = min(_TILE, high - start)
        _unfold_tile(tile, sums, gain, start, width, columns)
        for number, shift in enumerate(layout[1]):
            _draw_signs(words, number, start, width, layout)
            for run in _runs(len(x), columns, number, start + shift, width):
                _add_run(x, tile, words, number, run, scales, terms)


@inlined
def _add_run(x: Any, tile: Any, words: Any, number: Any, run: Any, scales: Any, terms: Any) -> None:
    """A run goes through the tensor's rows in turn."""
    (at, place, length), (weight, _, offset, rows, width) = run, terms
    row, column = divmod(place, width)
    while length > 0:
        part, factor = min(length, width - column), scales[row]
        for i in range(0, part, LANES):
            count = part - i
            prefetch(x, place + i + _TILE)
            values = _unfolded(tile, words, number, at + i, count) * factor
            values = values * load(scales, rows + column + i, count) + offset
            store(x, place + i, count, load(x, place + i, count) + values * weight)
        at, place, length, row, column = at + part, place + part, length - part, row + 1, 0
