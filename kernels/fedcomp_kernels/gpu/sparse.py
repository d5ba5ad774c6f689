"""Kernels that list some of many operands' entries: non-zero roundings, zeros or outliers."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from fedcomp_kernels.operands import Segment, Sparse

from .batch import (
    FLOATS,
    KEYS,
    LENGTH,
    VALUES,
    Batch,
    address,
    batches,
    field,
    in_order,
    locate,
    owner,
    read,
    starts_of,
    views,
)
from .common import BLOCK, launch, round_randomly, uniform
from .transfer import download, to_device

# Non-zeros leave the device in waves of about this many, which the host codes meanwhile.
_WAVE = 2**25
_WHOLE = 2**31  # The length of a segment that holds any operand.
# What is listed, and the floats that it takes: a factor, a factor, none, or a limit and a step.
_NEAREST, _STOCHASTIC, _ZEROS, _OUTLIERS = map(tl.constexpr, range(4))


class _Listing:
    """Reads a batch twice, to count and then to store, so that no dense integers are needed.

    Attributes
    ----------
    counts
        How many segments each member has.
    starts
        How many entries come before each segment, and then how many there are in all.
    sums
        For each member, the dot product of its values and integers, or its outliers' energy.
    """

    starts: NDArray[np.int64]
    sums: list[float]

    def __init__(self, batch: Batch, rule: Any, length: int, table: torch.Tensor) -> None:
        self._table, self._device = table, batch.device
        self._blocks, firsts = batch.blocks(BLOCK)
        self._constants = {"RULE": rule, "SEGMENT": length, "BLOCK": BLOCK, **batch.constants}
        programs = [range(*pair, length // BLOCK) for pair in itertools.pairwise(firsts)]
        self.counts, self._programs = (
            list(map(len, programs)),
            [*itertools.chain(*programs), firsts[-1]],
        )
        tallies = torch.zeros(len(self._blocks) + 1, dtype=torch.int64, device=batch.device)
        sums = tallies.new_zeros(len(batch.members), dtype=torch.float64)
        self._launch(self._blocks, tallies[1:], sums, None, None)
        self._offsets = tallies.cumsum(0)  # The entries before each block.
        self.counted = self._offsets[to_device(np.array(self._programs), batch.device)], sums

    def entries(self, first: int = 0, last: int | None = None) -> torch.Tensor:
        """Return the positions and the integers, as two rows, for a run of segments."""
        last = sum(self.counts) if last is None else last
        count, low = int(self.starts[last] - self.starts[first]), self._programs[first]
        out = torch.empty(2, max(1, count), dtype=torch.int32, device=self._device)
        self._launch(self._blocks[low : self._programs[last]], self._offsets[low:], None, *out)
        return out[:, :count]

    def by_member(self, segments: Sequence[Any]) -> list[Sequence[Any]]:
        return [segments[a:b] for a, b in itertools.pairwise(starts_of(self.counts).tolist())]

    def _launch(self, blocks: torch.Tensor, *outputs: torch.Tensor | None) -> None:
        launch(_list, len(blocks), self._device, self._table, blocks, *outputs, **self._constants)


def _counted(
    operands: Sequence[Any], rule: Any, length: int, seeds: Sequence[Any], *floats: Sequence[float]
) -> tuple[list[Batch], list[_Listing]]:
    """``length`` is that of a segment: a power of two, of at least one block."""
    found = batches(operands)
    listings = [_Listing(batch, rule, length, batch.table(seeds, *floats)) for batch in found]
    results = iter(download(*(x for listing in listings for x in listing.counted)))
    for listing in listings:
        listing.starts, listing.sums = next(results), next(results).tolist()
    return found, listings


def round_nearest(
    operands: Sequence[Any], factors: Sequence[float], length: int
) -> list[tuple[list[Sparse], float]]:
    """Return each operand's segments, on the device, and the dot product of it and its integers."""

    def results(listing: _Listing) -> Iterator[tuple[list[Sparse], float]]:
        rows = (views(x, listing.starts, np.diff(listing.starts)) for x in listing.entries())
        return zip(listing.by_member(list(map(Sparse, *rows))), listing.sums, strict=True)  # type: ignore[arg-type]

    found, listings = _counted(operands, _NEAREST, length, (), factors)
    return in_order(found, map(results, listings))


def round_sparse(x: Any, factor: float, seed: int | None) -> Sparse:
    """The positions and the integers stay on the device."""
    _, (listing,) = _counted([x], _rounding([seed]), _WHOLE, [seed], [factor])
    return Sparse(*listing.entries())


