"""Compressors that keep some values and drop the rest."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, Shape, Tensor, TensorSpec
from fedcomp._spec import arguments
from fedcomp._spec.registry import register
from fedcomp._wire.fields import expect_int, expect_list
from fedcomp._wire.integers import read_positions, write_sparse
from fedcomp_kernels import noise, reference

from .base import Compressor, Parts, from_spec, read_only
from .context import EncodeContext
from .nesting import checked_part, open_nested, read_nested, write_nested


@dataclass(frozen=True, eq=False, repr=False)
class SparseCompressor(Compressor):
    """Keeps ``round((1 - sparse_rate) * size)`` values of each array. Write :meth:`select`.

    Parameters
    ----------
    sparse_rate
        The share of values that is dropped, from 0 to 1.
    values
        The compressor for the kept values, which it sees as a vector.
    """

    sparse_rate: float = 0.99
    values: Compressor | str = "raw"

    takes_any_tensor = True

    def __post_init__(self) -> None:
        values = checked_part("values", self.values)
        rate = arguments.number("sparse_rate", self.sparse_rate, 0, 1)
        self._settle(sparse_rate=rate, values=values)

    @abstractmethod
    def select(self, x: Array, k: int, seed: int) -> Array:
        """Return the distinct positions, normally ``k`` of them, to keep in the flat ``x``."""

    def compress_array(self, x: Array, seed: int) -> Parts:
        flat = x.reshape(-1)
        where, positions = self._choose(flat, seed)
        kept = flat[tensors.beside(positions, flat)]
        return [where, *write_nested(from_spec(self.values), kept, EncodeContext(seed))]

    def decompress_array(self, parts: Parts, shape: Shape) -> Array:
        where, *kept = expect_list(parts, 3, "the parts")
        positions, size = self._locate(where, math.prod(shape)), math.prod(shape)
        method, own = open_nested(from_spec(self.values), kept)
        values = method.decompress_array(own, positions.shape)
        return _scatter(positions, tensors.widen(values) * self._gain(size), shape)

    def _decompress(self, parts: Parts, tensor_spec: TensorSpec) -> Array:
        return _scatter(*self._read(parts, tensor_spec), tensor_spec.shape)

    def add_decoded(self, target: Tensor, parts: Parts, tensor_spec: TensorSpec, sign: int) -> None:
        positions, values = self._read(parts, tensor_spec)
        target[tensors.beside(positions, target)] += tensors.beside(sign * values, target)

    def _read(self, parts: Parts, tensor_spec: TensorSpec) -> tuple[Array, Array]:
        where, *kept = expect_list(parts, 3, "the parts")
        positions = self._locate(where, tensor_spec.size)
        values = read_nested(
            from_spec(self.values), kept, TensorSpec(tensor_spec.dtype, positions.shape)
        )
        return positions, tensors.widen(values) * self._gain(tensor_spec.size)

    @property
    def accepts_negative(self) -> bool:
        return from_spec(self.values).accepts_negative

    def _count(self, size: int) -> int:
        # In floats, 1 - 0.99 is a little over 0.01, which would move the halves.
        return round((1 - Fraction(str(self.sparse_rate))) * size)

    def _gain(self, size: int) -> float:
        return 1

    def _choose(self, flat: Tensor, seed: int) -> tuple[Any, Tensor]:
        """Return what tells the receiver the positions, and the positions."""
        chosen = np.asarray(self.select(read_only(flat), self._count(len(flat)), seed)).ravel()
        positions = np.unique(chosen).astype(np.int64)
        inside = np.all((positions >= 0) & (positions < len(flat)))
        if len(chosen) and (
            chosen.dtype.kind not in "iu" or len(positions) < len(chosen) or not inside
        ):
            raise ValueError(f"select must return distinct integers from 0 to {len(flat) - 1}")
        return write_sparse(positions, None, len(flat)), positions

    def _locate(self, where: object, size: int) -> Array:
        return read_positions(where, size)


def _scatter(positions: Array, values: Array, shape: Shape) -> Array:
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[positions] = values
    return dense.reshape(shape)


@register("topk")
class TopkSparse(SparseCompressor):
    """Keeps the largest magnitudes; ties go to the lower index. Positions are entropy coded."""

    def select(self, x: Array, k: int, seed: int) -> Array:
        return reference.largest(x, k)

    def _choose(self, flat: Tensor, seed: int) -> tuple[Any, Tensor]:
        if tensors.on_host(flat) or type(self).select is not TopkSparse.select:
            return super()._choose(flat, seed)
        kernels, flat = tensors.kernels_for(flat)
        positions = kernels.largest(flat, self._count(len(flat)))
        return write_sparse(tensors.to_host(positions), None, len(flat)), positions


@register("randk")
@dataclass(frozen=True, eq=False, repr=False)
class RandomSparse(SparseCompressor):
    """Keeps distinct random positions. Only their seed is sent.

    With ``rescale``, the kept values are multiplied by size / k, which makes the result unbiased;
    at least one value is then kept.
    """

    rescale: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if arguments.flag("rescale", self.rescale) and self.sparse_rate == 1:
            raise ValueError("rescale needs a sparse_rate below 1")

    @property
    def unbiased(self) -> bool:
        return (self.rescale or self.sparse_rate == 0) and from_spec(self.values).unbiased

    def select(self, x: Array, k: int, seed: int) -> Array:
        return self._locate(seed, len(x))

    def _count(self, size: int) -> int:
        return max(super()._count(size), min(size, int(self.rescale)))

    def _gain(self, size: int) -> float:
        return size / self._count(size) if self.rescale else 1

    def _choose(self, flat: Tensor, seed: int) -> tuple[Any, Tensor]:
        return seed, self._locate(seed, len(flat))

    def _locate(self, where: object, size: int) -> Array:
        seed = expect_int(where, 0, 2**64 - 1, "the seed")
        return reference.largest(noise.words(seed, size), self._count(size))
