"""Rice codes for many sparse integers. ``docs/format.md`` specifies the stream.

It is ten times as fast as the range coder, and as small where values are independent. No code
depends on an earlier one but through a running sum, so every step can also run in parallel.

There are three lists of numbers: the gaps between non-zeros, the gaps between those of them whose
magnitude is not 1, and what those magnitudes have above 2.
"""

import struct
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros
from numpy import int32, int64, uint8, uint32, uint64
from numpy.typing import NDArray

from fedcomp_kernels.jit import brief, compiled, inlined, readable
from fedcomp_kernels.vectors import (
    LANES,
    convert,
    full,
    load,
    load_word,
    mask_bits,
    store,
    store_word,
)
from fedcomp_kernels.vectors import total as lanes_total

# No stream of the range coder starts with these bytes. The second is for a short header.
MARKS = MARK, SHORT_MARK = b"\xc2", b"\xc3"
LARGEST = 2**15
# The mark, the counts of non-zeros and of large ones, and the bytes of each list's quotients.
_HEADERS = {MARK: struct.Struct("<c5I"), SHORT_MARK: struct.Struct("<c5H")}
# Each block of numbers has its own width of remainder, in half a byte.
BLOCK, WIDEST = 128, 15

# For each byte, where its ones are, and how many.
_BITS = np.arange(256)[:, None] >> np.arange(LANES) & 1
_ONES = np.argsort(1 - _BITS, kind="stable").astype(np.int8).reshape(-1)
_COUNTS = _BITS.sum(axis=1).astype(uint8)
_PADDING = 8  # So that a whole word can be read from a stream's last byte.


def can_encode(values: NDArray[Any]) -> bool:
    """Whether no magnitude is beyond ``LARGEST``."""
    return _can_encode(readable(values, int32 if values.dtype == int32 else int64))


def encode(positions: NDArray[Any], values: NDArray[Any]) -> bytes:
    """Code ascending positions below 2^22, and non-zero values of magnitudes up to ``LARGEST``."""
    if len(values) != len(positions):
        raise ValueError(f"{len(positions)} positions came with {len(values)} values")
    body, *numbers = _encode(readable(positions, int32), readable(values, int32))
    return b"".join([write_header(len(positions), *numbers), body.data])


def write_header(*numbers: int) -> bytes:
    mark = SHORT_MARK if max(numbers) < 2**16 else MARK
    return _HEADERS[mark].pack(mark, *numbers)


def read_header(data: bytes, size: int) -> tuple[int, ...]:
    """Return the header's length, and then its five numbers."""
    header = _HEADERS.get(data[:1])
    if not header or len(data) < header.size:
        raise ValueError("the stream's header is cut short")
    _, count, large, *lengths = header.unpack_from(data)
    if not large <= count <= min(size, 8 * len(data)):
        raise ValueError(f"the stream holds {count} non-zeros, but the tensor has {size} values")
    return header.size, count, large, *lengths


def _padded(data: bytes) -> NDArray[np.uint8]:
    """Return a stream as the loops read it."""
    return np.frombuffer(data + bytes(_PADDING), uint8)


