"""The changes that take a published tensor from one version to the next."""

import itertools
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, TensorSpec
from fedcomp._compressors.base import EncodedTensor
from fedcomp._lattice.lattices import EXACT, Lattice, Stepped, read_lattice
from fedcomp._lattice.tensor import LatticeTensor
from fedcomp._payload.methods import Methods
from fedcomp._wire.bounds import read_bounds
from fedcomp._wire.envelope import packed_length
from fedcomp._wire.fields import PayloadError, expect, expect_int, read_array, write_array
from fedcomp._wire.frames import read_patch
from fedcomp._wire.integers import (
    Coded,
    add_into,
    add_unless_wrapped,
    contexts_pay,
    write_dense,
    write_for_many_readers,
    write_matrix,
)

from .checkpoints import Checkpoint

# A change is written as this many items, of which the first is one of these kinds.
ITEMS = 4
_FULL, _LATTICE_DELTA, _COMPRESSED_DELTA, _FROM_PRETRAINED, _PATCH = range(5)


@dataclass(frozen=True, eq=False)
class Full:
    """The whole tensor."""

    lattice: Lattice
    bounds: bytes | None
    data: Any

    @classmethod
    def of(cls, held: LatticeTensor) -> "Full":
        return cls(held.lattice, held.bounds, held.write())

    def apply(self, held: LatticeTensor | None, tensor_spec: TensorSpec) -> LatticeTensor:
        return LatticeTensor.read(self.data, tensor_spec, self.lattice, self.bounds)

    def write(self, methods: Methods) -> list[Any]:
        return [_FULL, self.lattice.field, self.bounds, self.data]


@dataclass(eq=False, slots=True)
class LatticeDelta:
    """Coded differences from the integers held, after rescaling those to this lattice."""

    lattice: Lattice
    bounds: bytes | None
    data: Coded
    stays: bool  # Whether the lattice is the one held, and so need not be sent.

    @classmethod
    def between(cls, old: LatticeTensor, new: LatticeTensor) -> "LatticeDelta":
        predicted = old.predict(new.lattice)
        difference = np.subtract(new.integers, predicted, out=predicted)
        stays = new.lattice == old.lattice
        if not isinstance(new.lattice, Stepped):
            return cls(new.lattice, new.bounds, write_dense(difference), stays)
        positions = np.flatnonzero(difference != 0)
        return cls.of_moves(positions, difference[positions], new, stays=stays)

    @classmethod
    def of_moves(
        cls,
        positions: Array,
        moves: Array,
        new: LatticeTensor,
        *,
        stays: bool,
        is_tried: bool = False,
    ) -> "LatticeDelta":
        _, shape = tensor_spec = new.tensor_spec
        if contexts_pay(shape, len(positions)):
            difference = np.zeros(tensor_spec.size, np.int32)
            difference[positions] = moves
            coded = write_matrix(difference.reshape(shape))
        else:
            coded = write_for_many_readers(positions, moves, tensor_spec.size, is_tried=is_tried)
        return cls(new.lattice, new.bounds, coded, stays)

    def apply(self, held: LatticeTensor | None, tensor_spec: TensorSpec) -> LatticeTensor:
        def add(integers: Array) -> bool:
            return add_unless_wrapped(integers, self.data)

        return _needed(held).moved(self.lattice, self.bounds, add)

    def write(self, methods: Methods) -> list[Any]:
        return [_LATTICE_DELTA, None if self.stays else self.lattice.field, self.bounds, self.data]


@dataclass(frozen=True, eq=False)
class CompressedDelta:
    """A difference under any compressor, times a gain, added to the values held."""

    gain: np.float32
    difference: EncodedTensor

    def apply(self, held: LatticeTensor | None, tensor_spec: TensorSpec) -> LatticeTensor:
        step = self.gain * tensors.widen(self.difference.decode())
        moved = np.asarray(tensors.widen(_needed(held).values()) + step)
        return LatticeTensor.nearest(tensors.cast(moved, tensor_spec.dtype), EXACT)

    def write(self, methods: Methods) -> list[Any]:
        gain = write_array(np.asarray(self.gain))
        return [_COMPRESSED_DELTA, gain, None, methods.write(self.difference)]


