"""The least squared error at a rate: a low-rank part where it pays, and a coded remainder."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, Shape, Tensor
from fedcomp._spec import arguments
from fedcomp._spec.registry import register
from fedcomp._wire.envelope import packed_length
from fedcomp._wire.fields import (
    PayloadError,
    expect,
    expect_int,
    expect_list,
    read_array,
    write_array,
)
from fedcomp._wire.integers import add_into, write_matrix
from fedcomp._wire.steps import finest_step, step_code, step_value

from .base import Compressor, Parts
from .context import EncodeContext
from .parts.search import search
from .parts.spectrum import MOST_RANK, Plan, Spectrum

# With these bounds, every sum in the factors' product is a whole number below 2^53. The product
# is then exact in float64, whatever order a BLAS adds in.
_LARGEST_FACTOR, _LARGEST_WEIGHT = 2**15, 2**13
_TOLERANCE = 0.025
_MOST_FITS = 8


@register("lowrank")
@dataclass(frozen=True, eq=False, repr=False)
class LowRank(Compressor):
    """Sends each matrix as rounded singular vectors plus a rounded remainder, entropy coded.

    One step for the whole model sets the ranks and all precisions. It is biased, so it suits few
    clients or few rounds, where noise has no chance to average out.

    Parameters
    ----------
    bits
        The average bits per value to aim for, over the tensors that are rounded.
    """

    bits: float = 1

    def __post_init__(self) -> None:
        self._settle(bits=arguments.number("bits", self.bits, 1e-3, 16))

    def compress_array(self, x: Array, seed: int) -> Parts:
        return self.compress_tensors({"": x}, {"": tensors.peak(x)}, EncodeContext(seed))[""]

    def decompress_array(self, parts: Parts, shape: Shape) -> Array:
        code, offset, coded, *factors = parts
        rows, columns = _as_matrix(shape)
        integers = add_into(np.zeros(rows * columns, np.int32), coded).reshape(rows, columns)
        shift = np.float32(expect_int(offset, -128, 127, "the offset") / 256)
        with np.errstate(over="ignore", invalid="ignore"):
            values = integers.astype(np.float32)
            values += shift * np.sign(values)
            values *= np.float32(step_value(code))
            if factors:
                values += _product(*_read_factors(factors, rows, columns))
        return values.reshape(shape)

    def compress_tensors(
        self, model: Mapping[str, Tensor], peaks: Mapping[str, float], context: EncodeContext
    ) -> dict[str, Parts]:
        if not model:
            return {}
        matrices = {name: _Matrix(x, peaks[name]) for name, x in model.items()}
        allowed = self.bits * sum(map(tensors.size_of, model.values())) / 8
        budget = max(allowed - context.overhead, allowed / 4) * context.squeeze
        done: dict[str, Parts] = {}

        def predicted(step: float) -> float:
            return sum(matrix.plan(step).bits for matrix in matrices.values()) / 8

        def cost(step: float, *, refit: bool = False) -> float:
            done.update({name: matrix.code(step, refit) for name, matrix in matrices.items()})
            return sum(map(packed_length, done.values()))

        # The model sets the factors, and is corrected until the remainders can make up its miss.
        step, target = max(peaks.values()) / 8, budget
        for attempt in range(1, _MOST_FITS + 1):
            step = search(predicted, target, step, model, peaks, tolerance=0.02)
            spent = cost(step, refit=True)
            if abs(spent / budget - 1) <= _TOLERANCE:
                return done
            in_factors = sum(packed_length(parts[3:]) - 1 for parts in done.values())
            if abs(math.log(spent / budget)) < 0.1 * attempt and in_factors < budget:
                break
            target *= min(max(budget / spent, 0.25), 4) * 0.99**attempt
        search(cost, budget, step * math.sqrt(spent / budget), model, peaks, _TOLERANCE)
        return done


class _Matrix:
    """One tensor, scaled by a power of two so that its squares stay within float32."""

    def __init__(self, x: Tensor, peak: float) -> None:
        self._peak, self._unit = peak, 2.0 ** math.frexp(peak)[1]
        host = tensors.cast(tensors.to_host(x), tensors.FLOAT32)
        self._x = host.reshape(_as_matrix(host.shape)) / np.float32(self._unit)
        self._spectrum = Spectrum(self._x)
        self._rest = self._x
        self._coded_factors: Parts = []

    def plan(self, step: float) -> Plan:
        return self._spectrum.plan((max(step, finest_step(self._peak)) / self._unit) ** 2 / 12)

    def code(self, step: float, refit: bool) -> Parts:
        """Round the remainder to this step, after choosing new factors for it or not."""
        if refit:
            self._rest, self._coded_factors = self._x * np.float32(self._unit), []
            if (plan := self.plan(step)).rank:
                scale, weights, *sides = factors = self._factors(plan)
                self._rest -= _product(*factors)
                self._coded_factors = [scale, write_array(weights), *map(write_matrix, sides)]
        code = step_code(max(step, finest_step(self._peak)))
        rest = self._rest / np.float32(step_value(code))
        integers = _round(rest)
        # Values gather nearer to zero than their integers, or in a wide dead zone, further out.
        at = np.flatnonzero(integers != 0)
        excess = np.abs(rest.ravel()[at]).sum(dtype=float) - np.abs(integers.ravel()[at]).sum()
        offset = min(max(round(256 * excess / max(len(at), 1)), -128), 127)
        return [code, offset, write_matrix(integers), *self._coded_factors]

    def _factors(self, plan: Plan) -> tuple[int, Array, Array, Array]:
        """Round the right factor, fit the left one to it by least squares, and round that."""
        sizes = np.sqrt(self._spectrum.energies[: plan.rank]).astype(np.float32)
        step = max(math.sqrt(12 * plan.level), float(sizes[0]) / _LARGEST_FACTOR)
        right = _round(self._spectrum.right[:, : plan.rank] * (sizes / np.float32(step)))
        norms = np.maximum(np.linalg.norm(right, axis=0), 1)
        scale = step_code(max(step / norms.min() / _LARGEST_WEIGHT * self._unit, 2.0**-126))
        weights = np.rint(step / norms * self._unit / step_value(scale)).clip(1, _LARGEST_WEIGHT)
        basis = right * weights * (step_value(scale) / self._unit / step)
        gram = basis.T @ basis + 1e-4 * np.eye(plan.rank)
        fitted = self._x @ (basis @ np.linalg.inv(gram) / step).astype(np.float32)
        left = _round(fitted.clip(-_LARGEST_FACTOR, _LARGEST_FACTOR))
        return scale, weights.astype(np.int16), left.T.copy(), right.T.copy()


def _as_matrix(shape: Shape) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])


def _round(x: Array) -> Array:
    """Lean towards zero by as much as the bits saved are worth, which is more for small values."""
    lean = min(0.12, 0.08 / (tensors.magnitude_stats(x).mass / x.size + 1e-9))
    shifted: Array = np.copysign(np.float32(0.5 - lean), x)
    shifted += x
    return shifted.astype(np.int32)


def _product(scale: int, weights: Array, left: Array, right: Array) -> Array:
    whole = (left * weights[:, None].astype(float)).T @ right.astype(float)
    product: Array = whole.astype(np.float32)
    product *= np.float32(step_value(scale))
    return product


def _read_factors(fields: Parts, rows: int, columns: int) -> tuple[int, Array, Array, Array]:
    scale, packed, *coded = expect_list(fields, 4, "the factors")
    most = min(rows, columns, MOST_RANK)
    rank = expect_int(len(expect(packed, bytes, "the weights")) // 2, 1, most, "the rank")
    weights = read_array(packed, np.int16, rank, "the weights")
    left, right = (
        add_into(np.zeros(rank * side, np.int64), data).reshape(rank, side)
        for side, data in zip((rows, columns), coded, strict=True)
    )
    for array, limit in (
        (weights, _LARGEST_WEIGHT),
        (left, _LARGEST_FACTOR),
        (right, _LARGEST_FACTOR),
    ):
        if array.min() < -limit or array.max() > limit:
            raise PayloadError("a factor is too large to be multiplied exactly")
    return scale, weights, left, right
