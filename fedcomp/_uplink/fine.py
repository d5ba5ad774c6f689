"""The fine treatment: each error is small beside the value, its change and its tensor's spread.

Each entry sends the smaller of its value and its change, as a float of a few bits. So signs and
zeros arrive as they are, and an entry that did not change costs next to nothing.
"""

from typing import Any

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, TensorSpec
from fedcomp._lattice.fitting import fine_lattice
from fedcomp._lattice.lattices import EXACT, Floating, read_lattice
from fedcomp._lattice.tensor import LatticeTensor
from fedcomp._wire.bounds import read_bounds, write_bounds
from fedcomp._wire.fields import PayloadError, expect_list

from .fields import Change, read_where, write_where


def encode(x: Array, sent: Array | None, bits: int, *, is_rough: bool = False) -> list[Any] | None:
    """Return None if the tensor's type has too few bits to spare. ``sent`` has that type.

    If that ``is_rough``, a value would carry its error to the server, so only zeros go as values.
    """
    if x.dtype.itemsize < 4:
        return None
    smaller, is_value = x, np.zeros(0, bool)
    if sent is not None:
        update = x - sent
        is_value = (np.abs(x) <= (0 if is_rough else np.abs(update))) & (update != 0)
        smaller = np.where(is_value, x, update)
    lattice = fine_lattice(smaller, bits, 2 * float(x.std(dtype=float)) * 2.0**-bits)
    if lattice == EXACT:
        return None
    bounds = write_bounds(float(x.min()), float(x.max()), x.dtype)
    coded = LatticeTensor.nearest(smaller, lattice).write()
    return [bounds, write_where(is_value), lattice.field, coded]


def decode(parts: list[Any], tensor_spec: TensorSpec) -> Change:
    bounds, marked, field, coded = expect_list(parts, 4, "the fine values")
    wide = tensor_spec.widened()
    if not isinstance(lattice := read_lattice(field, wide), Floating):
        raise PayloadError("fine values must lie on a floating lattice")
    smaller = LatticeTensor.read(coded, wide, lattice).values().reshape(-1)
    where = read_where(marked, tensors.size_of(smaller))
    values = 0 if where is None else smaller[where]
    return Change(smaller, read_bounds(bounds, wide.dtype), where, values)
