"""The kernels on a CPU: compiled, threaded, and a chunk at a time. See ``reference``.

Operands may be half precision or a Difference; only a chunk is ever widened or subtracted.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy import float32, int32, uint8, uint32
from numpy.typing import NDArray

from fedcomp_kernels import noise, parallel, reference
from fedcomp_kernels.coders import ricecoder
from fedcomp_kernels.jit import readable
from fedcomp_kernels.operands import RUN, MagnitudeStats, Segment, Sparse
from fedcomp_kernels.reference import Bytes, Floats, largest, packed_size, top_level

from . import loops
from .content import content_sums
from .floating import floating_integers, floating_values
from .folding import fold, fold_and_round, unfold
from .integers import (
    add_at,
    add_multiples_at,
    cell_ends,
    cell_moves,
    cells,
    multiples,
)
from .reading import find_zeros, materialize
from .relations import all_near, all_whole, common_total, has_two_values
from .response import errors_and_move, regress, relative_error
from .scaling import scale_lines, take_outliers
from .sketch_reader import add_sketched, expand, is_surely_finite
from .sums import change_sums, reply_sums
from .updates import add_mean, add_weighted, add_within
from .whitening import line_codes, restore_lines

# NumPy's partition is already vectorised, so `largest` is the reference's.
__all__ = [
    "add_at",
    "add_mean",
    "add_multiples_at",
    "add_sketched",
    "add_weighted",
    "add_within",
    "all_near",
    "all_whole",
    "cell_ends",
    "cell_moves",
    "cells",
    "change_sums",
    "common_total",
    "content_sums",
    "dot",
    "errors_and_move",
    "expand",
    "find_zeros",
    "floating_integers",
    "floating_values",
    "fold",
    "fold_and_round",
    "gather",
    "has_two_values",
    "is_surely_finite",
    "largest",
    "line_codes",
    "magnitude_stats_all",
    "materialize",
    "multiples",
    "pack_bits",
    "quantize_all",
    "quantize_pack",
    "regress",
    "relative_error",
    "reply_sums",
    "restore_lines",
    "rice_encode",
    "round_segments",
    "round_sparse",
    "scale_lines",
    "take_outliers",
    "unfold",
    "unpack_bits",
    "unpack_dequantize",
]

_CHUNK = 2**18  # As float32, it fits a second-level cache.
_WITHIN_A_RUN = np.arange(RUN)
_NO_TABLE = readable(np.empty(0), float32)


def magnitude_stats_all(operands: Sequence[Any]) -> list[MagnitudeStats]:
    if len(operands) == 1 and len(operands[0]) <= _CHUNK:  # Most calls, so they take a short cut.
        peak, mass = loops.magnitude_stats(_chunk(operands[0], 0))
        return [MagnitudeStats(float(uint32(peak).view(float32)), mass)]

    def measure(task: tuple[int, int]) -> tuple[int, int, float]:
        return task[0], *loops.magnitude_stats(_chunk(operands[task[0]], task[1]))

    tasks = [(i, start) for i, x in enumerate(operands) for start in range(0, len(x), _CHUNK)]
    peaks, masses = [0] * len(operands), [0.0] * len(operands)
    for i, peak, mass in parallel.each(measure, tasks, sum(map(len, operands))):
        peaks[i], masses[i] = max(peaks[i], peak), masses[i] + mass
    return list(map(MagnitudeStats, np.array(peaks, uint32).view(float32).tolist(), masses))


def dot(a: Floats, b: Floats) -> float:
    """Sum in float64, where no product overflows."""
    if len(a) != len(b):
        raise ValueError(f"vectors of {len(a)} and {len(b)} values have no dot product")
    return loops.dot(readable(a, float32), readable(b, float32))


def gather(operands: Sequence[Any], runs: Sequence[NDArray[np.int64] | None]) -> list[Floats]:
    """Return each operand's whole runs with these numbers, or all of it, as float32."""
    return [
        materialize(x) if chosen is None else materialize(x, _indices(chosen))
        for x, chosen in zip(operands, runs, strict=True)
    ]


def _indices(runs: NDArray[np.int64]) -> NDArray[np.int64]:
    return (runs[:, None] * RUN + _WITHIN_A_RUN).ravel()


