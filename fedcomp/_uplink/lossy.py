"""The lossy treatment: an unbiased estimate of an update, with a given noise.

A sketch needs the fewest bits, but puts noise into every entry, and an entry that the client did
not change must not change. So the update is split. The rows and columns that moved nearly
throughout form a *block*, which is sketched, with a list of its still entries. The rest is rounded
stochastically, which leaves a zero a zero. For most weights the block is the whole tensor.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fedcomp._arrays import lines, tensors
from fedcomp._arrays.lines import LineScales
from fedcomp._arrays.profile import ReplyProfile, update_sums
from fedcomp._arrays.tensors import FLOAT32, Array, Shape, Tensor, TensorSpec
from fedcomp._compressors.context import EncodeContext
from fedcomp._compressors.parts.normal_rounding import bits_for
from fedcomp._compressors.sketch import Sketch, Source
from fedcomp._tuning import CONTENT
from fedcomp._wire.bounds import read_bounds
from fedcomp._wire.fields import PayloadError, expect, expect_list
from fedcomp._wire.integers import add_multiples, write_sparse
from fedcomp._wire.steps import finest_step, step_code, step_value

from .fields import Change, read_where, write_where

_SKETCH = Sketch()
# Rows and columns take turns to leave the block or come back, this often.
_TURNS = 3
# A sketch may give exactly zero for an entry that changed. Adding this marks it as changed, so
# that it is kept within the reply's range, and is too little to alter any value.
_TRACE = np.float32(2.0**-120)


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


class _Split(NamedTuple):
    """The block to sketch if any, the fields of its lines and still entries, and the rest's."""

    block: Source | None
    dropped: Any = None
    still: Any = None
    rest: list[Any] | None = None


def encode(updates: Mapping[str, Update], context: EncodeContext) -> dict[str, list[Any]]:
    splits = {name: _split(update, context.seed_for(name)) for name, update in updates.items()}
    sketches = _SKETCH.code({n: split.block for n, split in splits.items() if split.block}, context)
    return {
        name: [update.bounds, update.zeros, *splits[name][1:], sketches.get(name)]
        for name, update in updates.items()
    }


def decode(parts: list[Any], tensor_spec: TensorSpec, scales: LineScales | None) -> Change:
    bounds, zeros, dropped, still, rest, sketch = expect_list(parts, 6, "the lossy values")
    shape, size = tensor_spec.shape, tensor_spec.size
    if dropped is None and sketch is not None:
        update = _read_block(sketch, still, shape)
    else:
        update = _read_rest(rest, size, scales)
        if sketch is not None:
            is_kept = np.ones(lines.count(shape), bool)
            is_kept[read_where(dropped, len(is_kept))] = False
            rows, columns = map(np.flatnonzero, lines.split(is_kept, shape))
            block = _read_block(sketch, still, (len(rows), len(columns)))
            update.reshape(lines.matrix_shape(shape))[np.ix_(rows, columns)] = block
    return Change(
        update.reshape(-1), read_bounds(bounds, tensor_spec.dtype), read_where(zeros, size)
    )


def _split(update: Update, seed: int) -> _Split:
    profile, shape = update.profile, tuple(update.values.shape)
    whole = Source(update.values, (profile.rows, profile.columns), update.noise)
    if profile.size >= CONTENT.smallest_weight and not profile.unchanged:
        return _Split(whole)
    x = tensors.cast(update.values, FLOAT32)
    step, is_still = _sparse_step(profile, update.noise), x == 0
    rows, columns = _block_lines(is_still, update, step)
    if rows.all() and columns.all():
        return _Split(whole, still=write_where(is_still))
    if rows.sum() * columns.sum() < CONTENT.smallest_weight:
        return _Split(None, rest=_write_rest(x, step, update.scales, seed))
    matrix = x.reshape(len(rows), -1)
    at = tensors.beside(np.flatnonzero(rows), x), tensors.beside(np.flatnonzero(columns), x)
    block = matrix[at[0]] if columns.all() else matrix[at[0][:, None], at[1]]
    sums = update_sums(block)
    if not (energy := float(sums[0].energy.sum())):
        return _Split(None, rest=_write_rest(x, step, update.scales, seed))
    # Rounding the rest takes about its share of the mass out of the noise that is allowed.
    share = float(sums[0].mass.sum()) / profile.mass
    rest = None
    if profile.rows.mass[~rows].any() or profile.columns.mass[~columns].any():
        outside = matrix + 0
        outside[at[0][:, None], at[1]] = 0
        rest = _write_rest(outside.reshape(shape), step, update.scales, seed)
    source = Source(block, sums, share * update.noise * profile.energy / energy)
    return _Split(
        source, write_where(~np.concatenate([rows, columns])), write_where(block == 0), rest
    )


