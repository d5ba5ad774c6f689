"""A matrix's leading singular vectors, and a model of how many are worth sending."""

import math
from typing import NamedTuple

import numpy as np

from fedcomp._arrays.tensors import Array

MOST_RANK = 512
# Beyond this, a sketch is faster than the eigenvectors of the Gram matrix.
_LONGEST_GRAM = 1024
_LEAST_SIDE = 4
_GROUPS = 16
# What rounding to a scalar step costs over the ideal code, in nats times two: ln(2 pi e / 12).
_SCALAR_LOSS = 0.35


class Plan(NamedTuple):
    """A rank, the variance that rounding may add to its factors, and the bits it should take."""

    rank: int
    level: float
    bits: float


class Spectrum:
    """``x`` is about ``left @ right.T``. The columns of ``right`` are orthonormal."""

    def __init__(self, x: Array) -> None:
        self.shape = rows, columns = x.shape
        most = min(rows // 2, columns // 2, MOST_RANK) if min(x.shape) >= _LEAST_SIDE else 0
        self.left, self.right = _factors(x, most)
        self.energies = np.einsum("ik,ik->k", self.left, self.left, dtype=float)
        most = int(np.count_nonzero(self.energies > 1e-10 * self.energies[:1].sum()))
        self._ranks = np.unique([0, *np.geomspace(1, max(most, 1), 24).astype(int).clip(0, most)])
        # For each rank: the energy that it leaves in each row and column.
        sides = []
        for axis, factor in (1, self.left**2), (0, self.right**2 * self.energies):
            taken = np.cumsum(np.pad(factor, ((0, 0), (1, 0))), axis=1, dtype=float)
            left_over = (x * x).sum(axis, dtype=float)[:, None] - taken[:, self._ranks]
            groups = np.array_split(np.sort(left_over, axis=0), min(_GROUPS, len(left_over)))
            sides.append(np.array([group.mean(axis=0).clip(1e-30) for group in groups]))
        self._tails = sides[0].mean(axis=0) * rows
        spread = sides[0][:, None] / sides[0].mean(0) * (sides[1] / sides[1].mean(0))
        self._spread = spread.reshape(-1, len(self._ranks))
        self._kept = np.arange(len(self.energies)) < self._ranks[:, None]

    def plan(self, distortion: float) -> Plan:
        """Fill to this water level, with the rank that costs least.

        The remainder is taken as Gaussian, with a variance of row scale times column scale.
        """
        (rows, columns), ranks = self.shape, self._ranks
        levels = np.maximum(self._tails / ((rows - ranks) * (columns - ranks)), distortion)
        first, second = (
            side * (self._kept * _nats(self.energies / side / levels[:, None])).sum(axis=1)
            for side in self.shape
        )
        nats = first + second
        mean = (self._tails + ranks * (rows + columns) * levels) / (rows * columns)
        variances = self._spread * mean / distortion
        coded = _nats(variances)
        is_coded = 1 + coded < variances
        each = rows * columns / len(variances)
        costs = nats + each * np.where(is_coded, 1 + coded, variances).sum(axis=0)
        best = int(np.argmin(costs))
        spent = nats[best] + each * (is_coded[:, best] @ coded[:, best])
        return Plan(int(ranks[best]), float(levels[best]), float(spent) / 2 / math.log(2))


def _nats(ratio: Array) -> Array:
    """Twice the nats that a value takes whose variance is this many times the water level."""
    found: Array = np.log(np.maximum(ratio, 1)) + _SCALAR_LOSS
    return found


def _factors(x: Array, rank: int) -> tuple[Array, Array]:
    if not rank:
        return x[:, :0], x.T[:, :0]
    wide = x if len(x) <= x.shape[1] else x.T
    if len(wide) > _LONGEST_GRAM:
        sketch = np.random.default_rng(0).standard_normal((len(wide), rank), np.float32)
        basis = np.linalg.qr(wide @ (wide.T @ sketch)).Q
        short = basis @ _factors_of_wide(basis.T @ wide, rank)
    else:
        short = _factors_of_wide(wide, rank)
    long = wide.T @ short
    if wide is not x:
        return long, short
    norms = np.linalg.norm(long, axis=0)
    return short * norms, long / np.where(norms > 0, norms, 1)


def _factors_of_wide(wide: Array, rank: int) -> Array:
    import scipy.linalg  # Unlike NumPy's, its solver stays in float32, which is twice as fast.

    _, vectors = scipy.linalg.eigh(wide @ wide.T, driver="evd", check_finite=False)
    return np.ascontiguousarray(vectors[:, : -rank - 1 : -1])