def rice_encode(segments: Sequence[Sparse]) -> list[bytes]:
    return [ricecoder.encode(*segment) for segment in segments]


def quantize_pack(
    x: Any, bits: int, group: int, seed: int | None, table: Floats | None = None, scale: float = 0
) -> tuple[Bytes, Floats]:
    data = np.empty(-(-len(x) // 8) * bits, uint8)
    scales = np.empty(-(-len(x) // group), float32)
    top, levels = _levels(bits, table)
    edges = (
        _NO_TABLE
        if table is None
        else readable(reference.edges(table, bits, seed is not None), float32)
    )
    options = bits, top, group, float32(scale), levels, edges, *_noise(seed)

    def quantize(start: int) -> None:
        outputs = data[start // 8 * bits : (start + _CHUNK) // 8 * bits], scales[start // group :]
        loops.quantize_pack(_chunk(x, start), start, *options, *outputs)

    parallel.each(quantize, range(0, len(x), _CHUNK), len(x))
    return data[: packed_size(len(x), bits)], scales


def quantize_all(
    operands: Sequence[Any],
    bits: int,
    group: int,
    seeds: Sequence[int | None],
    table: Floats | None,
    scales: Sequence[float],
) -> list[tuple[Bytes, Floats]]:
    """:func:`quantize_pack` for each operand, with its own seed and scale."""
    return [
        quantize_pack(x, bits, group, seed, table, scale)
        for x, seed, scale in zip(operands, seeds, scales, strict=True)
    ]


def unpack_dequantize(
    data: Bytes, scales: Floats, bits: int, group: int, count: int, table: Floats | None = None
) -> Floats:
    reference.check_packed(len(data), len(scales), bits, group, count)
    out = np.empty(count, float32)
    top, levels = _levels(bits, table)
    codes, steps = readable(data, uint8), readable(scales / float32(top), float32)

    def dequantize(start: int) -> None:
        inputs = codes[start // 8 * bits :], steps[start // group :]
        loops.unpack_dequantize(*inputs, bits, top, group, levels, out[start : start + _CHUNK])

    parallel.each(dequantize, range(0, count, _CHUNK), count)
    return out


def pack_bits(x: Any) -> Bytes:
    data = np.empty(packed_size(len(x), 1), uint8)
    for start in range(0, len(x), _CHUNK):
        loops.pack_bits(_chunk(x, start), data[start // 8 :])
    return data


def unpack_bits(data: Bytes, count: int) -> Floats:
    if len(data) != packed_size(count, 1):
        raise ValueError(f"{len(data)} bytes do not make {count} bits")
    out = np.empty(count, float32)
    loops.unpack_bits(readable(data, uint8), out)
    return out


def round_sparse(
    x: Any, factor: float, seed: int | None, origin: int = 0, length: int = 2**31
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Round the ``length`` values from ``origin``. Positions count from there."""
    length = min(length, len(x) - origin)
    # Pages that are never written take no memory.
    positions, integers = np.empty(length + 8, int32), np.empty(length + 8, int32)
    count, options = 0, (float32(factor), *_noise(seed))
    for offset in range(0, length, _CHUNK):
        chunk = _chunk(x, origin + offset)[: length - offset]
        outputs = positions[count:], integers[count:]
        count += loops.round_sparse(chunk, origin + offset, offset, *options, *outputs)
    return positions[:count], integers[:count]


def round_segments(
    operands: Sequence[Any], factors: Sequence[float], seeds: Sequence[int | None], length: int
) -> Iterator[Segment]:
    """Yield :func:`round_sparse` for each segment of each operand; an operand's are in order."""
    for i, (x, factor, seed) in enumerate(zip(operands, factors, seeds, strict=True)):
        for origin in range(0, len(x), length):
            yield i, partial(round_sparse, x, factor, seed, origin, length)


def _chunk(x: Any, start: int) -> Floats:
    return readable(materialize(x, slice(start, start + _CHUNK)), float32)


def _levels(bits: int, table: Floats | None) -> tuple[int, Floats]:
    if table is None:
        return top_level(bits), _NO_TABLE
    return 1, readable(reference.lookup(table), float32)


def _noise(seed: int | None) -> tuple[bool, uint32, uint32]:
    first, second = noise.keys(seed or 0)
    return seed is not None, uint32(first), uint32(second)
