"""An adaptive binary range coder for sparse integers. ``docs/format.md`` specifies the stream.

Only non-zeros cost time: each is a gap, a magnitude and a sign. The models adapt as they go, so
no table is sent, and they follow the busy and quiet stretches that real updates have.

A coder is the tuple (offset, range, position). The offset is the interval's low end when
encoding, and the distance above that end when decoding.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros
from numpy import int32, int64, uint8, uint32, uint64
from numpy.typing import NDArray

from fedcomp_kernels.jit import brief, compiled, inlined, readable

# Models lie in one array. A number's are indexed by the expected exponent, then by the question.
_GAPS, _MAGNITUDES, _SIGNS = 0, 64 * 128, 2 * 64 * 128
_MODELS = _SIGNS + 8
# A model is the chance of a 0 in 16 bits, above an 8-bit count of its uses.
FRESH = 0x8000 << 8
# One non-zero takes under 200 decisions of at most 16 bits.
WORDS_PER_ENTRY = 128
_NO_POSITIONS, _NO_VALUES = np.empty(0, int32), np.empty(0, int64)
_WORD = np.dtype(">u4")
_FEW_BYTES = 2**10  # A shorter stream is read without letting go of the GIL.


def operands(positions: NDArray[Any], values: NDArray[Any] | None) -> tuple[NDArray[Any], ...]:
    """Return a coder's input in the types that its loops are compiled for."""
    if values is not None and len(values) != len(positions):
        raise ValueError(f"{len(positions)} positions came with {len(values)} values")
    integers = _NO_POSITIONS if values is None else values
    return readable(positions, int32), readable(
        integers, int32 if integers.dtype == int32 else int64
    )


def encode(positions: NDArray[Any], values: NDArray[Any] | None) -> bytes:
    """Code ascending, distinct positions, with a non-zero int64 for each unless that is None."""
    at, integers = operands(positions, values)
    if not len(at):
        return b""
    return bytes(_encode_all(at, integers).data)


def written(write: Callable[[NDArray[np.uint32]], int], room: int) -> bytes:
    """Give ``write`` more words until it returns how many it used, rather than -1."""
    room += WORDS_PER_ENTRY
    while True:
        out = np.empty(room + WORDS_PER_ENTRY, uint32)
        if (used := write(out)) >= 0:
            return out[:used].astype(_WORD).tobytes().rstrip(b"\0")
        room *= 4


def as_words(data: bytes) -> NDArray[np.uint32]:
    return np.frombuffer(data + bytes(8 - len(data) % 4), _WORD).astype(uint32)


