"""The compiled loops behind ``cpu``. They trust their arguments.

Each works through blocks that fit the first-level cache, in short loops that LLVM vectorises.
Numba widens integer arithmetic to 64 bits unless every result is cast back, hence the casts.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import float32, float64, int32, uint8, uint32, uint64

from fedcomp_kernels.jit import compiled, inlined, larger_magnitude, plus
from fedcomp_kernels.noise import FIRST_MULTIPLIER, SECOND_MULTIPLIER, STRIDE
from fedcomp_kernels.reference import SMALLEST_SCALE
from fedcomp_kernels.vectors import LANES, convert, full, load, mask_bits, total

BLOCK = 4096


@inlined
def noise_word(index: Any, first: Any, second: Any) -> Any:
    word = uint32(uint32(uint32(index) * uint32(STRIDE)) + first)
    word = uint32(uint32(word ^ (word >> uint32(16))) * uint32(FIRST_MULTIPLIER))
    return uint32(uint32(word ^ (word >> uint32(15)) ^ second) * uint32(SECOND_MULTIPLIER))


@inlined
def _uniform(index: Any, first: Any, second: Any) -> Any:
    return float32(int32(noise_word(index, first, second) >> uint32(8))) * float32(2**-24)


@inlined
def _round_randomly(value: Any, chance: Any) -> Any:
    below = np.floor(value)
    return below + (float32(1) if chance < value - below else float32(0))


@inlined
def _largest_pattern(patterns: Any) -> Any:
    """Magnitudes sort like their bit patterns, and an integer maximum vectorises."""
    best = uint32(0)
    for i in range(len(patterns)):
        best = max(best, uint32(patterns[i] & uint32(0x7FFFFFFF)))
    return best


@compiled
def magnitude_stats(x: Any) -> tuple[Any, float]:
    """Return the bits of the largest magnitude, and the sum of magnitudes."""
    best, mass = int32(0), 0.0
    for start in range(0, len(x), BLOCK):
        values, part = x[start : start + BLOCK], float32(0)
        for i in range(len(values)):
            best, part = larger_magnitude(best, values[i]), plus(part, abs(values[i]))
        mass += float(part)
    return best, mass


@compiled
def dot(a: Any, b: Any) -> float:
    sums = full(0.0)
    for i in range(0, len(a), LANES):
        sums += convert(load(a, i, len(a) - i), float64) * convert(load(b, i, len(a) - i), float64)
    return float(total(sums))


@inlined
def _search_block(scaled: Any, edges: Any, bits: int, codes: Any) -> None:
    """Count the edges below each value: one by one if they are few, and else by halving."""
    codes[:] = 0
    if bits <= 4:
        for edge in edges[:-1]:
            for i in range(len(scaled)):
                codes[i] += edge < scaled[i]
    else:
        for level in range(bits - 1, -1, -1):
            for i in range(len(scaled)):
                codes[i] += (
                    edges[uint64(codes[i]) + uint64((1 << level) - 1)] < scaled[i]
                ) << level


@inlined
def _pack_block(codes: Any, bits: int, out: Any) -> None:
    """Squeeze each eight codes, held as the bytes of one word, into ``bits`` bytes."""
    words = codes.view(uint64)
    count = len(out) // bits
    for i in range(count):
        word = words[i]
        odd = word & uint64(0xFF00FF00FF00FF00)
        word = (word ^ odd) | (odd >> uint64(8 - bits))
        odd = word & uint64(0xFFFF0000FFFF0000)
        word = (word ^ odd) | (odd >> uint64(16 - 2 * bits))
        odd = word & uint64(0xFFFFFFFF00000000)
        words[i] = (word ^ odd) | (odd >> uint64(32 - 4 * bits))
    if bits == 8:
        for i in range(len(out)):
            out[i] = codes[i]
    elif bits == 4:
        quads = out.view(uint32)
        for i in range(count):
            quads[i] = uint32(words[i])
    else:
        for byte in range(bits):
            for i in range(count):
                out[uint64(i * bits + byte)] = uint8(words[i] >> uint64(8 * byte))


@inlined
def _unpack_block(data: Any, bits: int, codes: Any) -> None:
    if bits == 8:
        for i in range(len(data)):
            codes[i] = data[i]
        return
    words = codes.view(uint64)
    count = -(-len(data) // bits)
    if bits == 4 and len(data) % 4 == 0:
        quads = data.view(uint32)
        for i in range(count):
            words[i] = quads[i]
    else:
        words[:count] = 0
        for byte in range(bits):
            for i in range((len(data) - byte + bits - 1) // bits):
                words[i] |= uint64(data[uint64(i * bits + byte)]) << uint64(8 * byte)
    fours = uint64((1 << 4 * bits) - 1)
    twos = uint64((1 << 2 * bits) - 1) * uint64(0x0000000100000001)
    ones = uint64((1 << bits) - 1) * uint64(0x0001000100010001)
    for i in range(count):
        word = words[i]
        word = (word & fours) | ((word & ~fours) << uint64(32 - 4 * bits))
        word = (word & twos) | ((word & ~twos) << uint64(16 - 2 * bits))
        words[i] = (word & ones) | ((word & ~ones) << uint64(8 - bits))


@compiled
def quantize_pack(
    x: Any,
    origin: int,
    bits: int,
    top_code: int,
    group: int,
    given: Any,
    table: Any,
    edges: Any,
    stochastic: bool,
    first: Any,
    second: Any,
    data: Any,
    scales: Any,
) -> None:
    """``origin`` is the index of x[0] in its tensor. An empty table means linear levels."""
    top = float32(top_code)
    limit = float32(np.inf) if len(table) else top
    scaled = np.empty(BLOCK, float32)
    codes = np.empty(BLOCK, uint8)
    patterns, scale_patterns = x.view(uint32), scales.view(uint32)
    for start in range(0, len(x), BLOCK):
        size, at = min(BLOCK, len(x) - start), origin + start
        for offset in range(0, size, group):
            low = start + offset
            index = low // group
            scale_patterns[index] = _largest_pattern(patterns[low : low + group])
            if given:
                scales[index] = given
            if scales[index] < SMALLEST_SCALE:
                scales[index] = 0
            factor = top / scales[index] if scales[index] > 0 else float32(0)
            values, target = x[low : low + group], scaled[offset:]
            for i in range(len(values)):
                target[i] = min(max(values[i] * factor, -limit), limit)
        if len(table):
            _search_block(scaled[:size], edges, bits, codes)
            for i in range(size * stochastic):
                lower, upper = table[codes[i]], table[codes[i] + uint64(1)]
                codes[i] += _uniform(at + i, first, second) * (upper - lower) < scaled[i] - lower
        elif bits > 1 and stochastic:
            for i in range(size):
                level = _round_randomly(scaled[i], _uniform(at + i, first, second))
                codes[i] = uint8(int32(level + top))
        elif bits > 1:
            for i in range(size):
                codes[i] = uint8(int32(np.rint(scaled[i]) + top))
        elif stochastic:
            for i in range(size):
                codes[i] = _uniform(at + i, first, second) * float32(2) - top < scaled[i]
        else:
            for i in range(size):
                codes[i] = scaled[i] > 0
        codes[size:] = 0
        _pack_block(codes, bits, data[start // 8 * bits : (start + BLOCK) // 8 * bits])


@compiled
def unpack_dequantize(
    data: Any, steps: Any, bits: int, top: int, group: int, table: Any, out: Any
) -> None:
    codes = np.empty(BLOCK, uint8)
    spacing, lowest = float32(1 if bits > 1 else 2), float32(top)
    for start in range(0, len(out), BLOCK):
        _unpack_block(data[start // 8 * bits : (start + BLOCK) // 8 * bits], bits, codes)
        for low in range(start, min(start + BLOCK, len(out)), group):
            step = steps[low // group]
            source, target = codes[low - start :], out[low : low + group]
            if len(table):
                for i in range(len(target)):
                    target[i] = table[source[i]] * step + float32(0)
            else:
                for i in range(len(target)):
                    target[i] = (float32(source[i]) * spacing - lowest) * step + float32(0)


@compiled
def pack_bits(x: Any, data: Any) -> None:
    codes = np.empty(BLOCK, uint8)
    for start in range(0, len(x), BLOCK):
        values = x[start : start + BLOCK]
        for i in range(len(values)):
            codes[i] = values[i] > float32(0.5)
        codes[len(values) :] = 0
        _pack_block(codes, 1, data[start // 8 : (start + BLOCK) // 8])


@compiled
def unpack_bits(data: Any, out: Any) -> None:
    codes = np.empty(BLOCK, uint8)
    for start in range(0, len(out), BLOCK):
        _unpack_block(data[start // 8 : (start + BLOCK) // 8], 1, codes)
        target = out[start : start + BLOCK]
        for i in range(len(target)):
            target[i] = codes[i]


@inlined
def append_beyond(
    limit: Any, block: Any, length: Any, offset: Any, positions: Any, values: Any, count: Any
) -> Any:
    """List a block's values of magnitude over ``limit``, from ``count`` on. Return the new count.

    Up to three more places are written. The block is read in whole runs of 64.
    """
    for start in range(0, length, 64):
        run, mask = block[start : start + 64], uint64(0)
        for i in range(0, 64, LANES):
            found = abs(convert(load(run, i, LANES), float32)) > limit
            mask |= mask_bits(found) << uint64(i)
        if length - start < 64:
            mask &= (uint64(1) << uint64(length - start)) - uint64(1)
        end = count + _count_ones(mask)
        while count < end:  # Four at a time, since the end of a shorter loop is mispredicted.
            for _ in range(4):
                at = uint64(trailing_zeros(mask)) & uint64(63)
                positions[count], values[count] = uint64(offset + start) + at, run[at]
                count, mask = count + uint64(1), mask & mask - uint64(1)
        count = end
    return count


@inlined
def _count_ones(word: Any) -> Any:
    """LLVM knows this for the processor's own instruction."""
    word -= word >> uint64(1) & uint64(0x5555555555555555)
    word = (word & uint64(0x3333333333333333)) + (word >> uint64(2) & uint64(0x3333333333333333))
    word = word + (word >> uint64(4)) & uint64(0x0F0F0F0F0F0F0F0F)
    return word * uint64(0x0101010101010101) >> uint64(56)


@compiled
def round_sparse(
    x: Any,
    origin: int,
    offset: int,
    factor: Any,
    stochastic: bool,
    first: Any,
    second: Any,
    positions: Any,
    integers: Any,
) -> int:
    """x[0] has the index ``origin`` in its tensor, and the position ``offset`` in its segment."""
    rounded = np.empty(BLOCK, int32)
    count = uint64(0)
    for start in range(0, len(x), BLOCK):
        values = x[start : start + BLOCK]
        if stochastic:
            for i in range(len(values)):
                chance = _uniform(origin + start + i, first, second)
                rounded[i] = int32(_round_randomly(values[i] * factor, chance))
        else:
            for i in range(len(values)):
                rounded[i] = int32(np.rint(values[i] * factor))
        count = append_beyond(0, rounded, len(values), offset + start, positions, integers, count)
    return int(count)
