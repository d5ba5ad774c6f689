"""A rANS coder for many integers. ``docs/format.md`` specifies the stream.

It codes what the range coder does, but counts the symbols first and sends the counts. That takes
some hundreds of bytes, and leaves no branch to mispredict. A non-zero is one symbol, for its gap,
its sign and whether its magnitude is 1. The other magnitudes follow at the end.
"""

import struct
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros
from numpy import int32, int64, uint8, uint16, uint32, uint64
from numpy.typing import NDArray

from fedcomp_kernels.jit import compiled, inlined, readable

from . import rangecoder

# No stream of the range coder starts with this byte.
MARK = b"\xc0"

_HEADER = struct.Struct("<c3I")
# Contexts of gaps come first, then those of magnitudes. A cell is 256 * context + symbol.
_GAP_CONTEXTS = 68
_CELLS = (_GAP_CONTEXTS + 128) * 256
_PRECISION = 12
_TOTAL = 1 << _PRECISION
# A state stays in [2^16, 2^32), and gives or takes 16 bits at a time.
_FLOOR = 1 << 16


def encode(positions: NDArray[Any], values: NDArray[Any] | None) -> bytes:
    """Takes what ``rangecoder.encode`` takes."""
    at, integers = rangecoder.operands(positions, values)
    # Pages that are never written take no memory.
    cells, counts = np.empty(len(at) + len(integers), uint16), np.zeros(_CELLS, int32)
    plain = np.empty(len(at) + len(integers) * integers.itemsize // 4 + 1, uint32)
    symbols, plain_words = _classify(at, integers, cells, counts, plain)
    cells, plain = cells[:symbols], plain[:plain_words]
    used = _normalise(counts)
    words = np.empty(len(cells) + 4, uint16)
    words = words[_encode(cells, counts, words) :]
    table = rangecoder.encode(used, counts[used])
    header = _HEADER.pack(MARK, len(at), len(table), len(words))
    return b"".join(
        [header, table, words.astype("<u2", copy=False).data, plain.astype("<u4", copy=False).data]
    )


def decode(
    data: bytes, size: int, *, with_values: bool = True
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Undo :func:`encode`. Raises ValueError unless all positions are below ``size`` < 2^31."""
    if len(data) < _HEADER.size:
        raise ValueError("the stream's header is cut short")
    _, count, table_bytes, word_count = _HEADER.unpack_from(data)
    words_start = _HEADER.size + table_bytes
    plain_start = words_start + 2 * word_count
    if word_count < 4 or plain_start > len(data) or (len(data) - plain_start) % 4:
        raise ValueError("the stream's header does not match its length")
    if count > size:
        raise ValueError(f"the stream holds {count} non-zeros, but the tensor has {size} values")
    firsts, symbols, spans = _slots(*rangecoder.decode(data[_HEADER.size : words_start], _CELLS))
    words = readable(np.frombuffer(data, "<u2", word_count, words_start), uint16)
    plain = np.append(np.frombuffer(data, "<u4", offset=plain_start), np.zeros(2, uint32))
    positions, values = np.empty(count, int32), np.empty(count if with_values else 0, int64)
    if not _decode(words, plain, size, firsts, symbols, spans, positions, values):
        raise ValueError(f"the stream does not end where a tensor of {size} values does")
    return positions, values


def _normalise(counts: NDArray[np.int32]) -> NDArray[np.intp]:
    """Scale each context's counts, in place, to a sum of ``_TOTAL``. Return the cells in use."""
    table = counts.reshape(-1, 256)
    contexts = np.flatnonzero(table.any(axis=1))
    rows = table[contexts].astype(int64)
    spare = _TOTAL - np.count_nonzero(rows, axis=1, keepdims=True)
    shares = rows * spare // rows.sum(axis=1, keepdims=True) + (rows > 0)
    shares[np.arange(len(rows)), rows.argmax(axis=1)] += _TOTAL - shares.sum(axis=1)
    table[contexts] = shares
    return np.flatnonzero(counts != 0)


def _slots(cells: NDArray[np.int32], shares: NDArray[np.int64]) -> tuple[NDArray[Any], ...]:
    """Return each context's first slot, each slot's symbol, and each cell's share and start."""
    contexts, rows = np.unique(cells >> 8, return_inverse=True)
    in_range = len(cells) and shares.min() > 0 and shares.max() <= _TOTAL
    if not in_range or (np.bincount(rows, shares) != _TOTAL).any():
        raise ValueError("the stream's table of frequencies is wrong")
    firsts = np.zeros(_CELLS // 256, uint32)
    firsts[contexts] = np.arange(len(contexts)) * _TOTAL
    spans = np.zeros(_CELLS, uint32)
    spans[cells] = (shares << 16) | ((np.cumsum(shares) - shares) % _TOTAL)
    return firsts, np.repeat(cells.astype(uint8), shares), spans


@inlined
def _split(number: Any) -> Any:
    """Return a number's class (1, 2, 3, 4-5, 6-7, 8-11, ...), and how many bits that leaves."""
    spare = uint64(62) - uint64(leading_zeros(number | uint64(2)))
    return uint64(2) * spare + (number >> spare) - uint64(1), spare


@inlined
def _expect(average: Any, seen: Any) -> Any:
    """Update a moving average, kept in sixteenths."""
    return (uint64(7) * average + uint64(16) * seen) >> uint64(3)


@inlined
def _gap_context(average: Any) -> Any:
    return min(average >> uint64(2), uint64(4) + (average >> uint64(5)))


@inlined
def _magnitude_context(average: Any) -> Any:
    return uint64(_GAP_CONTEXTS) + (average >> uint64(4))


@inlined
def _write(writer: Any, out: Any, number: Any, bits: Any) -> Any:
    """Append up to 32 low bits. A word is always stored, and only sometimes left behind."""
    pending, held, position = writer
    pending |= (number & ((uint64(1) << bits) - uint64(1))) << held
    out[position] = pending
    full = (held + bits) & uint64(32)
    return pending >> full, held + bits - full, position + (full >> uint64(5))


@compiled
def _classify(positions: Any, values: Any, cells: Any, counts: Any, plain: Any) -> tuple[Any, Any]:
    """Write the cells, and the bits that their classes leave. Return how many of each array."""
    writer = uint64(0), uint64(0), uint64(0)
    large, found = np.empty(len(values) + 1, uint32), uint64(0)
    previous, average, was_negative = int64(-1), uint64(0), False
    for i in range(len(positions)):
        distance, previous = uint64(int64(positions[i]) - previous), int64(positions[i])
        value = int64(values[i]) if len(values) else 1
        is_unit, negative = abs(value) == 1, bool(value < 0)
        large[found] = i
        found += uint64(not is_unit)
        gap_class, spare = _split(distance)
        seen = uint64(2) * gap_class + uint64(is_unit)
        cell = uint64(256) * _gap_context(average) + uint64(2) * seen
        cell += uint64(negative != was_negative)
        cells[i], average, was_negative = cell, _expect(average, seen), negative
        counts[cell] += 1
        writer = _write(writer, plain, distance, spare)
    average, rest = uint64(0), cells[len(positions) :]
    for i in range(int64(found)):
        number = uint64(abs(int64(values[large[i]]))) - uint64(1)
        seen, spare = _split(number)
        cell = uint64(256) * _magnitude_context(average) + seen
        rest[i], average = cell, _expect(average, seen)
        counts[cell] += 1
        if spare > 32:
            writer = _write(writer, plain, number, uint64(32))
            number, spare = number >> uint64(32), spare - uint64(32)
        writer = _write(writer, plain, number, spare)
    plain[writer[2]] = writer[0]
    return len(positions) + int64(found), int64(writer[2] + uint64(writer[1] > 0))


@compiled
def _encode(cells: Any, shares: Any, words: Any) -> int:
    """Code backwards with two states in turn, and return where in ``words`` the stream starts."""
    starts, total = np.empty(_CELLS, uint16), 0
    for cell in range(_CELLS):
        starts[cell] = total
        total = (total + shares[cell]) & (_TOTAL - 1)
    state, other, at = uint32(_FLOOR), uint32(_FLOOR), uint64(len(words))
    for i in range(len(cells) - 1, -1, -1):
        cell = cells[uint64(i)]
        share = uint32(shares[cell])
        spills = uint64(state >> uint32(32 - _PRECISION) >= share)
        words[at - uint64(1)] = state
        at -= spills
        state = uint32(state >> (uint64(16) * spills))
        state, other = other, uint32(state + (state // share) * (_TOTAL - share) + starts[cell])
    at -= uint64(4)
    for i, word in enumerate((other, state)):
        words[int64(at) + 2 * i], words[int64(at) + 2 * i + 1] = word, word >> uint32(16)
    return int(at)


@inlined
def _symbol(reader: Any, words: Any, context: Any, firsts: Any, symbols: Any, spans: Any) -> Any:
    state, other, at = reader
    slot = state & uint64(_TOTAL - 1)
    symbol = uint64(symbols[firsts[context] + slot])
    span = uint64(spans[uint64(256) * context + symbol])
    state = (span >> uint64(16)) * (state >> uint64(_PRECISION)) + slot - (span & uint64(0xFFFF))
    is_low = state < uint64(_FLOOR)
    filled = (state << uint64(16)) | uint64(words[min(at, uint64(len(words) - 1))])
    return (other, filled if is_low else state, at + uint64(is_low)), symbol


@inlined
def _read(plain: Any, bit: Any, bits: Any) -> Any:
    word = min(bit >> uint64(5), uint64(len(plain) - 2))
    pair = uint64(plain[word]) | (uint64(plain[word + uint64(1)]) << uint64(32))
    return (pair >> (bit & uint64(31))) & ((uint64(1) << bits) - uint64(1))


@inlined
def _number(plain: Any, bit: Any, number_class: Any) -> Any:
    spare = (max(number_class, uint64(1)) - uint64(1)) >> uint64(1)
    number = (number_class + uint64(1) - uint64(2) * spare) << spare
    number |= _read(plain, bit, min(spare, uint64(32)))
    if spare > 32:
        number |= _read(plain, bit + uint64(32), spare - uint64(32)) << uint64(32)
    return number, bit + spare


@compiled
def _decode(
    words: Any,
    plain: Any,
    size: int,
    firsts: Any,
    symbols: Any,
    spans: Any,
    positions: Any,
    values: Any,
) -> bool:
    """Return whether every position is in the tensor, and both streams end as they should."""
    first = uint64(words[0]) | (uint64(words[1]) << uint64(16))
    reader = first, uint64(words[2]) | (uint64(words[3]) << uint64(16)), uint64(4)
    large, found = np.empty(len(positions) + 1, uint32), uint64(0)
    previous, average, negative, bit = int64(-1), uint64(0), uint64(0), uint64(0)
    for i in range(len(positions)):
        reader, symbol = _symbol(reader, words, _gap_context(average), firsts, symbols, spans)
        distance, bit = _number(plain, bit, symbol >> uint64(2))
        if distance >= uint64(size - previous):
            return False
        previous += int64(distance)
        positions[i], average = previous, _expect(average, symbol >> uint64(1))
        if len(values):
            negative ^= symbol & uint64(1)
            values[i], large[found] = 1 - 2 * int64(negative), i
            found += uint64(symbol & uint64(2) == 0)
    average = uint64(0)
    for i in range(int64(found)):
        reader, symbol = _symbol(reader, words, _magnitude_context(average), firsts, symbols, spans)
        if symbol > 125:
            return False
        number, bit = _number(plain, bit, symbol)
        values[large[i]] *= int64(number + uint64(1))
        average = _expect(average, symbol)
    settled = reader[0] == _FLOOR and reader[1] == _FLOOR and reader[2] == len(words)
    return bool(settled and (int64(bit) + 31) // 32 == len(plain) - 2)