def _sparse_step(profile: ReplyProfile, noise: float) -> float:
    """Return the step at which stochastic rounding would add this noise to the whole update.

    For values of mean magnitude m, its variance v is near step * m for coarse steps and step² / 6
    for fine ones: 1 / v = 1 / (step * m) + 6 / step².
    """
    half = noise * profile.energy / profile.mass / 2
    variance = noise * profile.energy / (profile.size - profile.unchanged)
    return half + math.sqrt(half**2 + 6 * variance)


def _block_lines(is_still: Tensor, update: Update, step: float) -> tuple[Array, Array]:
    """Keep the rows and columns for which the sketch and the list of still entries take fewer
    bits than stochastic rounding.
    """
    profile, shape = update.profile, tuple(is_still.shape)
    sketch_bits = bits_for(update.noise)

    def is_cheaper_sketched(still_share: Any, mean_magnitude: Any) -> Any:
        share = np.clip(still_share, 1e-9, 1 - 1e-9)
        listing = -share * np.log2(share) - (1 - share) * np.log2(1 - share)
        return sketch_bits + listing < np.log2(1 + 2 * math.e * mean_magnitude / step)

    if lines.is_vector(shape) or profile.size < CONTENT.smallest_weight:
        fits = is_cheaper_sketched(profile.unchanged / profile.size, profile.mass / profile.size)
        return np.array([fits and profile.size >= CONTENT.smallest_weight]), np.array([True])
    masses = profile.rows.mass, profile.columns.mass
    kept = [mass > 0 for mass in masses]
    in_moving_lines = int(kept[0].sum()) * int(kept[1].sum()) - profile.size + profile.unchanged
    if 256 * in_moving_lines < sketch_bits * profile.size:  # Listing them all adds a few percent.
        return kept[0], kept[1]
    lengths = [int(kept[1].sum()), int(kept[0].sum())]
    matrix = is_still.reshape(lines.matrix_shape(shape))
    for axis in (0, 1) * _TURNS:
        across = tensors.beside(np.flatnonzero(kept[1 - axis]), matrix)
        counts = tensors.to_host((matrix[across].T if axis else matrix[:, across]).sum(1))
        kept[axis] = is_cheaper_sketched(counts / max(len(across), 1), masses[axis] / lengths[axis])
    return kept[0], kept[1]


def _write_rest(x: Tensor, step: float, scales: LineScales | None, seed: int) -> list[Any]:
    even = scales.divide(x) if scales else x
    code = step_code(max(step, finest_step(tensors.peak(even)), 2.0**-120))
    kernels, operand = tensors.kernels_for(even)
    found = kernels.round_sparse(operand, float(np.float32(1 / step_value(code))), seed)
    positions, integers = map(tensors.to_host, found)
    return [code, write_sparse(positions, integers, tensors.size_of(x))]


def _read_rest(field: object, size: int, scales: LineScales | None) -> Array:
    update = np.zeros(size, FLOAT32)
    if field is not None:
        code, coded = expect_list(field, 2, "the rounded values")
        add_multiples(update, coded, step_value(code))
        update = scales.multiply(update) if scales else update
        if not math.isfinite(tensors.peak(update)):
            raise PayloadError("the update is not finite")
    return update


def _read_block(sketch: object, still: object, shape: Shape) -> Array:
    block = _SKETCH.decompress_array(expect(sketch, list, "the sketch"), shape)
    block += _TRACE
    if (where := read_where(still, block.size)) is not None:
        block.reshape(-1)[where] = 0
    return block