def decode(
    data: bytes, size: int, *, with_values: bool = True
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Undo :func:`encode`. Raises ValueError unless all positions are below ``size`` < 2^31."""
    if not data:  # That is how no non-zeros are written.
        return _NO_POSITIONS, _NO_VALUES
    loop = _decode_few if len(data) < _FEW_BYTES else _decode_all
    count, used, positions, values = loop(np.frombuffer(data, uint8), size, with_values)
    if count > size:
        raise ValueError(f"the stream holds {count} non-zeros, but the tensor has {size} values")
    if used < 0:
        raise ValueError(f"the stream runs past the tensor's {size} values")
    if 4 * used < len(data):
        raise ValueError("the stream has bytes left over")
    return positions, values


@inlined
def _exponent(number: Any) -> Any:
    return 63 - int64(leading_zeros(uint64(number)))


@inlined
def _adapt(models: Any, index: Any, bit: Any) -> None:
    model = int64(models[uint64(index)])
    chance, uses = model >> 8, model & 255
    chance += ((128 if bit else 65535) - chance) >> _exponent(uses + 2)
    models[uint64(index)] = (chance << 8) | min(uses + 1, 126)


@inlined
def _expect(average: Any, exponent: Any) -> Any:
    """Update a moving average of exponents, kept in sixteenths."""
    return average + ((16 * exponent - average) >> 2)


@inlined
def _sign_model(signs: Any, distance: Any) -> Any:
    return _SIGNS + 2 * (signs & 3) + (distance <= 2)


@inlined
def _narrow(coder: Any, out: Any, skip: Any, width: Any) -> Any:
    low, _, position = coder
    low += skip
    if low < skip:
        carry = position - 1
        while out[carry] == 0xFFFFFFFF:
            out[carry] = 0
            carry -= 1
        out[carry] += 1
    if width >> uint64(32):
        return low, width, position
    out[position] = low >> uint64(32)
    return low << uint64(32), width << uint64(32), position + 1


@inlined
def put(coder: Any, out: Any, models: Any, index: Any, bit: Any) -> Any:
    split = (coder[1] >> uint64(16)) * uint64(models[uint64(index)] >> 8)
    _adapt(models, index, bit)
    return _narrow(coder, out, split if bit else uint64(0), coder[1] - split if bit else split)


@inlined
def put_plain(coder: Any, out: Any, number: Any, bits: Any) -> Any:
    while bits > 0:
        take = min(bits, 16)
        bits -= take
        width = coder[1] >> uint64(take)
        digit = (uint64(number) >> uint64(bits)) & uint64((1 << take) - 1)
        coder = _narrow(coder, out, digit * width, width)
    return coder


@inlined
def put_number(coder: Any, out: Any, models: Any, kind: int, average: Any, number: Any) -> Any:
    """Ask "is the exponent above j?", walking out from the expected one, then send the rest."""
    exponent, expected = _exponent(number), (average + 8) >> 4
    row = kind + 128 * expected
    low, high, j = 0, 63, max(expected - 1, 0)
    while low < high:
        coder = put(coder, out, models, row + j, exponent > j)
        low, high, j = (j + 1, high, j + 1) if exponent > j else (low, j, j - 1)
    if exponent:
        second = (uint64(number) >> uint64(exponent - 1)) & uint64(1)
        coder = put(coder, out, models, row + 64 + exponent, second != 0)
        coder = put_plain(coder, out, number, exponent - 1)
    return coder, _expect(average, exponent)


@inlined
def finish(coder: Any, out: Any) -> Any:
    """End on the point of the interval with the most trailing zeros, which are not sent."""
    spare = (uint64(1) << uint64(_exponent(coder[1]))) - uint64(1)
    return _narrow(coder, out, (uint64(0) - coder[0]) & spare, uint64(1))[2]


@compiled
def _encode(positions: Any, values: Any, out: Any) -> int:
    """Return the number of words written, or -1 if ``out`` is too short."""
    coder, models = (uint64(0), uint64(2**64 - 1), 0), np.full(_MODELS, FRESH, int32)
    exponent = _exponent(len(positions) + 1)
    coder = put_plain(coder, out, exponent, 5)
    coder = put_plain(coder, out, len(positions) + 1, exponent)
    previous, gap_average, magnitude_average, signs = int64(-1), 0, 0, 0
    for i in range(len(positions)):
        if coder[2] + WORDS_PER_ENTRY > len(out):
            return -1
        distance, previous = int64(positions[i]) - previous, int64(positions[i])
        coder, gap_average = put_number(coder, out, models, _GAPS, gap_average, distance)
        if len(values):
            coder, magnitude_average = put_number(
                coder, out, models, _MAGNITUDES, magnitude_average, abs(int64(values[i]))
            )
            coder = put(coder, out, models, _sign_model(signs, distance), values[i] < 0)
            signs = 2 * (signs & 1) + (values[i] < 0)
    return int(finish(coder, out))


@inlined
def start_reading(words: Any) -> Any:
    return (uint64(words[0]) << uint64(32)) | uint64(words[1]), uint64(2**64 - 1), 2


@inlined
def _open(words: Any) -> Any:
    coder, exponent = get_plain(start_reading(words), words, uint64(0), 5)
    coder, count = get_plain(coder, words, uint64(1), int64(exponent))
    return coder, int64(count) - 1


@inlined
def _follow(coder: Any, words: Any, skip: Any, width: Any) -> Any:
    offset, position = coder[0] - skip, coder[2]
    if width >> uint64(32):
        return offset, width, position
    word = uint64(words[position]) if position < len(words) else uint64(0)
    return (offset << uint64(32)) | word, width << uint64(32), position + 1


@inlined
def get(coder: Any, words: Any, models: Any, index: Any) -> Any:
    split = (coder[1] >> uint64(16)) * uint64(models[uint64(index)] >> 8)
    bit = coder[0] >= split
    _adapt(models, index, bit)
    skip, width = (split, coder[1] - split) if bit else (uint64(0), split)
    return _follow(coder, words, skip, width), bit


@inlined
def get_plain(coder: Any, words: Any, number: Any, bits: Any) -> Any:
    while bits > 0:
        take = min(bits, 16)
        bits -= take
        width = coder[1] >> uint64(take)
        digit = min(coder[0] // width, uint64((1 << take) - 1))
        number = (number << uint64(take)) | digit
        coder = _follow(coder, words, digit * width, width)
    return coder, number


@inlined
def get_number(coder: Any, words: Any, models: Any, kind: int, average: Any) -> Any:
    expected = (average + 8) >> 4
    row = kind + 128 * expected
    low, high, j = 0, 63, max(expected - 1, 0)
    while low < high:
        coder, above = get(coder, words, models, row + j)
        low, high, j = (j + 1, high, j + 1) if above else (low, j, j - 1)
    number = uint64(1)
    if low:
        coder, second = get(coder, words, models, row + 64 + low)
        coder, number = get_plain(coder, words, uint64(2) + uint64(second), low - 1)
    return coder, _expect(average, low), number


@compiled
def _encode_all(positions: Any, values: Any) -> Any:
    """As :func:`written`, for the many streams that are too short to pay for its calls."""
    room, used = len(positions) // 4 + WORDS_PER_ENTRY, -1
    while used < 0:
        room *= 4
        words = np.empty(room + WORDS_PER_ENTRY, uint32)
        used = _encode(positions, values, words)
    data, length = np.empty(4 * used, uint8), 0
    for i in range(len(data)):
        data[i] = words[i >> 2] >> 24 - 8 * (i & 3)
        length = i + 1 if data[i] else length
    return data[:length]


@brief
def _decode_few(data: Any, size: int, with_values: bool) -> tuple[int, int, Any, Any]:
    return _decode_all(data, size, with_values)


@compiled
def _decode_all(data: Any, size: int, with_values: bool) -> tuple[int, int, Any, Any]:
    """Return the count that the stream claims, and unless that is too many, the rest."""
    words = np.zeros(len(data) // 4 + 2, uint32)
    for i in range(len(data)):
        words[i >> 2] |= uint32(data[i]) << 24 - 8 * (i & 3)
    count = int(_open(words)[1])
    length = count if count <= size else 0
    positions, values = np.empty(length, int32), np.empty(length * with_values, int64)
    return count, _decode(words, size, positions, values), positions, values


@compiled
def _decode(words: Any, size: int, positions: Any, values: Any) -> int:
    """Return the number of words read, or -1 on a position outside the tensor."""
    (coder, _), models = _open(words), np.full(_MODELS, FRESH, int32)
    previous, gap_average, magnitude_average, signs = int64(-1), 0, 0, 0
    for i in range(len(positions)):
        coder, gap_average, distance = get_number(coder, words, models, _GAPS, gap_average)
        if distance >= uint64(size - previous):
            return -1
        previous += int64(distance)
        positions[i] = previous
        if len(values):
            coder, magnitude_average, magnitude = get_number(
                coder, words, models, _MAGNITUDES, magnitude_average
            )
            coder, negative = get(coder, words, models, _sign_model(signs, int64(distance)))
            values[i] = -int64(magnitude) if negative else int64(magnitude)
            signs = 2 * (signs & 1) + negative
    return int(coder[2])
