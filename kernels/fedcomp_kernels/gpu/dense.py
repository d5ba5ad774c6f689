"""Fixed-width codes: quantise and pack, the inverse, and single bits."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from fedcomp_kernels import reference
from fedcomp_kernels.reference import Bytes, Floats, packed_size, top_level

from .batch import FLOATS, KEYS, LENGTH, batches, field, locate, read
from .common import BLOCK, launch, noise_word, signed_keys, uniform
from .transfer import download

_SMALLEST_SCALE = tl.constexpr(reference.SMALLEST_SCALE)
# Adding 1.5 * 2^23 rounds a small float to the even integer and leaves it in the low bits.
_ROUNDER, _ROUNDER_BITS = tl.constexpr(12582912.0), tl.constexpr(0x4B400000)
# Codes are stored as words of this type, or else int32.
_WORDS = {1: torch.uint8, 2: torch.uint8, 4: torch.int16}


def quantize_pack(
    x: torch.Tensor,
    bits: int,
    group: int,
    seed: int | None,
    table: Floats | None = None,
    scale: float = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    plan = _Plan(bits, group, seed is not None, table, bool(scale), x.device)
    programs = triton.cdiv(len(x), plan.block)
    data, scales, outputs = plan.allocate(programs)
    arguments = x, len(x), *signed_keys(seed), float(scale), *outputs
    launch(_quantize_one, programs, x.device, *arguments, **plan.constants)
    return data[: packed_size(len(x), bits)], scales[: triton.cdiv(len(x), group)]


def quantize_all(
    operands: Sequence[Any],
    bits: int,
    group: int,
    seeds: Sequence[int | None],
    table: Floats | None,
    scales: Sequence[float],
) -> list[tuple[Bytes, Floats]]:
    """The results are on the host. All seeds are None or none is, and likewise zero scales."""
    results = {}
    for batch in batches(operands):
        plan = _Plan(bits, group, seeds[0] is not None, table, bool(scales[0]), batch.device)
        blocks, firsts = batch.blocks(plan.block)
        data, maxima, outputs = plan.allocate(len(blocks))
        arguments = batch.table(seeds, scales), blocks, *outputs
        launch(
            _quantize_many,
            len(blocks),
            batch.device,
            *arguments,
            **batch.constants,
            **plan.constants,
        )
        codes, found = download(data, maxima)
        for i, length, first in zip(batch.members, batch.lengths.tolist(), firsts, strict=False):
            results[i] = (
                codes[first * plan.block // 8 * bits :][: packed_size(length, bits)],
                found[first * plan.block // group :][: triton.cdiv(length, group)],
            )
    return [results[i] for i in range(len(operands))]


def unpack_dequantize(
    data: torch.Tensor,
    scales: torch.Tensor,
    bits: int,
    group: int,
    count: int,
    table: Floats | None = None,
) -> torch.Tensor:
    reference.check_packed(len(data), len(scales), bits, group, count)
    out, block = scales.new_empty(count), max(BLOCK, group)
    levels = None if table is None else _on_device(reference.lookup(table).tobytes(), out.device)
    top = top_level(bits) if table is None else 1
    arguments = out, count, _as_words(data), scales, levels, bits, top, group, block
    launch(_unpack_dequantize, triton.cdiv(count, block), out.device, *arguments)
    return out


def pack_bits(x: torch.Tensor) -> torch.Tensor:
    programs = triton.cdiv(len(x), BLOCK)
    data = x.new_empty(programs * BLOCK // 8, dtype=torch.uint8)
    launch(_pack_bits, programs, x.device, x, len(x), data, BLOCK)
    return data[: packed_size(len(x), 1)]


def unpack_bits(data: torch.Tensor, count: int) -> torch.Tensor:
    if len(data) != packed_size(count, 1):
        raise ValueError(f"{len(data)} bytes do not make {count} bits")
    out = data.new_empty(count, dtype=torch.float32)
    launch(_unpack_bits, triton.cdiv(count, BLOCK), out.device, out, count, _as_words(data), BLOCK)
    return out


def _as_words(data: torch.Tensor) -> torch.Tensor:
    if len(data) % 4 or data.data_ptr() % 4 or not len(data):
        data = torch.cat([data, data.new_zeros(4 - len(data) % 4)])
    return data.view(torch.int32)


class _Plan:
    """What the two quantising kernels have in common."""

    def __init__(
        self,
        bits: int,
        group: int,
        stochastic: bool,
        table: Floats | None,
        given: bool,
        device: torch.device,
    ) -> None:
        self.block, self._bits, self._group, self._device = max(BLOCK, group), bits, group, device
        self._tables: list[torch.Tensor | None] = [None, None]
        if table is not None:
            parts = reference.lookup(table), reference.edges(table, bits, stochastic)
            self._tables = [_on_device(part.tobytes(), device) for part in parts]
        top = top_level(bits) if table is None else 1
        self.constants = {
            "STOCHASTIC": stochastic,
            "GIVEN": given,
            "BITS": bits,
            "TOP": top,
            "GROUP": group,
            "BLOCK": self.block,
        }

    def allocate(self, programs: int) -> tuple[torch.Tensor, torch.Tensor, list[Any]]:
        """Outputs are padded to whole blocks, so that no store needs a mask."""
        values = programs * self.block
        data = torch.empty(values // 8 * self._bits, dtype=torch.uint8, device=self._device)
        scales = torch.empty(values // self._group, dtype=torch.float32, device=self._device)
        return data, scales, [data.view(_WORDS.get(self._bits, torch.int32)), scales, *self._tables]


@functools.lru_cache(maxsize=64)
def _on_device(floats: bytes, device: torch.device) -> torch.Tensor:
    return torch.tensor(np.frombuffer(floats, np.float32), device=device)


@triton.jit
def _store_codes(out: tl.tensor, codes: tl.tensor, BITS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    program = tl.program_id(0).to(tl.int64)
    fours = tl.sum(tl.reshape(codes, (BLOCK // 4, 4)) << (tl.arange(0, 4) * BITS)[None, :], axis=1)
    if BITS == 2 or BITS == 4 or BITS == 8:
        at = out + program * (BLOCK // 4) + tl.arange(0, BLOCK // 4)
        tl.store(at, fours.to(out.dtype.element_ty))
    elif BITS == 1:
        low, high = tl.split(tl.reshape(fours, (BLOCK // 8, 2)))
        at = out + program * (BLOCK // 8) + tl.arange(0, BLOCK // 8)
        tl.store(at, (low | high << 4).to(tl.uint8))
    else:
        # 32 codes fill BITS words. Storing single bytes reached 60% of a copy at 7 bits.
        rows, lanes = tl.arange(0, BLOCK // 32)[:, None], tl.arange(0, 8)[None, :]
        words = _words_of(tl.reshape(fours, (BLOCK // 32, 8)), lanes, 4 * BITS)
        tl.store(out + program * (BLOCK // 32 * BITS) + rows * BITS + lanes, words, lanes < BITS)


@triton.jit
def _words_of(fields: tl.tensor, lanes: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Lay each row's eight fields end to end, and return the 32-bit words that they make."""
    first, cut = 32 * lanes // WIDTH, 32 * lanes % WIDTH
    words = tl.gather(fields, tl.broadcast_to(first & 7, fields.shape), 1) >> cut
    for k in tl.static_range(1, 2 + (WIDTH < 24) + (WIDTH < 20)):
        shift = k * WIDTH - cut
        later = tl.gather(fields, tl.broadcast_to(first + k & 7, fields.shape), 1)
        words += later * tl.where(shift < 32, 1 << (shift & 31), 0)
    return words


