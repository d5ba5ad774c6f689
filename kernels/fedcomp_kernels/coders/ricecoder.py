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

from fedcomp_kernels.jit import compiled, frozen, inlined

# No stream of the range coder starts with this byte.
MARK = b"\xc2"
LARGEST = 2**15
# The mark, the counts of non-zeros and of large ones, and the bytes of each list's quotients.
HEADER = struct.Struct("<c5I")
_SIGNS_START = HEADER.size
# Each block of numbers has its own width of remainder, in half a byte.
BLOCK, WIDEST = 128, 15


def encode(positions: NDArray[Any], values: NDArray[Any]) -> bytes:
    """Code ascending positions below 2^22, and non-zero values of magnitudes up to ``LARGEST``."""
    if len(values) != len(positions):
        raise ValueError(f"{len(positions)} positions came with {len(values)} values")
    large, lengths, body = _encode(frozen(positions, int32), frozen(values, int32))
    return b"".join([HEADER.pack(MARK, len(positions), large, *lengths), body.data])


def decode(
    data: bytes, size: int, *, with_values: bool = True
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Undo :func:`encode`. Raises ValueError unless all positions are below ``size`` < 2^31."""
    if len(data) < HEADER.size or not with_values:
        raise ValueError("the stream's header is cut short, or it has values where none belong")
    _, count, large, *lengths = HEADER.unpack_from(data)
    if not large <= count <= min(size, 8 * len(data)):
        raise ValueError(f"the stream holds {count} non-zeros, but the tensor has {size} values")
    words = np.frombuffer(data + bytes(16 - len(data) % 4), "<u4")
    positions, values = np.empty(count, int32), np.empty(count, int32)
    if _decode(frozen(words, uint32), len(data), size, large, tuple(lengths), positions, values):
        return positions, values
    raise ValueError(f"the stream does not end where a tensor of {size} values does")


@compiled
def _encode(positions: Any, values: Any) -> tuple[int, tuple[int, int, int], Any]:
    """Return the last four numbers of the header, and all that follows it."""
    lists = np.empty((3, len(positions) + 1), uint32)
    large = _to_lists(positions, values, lists)
    a, b, c = _write(lists[0][: len(values)]), _write(lists[1][:large]), _write(lists[2][:large])
    signs = np.zeros(len(values) // 32 + 1, uint32)
    for word in range(len(signs)):
        run, bits = values[32 * word : 32 * word + 32], uint32(0)
        for i in range(len(run)):
            bits = uint32(bits | uint32(run[i] < 0) << uint32(i))
        signs[word] = bits
    body = np.concatenate((_as_bytes(signs, len(values)), *a, *b, *c))
    return large, (len(a[1]), len(b[1]), len(c[1])), body


@compiled
def _write(numbers: Any) -> tuple[Any, Any, Any]:
    """Return a list's widths, quotients and remainders."""
    widths = np.zeros(-(-len(numbers) // (2 * BLOCK)), uint8)
    high, low = _choose_widths(numbers, widths)
    quotients, remainders = np.zeros(high // 32 + 2, uint32), np.zeros(low // 32 + 2, uint32)
    _pack(numbers, widths, quotients, remainders)
    return widths, _as_bytes(quotients, high), _as_bytes(remainders, low)


@compiled
def _as_bytes(words: Any, bits: int) -> Any:
    """Return the bytes that hold the lowest bits of a stream, in little-endian order."""
    data = np.empty(4 * len(words), uint8)
    for i in range(len(words)):
        for byte in range(4):
            data[4 * i + byte] = words[i] >> uint32(8 * byte)
    return data[: -(-bits // 8)]


@compiled
def _to_lists(positions: Any, values: Any, lists: Any) -> int:
    gaps, places, excesses = lists[0], lists[1], lists[2]
    gaps[0] = positions[0] if len(positions) else 0
    later = positions[1:]
    for i in range(len(later)):
        gaps[i + 1] = later[i] - positions[i] - 1
    found = uint64(0)
    for i in range(len(values)):
        places[found] = i
        found += uint64(abs(values[i]) != 1)
    previous = -1
    for i in range(int64(found)):
        place: Any = int64(places[i])
        places[i], excesses[i], previous = place - previous - 1, abs(values[place]) - 2, place
    return int(found)


@inlined
def _total(numbers: Any, shift: Any) -> Any:
    total = uint32(0)
    for i in range(len(numbers)):
        total = uint32(total + (numbers[i] >> uint32(shift)))
    return int64(total)


@inlined
def _leading_zeros(number: Any) -> Any:
    return int64(leading_zeros(number | uint64(1)))


@compiled
def _choose_widths(numbers: Any, widths: Any) -> tuple[int, int]:
    """Return the bits that the quotients and the remainders will take."""
    quotient_bits, remainder_bits = len(numbers), 0
    for block in range(-(-len(numbers) // BLOCK)):
        run = numbers[block * BLOCK : (block + 1) * BLOCK]
        mean = uint64(_total(run, 0) // len(run))
        width = min(max(62 - _leading_zeros(mean), 0), WIDEST)
        total = _total(run, width)
        while width < WIDEST and _total(run, width + 1) + len(run) < total:
            width += 1
            total = _total(run, width)
        widths[block >> 1] |= width << 4 * (block & 1)
        quotient_bits, remainder_bits = quotient_bits + total, remainder_bits + width * len(run)
    return quotient_bits, remainder_bits


@compiled
def _pack(numbers: Any, widths: Any, quotients: Any, remainders: Any) -> None:
    """Words are stored again and again as they fill, which leaves no branch to mispredict."""
    bit, ones, word = uint64(0), uint64(0), uint64(0)
    pending, held, stored = uint64(0), uint64(0), uint64(0)
    for block in range(-(-len(numbers) // BLOCK)):
        run = numbers[block * BLOCK : (block + 1) * BLOCK]
        width = uint64(widths[block >> 1] >> 4 * (block & 1) & 15)
        mask = (uint64(1) << width) - uint64(1)
        for i in range(len(run)):
            bit += uint64(run[i]) >> width
            ones &= uint64(0) - uint64(bit >> uint64(5) == word)
            word, ones = bit >> uint64(5), ones | uint64(1) << (bit & uint64(31))
            quotients[word], bit = ones, bit + uint64(1)
            pending |= (uint64(run[i]) & mask) << held
            remainders[stored] = pending
            full = (held + width) & uint64(32)
            pending, held, stored = pending >> full, held + width - full, stored + (full >> 5)
    remainders[stored] = pending


@inlined
def _bits_at(words: Any, bit: Any) -> Any:
    """Return the stream from this bit on. The lowest 33 bits of the result are all from it."""
    word = uint64(bit) >> uint64(5)
    pair = uint64(words[word]) | uint64(words[word + uint64(1)]) << uint64(32)
    return pair >> (uint64(bit) & uint64(31))


@inlined
def _read(words: Any, start: Any, length: Any, end: Any, numbers: Any) -> Any:
    """Read a list whose quotients take ``length`` bytes. Return the byte after it, or -1."""
    first = start + -(-len(numbers) // (2 * BLOCK))
    if start < 0 or first + length > end or length >= 2**27:
        return -1
    found = uint64(0)
    for byte in range(0, length, 4):
        ones = _bits_at(words, 8 * (first + byte))
        ones &= (uint64(1) << uint64(8 * min(length - byte, 4))) - uint64(1)
        while ones:
            if found == uint64(len(numbers)):
                return -1
            numbers[found] = 8 * byte + int64(trailing_zeros(ones))
            found, ones = found + uint64(1), ones & ones - uint64(1)
    if found != uint64(len(numbers)):
        return -1
    bit, previous, largest = 8 * (first + length), -1, 0
    for block in range(-(-len(numbers) // BLOCK)):
        run = numbers[block * BLOCK : (block + 1) * BLOCK]
        width = int64(_bits_at(words, 8 * start + 4 * block) & uint64(15))
        if bit + width * len(run) > 8 * end:
            return -1
        for i in range(len(run)):
            quotient, previous = run[i] - previous - 1, run[i] + 0
            number = quotient << width | int64(_bits_at(words, bit)) & (1 << width) - 1
            run[i], bit, largest = number, bit + width, largest | number
    return (bit + 7) // 8 if largest < 2**30 else -1


@compiled
def _decode(
    words: Any,
    end: int,
    size: int,
    large: int,
    lengths: Any,
    positions: Any,
    values: Any,
) -> bool:
    """Return whether every position is in the tensor, and the stream ends as it should."""
    places, excesses = np.empty(large, int32), np.empty(large, int32)
    byte = _read(words, _SIGNS_START + (len(values) + 7) // 8, lengths[0], end, positions)
    byte = _read(words, byte, lengths[1], end, places)
    if _read(words, byte, lengths[2], end, excesses) != end:
        return False
    position = -1
    for i in range(len(positions)):
        position += positions[i] + 1
        positions[i] = position
    for start in range(0, len(values), 32):
        signs, run = uint32(_bits_at(words, 8 * _SIGNS_START + start)), values[start : start + 32]
        for i in range(len(run)):
            run[i] = 1 - 2 * int32(signs >> uint32(i) & uint32(1))
    place = -1
    for i in range(large):
        place += places[i] + 1
        if place >= len(values):
            return False
        values[place] *= excesses[i] + 2
    return position < size
