"""Decodes many Rice streams in Triton, and adds them to integers on the device.

The host finds where each block of numbers starts, which only takes counting bits. One pass then
decodes every block by itself, to running sums. Those of the blocks' totals give the positions, at
which a second pass adds each sign, and a third the rest of each larger magnitude.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from fedcomp_kernels.coders import ricecoder

from .batch import (
    INTEGERS,
    LENGTH,
    VALUES,
    address,
    batches,
    field,
    in_order,
    locate,
    owner,
    starts_of,
)
from .common import count_ones, launch
from .transfer import download, place

_BLOCK = tl.constexpr(ricecoder.BLOCK)


def add_rice(targets: Sequence[torch.Tensor], streams: Sequence[bytes]) -> list[bool]:
    """Add each stream to its flat integers, in place. They are on one device, and 16-byte aligned.

    Return whether each one's positions, and its sums, all fitted. If not, its integers are of no
    use. Raises ValueError, before anything is added, if a stream's lists are malformed.
    """
    headers, rows = zip(*map(ricecoder.locate, streams, map(len, targets)), strict=True)
    origins, firsts = starts_of(list(map(len, streams))), starts_of(list(map(len, rows)))
    blocks, device = np.concatenate(rows), targets[0].device
    blocks[:, :2] += 8 * np.repeat(origins[:-1], np.diff(firsts))[:, None]
    joined = np.frombuffer(b"".join([*streams, bytes(8 + -origins[-1] % 4)]), "<i4")
    words, table = place([joined, blocks.reshape(-1)], device)
    sums, totals = table.new_empty(len(blocks) * ricecoder.BLOCK), table.new_zeros(len(blocks) + 1)
    launch(_decode, len(blocks), device, words, table, sums, totals)
    before, (signs, counts, larges) = totals.cumsum(0), np.array(headers)[:, :3].T

    faults, found = [], batches(targets)
    for batch in found:
        columns = [x[batch.members] for x in (8 * (origins[:-1] + signs), firsts, counts, larges)]
        faults.append(words.new_zeros(len(batch.members)))
        arguments = batch.table(integers=columns), words, sums, before, faults[-1]
        for is_large in False, True:
            programs, _ = batch.programs(-(-columns[2 + is_large] // ricecoder.BLOCK))
            launch(
                _add, len(programs), device, programs, *arguments, batch.constants["X"], is_large
            )
    return in_order(found, ((x == 0).tolist() for x in download(*faults)))


@triton.jit
def _bits(words: tl.tensor, bit: tl.tensor) -> tl.tensor:
    """Return the 32 bits from this one on."""
    low, high = tl.load(words + (bit >> 5)), tl.load(words + (bit >> 5) + 1)
    pair = high.to(tl.int64) << 32 | low.to(tl.int64) & 0xFFFFFFFF
    return (pair >> (bit & 31)).to(tl.int32)


@triton.jit
def _decode(words: tl.tensor, blocks: tl.tensor, sums: tl.tensor, totals: tl.tensor) -> None:
    """Write the running sum of a block's numbers, each plus 1, and the last of those."""
    block, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, _BLOCK)
    start, remainders = tl.load(blocks + 4 * block), tl.load(blocks + 4 * block + 1)
    width, count = tl.load(blocks + 4 * block + 2), tl.load(blocks + 4 * block + 3).to(tl.int32)

    # A quotient ends in a one. Each lane finds the word that has its own, and its rank in that.
    word, rank, end, found, bit = lanes * 0, lanes, lanes * 0, count * 0, count * 0
    while found < count:
        bits, is_later = _bits(words, start + bit), lanes >= found
        word, end = tl.where(is_later, bits, word), tl.where(is_later, bit, end)
        rank = tl.where(is_later, lanes - found, rank)
        found, bit = found + count_ones(bits), bit + 32
    for step in tl.static_range(5):
        below = count_ones(word & (1 << (16 >> step)) - 1)
        skip = tl.where(rank >= below, 16 >> step, 0)
        word, end, rank = word >> skip, end + skip, tl.where(rank >= below, rank - below, rank)

    low = _bits(words, remainders + width * tl.where(lanes < count, lanes, 0)) & (1 << width) - 1
    running = ((end - lanes).to(tl.int64) << width) + tl.cumsum(low + 1, 0)
    tl.store(sums + block * _BLOCK + lanes, running)
    tl.store(totals + block + 1, tl.sum(tl.where(lanes == count - 1, running, 0)))


@triton.jit
def _sum_to(
    sums: tl.tensor, before: tl.tensor, first: tl.tensor, index: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """Return the running sum up to a number of the list whose ``first`` block is given."""
    earlier = tl.load(before + first + index // _BLOCK, exists, 0) - tl.load(before + first)
    return tl.where(exists, earlier + tl.load(sums + first * _BLOCK + index, exists, 0), 0)


@triton.jit
def _add(
    programs: tl.tensor,
    table: tl.tensor,
    words: tl.tensor,
    sums: tl.tensor,
    before: tl.tensor,
    faults: tl.tensor,
    X: tl.constexpr,
    LARGE: tl.constexpr,
) -> None:
    row, start = locate(table, programs, _BLOCK)
    signs, first = tl.load(row + INTEGERS), tl.load(row + INTEGERS + 1)
    count, large = tl.load(row + INTEGERS + 2), tl.load(row + INTEGERS + 3)
    index = (start + tl.arange(0, _BLOCK)).to(tl.int64)
    if LARGE:
        exists, second = index < large, first + (count + _BLOCK - 1) // _BLOCK
        third = second + (large + _BLOCK - 1) // _BLOCK
        amount = _sum_to(sums, before, third, index, exists)
        amount -= _sum_to(sums, before, third, index - 1, exists & (index > 0))
        index = _sum_to(sums, before, second, index, exists) - 1
    else:
        exists, amount = index < count, 1
    fits = exists & (index < count)
    position = _sum_to(sums, before, first, index, fits) - 1
    fits &= position < field(row, LENGTH, tl.int32)
    is_negative = _bits(words, signs + tl.where(fits, index, 0)) & 1
    target = address(row, VALUES, X) + position
    total = tl.load(target, fits, 0).to(tl.int64) + (1 - 2 * is_negative) * amount
    tl.store(target, total.to(X), fits)
    is_wrong = exists & ~(fits & (total.to(X) == total))
    tl.atomic_max(faults + owner(programs), tl.max(is_wrong.to(tl.int32)), sem="relaxed")