@triton.jit
def _load_codes(
    words: tl.tensor, four: tl.tensor, live: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """Return a row for each numbered run of four codes, which one or two words hold."""
    bit = (four & 7) * (4 * BITS)
    at, shift = (four >> 3) * BITS + (bit >> 5), (bit & 31).to(tl.uint32)
    packed = tl.load(words + at, live, 0).to(tl.uint32) >> shift
    if 8 % BITS != 0:
        more = tl.load(words + at + 1, live & (shift > 32 - 4 * BITS), 0).to(tl.uint32)
        packed |= (more << 1) << (31 - shift)
    return (packed.to(tl.int32)[:, None] >> (tl.arange(0, 4) * BITS)[None, :]) & (2**BITS - 1)


@triton.jit
def _next_edge(
    edges: tl.tensor, answers: tl.tuple, DEPTH: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Return the edge to ask about next, choosing by the first ``DEPTH`` answers."""
    if DEPTH == 0:
        return tl.load(edges + (WIDTH // 2 ** (len(answers) + 1) - 1))
    else:
        upper = _next_edge(edges + WIDTH // 2**DEPTH, answers, DEPTH - 1, WIDTH)
        return tl.where(answers[DEPTH - 1], upper, _next_edge(edges, answers, DEPTH - 1, WIDTH))


@triton.jit
def _search(scaled: tl.tensor, edges: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Count the edges below each value by halving.

    The first four questions choose their edges among registers: loading even one of them by
    index made NF4 three times slower.
    """
    codes = tl.zeros(scaled.shape, tl.int32)
    answers = ()
    for level in tl.static_range(BITS - 1, -1, -1):
        if BITS - level <= 4:
            above = _next_edge(edges, answers, BITS - 1 - level, 2**BITS) < scaled
            answers += (above,)  # type: ignore[assignment]
        else:
            above = tl.load(edges + codes * 2 ** (level + 1) + (2**level - 1)) < scaled
        codes = codes * 2 + above.to(tl.int32)
    return codes


@triton.jit
def _quantize(
    values: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    given: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    edges: tl.tensor,
    STOCHASTIC: tl.constexpr,
    GIVEN: tl.constexpr,
    BITS: tl.constexpr,
    TOP: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Quantise a block that is laid out by :func:`_grouped`."""
    index = _grouped(start, GROUP, BLOCK)
    top = tl.full((BLOCK // GROUP,), TOP, tl.float32)
    scale = top * 0 + given if GIVEN else tl.max(tl.max(tl.abs(values), axis=1), axis=1)
    live = scale >= _SMALLEST_SCALE
    groups = tl.program_id(0).to(tl.int64) * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
    tl.store(scales + groups, tl.where(live, scale, 0))
    scaled = values * tl.where(live, tl.div_rn(top, tl.where(live, scale, 1)), 0)[:, None, None]
    if levels is not None:
        codes = _search(scaled, edges, BITS)
        if STOCHASTIC:
            lower, upper = tl.load(levels + codes), tl.load(levels + codes + 1)
            codes += (uniform(index, first, second) * (upper - lower) < scaled - lower).to(tl.int32)
    elif BITS > 1:
        scaled = tl.clamp(scaled, -1.0 * TOP, 1.0 * TOP)
        whole = tl.floor(scaled) if STOCHASTIC else scaled
        codes = (whole + _ROUNDER).to(tl.int32, bitcast=True) + (TOP - _ROUNDER_BITS)
        if STOCHASTIC:
            # The sign of this exact difference is quicker to get than a comparison's result.
            draws = (noise_word(index, first, second) >> 8).to(tl.float32)
            gaps = tl.fma(draws, 2**-24, whole - scaled)
            codes += (gaps.to(tl.uint32, bitcast=True) >> 31).to(tl.int32)
    elif STOCHASTIC:
        codes = (uniform(index, first, second) * 2 - 1 < scaled).to(tl.int32)
    else:
        codes = (scaled > 0).to(tl.int32)
    if count - start < BLOCK:
        codes = tl.where(index < count, codes, 0)
    _store_codes(out, codes, BITS, BLOCK)


@triton.jit
def _grouped(start: tl.tensor, GROUP: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Return a block's indices by group, by part of that group, and within that part.

    A thread then has all its values in one group, so it divides once and shuffles little.
    """
    PART: tl.constexpr = GROUP // 4 if GROUP >= 32 else GROUP
    parts = tl.arange(0, GROUP // PART)[None, :, None] * PART
    groups = tl.arange(0, BLOCK // GROUP)[:, None, None] * GROUP
    return start + parts + groups + tl.arange(0, PART)[None, None, :]


@triton.jit(do_not_specialize=["first", "second"])
def _quantize_one(
    x: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    given: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    edges: tl.tensor,
    STOCHASTIC: tl.constexpr,
    GIVEN: tl.constexpr,
    BITS: tl.constexpr,
    TOP: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.program_id(0) * BLOCK
    index = _grouped(start, GROUP, BLOCK)
    values = tl.load(x + index, index < count, 0).to(tl.float32)
    _quantize(
        values,
        start,
        count,
        first,
        second,
        given,
        out,
        scales,
        levels,
        edges,
        STOCHASTIC,
        GIVEN,
        BITS,
        TOP,
        GROUP,
        BLOCK,
    )


@triton.jit
def _quantize_many(
    table: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    edges: tl.tensor,
    X: tl.constexpr,
    BASE: tl.constexpr,
    VIA: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    GIVEN: tl.constexpr,
    BITS: tl.constexpr,
    TOP: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, start = locate(table, blocks, BLOCK)
    index = _grouped(start, GROUP, BLOCK)
    values = read(row, start, index, X, BASE, VIA, BLOCK)
    count, given = field(row, LENGTH, tl.int32), field(row, FLOATS, tl.float32)
    first, second = field(row, KEYS, tl.int32), field(row, KEYS + 1, tl.int32)
    _quantize(
        values,
        start,
        count,
        first,
        second,
        given,
        out,
        scales,
        levels,
        edges,
        STOCHASTIC,
        GIVEN,
        BITS,
        TOP,
        GROUP,
        BLOCK,
    )


@triton.jit
def _unpack_dequantize(
    out: tl.tensor,
    count: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    BITS: tl.constexpr,
    TOP: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    four = tl.program_id(0) * (BLOCK // 4) + tl.arange(0, BLOCK // 4)
    index = 4 * four[:, None] + tl.arange(0, 4)[None, :]
    scale = tl.load(scales + four // (GROUP // 4), 4 * four < count, 0)
    step = tl.div_rn(scale, tl.full(scale.shape, TOP, tl.float32))
    codes = _load_codes(words, four, 4 * four < count, BITS)
    if levels is None:
        values = (codes * (1 if BITS > 1 else 2) - TOP).to(tl.float32) * step[:, None]
    else:
        values = tl.load(levels + codes) * step[:, None]
    tl.store(out + index, tl.where(values == 0, 0, values), index < count)


@triton.jit
def _pack_bits(x: tl.tensor, count: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + index, index < count, 0).to(tl.float32)
    _store_codes(out, (values > 0.5).to(tl.int32), 1, BLOCK)


@triton.jit
def _unpack_bits(out: tl.tensor, count: tl.tensor, words: tl.tensor, BLOCK: tl.constexpr) -> None:
    four = tl.program_id(0) * (BLOCK // 4) + tl.arange(0, BLOCK // 4)
    index = 4 * four[:, None] + tl.arange(0, 4)[None, :]
    codes = _load_codes(words, four, 4 * four < count, 1)
    tl.store(out + index, codes.to(tl.float32), index < count)
