"""Half-precision models round the values that they load, which is not an update."""

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array

from .movement import FIRST_FEW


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


def looks_widened(sample: Array) -> bool:
    """Whether a few float32 values suggest a half-precision model behind them."""
    return not np.count_nonzero(sample.view(np.int32) & 0x1FFF) and bool(sample.any())


def _lacks_bits(x: Array, mask: int) -> bool:
    flat = x.reshape(-1)
    return not any(
        (tensors.patterns(tensors.cast(part, tensors.FLOAT32)) & mask).any()
        for part in (flat[:FIRST_FEW], flat)
    )