@dataclass(frozen=True, eq=False)
class FromPretrained:
    """A tensor of the client's own checkpoint, which goes by the hash of its values."""

    name: bytes
    values: Array

    def apply(self, held: LatticeTensor | None, tensor_spec: TensorSpec) -> LatticeTensor:
        if self.values.shape != tensor_spec.shape or not tensors.is_float(tensor_spec.dtype):
            raise PayloadError("the checkpoint's tensor has another shape or kind")
        return LatticeTensor.nearest(tensors.cast(self.values, tensor_spec.dtype), EXACT)

    def write(self, methods: Methods) -> list[Any]:
        return [_FROM_PRETRAINED, None, None, self.name]


@dataclass(frozen=True, eq=False)
class Patch:
    """A byte array of this length, in a frame that copies from the one held."""

    length: int
    data: bytes

    def apply(self, held: LatticeTensor | None, tensor_spec: TensorSpec) -> LatticeTensor:
        grown = TensorSpec(tensor_spec.dtype, (self.length,))
        return LatticeTensor.nearest(read_patch(self.data, grown, _needed(held).values()), EXACT)

    def write(self, methods: Methods) -> list[Any]:
        return [_PATCH, self.length, None, self.data]


Change: TypeAlias = Full | LatticeDelta | CompressedDelta | FromPretrained | Patch


def read_change(
    field: list[Any],
    held: LatticeTensor | None,
    tensor_spec: TensorSpec,
    methods: Methods,
    checkpoint: Checkpoint,
) -> Change:
    kind, first, bounds, data = field
    read_bounds(bounds, tensor_spec.dtype)
    if kind == _FULL:
        return Full(read_lattice(first, tensor_spec), bounds, data)
    if kind == _LATTICE_DELTA:
        lattice = _needed(held).lattice if first is None else read_lattice(first, tensor_spec)
        return LatticeDelta(lattice, bounds, data, stays=first is None)
    if kind == _COMPRESSED_DELTA and tensors.is_float(tensor_spec.dtype):
        difference = methods.read(expect(data, list, "the difference"), tensor_spec.widened())
        return CompressedDelta(read_array(first, np.float32, 1, "the gain")[0], difference)
    if kind == _PATCH:
        return Patch(expect_int(first, 1, tensor_spec.size, "the length"), data)
    if kind == _FROM_PRETRAINED:
        return FromPretrained(data, checkpoint.recall(expect(data, bytes, "a hash")))
    raise PayloadError(f"a tensor of {tensor_spec.dtype} has no change of kind {kind!r}")


def cost(change: Change) -> int:
    """Return roughly the bytes that a change takes."""
    if isinstance(change, FromPretrained):
        return 12
    if isinstance(change, CompressedDelta):
        return 5 + change.difference.nbytes
    return 5 + packed_length(change.data)


def merge(changes: list[Change], tensor_spec: TensorSpec) -> list[Change]:
    """Sum each run of deltas on one lattice into a single delta."""
    if any(isinstance(change, Patch) for change in changes):  # Earlier ones had another length.
        return changes
    merged: list[Change] = []
    for _, group in itertools.groupby(changes, _lattice_of_delta):
        run = list(group)
        deltas = [change for change in run if isinstance(change, LatticeDelta)]
        merged += [_summed(deltas, tensor_spec)] if len(deltas) > 1 else run
    return merged


def _summed(deltas: list[LatticeDelta], tensor_spec: TensorSpec) -> LatticeDelta:
    lattice = deltas[0].lattice
    dtype = lattice.wide_type(tensor_spec.dtype)
    count = tensor_spec.nbytes // dtype.itemsize if lattice == EXACT else tensor_spec.size
    total = np.zeros(count, dtype)
    for delta in deltas:
        add_into(total, delta.data)
    if isinstance(lattice, Stepped):
        positions = np.flatnonzero(total != 0)
        coded = write_for_many_readers(positions, total[positions], count)
    else:
        coded = write_dense(total)
    return LatticeDelta(lattice, deltas[-1].bounds, coded, deltas[0].stays)


def _lattice_of_delta(change: Change) -> Lattice | None:
    return change.lattice if isinstance(change, LatticeDelta) else None


def _needed(held: LatticeTensor | None) -> LatticeTensor:
    if held is None:
        raise PayloadError("it is sent as a difference, but no earlier version is held")
    return held
