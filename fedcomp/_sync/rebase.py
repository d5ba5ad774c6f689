"""Moves a reply from the rounded tensor that its client was sent onto the server's exact one."""

from collections.abc import Mapping

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array

from . import tensor_roles
from .lattice import EXACT, Version
from .zeros import meant_zeros


def rebase(values: Array, sent: Array, exact: Array) -> Array:
    """Add back what publishing rounded away, as far as that keeps what the values have in common.

    Zeros that were meant stay zeros, and values that have one sign or lie in [0, 1] still do.
    ``sent`` is as the client held it. The result is float64, unless it is ``values`` itself.
    """
    if tensors.identical(sent, exact):
        return values
    wide, base, truth = (np.atleast_1d(x).astype(float) for x in (values, sent, exact))
    if not (is_changed := wide != base).any():
        return truth.reshape(values.shape)
    offset, sign = truth - base, 1 if wide.min() >= 0 else -1 if wide.max() <= 0 else 0
    if sign:  # In proportion where a value shrank, so that it keeps its size however far it fell.
        has_shrunk = sign * wide < sign * base
        offset *= np.divide(wide, base, out=np.ones_like(wide), where=has_shrunk)
    moved = np.where(is_changed, wide + offset, truth)
    if not wide.all():
        moved[meant_zeros(*np.atleast_1d(values, sent))] = 0
    if sign:
        is_outside = sign * moved <= 0
        if np.abs(wide).max() <= 1:
            is_outside |= (sign * moved >= 1) | (sign * wide == 1)
        moved[is_outside] = wide[is_outside]
    return moved.reshape(values.shape)


def rebase_if_nudged(values: Array, sent: Array, exact: Array) -> Array:
    """Rebase an exact reply, unless it owes nothing to what was sent or must stay as it is."""
    if tensors.identical(sent, exact) or tensor_roles.must_be_exact(values):
        return values
    is_own = tensor_roles.was_replaced(values, sent) or tensor_roles.is_discrete(values)
    return values if is_own and (values != sent).any() else rebase(values, sent, exact)


def rebase_model(
    model: Mapping[str, Array], sent: Version, exact: Mapping[str, Array]
) -> Mapping[str, Array]:
    """Rebase a whole model, if it carries most of the rounding error of the version sent.

    That happens when it is an average of replies which were not rebased one by one.
    """
    names, carried, weights = [], [], []
    for name, x in model.items():
        is_alike = name in exact and exact[name].shape == x.shape
        if is_alike and sent[name].lattice != EXACT and not tensor_roles.must_be_exact(x):
            names.append(name)
            error, change = (
                np.subtract(tensors.widen(y), tensors.widen(exact[name]), dtype=float).reshape(-1)
                for y in (sent[name].values(), x)
            )
            if error.any() and change.any():
                carried.append(error @ change / (error @ error))
                weights.append(x.size * (error @ error) / (change @ change))
    if not carried or np.average(carried, weights=weights) < 1 / 2:
        return model
    return dict(model) | {
        name: tensors.cast(rebase_if_nudged(x, sent[name].values(), exact[name]), x.dtype)
        for name in names
        for x in [model[name]]
    }
