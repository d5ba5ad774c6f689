"""Tells the zeros that a client meant, as by pruning, from those that rounding made.

A coarse lattice sends many small weights as zero. One that comes back as zero may have been
pruned, or left alone, or multiplied by a weight decay, so it is no sign by itself.
"""

import math

import numpy as np

from fedcomp._arrays import lines
from fedcomp._arrays.profile import ReplyProfile
from fedcomp._arrays.tensors import Array, DType

_FEW = 3  # No more zeros than these prove anything about the others.
_ODDS = 4
_MANY_SHRUNK = 12


def may_have_meant_zeros(profile: ReplyProfile, dtype: DType) -> bool:
    """A quick test, which says whether :func:`meant_zeros` is worth its time."""
    if has_new_zeros(profile, dtype):
        return True
    counts = profile.sent_zeros, profile.kept_zeros, profile.size - profile.sent_zeros
    return _are_held(*counts, profile.unchanged - profile.kept_zeros, profile.grown)


def has_new_zeros(profile: ReplyProfile, dtype: DType) -> bool:
    return profile.zeros - profile.kept_zeros > _by_chance(profile.size, dtype)


def meant_zeros(reply: Array, sent: Array) -> Array:
    """Return where a reply is zero on purpose.

    Once some zeros are clearly meant, all are, except in rows and columns that were not trained.
    """
    is_zero, was_zero = reply == 0, sent == 0
    is_new, has_grown = is_zero & ~was_zero, abs(reply) > abs(sent)
    is_trained = _in_trained_lines(has_grown | is_new, reply != sent, is_zero)
    if np.count_nonzero(is_new) <= max(_by_chance(reply.size, reply.dtype), _FEW):
        others = is_trained & ~was_zero
        found = (
            is_trained & was_zero,
            is_trained & was_zero & is_zero,
            others,
            others & (reply == sent),
        )
        if not _are_held(*(int(np.count_nonzero(x)) for x in (*found, others & has_grown))):
            return np.asarray(is_new)
    return np.asarray(is_zero & is_trained)


def _in_trained_lines(shows_training: Array, has_changed: Array, is_zero: Array) -> Array:
    """A line was not trained if it stood still, or if many entries changed and all shrank."""
    if lines.is_vector(is_zero.shape):
        return np.ones_like(is_zero)
    shape = lines.matrix_shape(is_zero.shape)
    found = np.ones(shape, bool)
    for axis in 0, 1:
        changes = has_changed.reshape(shape).sum(axis, keepdims=True)
        found &= (
            shows_training.reshape(shape).any(axis, keepdims=True)
            | ((changes > 0) & (changes < _MANY_SHRUNK))
            | is_zero.reshape(shape).all(axis, keepdims=True)
        )
    return found.reshape(is_zero.shape)


def _by_chance(size: int, dtype: DType) -> float:
    """Return how many entries may land exactly on zero as they cross it."""
    return size * 2.0 ** (-10 if dtype.itemsize < 4 else -20)


def _are_held(zeros: int, kept: int, others: int, unchanged: int, grown: int) -> bool:
    """Whether zeros stayed zero far more often than the other entries went untrained.

    Training grows about half of the entries that it reaches, and a decay grows none.
    """
    untrained = min(max(unchanged + _FEW, others - 2 * grown + 3 * math.sqrt(others)), others)
    return kept > _FEW and kept * (others - untrained) > _ODDS * (zeros - kept + 1) * (
        untrained + 1
    )
