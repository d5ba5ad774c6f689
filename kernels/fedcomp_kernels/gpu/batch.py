"""One launch over many tensors, which programs find through a table of 64-bit addresses."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from fedcomp_kernels.operands import RUN, Difference, MagnitudeStats
from fedcomp_kernels.reference import LARGEST_HALF

from .common import BLOCK, launch, signed_keys
from .transfer import download, to_device

# A row of the table: the two addresses, the length, the step, two noise keys and one more float.
_COLUMNS = tl.constexpr(7)
_LARGEST_FLOAT16 = tl.constexpr(LARGEST_HALF["float16"])
_LARGEST_BFLOAT16 = tl.constexpr(LARGEST_HALF["bfloat16"])


class Batch:
    """Operands with one device and one set of types. ``members`` are their places in the list."""

    def __init__(self, operands: Sequence[Any], members: list[int]) -> None:
        self.members = members
        self._operands = [_aligned(_as_difference(operands[i])) for i in members]
        self.device, *types = _kind(operands[members[0]])
        self.constants = {
            key: name and getattr(tl, name)
            for key, name in zip(("X", "BASE", "VIA"), types, strict=True)
        }
        self.lengths = [len(operands[i]) for i in members]

    def table(self, seeds: Sequence[int | None] = (), floats: Sequence[float] = ()) -> torch.Tensor:
        rows = np.zeros((len(self.members), _COLUMNS.value), np.int64)
        for row, i, x, length in zip(rows, self.members, self._operands, self.lengths, strict=True):
            addresses = (0 if part is None else part.data_ptr() for part in (x.values, x.base))
            step, extra = np.array([x.step, floats[i] if floats else 0], np.float32).view(np.int32)
            row[:] = *addresses, length, step, *(signed_keys(seeds[i]) if seeds else (0, 0)), extra
        return to_device(rows, self.device)

    def blocks(
        self, block: int, chosen: Sequence[NDArray[np.int64] | None] = ()
    ) -> tuple[torch.Tensor, list[int]]:
        """Return each program's row and first index, and where each operand's programs begin."""
        entries = []
        for row, (i, length) in enumerate(zip(self.members, self.lengths, strict=True)):
            numbers = chosen[i] if chosen else None
            starts = np.arange(0, length, block) if numbers is None else numbers * block
            entries.append(starts + (row << 32))
        firsts = np.cumsum([0, *map(len, entries)]).tolist()
        return to_device(np.concatenate(entries), self.device), firsts


def batches(operands: Sequence[Any]) -> Iterator[Batch]:
    kinds = defaultdict(list)
    for i, x in enumerate(operands):
        kinds[_kind(x)].append(i)
    return (Batch(operands, members) for members in kinds.values())


def magnitude_stats_all(operands: Sequence[Any]) -> list[MagnitudeStats]:
    results: dict[int, MagnitudeStats] = {}
    for batch in batches(operands):
        blocks, _ = batch.blocks(4 * BLOCK)
        out = torch.zeros(len(batch.members), 2, dtype=torch.float32, device=batch.device)
        arguments = batch.table(), blocks, out.view(torch.int32), out
        launch(
            _magnitude_stats,
            len(blocks),
            batch.device,
            *arguments,
            **batch.constants,
            BLOCK=4 * BLOCK,
        )
        results |= {
            i: MagnitudeStats(*row)
            for i, row in zip(batch.members, download(out).tolist(), strict=True)
        }
    return [results[i] for i in range(len(operands))]


def gather(operands: Sequence[Any], runs: Sequence[NDArray[np.int64] | None]) -> list[torch.Tensor]:
    block = BLOCK if all(chosen is None for chosen in runs) else RUN
    results = {}
    for batch in batches(operands):
        blocks, firsts = batch.blocks(block, runs)
        out = torch.empty(len(blocks) * block, dtype=torch.float32, device=batch.device)
        launch(
            _gather,
            len(blocks),
            batch.device,
            batch.table(),
            blocks,
            out,
            **batch.constants,
            BLOCK=block,
        )
        for i, length, first, last in zip(
            batch.members, batch.lengths, firsts, firsts[1:], strict=False
        ):
            results[i] = out[first * block : last * block][:length]
    return [results[i] for i in range(len(operands))]


def _as_difference(x: Any) -> Difference:
    return x if isinstance(x, Difference) else Difference(x, None, 0, None, x.shape)


def _kind(operand: Any) -> tuple[Any, ...]:
    x = _as_difference(operand)
    names = (
        None if part is None else str(part.dtype).removeprefix("torch.")
        for part in (x.values, x.base)
    )
    return (x.values if x.base is None else x.base).device, *names, x.via and x.via.name


def _aligned(x: Difference) -> Difference:
    """Kernels load 16 bytes at a time."""
    values, base = (
        part if part is None or part.data_ptr() % 16 == 0 else part.clone()
        for part in (x.values, x.base)
    )
    return Difference(values, base, x.step, x.via, x.shape)


@triton.jit
def locate(table: tl.tensor, blocks: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's row of the table, and its first index in that operand."""
    entry = tl.load(blocks + tl.program_id(0))
    return table + (entry >> 32) * _COLUMNS, entry.to(tl.int32) // BLOCK * BLOCK


