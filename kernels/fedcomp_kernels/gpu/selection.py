"""Finds the largest magnitudes of a tensor."""

import math

import torch
import triton
import triton.language as tl

from .common import BLOCK, count_ones, launch

# Up to this many values, torch's own selection is as fast as a threshold from a sample.
_FEW = 2**18
_SAMPLE = 2**17
_MARKED = 4 * BLOCK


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
    tl.store(counts + tl.program_id(0), tl.sum(count_ones(words)))


@triton.jit
def _list_marks(
    marks: tl.tensor, ends: tl.tensor, positions: tl.tensor, BLOCK: tl.constexpr
) -> None:
    rows = tl.program_id(0) * (BLOCK // 32) + tl.arange(0, BLOCK // 32)
    words = tl.load(marks + rows)
    counts = count_ones(words)
    at = tl.load(ends + tl.program_id(0)) - tl.sum(counts) + tl.cumsum(counts, 0) - counts
    remaining = tl.max(counts)
    while remaining > 0:
        lowest = words & -words
        tl.store(positions + at, rows * 32 + count_ones(lowest - 1), words != 0)
        words, at, remaining = words ^ lowest, at + 1, remaining - 1
