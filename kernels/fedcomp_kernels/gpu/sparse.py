"""Kernels that keep few values: rounding with compaction, and the largest magnitudes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from fedcomp_kernels.operands import Segment

from .batch import Batch, batches, field, locate, read
from .common import BLOCK, launch, round_randomly, uniform
from .transfer import download

# Non-zeros leave the device in waves of at most this many, which the host codes meanwhile.
_WAVE = 2**23
# Up to this many values, torch's own selection is as fast as a threshold from a sample.
_FEW = 2**18
_SAMPLE = 2**17
_MARKED = 4 * BLOCK


class _Rounding:
    """Rounds twice, to count and then to store, so that no dense array of integers is needed."""

    def __init__(
        self, batch: Batch, factors: Sequence[float], seeds: Sequence[int | None], length: int
    ) -> None:
        self._table, self._device = batch.table(seeds, factors), batch.device
        self._blocks, self.firsts = batch.blocks(BLOCK)
        self._constants = {"STOCHASTIC": seeds[0] is not None, "LENGTH": length, "BLOCK": BLOCK}
        self._constants |= batch.constants
        counts = torch.zeros(len(self._blocks) + 1, dtype=torch.int64, device=batch.device)
        self._launch(self._blocks, counts[1:], None, None)
        self.offsets = counts.cumsum(0)  # The non-zeros before each block.

    def non_zeros(self, first: int, last: int, count: int) -> torch.Tensor:
        """Return the positions and the integers, as two rows, for a run of blocks."""
        out = torch.empty(2, max(1, count), dtype=torch.int32, device=self._device)
        self._launch(self._blocks[first:last], self.offsets[first:], *out)
        return out[:, :count]

    def _launch(self, blocks: torch.Tensor, *outputs: torch.Tensor | None) -> None:
        arguments = self._table, blocks, *outputs
        launch(_round_sparse, len(blocks), self._device, *arguments, **self._constants)


def round_sparse(x: Any, factor: float, seed: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The positions and the integers stay on the device."""
    rounding = _Rounding(next(batches([x])), [factor], [seed], 2**31)
    positions, integers = rounding.non_zeros(0, rounding.firsts[-1], int(rounding.offsets[-1]))
    return positions, integers


