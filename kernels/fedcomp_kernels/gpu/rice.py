"""The Rice coder in Triton. It writes the very bytes of ``coders.ricecoder``.

One pass chooses each block's width and counts its bits. Running sums of those say where every
code starts, and a second pass sets the bits there.
"""

import torch
import triton
import triton.language as tl

from fedcomp_kernels.coders import ricecoder

from .common import launch
from .dense import pack_bits
from .transfer import download

_BLOCK, _WIDEST = tl.constexpr(ricecoder.BLOCK), tl.constexpr(ricecoder.WIDEST)
_BLOCKS = tl.constexpr(8)  # For each program.


def rice_encode(positions: torch.Tensor, values: torch.Tensor) -> bytes:
    """Take int32 tensors within the limits of ``ricecoder.encode``."""
    magnitudes = values.abs()
    places = (magnitudes > 1).nonzero()[:, 0]
    lists = [_gaps(positions), _gaps(places), magnitudes[places] - 2]
    plans = list(map(_plan, lists))
    lengths = -(-download(torch.stack([sums[:, -1] for _, sums in plans])) // 8)
    signs = pack_bits((values < 0).float())
    starts = [len(signs)]
    for numbers, (quotients, remainders) in zip(lists, lengths.tolist(), strict=True):
        for length in triton.cdiv(len(numbers), 2 * ricecoder.BLOCK), quotients, remainders:
            starts.append(starts[-1] + length)
    words = values.new_zeros(starts[-1] // 4 + 2)
    words.view(torch.uint8)[: len(signs)] = signs
    for i, (numbers, (widths, sums)) in enumerate(zip(lists, plans, strict=True)):
        bits = (8 * start for start in starts[3 * i : 3 * i + 3])
        arguments = numbers, len(numbers), widths, *sums, words, *bits
        launch(_pack, len(widths) // _BLOCKS.value, words.device, *arguments)
    header = ricecoder.HEADER.pack(ricecoder.MARK, len(values), len(places), *lengths[:, 0])
    return header + download(words).tobytes()[: starts[-1]]


def _gaps(ascending: torch.Tensor) -> torch.Tensor:
    return (ascending.diff(prepend=ascending.new_full((1,), -1)) - 1).int()


def _plan(numbers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each block's width, and the bits of quotients and of remainders before each block."""
    programs = triton.cdiv(len(numbers), _BLOCKS.value * ricecoder.BLOCK)
    widths = numbers.new_empty(programs * _BLOCKS.value)
    bits = numbers.new_zeros(2, len(widths) + 1)
    launch(_choose_widths, programs, numbers.device, numbers, len(numbers), widths, *bits)
    return widths, bits.cumsum(1, dtype=torch.int32)


@triton.jit
def _read(numbers: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return this program's blocks, their numbers as rows, and which of those exist."""
    block = tl.program_id(0) * _BLOCKS + tl.arange(0, _BLOCKS)
    index = block[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    return block, tl.load(numbers + index, index < count, 0), index < count


@triton.jit(do_not_specialize=["count", "remainder_bits"])
def _choose_widths(
    numbers: tl.tensor,
    count: tl.tensor,
    widths: tl.tensor,
    quotient_bits: tl.tensor,
    remainder_bits: tl.tensor,
) -> None:
    block, run, exists = _read(numbers, count)
    length = tl.sum(exists.to(tl.int32), axis=1)
    mean, width = tl.sum(run, axis=1) // tl.maximum(length, 1), tl.zeros((_BLOCKS,), tl.int32)
    for power in tl.static_range(2, _WIDEST + 2):
        width += (mean >= 1 << power).to(tl.int32)
    total = tl.sum(run >> width[:, None], axis=1)
    for _ in tl.static_range(2):  # Quotients then average under 1, so no wider code can pay.
        wider = tl.sum(run >> (width[:, None] + 1), axis=1)
        pays = (width < _WIDEST) & (wider + length < total)
        width, total = width + pays.to(tl.int32), tl.where(pays, wider, total)
    tl.store(widths + block, width)
    tl.store(quotient_bits + block + 1, total + length)
    tl.store(remainder_bits + block + 1, width * length)


@triton.jit
def _set_bits(words: tl.tensor, bit: tl.tensor, value: tl.tensor) -> None:
    """A value of up to 16 bits may reach into a second word."""
    low, high = value << (bit & 31), (value >> 1) >> (31 - (bit & 31))
    tl.atomic_or(words + (bit >> 5), low, low != 0, sem="relaxed")
    tl.atomic_or(words + (bit >> 5) + 1, high, high != 0, sem="relaxed")


@triton.jit(
    do_not_specialize=["count", "remainders_before", "width_bit", "quotient_bit", "remainder_bit"]
)
def _pack(
    numbers: tl.tensor,
    count: tl.tensor,
    widths: tl.tensor,
    quotients_before: tl.tensor,
    remainders_before: tl.tensor,
    words: tl.tensor,
    width_bit: tl.tensor,
    quotient_bit: tl.tensor,
    remainder_bit: tl.tensor,
) -> None:
    block, run, exists = _read(numbers, count)
    width = tl.load(widths + block)
    _set_bits(words, width_bit + 4 * block, width)
    quotients = run >> width[:, None]
    ends = tl.load(quotients_before + block)[:, None] + tl.cumsum(quotients + 1, axis=1)
    _set_bits(words, quotient_bit + ends - 1, exists.to(tl.int32))
    within = width[:, None] * tl.arange(0, _BLOCK)[None, :]
    starts = remainder_bit + tl.load(remainders_before + block)[:, None] + within
    _set_bits(words, starts, run - (quotients << width[:, None]))
