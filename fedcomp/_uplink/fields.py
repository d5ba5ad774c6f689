"""What the treatments share: a tensor's field, and how it becomes the values that a strategy gets.

A field is ``[treatment, base, part, ...]``, or empty for a tensor that came back as it was sent.
"""

import enum
import math
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from fedcomp._arrays import backend, batches, tensors
from fedcomp._arrays.tensors import Array, Model
from fedcomp._lattice.lattices import Range
from fedcomp._wire.fields import Norm
from fedcomp._wire.integers import read_positions, write_sparse
from fedcomp_kernels import parallel
from fedcomp_kernels.operands import FAR_FROM_OVERFLOW, Sketched

UNCHANGED: list[Any] = []
LONGEST_PARTITION = 40


class Base(enum.IntEnum):
    """What a decoded change is added to. An entry that did not change keeps the server's value."""

    NONE = 0  # The values stand by themselves.
    SENT = 1  # What the client was sent. It computed the tensor afresh.
    SERVER = 2  # The server's exact tensor, so that the download's rounding does not build up.


class UploadBody(msgspec.Struct, array_like=True):
    """One record of a reply.

    Attributes
    ----------
    base
        The digest of the version that it was trained from, or None if it has no counterpart.
    noises
        For the report, a byte for each lossy tensor: its noise over its energy.
    needed_norm
        Under a max-norm uplink, the norm that would have clipped nothing.
    is_within_norm
        The client's word that its update was within the terms' clipping norm.
    partition
        Its ``partition-id``, by which the report names it.
    """

    base: bytes | None
    layout: list[Any] | None
    specs: list[str]
    tensors: list[Any]
    noises: bytes = b""
    needed_norm: Norm | None = None
    is_within_norm: bool = False
    partition: Annotated[str, msgspec.Meta(max_length=LONGEST_PARTITION)] | None = None


class Change(NamedTuple):
    """A decoded tensor, before it has a base.

    Attributes
    ----------
    update
        Flat, float32 or float64, and zero wherever the client changed nothing.
    within
        The range of the client's true reply, to which each changed entry is clipped.
    positions, values
        Entries that take these values whatever the base, such as the zeros of a pruned weight.
    """

    update: Array | Sketched
    within: Range = None
    positions: Array | None = None
    values: Array | float = 0

    def onto(self, base: Array | None, server: Array | None = None) -> Array:
        """Return the flat values. With a ``server`` tensor, unchanged entries are taken from it."""
        kernels = backend.cpu()
        update = kernels.expand(self.update) if isinstance(self.update, Sketched) else self.update
        start = np.zeros_like(update) if base is None else tensors.widen(base).reshape(-1)
        values = kernels.add_within(start, update, *self.within or (-math.inf, math.inf))
        if server is not None:
            values = np.where(update == 0, tensors.widen(server).reshape(-1), values)
        if self.positions is not None:
            values[self.positions] = np.clip(self.values, *self.within or (-math.inf, math.inf))
        return values

    @property
    def is_surely_finite(self) -> bool:
        """Whether it can go onto any tensor that may be rounded. A sketch is not expanded."""
        if isinstance(self.update, Sketched):
            return backend.cpu().is_surely_finite(self.update)
        return tensors.peak(self.update) < FAR_FROM_OVERFLOW

    def add_to(self, total: Array, weight: float) -> None:
        """Add a multiple of a float32 update to a sum."""
        if isinstance(self.update, Sketched):
            backend.cpu().add_sketched(total, self.update, weight)
        else:
            backend.cpu().add_weighted(total, self.update, weight)


def write_where(flags: Array) -> Any:
    """Return the coded positions of the true entries, or None if there are none."""
    return _write_positions(np.flatnonzero(flags), flags.size)


def write_zeros(model: Model) -> dict[str, Any]:
    """As :func:`write_where`, for the entries of each float tensor that are zero in float32."""
    found: dict[str, Array] = {}
    for kernels, names, operands in batches.by_back_end(model):
        found.update(zip(names, kernels.find_zeros(operands), strict=True))

    def write(name: str) -> Any:
        return _write_positions(found[name], tensors.size_of(model[name]))

    return parallel.each_tensor(write, {name: len(where) for name, where in found.items()})


def _write_positions(where: Array, size: int) -> Any:
    return write_sparse(where, None, size) if len(where) else None


def read_where(coded: object, size: int) -> Array | None:
    return None if coded is None else read_positions(coded, size)


def noise_code(noise: float) -> int:
    """Return the byte for a noise: sixths of an octave, with 1 at 180, and 0 for none."""
    return round(min(max(180 + 6 * math.log2(noise), 0), 255)) if noise > 0 else 0


def noise_of(code: int) -> float:
    return float(2 ** ((code - 180) / 6)) if code else 0