def decode(
    data: bytes, size: int, *, with_values: bool = True
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Undo :func:`encode`. Raises ValueError unless all positions are below ``size`` < 2^31."""
    if not with_values:
        raise ValueError("the stream has values where none belong")
    header = read_header(data, size)
    is_whole, positions, values = _decode(_padded(data), size, header)
    if not is_whole:
        raise ValueError(f"the stream does not end where a tensor of {size} values does")
    return positions, values


def decode_narrow(data: bytes, size: int) -> NDArray[np.int8] | None:
    """As :func:`decode`, but return all the integers, or None if a byte cannot hold them."""
    is_whole, fits, integers = _decode_narrow(_padded(data), size, read_header(data, size))
    if not is_whole:
        raise ValueError(f"the stream does not end where a tensor of {size} values does")
    return integers if fits else None


def locate(data: bytes, size: int) -> tuple[tuple[int, ...], NDArray[np.int64]]:
    """Return :func:`read_header`, and a row for each block, so that all can be decoded at once.

    A row has the bits at which its quotients and its remainders start, its width and its length.
    Raises ValueError unless they all lie within the stream.
    """
    header = read_header(data, size)
    is_whole, blocks = _locate(_padded(data), header)
    if not is_whole:
        raise ValueError("the stream's lists do not fit its length")
    return header, blocks


@brief
def _can_encode(values: Any) -> bool:
    fits = True
    for i in range(len(values)):
        fits &= (values[i] >= -LARGEST) & (values[i] <= LARGEST)
    return fits


@compiled
def _encode(positions: Any, values: Any) -> tuple[Any, int, int, int, int]:
    """Return all that follows the header, and the header's last four numbers."""
    lists, signs = np.empty((3, len(values)), uint32), np.empty(len(values) // 8 + 9, uint8)
    large = _to_lists(positions, values, lists[0], lists[1], lists[2], signs)
    a, b, c = _write(lists[0]), _write(lists[1][:large]), _write(lists[2][:large])
    body = np.concatenate((signs[: -(-len(values) // 8)], *a, *b, *c))
    return body, large, len(a[1]), len(b[1]), len(c[1])


@inlined
def _lowest(bits: Any) -> Any:
    return int64(trailing_zeros(bits))


@inlined
def _to_lists(
    positions: Any, values: Any, gaps: Any, places: Any, excesses: Any, signs: Any
) -> int:
    """Fill the three lists and the signs. Return the length of the last two lists."""
    if len(positions):
        gaps[0] = positions[0]
    later = positions[1:]
    for i in range(len(later)):
        gaps[uint64(i + 1)] = later[i] - positions[i] - 1
    large, previous = 0, -1
    for start in range(0, len(values), LANES):
        run = load(values, start, len(values) - start)
        store_word(signs, start // 8, mask_bits(run <= -1))
        found = mask_bits(run > 1) | mask_bits(run <= -2)
        while found:
            place, found = start + _lowest(found), found & found - uint64(1)
            places[large], excesses[large] = place - previous - 1, abs(values[place]) - 2
            large, previous = large + 1, place
    return large


@inlined
def _total(numbers: Any, shift: Any) -> Any:
    sums = full(uint32(0))
    for i in range(0, len(numbers), LANES):
        sums += load(numbers, i, len(numbers) - i) >> shift
    return int64(lanes_total(sums))


@inlined
def _leading_zeros(number: Any) -> Any:
    return int64(leading_zeros(number | uint64(1)))


@inlined
def _best_width(run: Any) -> Any:
    """Return a block's width, and the sum of its quotients."""
    mean = uint64(_total(run, 0) // len(run))
    width = min(max(62 - _leading_zeros(mean), 0), WIDEST)
    total = _total(run, width)
    while width < WIDEST and len(run) < total:
        wider = _total(run, width + 1)
        if wider + len(run) >= total:
            break
        width, total = width + 1, wider
    return width, total


@compiled
def _write(numbers: Any) -> tuple[Any, Any, Any]:
    """Return a list's widths, quotients and remainders."""
    blocks, bits = -(-len(numbers) // BLOCK), len(numbers)
    widths, halves = np.empty(blocks, uint8), np.zeros(-(-blocks // 2), uint8)
    for block in range(blocks):
        width, total = _best_width(numbers[block * BLOCK : (block + 1) * BLOCK])
        halves[block >> 1] |= width << 4 * (block & 1)
        widths[block], bits = width, bits + total
    quotients, remainders = np.empty(bits // 8 + 9, uint8), np.empty(2 * len(numbers) + 8, uint8)
    _write_quotients(numbers, widths, np.zeros(bits, uint8), quotients)
    length = _write_remainders(numbers, widths, remainders)
    return halves, quotients[: -(-bits // 8)], remainders[:length]


@inlined
def _write_quotients(numbers: Any, widths: Any, flags: Any, out: Any) -> None:
    """A byte is set for each bit, so that no store waits for another. Then they are gathered."""
    bit = uint64(0)
    for block in range(len(widths)):
        run, width = numbers[block * BLOCK : (block + 1) * BLOCK], uint64(widths[block])
        for i in range(len(run)):
            bit += (uint64(run[i]) >> width) + uint64(1)
            flags[bit - uint64(1)] = 1
    for i in range(0, len(flags), LANES):
        store_word(out, i // 8, mask_bits(load(flags, i, len(flags) - i) > 0))


@inlined
def _write_remainders(numbers: Any, widths: Any, out: Any) -> Any:
    """Return their bytes. A word is stored after every three, full or not."""
    byte, pending, held = int64(0), uint64(0), uint64(0)
    for block in range(len(widths)):
        run, width = numbers[block * BLOCK : (block + 1) * BLOCK], uint64(widths[block])
        mask = (uint64(1) << width) - uint64(1)
        for i in range(0, len(run) if width else 0, 3):
            left, at = uint64(min(len(run) - i, 3)), uint64(i)
            three = uint64(run[at]) & mask
            if left > uint64(1):
                three |= (uint64(run[at + uint64(1)]) & mask) << width
            if left > uint64(2):
                three |= (uint64(run[at + uint64(2)]) & mask) << width + width
            pending, held = pending | three << held, held + left * width
            store_word(out, byte, pending)
            byte, pending = byte + int64(held >> uint64(3)), pending >> (held & ~uint64(7))
            held &= uint64(7)
    return byte + (held > 0)


@inlined
def _bits_at(data: Any, bit: Any) -> Any:
    """Return the stream from this bit on. The lowest 57 bits of the result are all from it."""
    return load_word(data, bit >> 3) >> uint64(bit & 7)


@inlined
def _read(data: Any, start: Any, length: Any, count: Any, sums: Any) -> Any:
    """Read a list whose quotients take ``length`` bytes.

    Each number is a gap, and ``sums`` gets the position that it leads to. That has room for a
    vector more. Return the byte after the list or -1, and the last position.
    """
    first, end = start + -(-count // (2 * BLOCK)), len(data) - _PADDING
    if start < 0 or first + length > end or length >= 2**27:
        return -1, 0
    found = 0
    for byte in range(length):
        ones = int64(data[uint64(first + byte)])
        store(sums, found, LANES, convert(load(_ONES, LANES * ones, LANES), int32) + 8 * byte)
        found += _COUNTS[ones]
        if found > count:
            return -1, 0
    bit, previous, position = 8 * (first + length), -1, -1
    for block in range(-(-count // BLOCK) if found == count else 0):
        run = sums[block * BLOCK : min((block + 1) * BLOCK, count)]
        width = int64(_bits_at(data, 8 * start + 4 * block) & uint64(15))
        if bit + width * len(run) > 8 * end:
            return -1, 0
        mask, origin = (1 << width) - 1, previous + 1
        previous, rest = run[len(run) - 1] + 0, position
        for i in range(len(run)):  # The quotients up to here add up to the zeros since the origin.
            rest += int(int64(_bits_at(data, bit)) & mask) + 1
            position = ((run[i] - origin - i) << width) + rest
            run[i], bit = position, bit + width
    return (bit + 7) // 8 if found == count else -1, position


@compiled
def _decode(data: Any, size: int, header: Any) -> tuple[bool, Any, Any]:
    """The first result says that all positions are in the tensor, and the stream ends well."""
    signs, count, large = header[:3]
    positions, values = np.empty(count + LANES, int32), np.empty(count, int32)
    places, excesses = np.empty(large + LANES, int32), np.empty(large + LANES, int32)
    byte, position = _read(data, signs + -(-count // 8), header[3], count, positions)
    byte, place = _read(data, byte, header[4], large, places)
    byte, _ = _read(data, byte, header[5], large, excesses)
    if byte != len(data) - _PADDING or position >= size or place >= count:
        return False, positions[:count], values
    for start in range(0, count, 32):
        bits, run = uint32(load_word(data, signs + start // 8)), values[start : start + 32]
        for i in range(len(run)):
            run[i] = 1 - 2 * int32(uint32(bits >> uint32(i)) & uint32(1))
    for i in range(large):
        values[places[i]] *= excesses[i] - (excesses[i - 1] if i else -1) + 1
    return True, positions[:count], values


@compiled
def _decode_narrow(data: Any, size: int, header: Any) -> tuple[bool, bool, Any]:
    is_whole, positions, values = _decode(data, size, header)
    integers, fits = np.zeros(size, np.int8), True
    for i in range(len(positions) * is_whole):
        integers[uint64(positions[i])] = values[i]
        fits &= np.int8(values[i]) == values[i]
    return is_whole, fits, integers


@inlined
def _locate_list(data: Any, start: Any, length: Any, count: Any, blocks: Any) -> Any:
    """As :func:`_read`, but only fill in the rows of its blocks."""
    first, end = start + -(-count // (2 * BLOCK)), len(data) - _PADDING
    if start < 0 or first + length > end or length >= 2**27:
        return -1
    found, block = 0, 1
    for byte in range(first, first + length):
        ones = int64(data[uint64(byte)])
        if block < len(blocks) and found + _COUNTS[ones] >= block * BLOCK:
            last = _ONES[LANES * ones + block * BLOCK - found - 1]  # That of the block before.
            blocks[block, 0], block = 8 * byte + last + 1, block + 1
        found += _COUNTS[ones]
    bit = 8 * (first + length)
    for block in range(len(blocks)):
        width = int64(_bits_at(data, 8 * start + 4 * block) & uint64(15))
        blocks[block, 0] = blocks[block, 0] if block else 8 * first
        blocks[block, 1], blocks[block, 2] = bit, width
        blocks[block, 3] = min(count - block * BLOCK, BLOCK)
        bit += width * blocks[block, 3]
    return (bit + 7) // 8 if found == count else -1


@compiled
def _locate(data: Any, header: Any) -> tuple[bool, Any]:
    signs, count, large = header[:3]
    first, others = -(-count // BLOCK), -(-large // BLOCK)
    blocks = np.zeros((first + 2 * others, 4), int64)
    byte = _locate_list(data, signs + -(-count // 8), header[3], count, blocks[:first])
    byte = _locate_list(data, byte, header[4], large, blocks[first : first + others])
    byte = _locate_list(data, byte, header[5], large, blocks[first + others :])
    return byte == len(data) - _PADDING, blocks
