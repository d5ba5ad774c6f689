"""The ways in which one tensor of an upload travels, and the fields of the exact ones."""

import enum
import math
from typing import Any

import numpy as np

from fedcomp._arrays import backend, tensors
from fedcomp._arrays.tensors import FLOAT32, Array, TensorSpec
from fedcomp._sync import float_bits, tensor_roles
from fedcomp._sync.downlink.changes import Full
from fedcomp._sync.downlink.rounding import VALUES_STEP, first_lattice, rounded
from fedcomp._sync.lattice import COARSEST_SHIFT, EXACT, Version, read_lattice
from fedcomp._wire.envelope import packed_length
from fedcomp._wire.fields import (
    PayloadError,
    expect,
    expect_int,
    expect_list,
    read_array,
    write_array,
)
from fedcomp._wire.frames import may_patch, read_patch, read_planes, write_patch, write_planes
from fedcomp._wire.integers import add_into, read_positions, write_dense, write_sparse


class Way(enum.IntEnum):
    """How one tensor travels. The first format has those up to ``REBASED``."""

    UPDATE = 0  # A compressed difference, for the server to add to its exact tensor.
    VALUES = 1  # Compressed values, when the reply is nothing like what was sent.
    PLAIN = 2  # The bytes of the values.
    BITS = 3  # The values exactly, as coded differences between bit patterns.
    UNSIGNED = 4  # Non-negative values, as differences between shortened patterns.
    REBASED = 5  # Wraps an exact way: the server moves the values onto its exact tensor.
    SCALED = 6  # As UPDATE, with scales for its rows and columns, or with zeros to keep.
    RELATIVE = 7  # The values to a relative precision, which the server moves as for REBASED.
    REPLACED = 8  # The same, but taken as they are.
    WHOLE = 9  # Whole numbers, as differences from the nearest to those that were sent.
    FOLDED = 10  # As UPDATE, but the signs of sums that all clients of the round form alike.
    FRAMES = 11  # The values exactly, in Zstandard frames.
    ROUNDED = 12  # Values that have no counterpart, on a lattice.
    DELTA = 13  # As SCALED, for a reply that is itself a change. Nothing is added to it.


UNCHANGED = [Way.UPDATE.value, 0]  # Method 0 without parts: all zeros.
_LARGEST_WHOLE = 2**30
# Without a counterpart to bound it, a tensor may take this multiple of its field's bytes.
_MOST_EXPANSION = 256


def is_unchanged(field: list[Any]) -> bool:
    return [item if type(item) is int else None for item in field[:3]] == UNCHANGED


def has_base(base: Version, name: str, tensor_spec: TensorSpec) -> bool:
    return name in base and base[name].tensor_spec.shape == tensor_spec.shape


def _comparable(sent: Array | None, tensor_spec: TensorSpec) -> Array | None:
    """Return the bits that a reply's bits are compared with, if the types allow it."""
    if sent is None or sent.dtype == tensor_spec.dtype:
        return None if sent is None else tensors.patterns(sent)
    if tensors.is_float(tensor_spec.dtype) and tensors.can_round(sent):
        return tensors.patterns(tensors.cast(sent, tensor_spec.dtype))
    if tensor_spec.dtype.kind in "biu" and tensors.can_round(sent) and tensors.peak(sent) < 2**31:
        return tensors.patterns(
            np.rint(tensors.widen(sent)).astype(np.int64).astype(tensor_spec.dtype)
        )
    return None


def write_exact(x: Array, sent: Array | None) -> list[Any]:
    reference = _comparable(sent, TensorSpec.of(x))
    if reference is not None:
        coded = write_dense(tensors.patterns(x) - reference)
        if packed_length(coded) < x.nbytes:
            return [Way.BITS.value, coded]
    return [Way.PLAIN.value, write_array(x)]


def write_frames(x: Array, sent: Array | None) -> list[Any]:
    """``sent`` is whatever had this tensor's name, of any shape."""
    is_patch = sent is not None and may_patch(TensorSpec.of(sent), TensorSpec.of(x))
    frames = write_patch(x, sent) if sent is not None and is_patch else write_planes(x)
    return _padded([Way.FRAMES.value, frames], x.nbytes - (0 if sent is None else sent.nbytes))


def write_rounded(x: Array) -> list[Any] | None:
    """Return None for a tensor whose content calls for exact values."""
    content = tensor_roles.content_of(x)
    if (lattice := first_lattice(x, content, step=VALUES_STEP)) == EXACT:
        return None
    full = Full.of(rounded(x, lattice, content))
    return _padded([Way.ROUNDED.value, lattice.field, full.data], x.nbytes)


