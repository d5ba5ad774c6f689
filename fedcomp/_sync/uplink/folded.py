"""The field of a tensor that every client folds alike, so that a mean of replies is folded too.

Clients cannot scale their lines, since they would each choose other scales. Instead they list the
weak ones, which the noise would drown, and send a few samples of those.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcomp._arrays import backend, lines, tensors
from fedcomp._arrays.tensors import Array, Shape
from fedcomp._compressors.parts.signs import read_signs, write_signs
from fedcomp._sync.folding.shared import read_lines, without_lines, write_lines
from fedcomp._wire.fields import PayloadError, expect_list
from fedcomp._wire.integers import add_into, write_sparse
from fedcomp._wire.steps import nearest_code, step_value
from fedcomp_kernels import noise
from fedcomp_kernels.folding import ROWS

from .steps import Update

# The lines that are not weak have, on average, at most this multiple of the tensor's noise.
_LINE_NOISE = 8
_MANY_LINES = 1 / 2
# Signs would shrink a value whose square is this multiple of a column's mean energy.
_OUTLIER = 9
# About one entry in this many of a weak line is sent.
_SAMPLED = 512
# A sample's exponent is written as its distance below this many octaves above the gain.
_HEADROOM, _DEEPEST = 12, 160


def write_folded(
    update: Update, columns: int, seed: int, own_seed: int
) -> tuple[list[Any], float] | None:
    """Return the field and its noise, or None if this update does not suit the fold."""
    size = math.prod(update.shape)
    folds = size / (ROWS * columns)
    if update.scales or lines.is_vector(update.shape) or folds < 1:
        return None
    added, weak = folds * math.pi / 2 - 1, [_weak(axis.energy) for axis in update.sums]
    is_slow = [found & (axis.mass > 0) for found, axis in zip(weak, update.sums, strict=True)]
    if added > update.noise_limit or any(found.mean() > _MANY_LINES for found in is_slow):
        return None
    x = tensors.cast(update.values, tensors.FLOAT32)
    if tensors.peak(x) ** 2 > _OUTLIER * update.energy / columns:
        return None
    kernels, operand = tensors.kernels_for(x)
    gain, signs = write_signs(kernels.fold(operand, columns, seed), update.energy)
    code = nearest_code(gain)
    samples = _write_samples(x.reshape(len(weak[0]), -1), is_slow, _top(code), own_seed)
    return [code, signs, write_lines(np.concatenate(weak)), samples], added


def weak_lines(field: list[Any], shape: Shape) -> Array:
    if lines.is_vector(shape):
        raise PayloadError("a vector cannot be folded")
    return read_lines(expect_list(field, 4, "the folded update")[2], shape)


def read_folded(field: list[Any], shape: Shape, columns: int, seed: int, weak: Array) -> Array:
    """Return the update, with only its samples in the ``weak`` lines."""
    code, signs, _, samples = field
    size = math.prod(shape)
    with np.errstate(over="ignore", invalid="ignore"):
        sums = read_signs(signs, ROWS * columns) * np.float32(step_value(code))
        update = without_lines(backend.cpu().unfold(sums, size, seed).reshape(shape), weak)
        if samples is not None:
            depths = add_into(np.zeros(size, np.int16), samples)
            rows, across = lines.split(weak, shape)
            at = np.flatnonzero(depths)
            at = at[rows[at // len(across)] | across[at % len(across)]]
            exponents = _top(code) - abs(depths[at].astype(np.int32))
            update.reshape(-1)[at] = np.ldexp(np.sign(depths[at]), exponents, dtype=np.float32)
    return update


def _weak(energies: Array) -> Array:
    """Return the lines that stood still, and as few of the weakest as must be left out."""
    order = np.argsort(-energies)[: np.count_nonzero(energies)]
    means = np.cumsum(energies.mean() / energies[order]) / np.arange(1, len(order) + 1)
    weak = np.ones(len(energies), bool)
    weak[order[means <= _LINE_NOISE]] = False
    return weak


def _top(code: int) -> int:
    return math.frexp(step_value(code))[1] + _HEADROOM


def _write_samples(matrix: Any, is_slow: Sequence[Array], top: int, seed: int) -> Any:
    """Round each entry of these lines at random, to zero or to a power of two for its line."""
    rows, columns = is_slow
    width, places, depths = len(columns), [], []
    for axis, chosen in enumerate(map(np.flatnonzero, (rows, columns))):
        if not len(chosen):
            continue
        found = tensors.to_host((matrix.T if axis else matrix)[tensors.beside(chosen, matrix)])
        found = found.astype(float) * (~rows if axis else 1)
        sizes = np.maximum(_SAMPLED * abs(found).mean(axis=1), abs(found).max(axis=1))
        depth = np.clip(top - np.frexp(sizes)[1], 1, _DEEPEST)
        chances = noise.uniform(seed ^ axis, found.size).reshape(found.shape)
        line, along = np.nonzero(np.ldexp(chances, top - depth[:, None], dtype=float) < abs(found))
        places.append(along * width + chosen[line] if axis else chosen[line] * width + along)
        depths.append((depth[line] * np.sign(found[line, along])).astype(np.int32))
    if not any(map(len, places)):
        return None
    order = np.argsort(at := np.concatenate(places))
    return write_sparse(at[order], np.concatenate(depths)[order], len(rows) * width)
