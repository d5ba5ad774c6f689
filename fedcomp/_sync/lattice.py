"""A published tensor is integers on a lattice, so that differences between versions are exact."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import xxhash

from fedcomp._arrays import backend, tensors
from fedcomp._arrays.lines import LineScales
from fedcomp._arrays.tensors import FLOAT32, Array, DType, TensorSpec
from fedcomp._wire.envelope import fingerprint
from fedcomp._wire.fields import PayloadError, expect_int, expect_list
from fedcomp._wire.scales import read_scales, write_scales
from fedcomp._wire.steps import step_value

from . import float_bits
from .layout import Layout

# An unsigned relative lattice is never coarser than one part in 32.
COARSEST_SHIFT = 18

_SCALED, _SIGNED = range(2)
_CHUNK = 2**16


class Lattice(ABC):
    """The values that a tensor may take. Two are equal if their fields on the wire are."""

    field: Any

    @abstractmethod
    def integers(self, x: Array) -> Array:
        """Return the flat integers of the nearest values."""

    @abstractmethod
    def values(self, integers: Array, dtype: DType) -> Array:
        """Return the flat values that integers stand for."""

    def wide_type(self, dtype: DType) -> DType:
        """Return the type in which a tensor's integers are added."""
        return np.dtype(np.int32)

    @property
    def in_first_format(self) -> bool:
        return isinstance(self.field, int)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Lattice) and self.field == other.field


class _Exact(Lattice):
    """The integers are the tensor's bits."""

    field = 0

    def integers(self, x: Array) -> Array:
        return tensors.patterns(x)

    def values(self, integers: Array, dtype: DType) -> Array:
        return integers.view(dtype)

    def wide_type(self, dtype: DType) -> DType:
        return tensors.pattern_type(dtype)


EXACT = _Exact()


class Uniform(Lattice):
    """Multiples of a step, times the ``scales`` of their row and column if there are any."""

    def __init__(self, code: int, scales: LineScales | None = None, field: Any = None) -> None:
        self.step, self.scales = step_value(code), scales
        self.field = field or ([_SCALED, code, *write_scales(scales)] if scales else code)

    def integers(self, x: Array) -> Array:
        flat, integers = self.evened(x), np.empty(x.size, np.int32)
        for start in range(0, len(flat), _CHUNK):
            with np.errstate(over="ignore", invalid="ignore"):
                scaled = tensors.cast(flat[start : start + _CHUNK], FLOAT32) / np.float32(self.step)
            # Only a prediction from very different values can be out of range, or NaN.
            np.fmin(np.fmax(scaled, -(2.0**30), out=scaled), 2.0**30, out=scaled)
            integers[start : start + _CHUNK] = np.rint(scaled, out=scaled)
        return integers

    def evened(self, x: Array) -> Array:
        """Return the flat tensor, divided by any scales."""
        return np.asarray(self.scales.divide(tensors.widen(x)) if self.scales else x).reshape(-1)

    def values(self, integers: Array, dtype: DType) -> Array:
        flat = backend.cpu().multiples(integers, self.step)
        flat = self.scales.multiply(flat).reshape(-1) if self.scales else flat
        return np.asarray(tensors.cast(flat, dtype))


class Relative(Lattice):
    """Float32 values from zero up, without the last ``shift`` bits of their patterns."""

    def __init__(self, shift: int) -> None:
        self.shift, self.field = shift, -shift

    def integers(self, x: Array) -> Array:
        return (float_bits.magnitudes(tensors.cast(x, FLOAT32)) >> (self.shift - 1)) + 1 >> 1

    def values(self, integers: Array, dtype: DType) -> Array:
        flat = float_bits.from_magnitudes(integers.astype(np.int64) << self.shift, FLOAT32)
        return np.asarray(tensors.cast(flat, dtype))


class SignedRelative(Lattice):
    """As :class:`Relative`, with signs, and in float64 for a tensor of that type.

    An integer counts up from the shortened pattern ``floor``, so that crossing zero is cheap.
    """

    def __init__(self, shift: int, floor: int) -> None:
        self.shift, self.floor, self.field = shift, floor, [_SIGNED, shift, floor]

    def integers(self, x: Array) -> Array:
        flat = tensors.widen(x).reshape(-1)
        patterns = float_bits.magnitudes(flat).astype(np.int64)
        counts = np.maximum(((patterns >> (self.shift - 1)) + 1 >> 1) - self.floor, 1)
        return np.where(flat < 0, -counts, counts * (patterns > 0))

    def values(self, integers: Array, dtype: DType) -> Array:
        wide = dtype if dtype.itemsize > 2 else FLOAT32
        most = float_bits.largest(wide) >> self.shift
        counts = np.minimum(np.abs(integers.astype(np.int64)).clip(0, most) + self.floor, most)
        flat = float_bits.from_magnitudes(counts << self.shift, wide)
        return np.asarray(tensors.cast(flat * np.sign(integers).astype(wide), dtype))

    def wide_type(self, dtype: DType) -> DType:
        return np.dtype(np.int64)


