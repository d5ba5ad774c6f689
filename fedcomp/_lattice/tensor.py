"""A published tensor is integers on a lattice, so that differences between versions are exact."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, cast

import numpy as np
import xxhash

from fedcomp._arrays import backend
from fedcomp._arrays.tensors import FLOAT32, Array, TensorSpec
from fedcomp._compressors.base import RAW, exactly
from fedcomp._wire.bounds import read_bounds
from fedcomp._wire.envelope import fingerprint, packed_length
from fedcomp._wire.fields import expect, little_endian
from fedcomp._wire.frames import read_planes, write_planes
from fedcomp._wire.integers import add_into, contexts_pay, write_dense, write_matrix
from fedcomp._wire.layout import Layout
from fedcomp_kernels import parallel
from fedcomp_kernels.operands import Centres

from .lattices import EXACT, Cells, Lattice, Stepped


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

    __slots__ = "_centres", "_digest", "_non_zeros", "bounds", "integers", "lattice", "tensor_spec"

    def __init__(
        self,
        tensor_spec: TensorSpec,
        lattice: Lattice,
        integers: Array,
        bounds: bytes | None = None,
    ) -> None:
        if integers.itemsize > 1 and lattice is not EXACT:
            low, high = int(integers.min(initial=0)), int(integers.max(initial=0))
            integers = integers.astype(np.min_scalar_type(min(low, -1 - high)), copy=False)
        self.tensor_spec, self.lattice = tensor_spec, lattice
        self.integers, self.bounds = integers, bounds
        # These are worked out when they are first needed.
        self._centres: Centres | None = None
        self._digest, self._non_zeros = b"", -1

    @classmethod
    def nearest(cls, x: Array, lattice: Lattice, bounds: bytes | None = None) -> "LatticeTensor":
        return cls(TensorSpec.of(x), lattice, lattice.integers(x), bounds)

    @property
    def range(self) -> tuple[float, float] | None:
        return read_bounds(self.bounds, self.tensor_spec.dtype)

    def values(self) -> Array:
        dtype, shape = self.tensor_spec
        if (centres := self.centres) is not None:
            return backend.cpu().materialize(centres).reshape(shape)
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

    @property
    def has_centres(self) -> bool:
        return type(self.lattice) is Cells and self.tensor_spec.dtype == FLOAT32

    @property
    def centres(self) -> Centres | None:
        """Its values as an operand that kernels expand as they read it, if they can be one."""
        if self._centres is None and self.has_centres:
            self._centres = cast(Cells, self.lattice).centres(self.integers, self.range)
        return self._centres

    def moved(
        self, lattice: Lattice, bounds: bytes | None, add: Callable[[Array], bool]
    ) -> "LatticeTensor":
        """Return this on a lattice, after ``add`` has changed a copy of the integers.

        That says whether the sums fit their type. Most fit the narrow one, which saves passes.
        """
        if lattice is EXACT or lattice != self.lattice or not add(integers := self.integers.copy()):
            add(integers := self.predict(lattice))
        return LatticeTensor(self.tensor_spec, lattice, integers, bounds)

    def predict(self, lattice: Lattice) -> Array:
        """Return a fresh, wide copy of the integers, rescaled if the lattice is another."""
        wide = lattice.wide_type(self.tensor_spec.dtype)
        if lattice == self.lattice:
            return self.integers.astype(wide)
        # Only the exact lattice's integers may be a view.
        return lattice.integers(self.values()).astype(wide, copy=lattice == EXACT)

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

    @property
    def non_zeros(self) -> int:
        if self._non_zeros < 0:
            self._non_zeros = int(np.count_nonzero(self.integers))
        return self._non_zeros

    @property
    def digest(self) -> bytes:
        if not self._digest:
            self.digest_all([self])
        return self._digest

    @staticmethod
    def digest_all(tensors: Iterable["LatticeTensor"]) -> None:
        """Work out the digests that are not known yet. Threads only hash, so they seldom wait."""
        sizes = {held: held.integers.nbytes for held in tensors if not held._digest}  # noqa: SLF001
        for held, content in parallel.each_tensor(_hash_of_integers, sizes).items():
            fields = held.tensor_spec.write(), held.lattice.field, held.bounds
            held._digest = fingerprint(*fields, content)  # noqa: SLF001


def _hash_of_integers(held: LatticeTensor) -> bytes:
    x = held.integers
    return xxhash.xxh3_64_digest((x if x.itemsize == 1 else little_endian(x)).data)


Version: TypeAlias = Mapping[str, LatticeTensor]


def digest_of(version: Version) -> bytes:
    """A version is named by its content, so no restart or other run can confuse two."""
    LatticeTensor.digest_all(version.values())
    return fingerprint(*[(name, held.digest) for name, held in version.items()])


def layout_of(version: Version) -> Layout:
    return {name: held.tensor_spec for name, held in version.items()}
