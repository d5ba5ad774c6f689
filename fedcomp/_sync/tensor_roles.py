"""What a tensor's name and content say about how it must be treated."""

import math
import re
from collections.abc import Mapping

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, Shape

_VARIANCE_NAME = re.compile(r"(^|[._/])(var|variance|sq)($|[._/:])")
_WEIGHT_NAME = re.compile(r"(weight|bias|kernel|gamma|beta)(:\d+)?$")
_MOST_CHANNELS = 2**14
# Checks try this many values first, which settles nearly all of them.
_FIRST_FEW = 64


def must_be_exact(x: Array) -> bool:
    """Single numbers count too: Flower's strategies turn counters into floats."""
    return x.size <= 1 or not tensors.can_round(x)


def may_be_variance(name: str, shape: Shape) -> bool:
    """Lists of arrays have no telling names, so any vector of channels might be one."""
    is_vector = _MOST_CHANNELS >= math.prod(shape) == max(shape, default=1)
    return bool(_VARIANCE_NAME.search(name) or is_vector) and not _WEIGHT_NAME.search(name)


def is_variance_like(name: str, x: Array) -> bool:
    """Whether noise of a fixed size could ruin it: never negative, and perhaps divided by."""
    return may_be_variance(name, x.shape) and not (x < 0).any()


def is_whole(x: Array) -> bool:
    """Whether it holds small whole numbers, such as a mask or indices, give or take averaging."""
    flat = x.reshape(-1)
    return all(
        barely_differs(part, np.rint(part)) and tensors.peak(part) < 2**23
        for part in (flat[:_FIRST_FEW], flat)
    )


def barely_differs(x: Array, reference: Array) -> bool:
    """Whether averaging copies of ``reference`` could have given ``x``."""
    tolerance = 2.0 ** {"float16": -9, "bfloat16": -6}.get(tensors.dtype_name(x.dtype), -19)
    for stop in _FIRST_FEW, None:
        new, old = (tensors.widen(array.reshape(-1)[:stop]) for array in (x, reference))
        if not (np.abs(new - old) <= tolerance * np.abs(old)).all():
            return False
    return True


def as_loaded(sent: Array, reply: Array) -> Array:
    """Return ``sent`` as the model that gave ``reply`` would have held it, in the reply's type.

    A half-precision model rounds what it loads, even if it replies in float32.
    """
    loaded: Array = tensors.cast(sent, reply.dtype)
    if reply.dtype.itemsize < 4:
        return loaded
    for name, spare_bits in ("bfloat16", 0xFFFF), ("float16", 0x1FFF):
        if _lacks_bits(reply, spare_bits) and not _lacks_bits(loaded, spare_bits):
            rounded: Array = tensors.cast(
                tensors.cast(loaded, tensors.dtype_named(name)), reply.dtype
            )
            # Round numbers lack those bits too, but they do not stay this close.
            if np.count_nonzero(rounded == reply) > np.count_nonzero(loaded == reply):
                return rounded
    return loaded


def rebase(values: Array, sent: Array, exact: Array) -> Array:
    """Add back what publishing rounded away, in proportion where a positive value shrank.

    A variance therefore stays positive, however far it fell.
    """
    if tensors.identical(sent, exact):
        return values
    base = as_loaded(sent, values).astype(np.float64)
    wide, offset = values.astype(np.float64), exact.astype(np.float64) - base
    if not (base < 0).any() and not (wide < 0).any():
        offset *= np.divide(wide, base, out=np.ones_like(wide), where=wide < base)
    return np.asarray(wide + offset)


def mean_magnitude(x: Array) -> float:
    return tensors.magnitude_stats(x).mass / max(x.size, 1)


def untrained(model: Mapping[str, Array]) -> list[str]:
    """Return the matrices that look freshly drawn, provided that they are nearly all the model."""
    names = [name for name, x in model.items() if _looks_drawn(x)]
    drawn, total = sum(model[name].size for name in names), sum(x.size for x in model.values())
    return names if drawn >= 0.9 * total else []


def _looks_drawn(x: Array) -> bool:
    """Training gives a matrix heavy tails, and rows and columns of unequal energy."""
    if x.ndim < 2 or x.size < _FIRST_FEW:
        return False
    corner = x.reshape(len(x), -1)[:256, :4096].astype(float)
    energy = (corner / (np.abs(corner).max() or 1)) ** 2
    chance = 6 / math.sqrt(energy.size)
    if not energy.var() or energy.var() > (2.2 + 10 * chance) * energy.mean() ** 2:
        return False
    if abs(corner.mean()) > chance * corner.std():
        return False
    return all(
        lines.mean(axis=1).var() * lines.shape[1] < energy.var() * (1 + 8 / math.sqrt(len(lines)))
        for lines in (energy, energy.T)
    )


def looks_widened(sample: Array) -> bool:
    """Whether a few float32 values suggest a half-precision model behind them."""
    return bool(sample.any()) and _lacks_bits(sample, 0x1FFF)


def _lacks_bits(x: Array, mask: int) -> bool:
    flat = x.reshape(-1)
    return not any(
        (tensors.patterns(tensors.cast(part, tensors.FLOAT32)) & mask).any()
        for part in (flat[:_FIRST_FEW], flat)
    )