def read_lattice(field: object, tensor_spec: TensorSpec) -> Lattice:
    if type(field) is int and field == 0:
        return EXACT
    if not tensors.is_float(tensor_spec.dtype):
        raise PayloadError(f"a tensor of {tensor_spec.dtype} must travel exactly")
    if not isinstance(field, list):
        number = expect_int(field, -COARSEST_SHIFT, 0x7F7F, "the lattice")
        return Uniform(number) if number > 0 else Relative(-number)
    if field[:1] == [_SCALED]:
        _, code, *scales = expect_list(field, 4, "the lattice")
        return Uniform(code, read_scales(scales, tensor_spec.shape), field)
    kind, shift, floor = expect_list(field, 3, "the lattice")
    expect_int(kind, _SIGNED, _SIGNED, "the kind of lattice")
    wide = tensor_spec.widened().dtype
    shift = expect_int(shift, 1, float_bits.mantissa_bits(wide), "the shift")
    return SignedRelative(
        shift, expect_int(floor, 0, float_bits.largest(wide) >> shift, "the floor")
    )


@dataclass(frozen=True, eq=False)
class LatticeTensor:
    """One tensor as every client holds it. ``integers`` is flat, and is never written to.

    Except on the exact lattice, they are kept in the narrowest signed type that holds them.
    """

    tensor_spec: TensorSpec
    lattice: Lattice
    integers: Array

    def __post_init__(self) -> None:
        if self.lattice != EXACT and self.integers.dtype != np.int8:
            low, high = int(self.integers.min(initial=0)), int(self.integers.max(initial=0))
            narrow = self.integers.astype(np.min_scalar_type(min(low, -1 - high)), copy=False)
            object.__setattr__(self, "integers", narrow)

    @classmethod
    def nearest(cls, x: Array, lattice: Lattice) -> "LatticeTensor":
        return cls(TensorSpec.of(x), lattice, lattice.integers(x))

    @property
    def plain_step(self) -> float | None:
        """The step, if the values are just the integers times one, as kernels can read them."""
        lattice = self.lattice
        return lattice.step if isinstance(lattice, Uniform) and not lattice.scales else None

    def values(self) -> Array:
        dtype, shape = self.tensor_spec
        return self.lattice.values(self.integers, dtype).reshape(shape)

    def sample(self, stride: int) -> Array:
        """Return every ``stride``-th of the flat values."""
        if self.plain_step:
            return self.lattice.values(self.integers[::stride], self.tensor_spec.dtype)
        return self.values().reshape(-1)[::stride]

    def moved(self, lattice: Lattice, add: Callable[[Array], bool]) -> "LatticeTensor":
        """Return this on a lattice, after ``add`` has changed a copy of the integers.

        That says whether the sums fit their type. Most fit the narrow one, which saves passes.
        """
        if lattice != self.lattice or lattice == EXACT or not add(integers := self.integers.copy()):
            add(integers := self.predict(lattice))
        return LatticeTensor(self.tensor_spec, lattice, integers)

    def predict(self, lattice: Lattice) -> Array:
        """Return a fresh, wide copy of the integers, rescaled if the lattice is another."""
        integers = self.integers if lattice == self.lattice else lattice.integers(self.values())
        return integers.astype(lattice.wide_type(self.tensor_spec.dtype))

    @functools.cached_property
    def non_zeros(self) -> int:
        return int(np.count_nonzero(self.integers))

    @functools.cached_property
    def digest(self) -> bytes:
        little = self.integers.astype(self.integers.dtype.newbyteorder("<"), copy=False)
        content = xxhash.xxh3_64_digest(little.data)
        return fingerprint(self.tensor_spec.write(), self.lattice.field, content)


Version: TypeAlias = Mapping[str, LatticeTensor]


def digest_of(version: Version) -> bytes:
    """A version is named by its content, so no restart or other run can confuse two."""
    return fingerprint(*([name, held.digest] for name, held in version.items()))


def layout_of(version: Version) -> Layout:
    return {name: held.tensor_spec for name, held in version.items()}
