"""Turns a tensor that a strategy made from folded replies into the one that clients will decode."""

import math
from typing import NamedTuple

import numpy as np

from fedcomp._arrays import backend, tensors
from fedcomp._arrays.tensors import FLOAT32, Array, TensorSpec
from fedcomp._compressors.parts.signs import write_signs
from fedcomp._sync.downlink.changes import FoldedDelta
from fedcomp._sync.lattice import LatticeTensor, Uniform
from fedcomp._wire.integers import write_dense
from fedcomp._wire.steps import finest_step, nearest_code, step_code
from fedcomp_kernels.folding import ROWS

from .shared import SECOND_SEED, without_lines, write_lines

# A move that has more than this share of its energy outside the fold is no mean of the replies.
_UNEXPLAINED = 1e-3
# The lattice's step is at most the first share of what a round adds. A new one is the second.
_COARSEST, _NEW_STEP = 1 / 2, 1 / 4


class Adopted(NamedTuple):
    """The server's new tensor, the published one, and the way to that from the last."""

    exact: Array
    published: LatticeTensor
    change: FoldedDelta


def adopt(
    x: Array, before: Array, held: LatticeTensor, columns: int, seed: int, weak: Array
) -> Adopted | None:
    """Return None unless the move from ``before`` to ``x`` is one that the fold can carry.

    In the ``weak`` lines the server keeps its own values, so a row that stood still does not move.
    """
    if TensorSpec.of(x) != held.tensor_spec or not held.plain_step or not tensors.can_round(x):
        return None
    move = np.ascontiguousarray(tensors.cast(x - before, FLOAT32))
    folded = without_lines(move.copy(), weak)
    if (sums := _sums(folded, columns, seed, weak)) is None:
        return None
    # A mean of a few signs is far from normal. Its own signs would be those of the largest client.
    turned = backend.cpu().fold(sums, columns, seed + SECOND_SEED)
    gain, signs = write_signs(turned, tensors.energy(sums))
    stays = held.plain_step <= _COARSEST * gain
    if not stays and _NEW_STEP * gain < max(4 * finest_step(tensors.peak(x)), 2.0**-120):
        return None
    lattice = held.lattice if stays else Uniform(step_code(_NEW_STEP * gain))
    samples = lattice.integers(move - folded) if weak.any() else np.zeros(0)
    data = [
        seed,
        nearest_code(gain),
        signs,
        write_lines(weak),
        write_dense(samples) if samples.any() else None,
    ]
    change = FoldedDelta(lattice, data, stays)
    published = change.apply(held, held.tensor_spec)
    is_folded = without_lines(np.ones(x.shape, bool), weak)
    return Adopted(np.where(is_folded, published.values(), x), published, change)


def _sums(move: Array, columns: int, seed: int, weak: Array) -> Array | None:
    """Return the sums that unfold to this move, if there are any.

    Before the Hadamard transform, each sum is one cell, which unfolding copies to some values. So
    folding the move gives each cell times its number of copies.
    """
    kernels, count = backend.cpu(), ROWS * columns

    def cells(x: Array) -> Array:
        return np.asarray(kernels.unfold(kernels.fold(x.reshape(-1), columns, seed), count, seed))

    ones = kernels.unfold(kernels.fold(np.ones(count, FLOAT32), columns, seed), move.size, seed)
    copies = np.rint(cells(without_lines(ones.reshape(move.shape), weak)))
    totals = cells(move)
    means = np.divide(totals, copies, out=np.zeros_like(totals), where=copies > 0)
    energy, explained = tensors.energy(move), tensors.dot(means, totals)
    if not energy or not math.isclose(explained, energy, rel_tol=_UNEXPLAINED):
        return None
    return np.asarray(kernels.fold(means, columns, seed))
