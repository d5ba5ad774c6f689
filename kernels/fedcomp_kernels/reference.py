"""The kernels in plain NumPy. These define the answers that the other back ends must match.

Inputs are flat, contiguous and shorter than 2^31. Arithmetic is float32, each operation rounded
on its own. A ``seed`` of None rounds to nearest; any other rounds stochastically.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import noise
from .operands import Centres, Difference, MagnitudeStats

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

# A group with a smaller scale counts as zero: its reciprocal could overflow.
SMALLEST_SCALE = 2.0**-118
LARGEST_HALF = {"float16": 65504.0, "bfloat16": 255 * 2.0**120}


def packed_size(count: int, width: int) -> int:
    """Return the bytes that ``count`` codes of ``width`` bits take."""
    return (count * width + 7) // 8


def top_level(bits: int) -> int:
    """Return the largest signed linear level. One bit has the levels -1 and 1."""
    return max(1, 2 ** (bits - 1) - 1)


def materialize(x: Any, part: Any = slice(None)) -> Floats:
    """Return an operand, or the part that an index selects, as float32."""
    if isinstance(x, Centres):
        return _centres(x, part)
    if not isinstance(x, Difference):
        return np.asarray(x[part], np.float32)
    return subtract(x, part, materialize(x.base, part))


def subtract(x: Difference, part: Any, base: Floats) -> Floats:
    """Return a part of a Difference, given that part of its base."""
    base = rounded_to(base, x.via)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(x.values[part], np.float32) - (base if x.sign > 0 else -base)


def rounded_to(x: Floats, half: np.dtype[Any] | None) -> Floats:
    if half is None:
        return x
    limit = LARGEST_HALF[half.name]
    return np.clip(x, -limit, limit).astype(half).astype(np.float32)


def _centres(x: Centres, part: Any) -> Floats:
    integers, (bottom, top, low, high) = x.integers[part], np.array(x.ends, np.float32)
    cells = integers.astype(np.float32) - ((integers > 0) & x.has_zeros)
    with np.errstate(over="ignore", invalid="ignore"):
        values = (cells + np.float32(0.5)) * np.float32(x.step)
        values[(integers == 0) & x.has_zeros] = 0
        if x.scales:
            rows, columns = np.divmod(np.arange(len(x))[part], len(x.scales[1]))
            values = values * x.scales[0][rows] * x.scales[1][columns]
    values = np.where(values <= bottom, low, values)
    return np.asarray(np.where(values >= top, high, values), np.float32)


def magnitude_stats(x: Any) -> MagnitudeStats:
    magnitudes = np.abs(materialize(x))
    return MagnitudeStats(float(magnitudes.max(initial=0)), float(magnitudes.sum(dtype=np.float64)))


def edges(table: Floats, bits: int, stochastic: bool) -> Floats:
    """Return the 2^bits boundaries of a table: a code counts those that lie below the value."""
    inner = table[1:-1] if stochastic else (table[:-1] + table[1:]) / np.float32(2)
    return np.pad(inner, (0, 2**bits - len(inner)), constant_values=np.inf)


def lookup(table: Floats) -> Floats:
    """Pad a table so that any byte may index it. Codes that do not exist give NaN."""
    return np.pad(table, (0, 257 - len(table)), constant_values=np.nan)


def pack(codes: NDArray[Any], width: int) -> Bytes:
    """Lay unsigned codes end to end at ``width`` bits each, low bit first, zero padded."""
    little = codes.astype("<u4" if width > 8 else np.uint8)
    rows = little.view(np.uint8).reshape(len(codes), little.itemsize)
    bits = np.unpackbits(rows, axis=1, count=width, bitorder="little")
    return np.packbits(bits, bitorder="little")


def unpack(data: Bytes, width: int, count: int) -> NDArray[np.uint32]:
    """Undo :func:`pack`."""
    bits = np.unpackbits(data, count=count * width, bitorder="little").reshape(count, width)
    rows = np.zeros((count, 4), np.uint8)
    rows[:, : (width + 7) // 8] = np.packbits(bits, axis=1, bitorder="little")
    return rows.view("<u4").reshape(count)


def pack_bits(x: Floats) -> Bytes:
    """Pack one bit for each value: 1 where it is above 0.5."""
    return np.packbits(x > 0.5, bitorder="little")


def unpack_bits(data: Bytes, count: int) -> Floats:
    """Undo :func:`pack_bits`, giving zeros and ones."""
    return np.unpackbits(data, count=count, bitorder="little").astype(np.float32)


def quantize_pack(
    x: Any, bits: int, group: int, seed: int | None, table: Floats | None = None, scale: float = 0
) -> tuple[Bytes, Floats]:
    """Divide by each group's largest magnitude, or by ``scale``, round to a level, and pack.

    ``group`` is a power of two from 8 to 4096. With an ascending ``table``, a code is a position
    in it. Without, levels are signed and linear, and a code is the level plus :func:`top_level`;
    at one bit it is 1 for the upper level. Returns the packed codes and the scales.
    """
    grouped = np.pad(materialize(x), (0, -len(x) % group)).reshape(-1, group)
    scales = np.full(len(grouped), scale, np.float32) if scale else np.abs(grouped).max(axis=1)
    scales[scales < SMALLEST_SCALE] = 0
    top = np.float32(top_level(bits) if table is None else 1)
    factors = np.divide(top, scales, out=np.zeros_like(scales), where=scales > 0)
    with np.errstate(over="ignore"):
        scaled = (grouped * factors[:, None]).ravel()[: len(x)]
    codes: NDArray[Any]
    if table is not None:
        codes = np.searchsorted(edges(table, bits, seed is not None), scaled)
        if seed is not None:
            lower, upper = table[codes], table[codes + 1]
            codes += noise.uniform(seed, len(x)) * (upper - lower) < scaled - lower
    elif bits > 1:
        codes = _round(np.clip(scaled, -top, top), seed) + top
    elif seed is None:
        codes = scaled > 0
    else:
        codes = noise.uniform(seed, len(x)) * np.float32(2) - np.float32(1) < scaled
    if bits in (2, 4):  # Several times faster than the general packing, for the same bytes.
        lanes = np.pad(codes.astype(np.uint8), (0, -len(x) % (8 // bits))).reshape(-1, 8 // bits)
        return sum(lanes[:, i] << (i * bits) for i in range(1, 8 // bits)) | lanes[:, 0], scales
    return pack(codes, bits), scales


def unpack_dequantize(
    data: Bytes, scales: Floats, bits: int, group: int, count: int, table: Floats | None = None
) -> Floats:
    """Undo :func:`quantize_pack`."""
    codes = unpack(data, bits, count)
    top = np.float32(top_level(bits) if table is None else 1)
    if table is None:
        levels = codes.astype(np.float32) * np.float32(1 if bits > 1 else 2) - top
    else:
        levels = lookup(table)[codes]
    values: Floats = levels * np.repeat(scales / top, group)[:count]
    return values + np.float32(0)  # A zero group gives 0.0, never -0.0.


def check_packed(size: int, scales: int, bits: int, group: int, count: int) -> None:
    if size != packed_size(count, bits) or scales != -(-count // group):
        raise ValueError(f"{size} bytes and {scales} scales do not make {count} values")


def round_sparse(
    x: Any, factor: float, seed: int | None
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Round ``x * factor``, which must fit int32. Returns the non-zero positions and integers."""
    integers = _round(materialize(x) * np.float32(factor), seed).astype(np.int32)
    positions = np.flatnonzero(integers)
    return positions.astype(np.int32), integers[positions]


def largest(x: NDArray[Any], k: int) -> NDArray[np.intp]:
    """Return the ascending positions of the ``k`` largest magnitudes; ties go to the lower."""
    if k == 0:
        return np.empty(0, np.intp)
    magnitudes = np.abs(x)
    threshold = np.partition(magnitudes, len(x) - k)[len(x) - k]
    kept = magnitudes > threshold
    kept[np.flatnonzero(magnitudes == threshold)[: k - np.count_nonzero(kept)]] = True
    return np.flatnonzero(kept)


def _round(scaled: Floats, seed: int | None) -> NDArray[Any]:
    if seed is None:
        return np.rint(scaled)
    below = np.floor(scaled)
    rounded: NDArray[Any] = below + (noise.uniform(seed, len(scaled)) < scaled - below)
    return rounded
