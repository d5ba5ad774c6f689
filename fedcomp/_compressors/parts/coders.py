"""Coders: a tensor's codes to bytes, and back."""

from typing import Any

import numpy as np

from fedcomp._arrays.tensors import Array
from fedcomp._wire.fields import PayloadError, expect_bytes, expect_list, read_array, write_array

from .levels import Levels

CODERS = "fixed", "split", "elias", "four-mode"
# A sign and a magnitude merged into one integer is simply a code.
ALIASES = {"merged": "fixed", "bits": "fixed"}


def check(coder: str, levels: Levels) -> None:
    if coder == "fixed":
        return
    if levels.zero is None:
        raise ValueError(
            f"the {coder} coder sends signs and magnitudes, so it needs levels that are unsigned "
            "or mirrored around zero"
        )
    if coder == "four-mode" and _top(levels) > 255:
        raise ValueError(f"the four-mode coder holds magnitudes up to 255, not {_top(levels)}")


def write(coder: str, codes: Array, levels: Levels) -> list[bytes]:
    from fedcomp_kernels.coders import bitstreams

    if coder == "fixed":
        return [bitstreams.pack(codes, (len(levels) - 1).bit_length()).tobytes()]
    signed = codes - (levels.zero or 0)
    negative, magnitudes = signed < 0, np.abs(signed)
    if coder == "elias":
        return [bitstreams.elias_encode(negative, magnitudes).tobytes()]
    if not levels.zero:
        negative = negative[:0]
    if coder == "split":
        streams = [
            bitstreams.pack(negative, 1),
            bitstreams.pack(magnitudes, _top(levels).bit_length()),
        ]
        return [stream.tobytes() for stream in streams]
    return [write_array(bitstreams.four_mode_encode(stream)) for stream in (negative, magnitudes)]


def read(coder: str, parts: list[Any], levels: Levels, count: int) -> Array:
    from fedcomp_kernels.coders import bitstreams

    expect_list(parts, 1 if coder in ("fixed", "elias") else 2, "the streams of codes")
    streams = [np.frombuffer(expect_bytes(part, "the codes"), np.uint8) for part in parts]
    signs = count if levels.zero else 0
    negative: Array
    if coder == "fixed":
        return _checked(
            bitstreams.unpack(streams[0], (len(levels) - 1).bit_length(), count), levels
        )
    if coder == "elias":
        negative, magnitudes = bitstreams.elias_decode(streams[0], count)
    elif coder == "split":
        negative = bitstreams.unpack(streams[0], 1, signs)
        magnitudes = bitstreams.unpack(streams[1], _top(levels).bit_length(), count)
    else:
        words = [read_array(part, np.uint32, len(part) // 4, "the words") for part in parts]
        negative, magnitudes = map(bitstreams.four_mode_decode, words, (signs, count))
    integers = magnitudes.astype(np.int32)
    if len(negative):
        integers *= 1 - 2 * negative.astype(np.int32)
    return _checked(integers + (levels.zero or 0), levels)


def _top(levels: Levels) -> int:
    return len(levels) - 1 - (levels.zero or 0)


def _checked(codes: Array, levels: Levels) -> Array:
    if len(codes) and not 0 <= codes.min() <= codes.max() < len(levels):
        raise PayloadError(f"a code lies outside the {len(levels)} levels")
    return codes
