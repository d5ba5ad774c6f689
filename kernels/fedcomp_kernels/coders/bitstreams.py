"""Compiled coders for small unsigned integers: any fixed width, Elias omega and four-mode.

Readers check every bound, and raise ValueError unless the bytes hold exactly the values asked for.
"""

from typing import Any

import numpy as np
from numpy import int64, uint8, uint32
from numpy.typing import NDArray

from fedcomp_kernels.jit import compiled, inlined, readable
from fedcomp_kernels.reference import Bytes, packed_size

Codes = NDArray[np.uint32]

# Four-mode words: the top two bits choose how many fields there are, and how wide.
_FIELDS = (15, 7, 4, 3)
_WIDTHS = (2, 4, 7, 8)
# A sign and the omega codeword of a number up to 2^16 fit in this many bytes.
_LONGEST_OMEGA = 4


def pack(codes: NDArray[Any], width: int) -> Bytes:
    """As ``reference.pack``."""
    _check_range(codes, 2**width)
    out = np.empty(packed_size(len(codes), width), uint8)
    _pack(readable(codes, uint32), width, out)
    return out


def unpack(data: Bytes, width: int, count: int) -> Codes:
    if len(data) != packed_size(count, width):
        raise ValueError(f"{len(data)} bytes do not make {count} codes of {width} bits")
    out = np.empty(count, uint32)
    _unpack(readable(data, uint8), width, out)
    return out


def elias_encode(negative: NDArray[np.bool_], magnitudes: NDArray[Any]) -> Bytes:
    """Write each value's sign bit and the omega codeword of its magnitude plus 1."""
    _check_range(magnitudes, 2**16)
    if len(negative) != len(magnitudes):
        raise ValueError(f"{len(negative)} signs came with {len(magnitudes)} magnitudes")
    out = np.empty(_LONGEST_OMEGA * len(magnitudes), uint8)
    return out[: _elias_encode(readable(negative, np.bool_), readable(magnitudes, uint32), out)]


def elias_decode(data: Bytes, count: int) -> tuple[NDArray[np.bool_], Codes]:
    if count <= 4 * len(data):
        negative, magnitudes = np.empty(count, np.bool_), np.empty(count, uint32)
        if _elias_decode(readable(data, uint8), negative, magnitudes) == len(data):
            return negative, magnitudes
    raise ValueError(f"{len(data)} bytes are not the Elias codes of {count} values")


def four_mode_encode(values: NDArray[Any]) -> Codes:
    """Pack values from 0 to 255 into 32-bit words, each in the first mode that fits."""
    _check_range(values, 256)
    out = np.empty(len(values) // 3 + 1, uint32)
    return out[: _four_mode_encode(readable(values, uint32), out)]


def four_mode_decode(words: Codes, count: int) -> Codes:
    if count <= _FIELDS[0] * len(words):
        out = np.empty(count, uint32)
        if _four_mode_decode(readable(words, uint32), out) == len(words):
            return out
    raise ValueError(f"{len(words)} four-mode words do not make {count} values")


def _check_range(values: NDArray[Any], limit: int) -> None:
    if len(values) and not 0 <= values.min() <= int(values.max()) < limit:
        raise ValueError(
            f"values must be from 0 to {limit - 1}, not {values.min()} to {values.max()}"
        )


@inlined
def _append(out: Any, writer: Any, value: Any, width: Any) -> Any:
    """A writer is (bits not yet stored, how many, bytes stored)."""
    pending, filled, stored = writer
    pending, filled = pending | int64(value) << filled, filled + width
    while filled >= 8:
        out[stored] = pending & 255
        pending, filled, stored = pending >> 8, filled - 8, stored + 1
    return pending, filled, stored


@compiled
def _pack(codes: Any, width: int, out: Any) -> None:
    writer = 0, 0, 0
    for code in codes:
        writer = _append(out, writer, code, width)
    _append(out, writer, 0, 7)


@compiled
def _unpack(data: Any, width: int, out: Any) -> None:
    pending, filled, read = 0, 0, 0
    for i in range(len(out)):
        while filled < width:
            pending, filled, read = pending | int(data[read]) << filled, filled + 8, read + 1
        out[i] = pending & ((1 << width) - 1)
        pending, filled = pending >> width, filled - width


@compiled
def _elias_encode(negative: Any, magnitudes: Any, out: Any) -> int:
    writer = 0, 0, 0
    for i in range(len(magnitudes)):
        # The codeword grows backwards from its closing zero; the first bit sent is the lowest.
        word, length, number = 0, 1, int(magnitudes[i]) + 1
        while number > 1:
            digits = 0
            while number >> digits:
                word, digits = word << 1 | (number >> digits) & 1, digits + 1
            length, number = length + digits, digits - 1
        writer = _append(out, writer, word << 1 | negative[i], length + 1)
    return int(_append(out, writer, 0, 7)[2])


@inlined
def _bit(data: Any, at: int) -> Any:
    return (int64(data[at >> 3]) >> (at & 7)) & 1 if at >> 3 < len(data) else 0


@compiled
def _elias_decode(data: Any, negative: Any, magnitudes: Any) -> int:
    """Return the bytes read, or -1 on a number that is too large."""
    at = 0
    for i in range(len(magnitudes)):
        negative[i] = _bit(data, at)
        at, number = at + 1, 1
        while _bit(data, at):
            if number > 16:
                return -1
            digits, number = number + 1, 0
            for _ in range(digits):
                at, number = at + 1, number << 1 | _bit(data, at)
        at += 1
        magnitudes[i] = number - 1
    return (at + 7) // 8


@compiled
def _four_mode_encode(values: Any, out: Any) -> int:
    at, words = 0, 0
    while at < len(values):
        mode = 0
        while values[at : at + _FIELDS[mode]].max() >> _WIDTHS[mode]:
            mode += 1
        word, shift = mode << 30, 30
        for value in values[at : at + _FIELDS[mode]]:
            shift -= _WIDTHS[mode]
            word |= int(value) << shift
        out[words] = word
        at, words = at + _FIELDS[mode], words + 1
    return words


@compiled
def _four_mode_decode(words: Any, out: Any) -> int:
    """Return the words read, or -1 if they run out."""
    at, read = 0, 0
    while at < len(out):
        if read == len(words):
            return -1
        word = int(words[read])
        fields, width = _FIELDS[word >> 30], _WIDTHS[word >> 30]
        for field in range(min(fields, len(out) - at)):
            out[at + field] = (word >> (30 - width * (field + 1))) & ((1 << width) - 1)
        at, read = at + fields, read + 1
    return read
