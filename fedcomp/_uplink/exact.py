"""The exact treatment: every bit of a tensor, in the shortest of four codings."""

import enum
from typing import Any

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, TensorSpec
from fedcomp._content.halves import as_loaded
from fedcomp._lattice.fitting import exact_lattice
from fedcomp._lattice.lattices import EXACT, WHOLE, Cells
from fedcomp._lattice.tensor import LatticeTensor
from fedcomp._wire.envelope import packed_length
from fedcomp._wire.fields import PayloadError, expect_list, read_array, write_array
from fedcomp._wire.frames import may_patch, read_patch, read_planes, write_patch, write_planes
from fedcomp._wire.integers import add_into, write_dense

from .fields import Change

# Differences between floats that take under this share of their bytes cannot be beaten by frames.
_UNBEATABLE = 3 / 4


class _Coding(enum.IntEnum):
    BYTES = 0
    FRAMES = 1  # Zstandard frames, or a patch to the bytes that were sent.
    BITS = 2  # Differences from the bit patterns that were sent.
    COUNTS = 3  # Whole numbers, as differences from the nearest to those that were sent.


def encode(x: Array, named: Array | None) -> list[Any]:
    """``named`` is whatever was sent under this tensor's name, of any shape."""
    found = [[_Coding.BYTES.value, write_array(x)]]
    if (reference := _comparable(named, TensorSpec.of(x))) is not None:
        found.append([_Coding.BITS.value, write_dense(tensors.patterns(x) - reference)])
        if named is not None and tensors.can_round(named) and exact_lattice(x) != EXACT:
            counts = WHOLE.integers(x) - WHOLE.integers(named)
            found.append([_Coding.COUNTS.value, write_dense(counts)])
    if not tensors.is_float(x.dtype) or min(map(packed_length, found)) > _UNBEATABLE * x.nbytes:
        is_patch = named is not None and may_patch(TensorSpec.of(named), TensorSpec.of(x))
        frames = write_patch(x, named) if named is not None and is_patch else write_planes(x)
        found.append([_Coding.FRAMES.value, frames])
    return min(found, key=packed_length)


def decode(parts: list[Any], tensor_spec: TensorSpec, named: Array | None) -> Array:
    (coding, data), (dtype, shape) = expect_list(parts, 2, "the exact values"), tensor_spec
    if coding == _Coding.BYTES:
        return read_array(data, dtype, tensor_spec.size, "the values").reshape(shape).copy()
    if coding == _Coding.FRAMES:
        is_patch = named is not None and not isinstance(data, list)
        return (
            read_patch(data, tensor_spec, named)
            if named is not None and is_patch
            else read_planes(data, tensor_spec)
        )
    if (reference := _comparable(named, tensor_spec)) is None or named is None:
        raise PayloadError(f"nothing was sent from which {dtype} of shape {shape} could differ")
    if coding == _Coding.BITS:
        return add_into(reference.copy(), data).view(dtype).reshape(shape)
    if coding != _Coding.COUNTS or not (tensors.is_float(dtype) and tensors.can_round(named)):
        raise PayloadError(f"a tensor of {dtype} has no exact coding of kind {coding!r}")
    return WHOLE.values(add_into(WHOLE.integers(named), data), dtype).reshape(shape)


def as_change(x: Array, sent: LatticeTensor) -> Change:
    """Return finite values as a change from a rounded download.

    A zero stands by itself. So, as in a fine reply, does any value of a fine tensor that is smaller
    than its change, since the download's error may be large beside it.
    """
    new = x.astype(float).reshape(-1)
    update = new - as_loaded(sent.values(), x).astype(float).reshape(-1)
    reach = 0 if isinstance(sent.lattice, Cells) else np.abs(update)
    where = np.flatnonzero((np.abs(new) <= reach) & (update != 0))
    return Change(update, (float(new.min()), float(new.max())), where, new[where])


def _comparable(sent: Array | None, tensor_spec: TensorSpec) -> Array | None:
    """Return the bits that a reply's bits are compared with, if the types and shapes allow it."""
    if sent is None or sent.shape != tensor_spec.shape:
        return None
    if sent.dtype == tensor_spec.dtype:
        return tensors.patterns(sent)
    if tensors.is_float(tensor_spec.dtype) and tensors.can_round(sent):
        return tensors.patterns(tensors.cast(sent, tensor_spec.dtype))
    if tensor_spec.dtype.kind in "biu" and tensors.can_round(sent) and tensors.peak(sent) < 2**31:
        whole = np.rint(tensors.widen(sent)).astype(np.int64)
        return tensors.patterns(whole.astype(tensor_spec.dtype))
    return None