@triton.jit
def field(row: tl.tensor, COLUMN: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    return tl.load(row + COLUMN).to(tl.int32).to(TYPE, bitcast=True)


@triton.jit
def _column(
    row: tl.tensor, COLUMN: tl.constexpr, TYPE: tl.constexpr, index: tl.tensor, whole: tl.tensor
) -> tl.tensor:
    address = tl.multiple_of(tl.load(row + COLUMN).to(tl.pointer_type(TYPE)), 16)
    # A mask of unknown length would split each wide load into narrow ones.
    if whole:
        values = tl.load(address + index).to(tl.float32)
    else:
        values = tl.load(address + index, index < field(row, 2, tl.int32), 0).to(tl.float32)
    return values


@triton.jit
def read(
    row: tl.tensor,
    start: tl.tensor,
    index: tl.tensor,
    X: tl.constexpr,
    BASE: tl.constexpr,
    VIA: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return a block of an operand as float32, with zeros past its end."""
    whole = field(row, 2, tl.int32) - start >= BLOCK
    values = tl.zeros(index.shape, tl.float32)
    if X is not None:
        values = _column(row, 0, X, index, whole)
    if BASE is not None:
        base = _column(row, 1, BASE, index, whole) * field(row, 3, tl.float32)
        if tl.float16 == VIA:
            base = tl.clamp(base, -_LARGEST_FLOAT16, _LARGEST_FLOAT16).to(tl.float16).to(tl.float32)
        if tl.bfloat16 == VIA:  # By hand, because Triton's interpreter truncates.
            bits = tl.clamp(base, -_LARGEST_BFLOAT16, _LARGEST_BFLOAT16).to(tl.int32, bitcast=True)
            base = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)
        values -= base
    return values


@triton.jit
def _magnitude_stats(
    table: tl.tensor,
    blocks: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    X: tl.constexpr,
    BASE: tl.constexpr,
    VIA: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, start = locate(table, blocks, BLOCK)
    magnitudes = tl.abs(read(row, start, start + tl.arange(0, BLOCK), X, BASE, VIA, BLOCK))
    slot = 2 * (tl.load(blocks + tl.program_id(0)) >> 32)
    # As bit patterns, NaN is the largest of all.
    patterns = magnitudes.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    tl.atomic_max(peaks + slot, tl.max(patterns), sem="relaxed")
    tl.atomic_add(masses + slot + 1, tl.sum(magnitudes), sem="relaxed")


@triton.jit
def _gather(
    table: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    X: tl.constexpr,
    BASE: tl.constexpr,
    VIA: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, start = locate(table, blocks, BLOCK)
    lanes = tl.arange(0, BLOCK)
    values = read(row, start, start + lanes, X, BASE, VIA, BLOCK)
    tl.store(out + tl.program_id(0).to(tl.int64) * BLOCK + lanes, values)
