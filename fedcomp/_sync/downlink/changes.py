"""The changes that take a published tensor from one version to the next."""

import itertools
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from fedcomp._arrays import backend, lines, tensors
from fedcomp._arrays.tensors import Array, TensorSpec
from fedcomp._compressors.base import RAW, EncodedTensor, exactly
from fedcomp._compressors.parts.signs import read_signs
from fedcomp._payload.methods import Methods
from fedcomp._sync.folding.shared import SECOND_SEED, read_lines, read_seed, without_lines
from fedcomp._sync.lattice import EXACT, Lattice, LatticeTensor, Uniform, read_lattice
from fedcomp._wire.envelope import packed_length
from fedcomp._wire.fields import (
    PayloadError,
    expect,
    expect_int,
    expect_list,
    read_array,
    write_array,
)
from fedcomp._wire.frames import read_patch, read_planes, write_planes
from fedcomp._wire.integers import (
    Coded,
    add_into,
    add_unless_wrapped,
    contexts_pay,
    in_first_format,
    write_dense,
    write_for_many_readers,
    write_matrix,
)
from fedcomp._wire.steps import step_value
from fedcomp_kernels.folding import ROWS

from .checkpoints import Checkpoint

_FULL, _LATTICE_DELTA, _COMPRESSED_DELTA, _FROM_PRETRAINED, _FOLDED_DELTA, _PATCH = range(6)


@dataclass(frozen=True, eq=False)
class Full:
    """The whole tensor: coded integers, or on the exact lattice ``raw``'s parts or ``[frames]``."""

    lattice: Lattice
    data: Any

    @classmethod
    def of(cls, held: LatticeTensor) -> "Full":
        if held.lattice != EXACT:
            return cls(held.lattice, _write(held.integers, held))
        x = held.values()
        return cls(EXACT, min(exactly(x).parts, [write_planes(x)], key=packed_length))

    @property
    def has_frames(self) -> bool:
        is_parts = self.lattice == EXACT and isinstance(self.data, list)
        return is_parts and list(map(type, self.data)) == [list]

    def apply(self, held: LatticeTensor | None, tensor_spec: TensorSpec) -> LatticeTensor:
        if self.has_frames:
            return LatticeTensor.nearest(read_planes(self.data[0], tensor_spec), EXACT)
        if self.lattice == EXACT:
            return LatticeTensor.nearest(
                RAW.decode_parts(expect(self.data, list, "the parts"), tensor_spec), EXACT
            )
        return LatticeTensor(
            tensor_spec,
            self.lattice,
            add_into(
                np.zeros(tensor_spec.size, self.lattice.wide_type(tensor_spec.dtype)), self.data
            ),
        )

    def write(self, methods: Methods) -> list[Any]:
        return [_FULL, self.lattice.field, self.data]


@dataclass(frozen=True, eq=False)
class LatticeDelta:
    """Coded differences from the integers held, after rescaling those to this lattice."""

    lattice: Lattice
    data: Coded
    stays: bool  # Whether the lattice is the one held, and so need not be sent.

    @classmethod
    def between(cls, old: LatticeTensor, new: LatticeTensor) -> "LatticeDelta":
        predicted = old.predict(new.lattice)
        difference = np.subtract(new.integers, predicted, out=predicted)
        stays = new.lattice == old.lattice
        if not isinstance(new.lattice, Uniform):
            return cls(new.lattice, write_dense(difference), stays)
        positions = np.flatnonzero(difference != 0)
        return cls.of_moves(positions, difference[positions], new, stays=stays)

    @classmethod
    def of_moves(
        cls, positions: Array, moves: Array, new: LatticeTensor, *, stays: bool
    ) -> "LatticeDelta":
        _, shape = tensor_spec = new.tensor_spec
        if not contexts_pay(shape, len(positions)):
            return cls(
                new.lattice, write_for_many_readers(positions, moves, tensor_spec.size), stays
            )
        difference = np.zeros(tensor_spec.size, np.int32)
        difference[positions] = moves
        return cls(new.lattice, write_matrix(difference.reshape(shape)), stays)

    def apply(self, held: LatticeTensor | None, tensor_spec: TensorSpec) -> LatticeTensor:
        return _needed(held).moved(self.lattice, lambda x: add_unless_wrapped(x, self.data))

    def write(self, methods: Methods) -> list[Any]:
        return [_LATTICE_DELTA, None if self.stays else self.lattice.field, self.data]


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
        return [
            _COMPRESSED_DELTA,
            write_array(np.asarray(self.gain)),
            methods.write(self.difference),
        ]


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
        return [_FROM_PRETRAINED, None, self.name]


