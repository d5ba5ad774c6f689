"""Sums over a reply and its update, taken in one pass wherever the tensors are."""

import numpy as np

from fedcomp_kernels import sketching
from fedcomp_kernels.operands import ReplyProfile

from . import batches, lines, tensors
from .backend import Backend
from .tensors import Array, Model, Shape


def profiles(updates: Model) -> dict[str, ReplyProfile]:
    """Profile each update. Its reply is the ``values`` of a Difference, or else itself."""

    def measure(kernels: Backend, names: list[str]) -> list[ReplyProfile]:
        shapes = [tuple(updates[name].shape) for name in names]
        operands = [tensors.kernels_for(updates[name])[1] for name in names]
        found = kernels.reply_sums(operands, [lines.matrix_shape(shape)[1] for shape in shapes])
        return list(map(_with_own_lines, found, shapes))

    doubles = {n: of_doubles(x, x) for n, x in updates.items() if tensors.dtype_of(x).itemsize > 4}
    others = {name: x for name, x in updates.items() if name not in doubles}
    found = doubles | batches.in_waves(measure, others)
    return {name: found[name] for name in updates}


def of_doubles(reply: Array, update: Array) -> ReplyProfile:
    """Profile a finite float64 reply and its update, which no kernel takes."""
    width = lines.matrix_shape(reply.shape)[1]
    return _with_own_lines(sketching.sums_of(np.ravel(reply), np.ravel(update), width), reply.shape)


def _with_own_lines(found: ReplyProfile, shape: Shape) -> ReplyProfile:
    """A vector has only rows."""
    if (end := lines.count(shape)) == len(found.masses):
        return found
    return found._replace(masses=found.masses[:end], energies=found.energies[:end])
