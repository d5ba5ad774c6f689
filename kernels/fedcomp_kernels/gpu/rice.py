"""The Rice coder in Triton. It writes the very bytes of ``coders.ricecoder``.

One pass chooses each block's width and counts its bits. Running sums of those say where every
code starts, and a second pass sets the bits there. Launching and waiting take longer than either
pass, so both cover the three lists of many segments, laid end to end.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from fedcomp_kernels.coders import ricecoder
from fedcomp_kernels.operands import Sparse

from .batch import starts_of
from .common import launch
from .sparse import round_sparse
from .transfer import download, to_device

_BLOCK, _WIDEST = tl.constexpr(ricecoder.BLOCK), tl.constexpr(ricecoder.WIDEST)
_LARGE_ONLY = 0.4  # Rounded after this factor, only magnitudes above 1 are not zero.
_BLOCKS = tl.constexpr(8)  # For each program.


def rice_encode(segments: Sequence[Sparse]) -> list[bytes]:
    """The segments are on one device, and have under 2^30 non-zeros in all."""
    if not segments:
        return []
    positions, values = map(torch.cat, zip(*segments, strict=True))
    device, counts = values.device, np.array([found.shape[0] for _, found in segments])
    cuts = to_device(starts_of(counts), device)
    places = round_sparse(values, _LARGE_ONLY, None).positions.long()
    large_cuts = torch.searchsorted(places, cuts)
    excesses = values[places].abs() - 2
    places -= cuts[torch.searchsorted(cuts, places, right=True) - 1]
    numbers = torch.cat([_gaps(positions, cuts), _gaps(places, large_cuts), excesses])
    large_counts = np.diff(download(large_cuts)[0])

    # From here on, arrays have a row for each of the three lists and a column for each segment.
    lengths = np.stack([counts, large_counts, large_counts])
    blocks = _Blocks(lengths.reshape(-1), device)
    widths = numbers.new_empty(blocks.table.shape[1])
    bits = numbers.new_zeros(2, len(widths) + 1)
    launch(_choose_widths, blocks.programs, device, numbers, *blocks.table[:2], widths, *bits)
    before = torch.stack([x.cumsum(0) for x in bits])  # One axis at a time is far quicker.
    (at_lists,) = download(before[:, to_device(blocks.firsts, device)])
    quotients, remainders = -(-np.diff(at_lists).reshape(2, *lengths.shape) // 8)

    # A stream has its signs, and then each list's widths, quotients and remainders.
    parts = np.stack([-(-lengths // (2 * ricecoder.BLOCK)), quotients, remainders], axis=1)
    starts = starts_of(np.vstack([-(-counts // 8), *parts]).T.reshape(-1))
    first_bits = 8 * starts[:-1].reshape(-1, 10).T
    origins = np.stack([first_bits[1 + part :: 3].reshape(-1) for part in range(3)])
    origins -= np.vstack([4 * blocks.firsts, at_lists])[:, :-1]
    sign_origins = first_bits[0] - starts_of(counts)[:-1]
    words = values.new_zeros(starts[-1] // 4 + 2)
    tables = (to_device(x, device) for x in (*origins, sign_origins))
    arguments = numbers, *blocks.table, widths, *before, words, *tables, values, len(values)
    launch(_pack, blocks.programs, device, *arguments)

    headers = np.vstack([counts, large_counts, quotients]).T.tolist()
    streams = np.split(download(words)[0].view(np.uint8), starts[10::10])[:-1]
    return [
        ricecoder.write_header(*header) + stream.data
        for header, stream in zip(headers, streams, strict=True)
    ]


class _Blocks:
    """Cuts lists that lie end to end into blocks, with empty ones to fill the last program.

    ``table`` has where each block starts, its length and its list. ``firsts`` has each list's
    first block, and then their number.
    """

    def __init__(self, lengths: NDArray[Any], device: torch.device) -> None:
        counts, starts = -(-lengths // ricecoder.BLOCK), starts_of(lengths)
        self.firsts = starts_of(counts)
        self.programs = triton.cdiv(int(self.firsts[-1]), _BLOCKS.value)
        owner = np.repeat(np.arange(len(lengths)), counts)
        start = starts[owner] + ricecoder.BLOCK * (np.arange(len(owner)) - self.firsts[owner])
        table = np.zeros((3, self.programs * _BLOCKS.value), np.int32)
        table[:, : len(owner)] = (
            start,
            np.minimum(starts[owner + 1] - start, ricecoder.BLOCK),
            owner,
        )
        self.table = to_device(table, device)


def _gaps(ascending: torch.Tensor, cuts: torch.Tensor) -> torch.Tensor:
    """The numbers start again at each cut."""
    previous = torch.cat([ascending.new_zeros(1), ascending]).index_fill_(0, cuts, -1)
    return (ascending - previous[:-1] - 1).int()


@triton.jit
def _read(starts: tl.tensor, lengths: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return this program's blocks, their numbers' indices as rows, and which of those exist."""
    block, within = (
        tl.program_id(0) * _BLOCKS + tl.arange(0, _BLOCKS),
        tl.arange(0, _BLOCK)[None, :],
    )
    index = tl.load(starts + block)[:, None] + within
    return block, index, within < tl.load(lengths + block)[:, None]


@triton.jit(do_not_specialize_on_alignment=["remainder_bits"])
def _choose_widths(
    numbers: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    widths: tl.tensor,
    quotient_bits: tl.tensor,
    remainder_bits: tl.tensor,
) -> None:
    block, index, exists = _read(starts, lengths)
    run = tl.load(numbers + index, exists, 0)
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
    shift = (bit & 31).to(tl.int32)
    low, high = value << shift, (value >> 1) >> (31 - shift)
    tl.atomic_or(words + (bit >> 5), low, low != 0, sem="relaxed")
    tl.atomic_or(words + (bit >> 5) + 1, high, high != 0, sem="relaxed")


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["remainders_before"])
def _pack(
    numbers: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    owners: tl.tensor,
    widths: tl.tensor,
    quotients_before: tl.tensor,
    remainders_before: tl.tensor,
    words: tl.tensor,
    width_origins: tl.tensor,
    quotient_origins: tl.tensor,
    remainder_origins: tl.tensor,
    sign_origins: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
) -> None:
    """A list's origins turn running sums over all lists into the bits of its own stream."""
    block, index, exists = _read(starts, lengths)
    run, owner = tl.load(numbers + index, exists, 0), tl.load(owners + block)
    width = tl.load(widths + block)
    _set_bits(words, tl.load(width_origins + owner) + 4 * block, width)
    quotients = run >> width[:, None]
    first = tl.load(quotient_origins + owner) + tl.load(quotients_before + block)
    _set_bits(words, first[:, None] + tl.cumsum(quotients + 1, axis=1) - 1, exists.to(tl.int32))
    first = tl.load(remainder_origins + owner) + tl.load(remainders_before + block)
    within = width[:, None] * tl.arange(0, _BLOCK)[None, :]
    _set_bits(words, first[:, None] + within, run - (quotients << width[:, None]))
    # The first lists have a number for each of the ``count`` values.
    first = tl.load(sign_origins + owner, tl.load(starts + block) < count, 0)
    is_negative = tl.load(values + index, exists & (index < count), 0) < 0
    _set_bits(words, first[:, None] + index, is_negative.to(tl.int32))
