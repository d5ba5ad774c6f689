"""The lossy treatment: an unbiased estimate of an update, with a given noise.

A sketch needs the fewest bits, but puts noise into every entry, and an entry that the client did
not change must not change. So the update is split. The rows and columns that moved nearly
throughout form a *block*, which is sketched, with a list of its still entries. The rest is rounded
stochastically, which leaves a zero a zero. For most weights the block is the whole tensor.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedcomp._arrays import backend, batches, lines, tensors
from fedcomp._arrays.backend import Backend
from fedcomp._arrays.lines import LineScales
from fedcomp._arrays.profile import profiles
from fedcomp._arrays.tensors import FLOAT32, Array, Model, Shape, Tensor, TensorSpec
from fedcomp._compressors.context import EncodeContext
from fedcomp._compressors.sketch import Sketch, Source
from fedcomp._tuning import CONTENT
from fedcomp._wire import independent
from fedcomp._wire.bounds import read_bounds
from fedcomp._wire.fields import PayloadError, expect, expect_list
from fedcomp._wire.integers import add_multiples
from fedcomp._wire.steps import finest_step, step_code, step_value
from fedcomp_kernels.operands import ReplyProfile, Sketched

from . import blocks
from .fields import Change, read_where, write_where, write_zeros

_SKETCH = Sketch()
# A sketch may give exactly zero for an entry that changed. Adding this marks it as changed, so
# that it is kept within the reply's range, and is too little to alter any value.
_TRACE = 2.0**-120


class Update(NamedTuple):
    """One tensor to encode.

    Attributes
    ----------
    profile
        That of ``values``.
    noise
        What it may get, over its energy.
    scales
        Those of the lattice that it was sent on. Small lines are rounded that much more finely.
    bounds, zeros
        The fields for the true reply's range, and for the entries that became zero.
    """

    values: Tensor
    profile: ReplyProfile
    noise: float
    scales: LineScales | None = None
    bounds: bytes | None = None
    zeros: Any = None


@dataclass(slots=True)
class _Split:
    """The block to sketch if any, the field of the lines that it drops, and the rest to round."""

    block: Source | None
    dropped: Any = None
    rest: Tensor | None = None


def encode(updates: Mapping[str, Update], context: EncodeContext) -> dict[str, list[Any]]:
    def encode_wave(kernels: Backend, names: list[str]) -> list[list[Any]]:
        wave = {name: updates[name] for name in names}
        splits = _split(wave, context)
        sources = {name: split.block for name, split in splits.items() if split.block}
        still = write_zeros({n: x.values for n, x in sources.items() if wave[n].profile.unchanged})
        rests = {name: split.rest for name, split in splits.items() if split.rest is not None}
        rounded = _write_rests(kernels, rests, wave, context) if rests else {}
        sketches = dict(zip(sources, _SKETCH.code(kernels, list(sources.values())), strict=True))
        return [
            [x.bounds, x.zeros, splits[n].dropped, still.get(n), rounded.get(n), sketches.get(n)]
            for n, x in wave.items()
        ]

    return batches.in_waves(encode_wave, {name: x.values for name, x in updates.items()})


def decode(parts: list[Any], tensor_spec: TensorSpec, scales: LineScales | None) -> Change:
    bounds, zeros, dropped, still, rest, sketch = expect_list(parts, 6, "the lossy values")
    shape, size = tensor_spec.shape, tensor_spec.size
    within, positions = read_bounds(bounds, tensor_spec.dtype), read_where(zeros, size)
    if dropped is None and sketch is not None:
        return Change(_read_block(sketch, still, shape), within, positions)
    update = _read_rest(rest, size, scales)
    if sketch is not None:
        is_kept = np.ones(lines.count(shape), bool)
        is_kept[read_where(dropped, len(is_kept))] = False
        rows, columns = map(np.flatnonzero, lines.split(is_kept, shape))
        block = backend.cpu().expand(_read_block(sketch, still, own := (len(rows), len(columns))))
        update.reshape(lines.matrix_shape(shape))[np.ix_(rows, columns)] = block.reshape(own)
    return Change(update.reshape(-1), within, positions)


def _split(updates: Mapping[str, Update], context: EncodeContext) -> dict[str, _Split]:
    splits = {
        name: _Split(Source(x.values, x.profile, x.noise, context.seed_for(name)))
        for name, x in updates.items()
    }
    uneven = {
        name: (x.values, x.profile, x.noise)
        for name, x in updates.items()
        if x.profile.unchanged or x.profile.size < CONTENT.smallest_weight
    }
    if not uneven:
        return splits
    partial = {n: x for n, x in blocks.choose(uneven).items() if not (x[0].all() and x[1].all())}
    dense, parts = batches.materialize({name: updates[name].values for name in partial}), {}
    for name, (rows, columns) in partial.items():
        if rows.sum() * columns.sum() < CONTENT.smallest_weight:
            splits[name] = _Split(None, rest=dense[name])
        else:
            parts[name], rest = _cut(dense[name], updates[name].profile, rows, columns)
            splits[name] = _Split(None, write_where(~np.concatenate([rows, columns])), rest)
    for name, profile in profiles(parts).items():
        _, whole, noise, *_ = updates[name]
        if not profile.energy:
            splits[name] = _Split(None, rest=dense[name])
            continue
        # Rounding the rest takes about its share of the mass out of the noise that is allowed.
        noise *= profile.mass / whole.mass * whole.energy / profile.energy
        splits[name].block = Source(parts[name], profile, noise, context.seed_for(name))
    return splits


def _cut(
    x: Tensor, profile: ReplyProfile, rows: Array, columns: Array
) -> tuple[Tensor, Tensor | None]:
    """Return the block, and the tensor without it, unless that is all zeros."""
    matrix = tensors.cast(x, FLOAT32).reshape(len(rows), -1)
    down, across = (tensors.beside(np.flatnonzero(x), matrix) for x in (rows, columns))
    block = matrix[down] if columns.all() else matrix[down[:, None], across]
    if not profile.masses[~np.concatenate([rows, columns])].any():
        return block, None
    inside = tensors.beside(rows, matrix)[:, None] & tensors.beside(columns, matrix)
    return block, (matrix * ~inside).reshape(tuple(x.shape))


def _write_rests(
    kernels: Backend, rests: Model, updates: Mapping[str, Update], context: EncodeContext
) -> dict[str, list[Any]]:
    operands, codes = [], []
    for name, rest in rests.items():
        x, scales = tensors.cast(rest, FLOAT32), updates[name].scales
        operands.append((scales.divide(x) if scales else x).reshape(-1))
    for name, (peak, _) in zip(rests, kernels.magnitude_stats_all(operands), strict=True):
        step = blocks.sparse_step(updates[name].profile, updates[name].noise)
        codes.append(step_code(max(step, finest_step(peak), 2.0**-120)))
    steps, seeds = list(map(step_value, codes)), list(map(context.seed_for, rests))
    coded = independent.round_and_write(kernels, operands, steps, seeds)
    return {name: [code, data] for name, code, data in zip(rests, codes, coded, strict=True)}


def _read_rest(field: object, size: int, scales: LineScales | None) -> Array:
    update = np.zeros(size, FLOAT32)
    if field is not None:
        code, coded = expect_list(field, 2, "the rounded values")
        add_multiples(update, coded, step_value(code))
        update = scales.multiply(update) if scales else update
        if not math.isfinite(tensors.peak(update)):
            raise PayloadError("the update is not finite")
    return update


def _read_block(sketch: object, still: object, shape: Shape) -> Sketched:
    block = _SKETCH.read(expect(sketch, list, "the sketch"), shape)
    block.offset, block.zeros = _TRACE, read_where(still, block.size)
    return block