@dataclass(frozen=True, eq=False)
class FoldedDelta:
    """The signs of a round's mean sums, unfolded and rounded to the lattice, which is a plain step.

    ``data`` is ``[seed, gain, signs, weak lines, coded differences in those lines]``.
    """

    lattice: Lattice
    data: list[Any]
    stays: bool

    def apply(self, held: LatticeTensor | None, tensor_spec: TensorSpec) -> LatticeTensor:
        seed, gain, signs, weak, coded = expect_list(self.data, 5, "the folded difference")
        (_, shape), count = tensor_spec, 8 * len(expect(signs, bytes, "the signs"))
        is_matrix = isinstance(self.lattice, Uniform) and not lines.is_vector(shape)
        if not is_matrix or count % ROWS or not 0 < count <= tensor_spec.size:
            raise PayloadError("the fold does not fit the tensor")
        kernels, seed = backend.cpu(), read_seed(seed)
        with np.errstate(over="ignore", invalid="ignore"):
            turned = read_signs(signs, count) * np.float32(step_value(gain))
        sums = kernels.unfold(turned, count, seed + SECOND_SEED)
        change = kernels.unfold(sums, tensor_spec.size, seed).reshape(shape)
        integers = _needed(held).predict(self.lattice)
        integers += self.lattice.integers(without_lines(change, read_lines(weak, shape)))
        if coded is not None:
            add_into(integers, coded)
        return LatticeTensor(tensor_spec, self.lattice, integers)

    def write(self, methods: Methods) -> list[Any]:
        return [_FOLDED_DELTA, None if self.stays else self.lattice.field, self.data]


@dataclass(frozen=True, eq=False)
class Patch:
    """A byte array of this length, in a frame that copies from the one held."""

    length: int
    data: bytes

    def apply(self, held: LatticeTensor | None, tensor_spec: TensorSpec) -> LatticeTensor:
        grown = TensorSpec(tensor_spec.dtype, (self.length,))
        return LatticeTensor.nearest(read_patch(self.data, grown, _needed(held).values()), EXACT)

    def write(self, methods: Methods) -> list[Any]:
        return [_PATCH, self.length, self.data]


Change: TypeAlias = Full | LatticeDelta | CompressedDelta | FromPretrained | FoldedDelta | Patch


def read_change(
    field: list[Any],
    held: LatticeTensor | None,
    tensor_spec: TensorSpec,
    methods: Methods,
    checkpoint: Checkpoint,
) -> Change:
    kind, first, second = field
    if kind == _FULL:
        return Full(read_lattice(first, tensor_spec), second)
    if kind in (_LATTICE_DELTA, _FOLDED_DELTA):
        lattice = _needed(held).lattice if first is None else read_lattice(first, tensor_spec)
        delta = LatticeDelta if kind == _LATTICE_DELTA else FoldedDelta
        return delta(lattice, second, stays=first is None)
    if kind == _COMPRESSED_DELTA and tensors.is_float(tensor_spec.dtype):
        gain = read_array(first, np.float32, 1, "the gain")[0]
        return CompressedDelta(
            gain, methods.read(expect(second, list, "the difference"), tensor_spec.widened())
        )
    if kind == _PATCH:
        return Patch(expect_int(first, 1, tensor_spec.size, "the length"), second)
    if kind == _FROM_PRETRAINED:
        return FromPretrained(second, checkpoint.recall(expect(second, bytes, "a hash")))
    raise PayloadError(f"a tensor of {tensor_spec.dtype} has no change of kind {kind!r}")


def for_first_format(change: Change, tensor_spec: TensorSpec) -> Change:
    """Return the same change, in the coders that the first format has."""
    if isinstance(change, Full) and change.has_frames:
        return Full(EXACT, exactly(change.apply(None, tensor_spec).values()).parts)
    if not isinstance(change, LatticeDelta):
        return change
    return replace(change, data=in_first_format(change.data, tensor_spec.size))


def cost(change: Change) -> int:
    """Return roughly the bytes that a change takes."""
    if isinstance(change, FromPretrained):
        return 12
    return 5 + (
        change.difference.nbytes
        if isinstance(change, CompressedDelta)
        else packed_length(change.data)
    )


def merge(changes: list[Change], tensor_spec: TensorSpec) -> list[Change]:
    """Sum each run of deltas on one lattice into a single delta."""
    if any(isinstance(change, Patch) for change in changes):  # Earlier ones had another length.
        return changes
    merged: list[Change] = []
    for lattice, group in itertools.groupby(changes, _lattice_of_delta):
        run = list(group)
        if lattice is None or len(run) == 1:
            merged += run
            continue
        dtype = lattice.wide_type(tensor_spec.dtype)
        total = np.zeros(
            tensor_spec.nbytes // dtype.itemsize if lattice == EXACT else tensor_spec.size, dtype
        )
        for delta in run:
            assert isinstance(delta, LatticeDelta)
            add_into(total, delta.data)
        if isinstance(lattice, Uniform):
            positions = np.flatnonzero(total != 0)
            coded = write_for_many_readers(positions, total[positions], len(total))
        else:
            coded = write_dense(total)
        merged.append(
            LatticeDelta(lattice, coded, isinstance(run[0], LatticeDelta) and run[0].stays)
        )
    return merged


def _write(integers: Array, tensor: LatticeTensor) -> Coded:
    shape = tensor.tensor_spec.shape
    if isinstance(tensor.lattice, Uniform) and contexts_pay(shape, int(np.count_nonzero(integers))):
        return write_matrix(integers.reshape(shape))
    return write_dense(integers)


def _lattice_of_delta(change: Change) -> Lattice | None:
    return change.lattice if isinstance(change, LatticeDelta) else None


def _needed(held: LatticeTensor | None) -> LatticeTensor:
    if held is None:
        raise PayloadError("it is sent as a difference, but no earlier version is held")
    return held
