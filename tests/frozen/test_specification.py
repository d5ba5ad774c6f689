"""A second reader, written from docs/format.md alone, to show that the page is enough."""

import bisect
import struct
from collections import defaultdict

import msgpack
import numpy as np
import pytest
import xxhash

import fedcomp
from fedcomp._wire.integers import add_into
from helpers import assert_identical, normal


class Segment:
    def __init__(self, data):
        self.data, self.offset, self.range = (
            data[8:],
            int.from_bytes(data[:8].ljust(8, b"\0")),
            2**64 - 1,
        )
        self.models, self.averages = defaultdict(lambda: (32768, 0)), defaultdict(int)

    def refill(self):
        if self.range < 2**32:
            self.offset = self.offset << 32 | int.from_bytes(self.data[:4].ljust(4, b"\0"))
            self.data, self.range = self.data[4:], self.range << 32

    def plain(self, bits, value=0):
        for n in [16] * (bits // 16) + [bits % 16]:
            self.range >>= n
            digit, self.offset = divmod(self.offset, self.range)
            value = value << n | digit
            self.refill()
        return value

    def decide(self, *model):
        p, uses = self.models[model]
        split = (self.range >> 16) * p
        bit = int(self.offset >= split)
        self.offset, self.range = (
            (self.offset - split, self.range - split) if bit else (self.offset, split)
        )
        p += ((128 if bit else 65535) - p) >> min(7, (uses + 2).bit_length() - 1)
        self.models[model] = p, uses + 1
        self.refill()
        return bit

    def number(self, kind):
        expected = (self.averages[kind] + 8) >> 4
        possible, j = range(64), max(expected - 1, 0)
        while len(possible) > 1:
            above = self.decide(kind, expected, j)
            possible = [e for e in possible if (e > j) == above]
            j += 1 if above else -1
        (e,) = possible
        self.averages[kind] += (16 * e - self.averages[kind]) >> 2
        return self.plain(e - 1, 2 + self.decide(kind, "second", expected, e)) if e else 1

    def integers(self, size):
        integers, at, signs = np.zeros(size, np.float32), -1, (0, 0)
        for _ in range(self.plain(self.plain(5), 1) - 1):
            at += (distance := self.number("distance"))
            magnitude = self.number("magnitude")
            signs = signs[1], self.decide("sign", signs, distance <= 2)
            integers[at] = -magnitude if signs[1] else magnitude
        return integers


def table_coded(data, size):
    mark, count, table_bytes, word_count = struct.unpack_from("<B3I", data)
    assert mark == 0xC0
    table = Segment(data[13 : 13 + table_bytes]).integers(196 * 256).astype(int).reshape(-1, 256)
    words = list(struct.unpack_from(f"<{word_count}H", data, 13 + table_bytes))[::-1]
    plain = np.frombuffer(data, np.uint8, offset=13 + table_bytes + 2 * word_count)
    bits = iter(np.unpackbits(plain, bitorder="little").tolist())
    states, ends = [words.pop() | words.pop() << 16 for _ in range(2)], table.cumsum(1).tolist()

    def symbol(context):
        state = states.pop(0)
        found = bisect.bisect(ends[context], state % 4096)
        share = int(table[context, found])
        state = share * (state >> 12) + state % 4096 - (ends[context][found] - share)
        states.append(state << 16 | words.pop() if state < 2**16 else state)
        return found

    def number(c):
        s = max(c - 1, 0) >> 1
        return (c + 1 - 2 * s) << s | sum(next(bits) << i for i in range(s))

    integers, at, sign, a, large = np.zeros(size, np.float32), -1, 1, 0, []
    for _ in range(count):
        found = symbol(min(a >> 2, 4 + (a >> 5)))
        at += number(found >> 2)
        integers[at] = sign = -sign if found & 1 else sign
        a = (7 * a + 16 * (found >> 1)) >> 3
        large += [] if found & 2 else [at]
    a = 0
    for at in large:
        c = symbol(68 + (a >> 4))
        integers[at] *= number(c) + 1
        a = (7 * a + 16 * c) >> 3
    assert states == [2**16] * 2
    return integers


def matrix_coded(data, size):
    assert data[0] == 0xC1
    stream = Segment(data[1:])
    n = stream.plain(22)
    integers, columns, total = np.zeros((size // n + 1, n + 1), np.float32), [0.0] * n, 0.0
    for d in range(size):
        row, column = divmod(d, n)
        if not column:
            mean = (total + 1) / (d + 8)
            prior = 2 * max(mean, 1)
            k, found, shares = 1 / (total / n + prior), prior, prior / mean
        share = (columns[column] + prior) * k
        x, shares = share * found / shares, shares + share
        fixed = int(min(x, 2**37) * 2048) | 2
        level = 2 * (s := fixed.bit_length() - 2) + (fixed >> s) - 2
        if stream.decide("zero", level):
            stream.averages[level] = 16 * (max(level - 20, 0) >> 1)
            magnitude = stream.number(level)
            near = np.sign(integers[[row + 1, row, row], [column, column + 1, column]])
            integers[row + 1, column + 1] = magnitude * (1 - 2 * stream.decide("sign", *near))
            gain = min(magnitude, 32 * (x + 1))
            columns[column], total, found = columns[column] + gain, total + gain, found + gain
    return integers[1:, 1:]


def rice_coded(data, size):
    header = struct.Struct({0xC2: "<x5I", 0xC3: "<x5H"}[data[0]])
    (count, large, *lengths), at = header.unpack_from(data), header.size

    def bits(length):
        nonlocal at
        at += length
        return np.unpackbits(np.frombuffer(data[at - length : at], "u1"), bitorder="little")

    def numbers(count, length):
        widths = np.repeat(bits(-(-count // 256)).reshape(-1, 4) @ [1, 2, 4, 8], 128)[:count]
        quotients = np.diff(np.flatnonzero(bits(length)), prepend=-1) - 1
        rest = iter(bits(-(-int(widths.sum()) // 8)).tolist())
        pairs = zip(quotients, widths, strict=True)
        return np.array([q << w | sum(next(rest) << i for i in range(w)) for q, w in pairs], int)

    values = 1 - 2 * bits(-(-count // 8))[:count].astype(int)
    gaps, places, excesses = map(numbers, (count, large, large), lengths)
    assert at == len(data)
    values[np.cumsum(places + 1) - 1] *= excesses + 2
    integers = np.zeros(size, int)
    integers[np.cumsum(gaps + 1) - 1] = values
    return integers


@pytest.mark.parametrize(("size", "mark"), [(5000, 0xC3), (250_000, 0xC2)])
def test_rice_codes(size, mark):
    (_, columns, *_, coded), _ = parts_and_values("sketch(bits=1.2)", size)
    assert coded[0] == mark
    found = rice_coded(coded, 64 * columns)
    assert abs(found).max() > 1
    np.testing.assert_array_equal(found, add_into(np.zeros(len(found), int), coded))


def test_lowrank():
    x = normal(60, 3) @ normal(3, 400, seed=1) * 5 + normal(60, 400, seed=2)
    data = fedcomp.encode({"x": x}, "lowrank(bits=3)")
    _, step, offset, coded, scale, weights, *factors = msgpack.unpackb(data)[3][1][0][3]
    step, scale = (struct.unpack(">f", (code << 16).to_bytes(4))[0] for code in (step, scale))
    q, w = matrix_coded(coded, x.size), np.frombuffer(weights, "<i2")
    a = Segment(factors[0]).integers(len(w) * 60).reshape(-1, 60).astype(int)
    b = matrix_coded(factors[1], len(w) * 400).astype(int)
    expected = (q + np.sign(q) * offset / 256) * step + np.float32((a.T * w) @ b) * scale
    assert_identical(expected, fedcomp.decode(data)["x"])


def parts_and_values(spec, size=3000):
    data = fedcomp.encode(
        {"x": normal(size) * np.linspace(0, 2, size, dtype=np.float32)}, spec, seed=0
    )
    magic, version, kind, (specs, [[*header, [method, *parts]]]), checksum = msgpack.unpackb(data)
    assert (magic, version, kind, specs, header, method) == (
        "fc",
        1,
        0,
        [spec],
        ["x", 0, [size]],
        1,
    )
    assert checksum == xxhash.xxh3_64_intdigest(data[:-10]).to_bytes(8, "big")
    return parts, fedcomp.decode(data)["x"]


@pytest.mark.parametrize("bits", [0.3, 3, 22])
def test_entropy(bits):
    (step, coded), values = parts_and_values(f"entropy(bits={bits})")
    assert_identical(
        Segment(coded).integers(3000) * struct.unpack(">f", (step << 16).to_bytes(4))[0], values
    )


def test_entropy_with_many_non_zeros():
    (step, coded), values = parts_and_values("entropy(bits=4)", 100_000)
    assert_identical(
        table_coded(coded, 100_000) * struct.unpack(">f", (step << 16).to_bytes(4))[0], values
    )


def test_quantize():
    (scales, codes), values = parts_and_values("quantize(bits=3)")
    levels = np.float32([(int.from_bytes(codes, "little") >> 3 * i & 7) - 3 for i in range(3000)])
    np.testing.assert_array_equal(
        levels * np.repeat(np.frombuffer(scales, "<f4") / 3, 128)[:3000], values
    )


def noise_word(seed, i):
    z = (seed + 0x9E3779B97F4A7C15) % 2**64
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        z = (z ^ z >> shift) * multiplier % 2**64
    w = (i * 0x61C88647 + z) % 2**32
    w = (w ^ w >> 16) * 0x21F0AAAD % 2**32
    return (w ^ w >> 15 ^ z >> 32) * 0x735A2D97 % 2**32


def test_randk():
    (seed, _, _), values = parts_and_values("randk(sparse_rate=0.9)")
    largest = sorted(range(3000), key=lambda i: noise_word(seed, i))[-300:]
    assert set(largest) - {0} == set(np.flatnonzero(values))


def test_sketch():
    (seed, columns, gain, scales, outliers, coded), values = parts_and_values("sketch(bits=0.2)")
    gain = struct.unpack(">f", (gain << 16).to_bytes(4))[0]
    rows = (Segment(coded).integers(64 * columns) * np.float32(gain)).reshape(64, columns)
    for gap in 1, 2, 4, 8, 16, 32:
        rows = np.array(
            [rows[r - gap] - rows[r] if r & gap else rows[r] + rows[r + gap] for r in range(64)]
        )
    expected = np.zeros(3000, np.float32)
    for i in range(3000):
        s = i // columns
        c = (i - (noise_word(seed ^ 2**63, s) * columns >> 32)) % columns
        w = noise_word(seed, s // 32 * columns + c)
        expected[i] = rows[s % 64, c] / 8 * (-1 if (w ^ w >> 16) >> s % 32 & 1 else 1)
    assert outliers is None
    codes = Segment(scales[0]).integers(12).astype(int)
    factors = np.ldexp(np.where(codes % 2, np.float32(2**0.5), np.float32(1)), codes // 2)
    np.testing.assert_array_equal(expected * np.repeat(factors, 256)[:3000], values)