def round_segments(
    operands: Sequence[Any], factors: Sequence[float], seeds: Sequence[int | None], length: int
) -> Iterator[Segment]:
    """All seeds are None or none is."""
    found, listings = _counted(operands, _rounding(seeds), length, seeds, factors)
    for batch, listing in zip(found, listings, strict=True):
        members, starts = np.repeat(batch.members, listing.counts).tolist(), listing.starts
        for _, wave in itertools.groupby(range(len(members)), (starts // _WAVE).__getitem__):
            segments = list(wave)
            (entries,) = download(listing.entries(segments[0], segments[-1] + 1))
            cuts = starts[segments[1:]] - starts[segments[0]]
            for segment, part in zip(segments, np.split(entries, cuts, axis=1), strict=True):
                yield members[segment], lambda part=part: Sparse(*part)  # type: ignore[misc]


def find_zeros(operands: Sequence[Any]) -> list[NDArray[np.int32]]:
    found, listings = _counted(operands, _ZEROS, _WHOLE, ())
    entries = download(*(listing.entries()[0] for listing in listings))
    parts = (np.split(x, y.starts[1:-1]) for x, y in zip(entries, listings, strict=True))
    return in_order(found, parts)


def take_outliers(
    arrays: Sequence[torch.Tensor], limits: Sequence[float], steps: Sequence[float]
) -> list[tuple[Sparse, float]]:
    """The arrays start at multiples of 16 bytes. The results are on the host."""
    found, listings = _counted(arrays, _OUTLIERS, _WHOLE, (), limits, steps)
    entries = download(*(listing.entries() for listing in listings))
    parts = (
        zip(map(Sparse._make, np.split(x, y.starts[1:-1], axis=1)), y.sums, strict=True)
        for x, y in zip(entries, listings, strict=True)
    )
    return in_order(found, parts)


def _rounding(seeds: Sequence[int | None]) -> Any:
    return _STOCHASTIC if seeds and seeds[0] is not None else _NEAREST


@triton.jit
def _nearest(scaled: tl.tensor) -> tl.tensor:
    below = tl.floor(scaled)
    rounded, rest = below.to(tl.int32), scaled - below
    return rounded + ((rest > 0.5) | ((rest == 0.5) & (rounded & 1 == 1))).to(tl.int32)


@triton.jit(do_not_specialize_on_alignment=["blocks", "tallies", "positions", "integers"])
def _list(
    table: tl.tensor,
    blocks: tl.tensor,
    tallies: tl.tensor,
    sums: tl.tensor,
    positions: tl.tensor,
    integers: tl.tensor,
    X: tl.constexpr,
    BASE: tl.constexpr,
    VIA: tl.constexpr,
    RULE: tl.constexpr,
    SEGMENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write each block's count of entries, or, given their running sums, the entries."""
    row, start = locate(table, blocks, BLOCK)
    index, given = start + tl.arange(0, BLOCK), field(row, FLOATS, tl.float32)
    values = read(row, start, index, X, BASE, VIA, BLOCK)
    if RULE == _NEAREST:
        rounded = _nearest(values * given)
    elif RULE == _STOCHASTIC:
        chance = uniform(index, field(row, KEYS, tl.int32), field(row, KEYS + 1, tl.int32))
        rounded = round_randomly(values * given, chance).to(tl.int32)
    elif RULE == _ZEROS:
        rounded = ((values == 0) & (index < field(row, LENGTH, tl.int32))).to(tl.int32)
    else:
        step = field(row, FLOATS + 1, tl.float32)
        rounded = tl.where(tl.abs(values) > given, _nearest(tl.div_rn(values, step)), 0)
        rest = values - rounded.to(tl.float32) * step
    found = (rounded != 0).to(tl.int32)
    if positions is None:
        tl.store(tallies + tl.program_id(0), tl.sum(found))
        wide = values.to(tl.float64)
        if RULE == _NEAREST:
            tl.atomic_add(
                sums + owner(blocks), tl.sum(wide * rounded.to(tl.float64)), sem="relaxed"
            )
        if RULE == _OUTLIERS:
            taken = wide * wide - rest.to(tl.float64) * rest.to(tl.float64)
            tl.atomic_add(sums + owner(blocks), tl.sum(taken), sem="relaxed")
    else:
        before = tl.load(tallies + tl.program_id(0)) - tl.load(tallies)
        at = before + (tl.cumsum(found, 0) - 1)
        tl.store(positions + at, index & (SEGMENT - 1), rounded != 0)
        tl.store(integers + at, rounded, rounded != 0)
        if RULE == _OUTLIERS:
            tl.store(address(row, VALUES, tl.float32) + index, rest, rounded != 0)