def round_segments(
    operands: Sequence[Any], factors: Sequence[float], seeds: Sequence[int | None], length: int
) -> Iterator[Segment]:
    """``length`` is a power of two of at least one block. All seeds are None or none is."""
    for batch in batches(operands):
        rounding = _Rounding(batch, factors, seeds, length)
        segments = [
            (i, program)
            for i, (first, last) in zip(
                batch.members, itertools.pairwise(rounding.firsts), strict=True
            )
            for program in range(first, last, length // BLOCK)
        ]
        programs = [*(program for _, program in segments), rounding.firsts[-1]]
        starts = download(rounding.offsets[torch.tensor(programs, device=batch.device)]).tolist()
        for _, wave in itertools.groupby(range(len(segments)), lambda s: starts[s] // _WAVE):  # noqa: B023
            members = list(wave)
            low, high = members[0], members[-1] + 1
            count = starts[high] - starts[low]
            found = download(rounding.non_zeros(programs[low], programs[high], count))
            for s in members:
                pair = tuple(found[:, starts[s] - starts[low] : starts[s + 1] - starts[low]])
                yield segments[s][0], lambda pair=pair: pair  # type: ignore[misc]


def largest(x: torch.Tensor, k: int) -> torch.Tensor:
    """Find a few more than k candidates by a threshold from a sample, then choose among them."""
    if k == 0:
        return x.new_empty(0, dtype=torch.int64)
    if len(x) > _FEW and 4 * k < len(x):
        sample = x[:: len(x) // _SAMPLE | 1].abs()  # An odd stride visits every column.
        expected = k * len(sample) / len(x)
        rank = math.ceil(1.05 * expected + 5 * math.sqrt(expected)) + 5
        candidates = _at_least(x, sample.topk(rank, sorted=False).values.min().float())
        if len(candidates) >= k:
            return candidates[_select(x[candidates], k)]
    return _select(x, k)


def _select(x: torch.Tensor, k: int) -> torch.Tensor:
    magnitudes = x.abs()
    threshold = magnitudes.topk(k, sorted=False).values.min()
    above, tied = magnitudes > threshold, magnitudes == threshold
    wanted = k - above.count_nonzero()
    return (above | (tied & (tied.cumsum(0, dtype=torch.int32) <= wanted))).nonzero()[:, 0]


def _at_least(x: torch.Tensor, threshold: torch.Tensor) -> torch.Tensor:
    """Return where magnitudes reach a threshold. Only a bit for each value is read twice."""
    programs = triton.cdiv(len(x), _MARKED)
    marks = x.new_empty(programs * _MARKED // 32, dtype=torch.int32)
    counts = x.new_empty(programs, dtype=torch.int32)
    launch(_mark, programs, x.device, x, len(x), threshold, marks, counts, _MARKED)
    ends = counts.cumsum(0)
    positions = ends.new_empty(int(ends[-1]) + 1)
    launch(_list_marks, programs, x.device, marks, ends, positions, _MARKED)
    return positions[:-1]


@triton.jit(do_not_specialize_on_alignment=["blocks", "tallies", "positions", "integers"])
def _round_sparse(
    table: tl.tensor,
    blocks: tl.tensor,
    tallies: tl.tensor,
    positions: tl.tensor,
    integers: tl.tensor,
    X: tl.constexpr,
    BASE: tl.constexpr,
    VIA: tl.constexpr,
    STOCHASTIC: tl.constexpr,
    LENGTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write each block's count of non-zeros, or, given their running sums, the non-zeros."""
    row, start = locate(table, blocks, BLOCK)
    index = start + tl.arange(0, BLOCK)
    scaled = read(row, start, index, X, BASE, VIA, BLOCK) * field(row, 6, tl.float32)
    if STOCHASTIC:
        chance = uniform(index, field(row, 4, tl.int32), field(row, 5, tl.int32))
        rounded = round_randomly(scaled, chance).to(tl.int32)
    else:
        below = tl.floor(scaled)
        rounded, rest = below.to(tl.int32), scaled - below
        rounded += ((rest > 0.5) | ((rest == 0.5) & (rounded & 1 == 1))).to(tl.int32)
    found = (rounded != 0).to(tl.int32)
    if positions is None:
        tl.store(tallies + tl.program_id(0), tl.sum(found))
    else:
        before = (tl.load(tallies + tl.program_id(0)) - tl.load(tallies)).to(tl.int32)
        at = before + tl.cumsum(found, 0) - 1
        tl.store(positions + at, index & (LENGTH - 1), rounded != 0)
        tl.store(integers + at, rounded, rounded != 0)


@triton.jit
def _ones(words: tl.tensor) -> tl.tensor:
    bits = words.to(tl.uint32)
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return ((((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _mark(
    x: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    marks: tl.tensor,
    counts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    rows, lanes = tl.program_id(0) * (BLOCK // 32) + tl.arange(0, BLOCK // 32), tl.arange(0, 32)
    index = rows[:, None] * 32 + lanes[None, :]
    magnitudes = tl.abs(tl.load(x + index, index < count, 0).to(tl.float32))
    reached = (magnitudes >= tl.load(threshold)) & (index < count)
    words = tl.sum(reached.to(tl.int32) << lanes[None, :], axis=1)
    tl.store(marks + rows, words)
    tl.store(counts + tl.program_id(0), tl.sum(_ones(words)))


@triton.jit
def _list_marks(
    marks: tl.tensor, ends: tl.tensor, positions: tl.tensor, BLOCK: tl.constexpr
) -> None:
    rows = tl.program_id(0) * (BLOCK // 32) + tl.arange(0, BLOCK // 32)
    words = tl.load(marks + rows)
    counts = _ones(words)
    at = tl.load(ends + tl.program_id(0)) - tl.sum(counts) + tl.cumsum(counts, 0) - counts
    remaining = tl.max(counts)
    while remaining > 0:
        lowest = words & -words
        tl.store(positions + at, rows * 32 + _ones(lowest - 1), words != 0)
        words, at, remaining = words ^ lowest, at + 1, remaining - 1
