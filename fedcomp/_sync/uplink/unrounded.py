"""Chooses the shortest field for a tensor of a reply that must not be rounded."""

from typing import Any

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array
from fedcomp._sync import tensor_roles
from fedcomp._sync.halves import as_loaded
from fedcomp._sync.lattice import EXACT, LatticeTensor
from fedcomp._wire.envelope import packed_length

from .fields import UNCHANGED, Way, write_exact, write_frames

# Differences between floats that take under this share of their bytes cannot be beaten by frames.
_UNBEATABLE = 3 / 4


def write_unrounded(x: Array, held: LatticeTensor | None, *, rebases: bool = True) -> list[Any]:
    """``held`` is whatever was sent under this tensor's name, of any shape."""
    named = held.values() if held else None
    sent = named if named is not None and named.shape == x.shape else None
    is_float, was_rounded = tensors.is_float(x.dtype), held and held.lattice != EXACT
    if is_float and was_rounded and sent is not None and tensors.identical(as_loaded(sent, x), x):
        return UNCHANGED
    field = write_exact(x, sent)
    if not is_float or packed_length(field) > _UNBEATABLE * x.nbytes:
        field = min(field, write_frames(x, named), key=packed_length)
    return _rebased(field, x, sent) if rebases else field


def write_first_format(x: Array, base: LatticeTensor | None) -> list[Any]:
    sent = base.values() if base else None
    return _rebased(write_exact(x, sent), x, sent)


def _rebased(field: list[Any], x: Array, sent: Array | None) -> list[Any]:
    """Have the server move the values onto its exact tensor, if they owe anything to it."""
    if sent is None or tensor_roles.must_be_exact(x) or not tensors.can_round(sent):
        return field
    change = tensor_roles.mean_magnitude(tensors.widen(x) - tensors.widen(sent))
    is_related = not tensor_roles.is_small(tensor_roles.mean_magnitude(x), change) or x.min() >= 0
    return [Way.REBASED.value, *field] if is_related else field
