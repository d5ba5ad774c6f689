"""A published tensor is integers on a lattice, so that differences between versions are exact.

A lattice is one number. Zero is exact: the integers are the tensor's bits. A positive number is
the code of a step. A negative number, -s, is relative: the integers are float32 bit patterns
without their last s bits, which suits positive values of very different sizes.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import xxhash

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import FLOAT32, Array, TensorSpec
from fedcomp._wire.envelope import fingerprint
from fedcomp._wire.fields import PayloadError, expect_int
from fedcomp._wire.steps import step_value

from .layout import Layout

EXACT = 0
# A relative lattice is never coarser than one part in 32.
COARSEST_SHIFT = 18

_LARGEST_PATTERN = 0x7F7FFFFF
_CHUNK = 2**16


@dataclass(frozen=True, eq=False)
class LatticeTensor:
    """One tensor as every client holds it. ``integers`` is flat, and is never written to.

    Except on the exact lattice, they are kept in the narrowest signed type that holds them.
    """

    tensor_spec: TensorSpec
    lattice: int
    integers: Array

    def __post_init__(self) -> None:
        if self.lattice != EXACT:
            low, high = int(self.integers.min(initial=0)), int(self.integers.max(initial=0))
            narrow = self.integers.astype(np.min_scalar_type(min(low, -1 - high)), copy=False)
            object.__setattr__(self, "integers", narrow)

    @property
    def step(self) -> float:
        return step_value(self.lattice)

    @classmethod
    def nearest(cls, x: Array, lattice: int) -> "LatticeTensor":
        return cls(TensorSpec.of(x), lattice, _integers(x, lattice))

    def values(self) -> Array:
        if self.lattice == EXACT:
            return self.integers.view(self.tensor_spec.dtype).reshape(self.tensor_spec.shape)
        if self.lattice > 0:
            flat = np.multiply(self.integers, np.float32(self.step), dtype=np.float32)
        else:
            flat = from_pattern(self.integers.astype(np.int64) << -self.lattice)
        values: Array = tensors.cast(flat, self.tensor_spec.dtype).reshape(self.tensor_spec.shape)
        return values

    def predict(self, lattice: int) -> Array:
        """Return a fresh, wide copy of the integers, rescaled if the lattice is another."""
        integers = self.integers if lattice == self.lattice else _integers(self.values(), lattice)
        return integers.astype(integers.dtype if lattice == EXACT else np.int32)

    @functools.cached_property
    def digest(self) -> bytes:
        little = self.integers.astype(self.integers.dtype.newbyteorder("<"), copy=False)
        return fingerprint(
            self.tensor_spec.write(), self.lattice, xxhash.xxh3_64_digest(little.data)
        )


Version: TypeAlias = Mapping[str, LatticeTensor]


def digest_of(version: Version) -> bytes:
    """A version is named by its content, so no restart or other run can confuse two."""
    return fingerprint(*([name, held.digest] for name, held in version.items()))


def layout_of(version: Version) -> Layout:
    return {name: held.tensor_spec for name, held in version.items()}


def read_lattice(value: object, tensor_spec: TensorSpec) -> int:
    lattice = expect_int(value, -COARSEST_SHIFT, 0x7F7F, "the lattice")
    if lattice != EXACT and not tensors.is_float(tensor_spec.dtype):
        raise PayloadError(f"a tensor of {tensor_spec.dtype} must travel exactly")
    return lattice


def to_pattern(x: Array) -> Array:
    """Return the float32 bits of each magnitude: nearly its logarithm, and exactly reversible."""
    return tensors.patterns(tensors.cast(x, FLOAT32)) & 0x7FFFFFFF


def from_pattern(patterns: Array) -> Array:
    return np.clip(patterns, 0, _LARGEST_PATTERN).astype(np.int32).view(np.float32)


def _integers(x: Array, lattice: int) -> Array:
    if lattice == EXACT:
        return tensors.patterns(x)
    if lattice < 0:
        return (to_pattern(x) >> (-lattice - 1)) + 1 >> 1
    flat, step = x.reshape(-1), np.float32(step_value(lattice))
    integers = np.empty(len(flat), np.int32)
    for start in range(0, len(flat), _CHUNK):
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = tensors.cast(flat[start : start + _CHUNK], FLOAT32) / step
        # Only a prediction from very different values can be out of range, or NaN.
        np.fmin(np.fmax(scaled, -(2.0**30), out=scaled), 2.0**30, out=scaled)
        integers[start : start + _CHUNK] = np.rint(scaled, out=scaled)
    return integers
