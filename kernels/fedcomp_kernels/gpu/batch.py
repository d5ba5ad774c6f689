"""One launch over many tensors, which programs find through a table of 64-bit addresses."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from fedcomp_kernels.operands import RUN, Centres, Difference, MagnitudeStats
from fedcomp_kernels.reference import LARGEST_HALF

from .common import BLOCK, launch, signed_keys
from .transfer import download, to_device

# The columns of an operand's row in the table. Floats are held as their bits.
VALUES, BASE_VALUES, LENGTH = map(tl.constexpr, range(3))
_ROW_SCALES, _COLUMN_SCALES, _SCALED_WIDTH, _HAS_ZEROS, _STEP, _ENDS = map(
    tl.constexpr, range(3, 9)
)
# Then come the kernel's own: two keys of noise, two floats and four integers.
KEYS, FLOATS, INTEGERS, _COLUMNS = map(tl.constexpr, (12, 14, 16, 20))
_LARGEST_FLOAT16 = tl.constexpr(LARGEST_HALF["float16"])
_LARGEST_BFLOAT16 = tl.constexpr(LARGEST_HALF["bfloat16"])
_TYPES = {
    getattr(torch, name): getattr(tl, name)
    for name in ("float32", "float16", "bfloat16", "int8", "int16", "int32")
}
_Result = TypeVar("_Result")


class Batch:
    """Operands with one device and one set of types. ``members`` are their places in the list.

    The arguments of its methods have an item for each operand of that list.
    """

    def __init__(self, operands: Sequence[Any], members: list[int]) -> None:
        self.members, self._copies = members, list[torch.Tensor]()
        self.device, *types = _kind(operands[members[0]])
        self.constants = dict(zip(("X", "BASE", "VIA"), types, strict=True))
        rows = [self._row(operands[i]) for i in members]
        self._rows = np.zeros((len(rows), _COLUMNS.value), np.int64)
        self._rows[:, : _STEP.value] = [integers for integers, _ in rows]
        self._rows[:, _STEP.value : KEYS.value] = _bits([floats for _, floats in rows])
        self.lengths = self._rows[:, LENGTH.value]

    def own(self, items: Sequence[Any]) -> NDArray[Any]:
        return np.array([items[i] for i in self.members])

    def table(
        self,
        seeds: Sequence[int | None] = (),
        *floats: Sequence[float],
        integers: Sequence[Any] = (),
    ) -> torch.Tensor:
        """Unlike the other columns, ``integers`` have items only for the members."""
        rows = self._rows.copy()
        if seeds:
            rows[:, KEYS.value : FLOATS.value] = [signed_keys(seeds[i]) for i in self.members]
        for column, found in enumerate(floats, FLOATS.value):
            rows[:, column] = _bits(self.own(found))
        for column, numbers in enumerate(integers, INTEGERS.value):
            rows[:, column] = numbers
        return to_device(rows, self.device)

    def programs(self, counts: NDArray[Any]) -> tuple[torch.Tensor, list[int]]:
        """Return each program's row and number within that, and where each row's programs begin."""
        firsts = starts_of(counts)
        origins = (np.arange(len(counts)) << 32) - firsts[:-1]
        entries = np.repeat(origins, counts) + np.arange(firsts[-1])
        return to_device(entries, self.device), firsts.tolist()

    def blocks(self, block: int) -> tuple[torch.Tensor, list[int]]:
        """As :meth:`programs`, with one for each block of an operand's values."""
        return self.programs(-(-self.lengths // block))

    def _row(self, x: Any) -> tuple[tuple[int, ...], tuple[float, ...]]:
        values, base = _parts(x)
        first, length = self._address(values), (base.integers if values is None else values).numel()
        if not isinstance(base, Centres):
            sign = x.sign if isinstance(x, Difference) else 0
            return (first, self._address(base), length, 0, 0, 0, 0), (sign, 0, 0, 0, 0)
        second, scales = self._address(base.integers), (0, 0, 0)
        if base.scales:
            rows, columns = base.scales
            scales = self._address(rows), self._address(columns), columns.numel()
        return (first, second, length, *scales, base.has_zeros), (base.step, *base.ends)

    def _address(self, x: torch.Tensor | None) -> int:
        """Kernels load 16 bytes at a time."""
        if x is None:
            return 0
        if (found := x.data_ptr()) % 16:
            self._copies.append(x := x.clone())
            return x.data_ptr()
        return found


def batches(operands: Sequence[Any]) -> list[Batch]:
    kinds = defaultdict(list)
    for i, x in enumerate(operands):
        kinds[_kind(x)].append(i)
    return [Batch(operands, members) for members in kinds.values()]


def in_order(found: Sequence[Batch], results: Iterable[Iterable[_Result]]) -> list[_Result]:
    """Given each batch's results, return them in the order of the operands."""
    by_place = {
        i: result
        for batch, each in zip(found, results, strict=True)
        for i, result in zip(batch.members, each, strict=True)
    }
    return [by_place[i] for i in range(len(by_place))]


def starts_of(lengths: Any) -> NDArray[np.int64]:
    """Return where runs of these lengths start, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def views(buffer: torch.Tensor, starts: Any, lengths: Any) -> list[torch.Tensor]:
    """Cut ascending runs out of a flat buffer, in one call."""
    firsts = np.asarray(starts)[: len(lengths)]
    cuts = np.stack([firsts, firsts + lengths], axis=1).reshape(-1)
    return list(buffer[cuts[0] : cuts[-1]].split_with_sizes(np.diff(cuts).tolist())[::2])


def magnitude_stats_all(operands: Sequence[Any]) -> list[MagnitudeStats]:
    def measure(batch: Batch) -> torch.Tensor:
        blocks, _ = batch.blocks(4 * BLOCK)
        out = torch.zeros(len(batch.members), 2, dtype=torch.float32, device=batch.device)
        arguments = batch.table(), blocks, out.view(torch.int32), out
        constants = {**batch.constants, "BLOCK": 4 * BLOCK}
        launch(_magnitude_stats, len(blocks), batch.device, *arguments, **constants)
        return out

    found = batches(operands)
    stats = download(*map(measure, found))
    return in_order(found, (map(MagnitudeStats._make, x.tolist()) for x in stats))


def materialize_all(operands: Sequence[Any]) -> list[torch.Tensor]:
    """Return each operand as a float32 tensor with a storage of its own."""

    def write_out(batch: Batch) -> list[torch.Tensor]:
        lengths, (blocks, _) = batch.lengths.tolist(), batch.blocks(BLOCK)
        found = [torch.empty(n, dtype=torch.float32, device=batch.device) for n in lengths]
        table = batch.table(integers=[[x.data_ptr() for x in found]])
        launch(_write_out, len(blocks), batch.device, table, blocks, **batch.constants, BLOCK=BLOCK)
        return found

    found = batches(operands)
    return in_order(found, map(write_out, found))


def gather(operands: Sequence[Any], runs: Sequence[NDArray[np.int64] | None]) -> list[torch.Tensor]:
    if all(chosen is None for chosen in runs):
        return materialize_all(operands)

    def gather_batch(batch: Batch) -> list[torch.Tensor]:
        numbers: list[Any] = [
            np.arange(-(-length // RUN)) if runs[i] is None else runs[i]
            for i, length in zip(batch.members, batch.lengths.tolist(), strict=True)
        ]
        counts = np.array(list(map(len, numbers)))
        entries = np.repeat(np.arange(len(counts)) << 32, counts) + np.concatenate(numbers)
        out = torch.empty(len(entries) * RUN, dtype=torch.float32, device=batch.device)
        arguments = batch.table(), to_device(entries, batch.device), out
        launch(_gather, len(entries), batch.device, *arguments, **batch.constants, BLOCK=RUN)
        return views(out, starts_of(counts) * RUN, np.minimum(counts * RUN, batch.lengths))

    found = batches(operands)
    return in_order(found, map(gather_batch, found))


def _parts(x: Any) -> tuple[Any, Any]:
    """Return an operand's values and its base. Either may be None."""
    if isinstance(x, Difference):
        return x.values, x.base
    return (None, x) if isinstance(x, Centres) else (x, None)


def _kind(x: Any) -> tuple[Any, ...]:
    values, base = _parts(x)
    base = base.integers if isinstance(base, Centres) else base
    via = getattr(tl, x.via.name) if isinstance(x, Difference) and x.via else None
    types = (
        None if values is None else _TYPES[values.dtype],
        None if base is None else _TYPES[base.dtype],
    )
    return (base if values is None else values).device, *types, via


def _bits(floats: Any) -> NDArray[np.int32]:
    with np.errstate(over="ignore"):
        return np.array(floats, np.float32).view(np.int32)


@triton.jit
def locate(table: tl.tensor, blocks: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's row of the table, and its first index in that operand."""
    entry = tl.load(blocks + tl.program_id(0))
    return table + (entry >> 32) * _COLUMNS, entry.to(tl.int32) * BLOCK


@triton.jit
def owner(blocks: tl.tensor) -> tl.tensor:
    """Return which of the batch's members this program works on."""
    return tl.load(blocks + tl.program_id(0)) >> 32


@triton.jit
def field(row: tl.tensor, COLUMN: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    return tl.load(row + COLUMN).to(tl.int32).to(TYPE, bitcast=True)


@triton.jit
def address(row: tl.tensor, COLUMN: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(row + COLUMN).to(tl.pointer_type(TYPE)), 16)


@triton.jit
def _column(
    row: tl.tensor, COLUMN: tl.constexpr, TYPE: tl.constexpr, index: tl.tensor, whole: tl.tensor
) -> tl.tensor:
    first = address(row, COLUMN, TYPE)
    # A mask of unknown length would split each wide load into narrow ones.
    if whole:
        values = tl.load(first + index).to(tl.float32)
    else:
        values = tl.load(first + index, index < field(row, LENGTH, tl.int32), 0).to(tl.float32)
    return values


@triton.jit
def _centres(row: tl.tensor, cells: tl.tensor, index: tl.tensor) -> tl.tensor:
    exists, step = index < field(row, LENGTH, tl.int32), field(row, _STEP, tl.float32)
    if field(row, _HAS_ZEROS, tl.int32) != 0:
        values = tl.where(cells != 0, (tl.where(cells > 0, cells - 1, cells) + 0.5) * step, 0.0)
    else:
        values = (cells + 0.5) * step
    width = field(row, _SCALED_WIDTH, tl.int32)
    if width != 0:
        values *= tl.load(address(row, _ROW_SCALES, tl.float32) + index // width, exists, 0)
        values *= tl.load(address(row, _COLUMN_SCALES, tl.float32) + index % width, exists, 0)
    bottom, top = field(row, _ENDS, tl.float32), field(row, _ENDS + 1, tl.float32)
    values = tl.where(values <= bottom, field(row, _ENDS + 2, tl.float32), values)
    values = tl.where(values >= top, field(row, _ENDS + 3, tl.float32), values)
    return tl.where(exists, values, 0.0)


@triton.jit
def read_both(
    row: tl.tensor,
    index: tl.tensor,
    whole: tl.tensor,
    X: tl.constexpr,
    BASE: tl.constexpr,
    VIA: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return an operand's values and the operand itself, as float32, with zeros past its end.

    ``whole`` says that no index is past it.
    """
    if BASE is not None:
        base = _column(row, BASE_VALUES, BASE, index, whole)
        if tl.float32 == BASE:
            base *= field(row, _STEP, tl.float32)
        else:
            base = _centres(row, base, index)
        if tl.float16 == VIA:
            base = tl.clamp(base, -_LARGEST_FLOAT16, _LARGEST_FLOAT16).to(tl.float16).to(tl.float32)
        if tl.bfloat16 == VIA:  # By hand, because Triton's interpreter truncates.
            bits = tl.clamp(base, -_LARGEST_BFLOAT16, _LARGEST_BFLOAT16).to(tl.int32, bitcast=True)
            base = ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)
    if X is None:
        values, operand = base, base
    else:
        values = _column(row, VALUES, X, index, whole)
        operand = values
        if BASE is not None:
            operand = values - base
    return values, operand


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
    whole = field(row, LENGTH, tl.int32) - start >= BLOCK
    _, operand = read_both(row, index, whole, X, BASE, VIA)
    return operand


@triton.jit
def peak_pattern(values: tl.tensor) -> tl.tensor:
    """Return the bits of the largest magnitude. Among those, NaN is the largest of all."""
    return tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)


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
    values = read(row, start, start + tl.arange(0, BLOCK), X, BASE, VIA, BLOCK)
    tl.atomic_max(peaks + 2 * owner(blocks), peak_pattern(values), sem="relaxed")
    tl.atomic_add(masses + 2 * owner(blocks) + 1, tl.sum(tl.abs(values)), sem="relaxed")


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


@triton.jit
def _write_out(
    table: tl.tensor,
    blocks: tl.tensor,
    X: tl.constexpr,
    BASE: tl.constexpr,
    VIA: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, start = locate(table, blocks, BLOCK)
    index, length = start + tl.arange(0, BLOCK), field(row, LENGTH, tl.int32)
    values, out = read(row, start, index, X, BASE, VIA, BLOCK), address(row, INTEGERS, tl.float32)
    if length - start >= BLOCK:
        tl.store(out + index, values)
    else:
        tl.store(out + index, values, index < length)