def read_rounded(field: list[Any], tensor_spec: TensorSpec) -> Array:
    _, lattice, data, _ = expect_list(field, 4, "the rounded values")
    return Full(read_lattice(lattice, tensor_spec), data).apply(None, tensor_spec).values()


def _padded(field: list[Any], unbounded_bytes: int) -> list[Any]:
    return [*field, bytes(max(unbounded_bytes // _MOST_EXPANSION - packed_length(field), 0))]


def check_expansion(field: list[Any], unbounded_bytes: int) -> None:
    if unbounded_bytes > _MOST_EXPANSION * packed_length(field):
        raise PayloadError(f"it would expand more than {_MOST_EXPANSION} times")


def read_exact(field: list[Any], tensor_spec: TensorSpec, sent: Array | None) -> Array:
    if field[:1] == [Way.FRAMES]:
        _, frames, _ = expect_list(field, 3, "the frames")
        if sent is None or isinstance(frames, list):
            return read_planes(frames, tensor_spec)
        return read_patch(frames, tensor_spec, sent)
    way, data = expect_list(field, 2, "the exact values")
    if way == Way.PLAIN:
        return (
            read_array(data, tensor_spec.dtype, tensor_spec.size, "the values")
            .reshape(tensor_spec.shape)
            .copy()
        )
    reference = _comparable(sent, tensor_spec)
    if way != Way.BITS or reference is None:
        raise PayloadError(f"{tensor_spec.dtype} cannot be a difference from what was sent")
    return add_into(reference.copy(), data).view(tensor_spec.dtype).reshape(tensor_spec.shape)


def write_whole(x: Array, sent: Array) -> list[Any] | None:
    """Return None unless the values are whole numbers, and both are small enough."""
    if max(tensors.peak(x), tensors.peak(sent)) >= _LARGEST_WHOLE or (x != np.rint(x)).any():
        return None
    return [Way.WHOLE.value, write_dense(_nearest_whole(x) - _nearest_whole(sent))]


def read_whole(fields: list[Any], sent: Array) -> Array:
    (coded,) = expect_list(fields, 1, "the whole numbers")
    if not tensors.peak(sent) < _LARGEST_WHOLE:
        raise PayloadError("what was sent is too large to be a base for whole numbers")
    return add_into(_nearest_whole(sent), coded).astype(float).reshape(sent.shape)


def _nearest_whole(x: Array) -> Array:
    return np.asarray(np.rint(tensors.widen(x)), np.int32).reshape(-1)


def write_zeros(zeros: Array, sent: Array) -> list[Any]:
    """List the entries that must be zero, or if they are fewer, where they differ from the sent."""
    toggles = zeros != (sent == 0)
    is_toggled = bool(np.count_nonzero(toggles) < np.count_nonzero(zeros))
    return [
        is_toggled,
        write_sparse(np.flatnonzero(toggles if is_toggled else zeros), None, zeros.size),
    ]


def read_zeros(field: object, sent: Array) -> Array:
    is_toggled, coded = expect_list(field, 2, "the zeros")
    zeros = (sent == 0).reshape(-1) & expect(is_toggled, bool, "whether they are toggled")
    zeros[read_positions(coded, sent.size)] ^= True
    return np.asarray(zeros.reshape(sent.shape))


def write_unsigned(x: Array, loaded: Array, seed: int) -> list[Any]:
    """Round the change in each logarithm to a step near the mean change: about 2 bits a value."""
    change = (_patterns(x) - _patterns(loaded)).astype(np.float32)
    shift = min(
        max(round(math.log2(tensor_roles.mean_magnitude(change) + 1)) + 1, 1), COARSEST_SHIFT
    )
    positions, integers = backend.cpu().round_sparse(change, 2.0**-shift, seed)
    return [Way.UNSIGNED.value, shift, write_sparse(positions, integers, x.size)]


def read_unsigned(fields: list[Any], sent: Array) -> Array:
    shift, coded = expect_list(fields, 2, "the relative values")
    change = add_into(np.zeros(sent.size, np.int32), coded).astype(np.int64)
    change <<= expect_int(shift, 1, COARSEST_SHIFT, "the shift")
    return float_bits.from_magnitudes(_patterns(sent) + change, FLOAT32).reshape(sent.shape)


def _patterns(x: Array) -> Array:
    return float_bits.magnitudes(tensors.cast(x, FLOAT32))
