"""Sums over a reply and its update, taken in one pass wherever the tensors are."""

import math
from typing import NamedTuple

import numpy as np

from fedcomp_kernels import sketching
from fedcomp_kernels.operands import ReplySums

from . import batches, lines, tensors
from .backend import Backend
from .tensors import Array, Model, Shape


class ReplyProfile(NamedTuple):
    """What decides how a tensor of a reply travels: a ``ReplySums``.

    The last two have an item for each row, and then, unless it is a vector, for each column.
    """

    size: int
    peak: float
    low: float
    high: float
    spread: float
    unchanged: int
    zeros: int
    kept_zeros: int
    mass: float
    energy: float
    masses: Array
    energies: Array


def profiles(updates: Model) -> dict[str, ReplyProfile]:
    """Profile each update. Its reply is the ``values`` of a Difference, or else itself."""

    def measure(kernels: Backend, names: list[str]) -> list[ReplyProfile]:
        shapes = [tuple(updates[name].shape) for name in names]
        operands = [tensors.kernels_for(updates[name])[1] for name in names]
        found = kernels.reply_sums(operands, [lines.matrix_shape(shape)[1] for shape in shapes])
        return list(map(_profile, found, shapes))

    doubles = {n: of_doubles(x, x) for n, x in updates.items() if tensors.dtype_of(x).itemsize > 4}
    others = {name: x for name, x in updates.items() if name not in doubles}
    found = doubles | batches.in_waves(measure, others)
    return {name: found[name] for name in updates}


def of_doubles(reply: Array, update: Array) -> ReplyProfile:
    """Profile a finite float64 reply and its update, which no kernel takes."""
    width = lines.matrix_shape(reply.shape)[1]
    return _profile(sketching.sums_of(np.ravel(reply), np.ravel(update), width), reply.shape)


def _profile(sums: ReplySums, shape: Shape) -> ReplyProfile:
    end = lines.count(shape)
    return ReplyProfile(math.prod(shape), *sums[:-1], sums.lines[0, :end], sums.lines[1, :end])
