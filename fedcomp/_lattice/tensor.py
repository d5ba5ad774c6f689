"""A published tensor is integers on a lattice, so that differences between versions are exact."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import xxhash

from fedcomp._arrays import backend, tensors
from fedcomp._arrays.tensors import Array, TensorSpec
from fedcomp._compressors.base import RAW, exactly
from fedcomp._wire.bounds import read_bounds
from fedcomp._wire.envelope import fingerprint, packed_length
from fedcomp._wire.fields import expect
from fedcomp._wire.frames import read_planes, write_planes
from fedcomp._wire.integers import add_into, contexts_pay, write_dense, write_matrix
from fedcomp._wire.layout import Layout
from fedcomp_kernels.operands import Centres

from .lattices import EXACT, Cells, Lattice, Stepped


@dataclass(frozen=True, eq=False)
class LatticeTensor:
    """One tensor as every client holds it.

    Attributes
    ----------
    integers
        Flat, and never written to. Except on the exact lattice, they are kept in the narrowest
        signed type that holds them.
    bounds
        The field of the range to which the values are clipped, if there is one.
    """

    tensor_spec: TensorSpec
    lattice: Lattice
    integers: Array
    bounds: bytes | None = None

    def __post_init__(self) -> None:
        if self.lattice != EXACT and self.integers.dtype != np.int8:
            low, high = int(self.integers.min(initial=0)), int(self.integers.max(initial=0))
            narrow = self.integers.astype(np.min_scalar_type(min(low, -1 - high)), copy=False)
            object.__setattr__(self, "integers", narrow)

    @classmethod
    def nearest(cls, x: Array, lattice: Lattice, bounds: bytes | None = None) -> "LatticeTensor":
        return cls(TensorSpec.of(x), lattice, lattice.integers(x), bounds)

    @functools.cached_property
    def range(self) -> tuple[float, float] | None:
        return read_bounds(self.bounds, self.tensor_spec.dtype)

    def values(self) -> Array:
        dtype, shape = self.tensor_spec
        if self.centres is not None:
            return backend.cpu().materialize(self.centres).reshape(shape)
        return self.lattice.values(self.integers, dtype, self.range).reshape(shape)

    def sample(self, stride: int) -> Array:
        """Return every ``stride``-th of the flat values, as float64."""
        return self.strided(stride).astype(float)

    def strided(self, stride: int) -> Array:
        """As :meth:`sample`, in the tensor's own type."""
        if isinstance(self.lattice, Stepped) and self.lattice.scales:
            return self.values().reshape(-1)[::stride]
        if self.centres is not None:
            return backend.cpu().materialize(self.centres, slice(None, None, stride))
        return self.lattice.values(self.integers[::stride], self.tensor_spec.dtype, self.range)

    @functools.cached_property
    def centres(self) -> Centres | None:
        """Its values as an operand that kernels expand as they read it, if they can be one."""
        if isinstance(self.lattice, Cells) and self.tensor_spec.dtype == tensors.FLOAT32:
            return self.lattice.centres(self.integers, self.range)
        return None

    def moved(
        self, lattice: Lattice, bounds: bytes | None, add: Callable[[Array], bool]
    ) -> "LatticeTensor":
        """Return this on a lattice, after ``add`` has changed a copy of the integers.

        That says whether the sums fit their type. Most fit the narrow one, which saves passes.
        """
        if lattice != self.lattice or lattice == EXACT or not add(integers := self.integers.copy()):
            add(integers := self.predict(lattice))
        return LatticeTensor(self.tensor_spec, lattice, integers, bounds)

    def predict(self, lattice: Lattice) -> Array:
        """Return a fresh, wide copy of the integers, rescaled if the lattice is another."""
        integers = self.integers if lattice == self.lattice else lattice.integers(self.values())
        return integers.astype(lattice.wide_type(self.tensor_spec.dtype))

    def write(self) -> Any:
        """Code all the integers. On the exact lattice, that is ``raw``'s parts or ``[frames]``."""
        shape = self.tensor_spec.shape
        if self.lattice == EXACT:
            x = self.values()
            return min(exactly(x).parts, [write_planes(x)], key=packed_length)
        if isinstance(self.lattice, Stepped) and contexts_pay(shape, self.non_zeros):
            return write_matrix(self.integers.reshape(shape))
        return write_dense(self.integers)

    @classmethod
    def read(
        cls, data: object, tensor_spec: TensorSpec, lattice: Lattice, bounds: bytes | None = None
    ) -> "LatticeTensor":
        """Undo :meth:`write`."""
        if lattice != EXACT:
            integers = np.zeros(tensor_spec.size, lattice.wide_type(tensor_spec.dtype))
            return cls(tensor_spec, lattice, add_into(integers, data), bounds)
        parts = expect(data, list, "the parts")
        if list(map(type, parts)) == [list]:
            return cls.nearest(read_planes(parts[0], tensor_spec), EXACT)
        return cls.nearest(RAW.decode_parts(parts, tensor_spec), EXACT)

    @functools.cached_property
    def non_zeros(self) -> int:
        return int(np.count_nonzero(self.integers))

    @functools.cached_property
    def digest(self) -> bytes:
        little = self.integers.astype(self.integers.dtype.newbyteorder("<"), copy=False)
        content = xxhash.xxh3_64_digest(little.data)
        return fingerprint(self.tensor_spec.write(), self.lattice.field, self.bounds, content)


Version: TypeAlias = Mapping[str, LatticeTensor]


def digest_of(version: Version) -> bytes:
    """A version is named by its content, so no restart or other run can confuse two."""
    return fingerprint(*([name, held.digest] for name, held in version.items()))


def layout_of(version: Version) -> Layout:
    return {name: held.tensor_spec for name, held in version.items()}
