"""Fits a reply under a cap in bytes."""

from collections.abc import Callable
from typing import TypeVar

_Reply = TypeVar("_Reply")
_TRIES = 8
# The share of the cap to aim for, and the share that is enough.
_MARGIN, _FULL = 0.97, 0.75


class CapError(ValueError):
    """A reply cannot be made small enough."""


def fit(write: Callable[[float | None], tuple[_Reply, int]], cap: int | None) -> _Reply:
    """Call ``write`` with shares of its usual rate, until its bytes fill most of the cap.

    The first call has None, for a reply that takes what it needs. The others leave out what is
    spent on top of the rate, so their share may be above 1.
    """
    reply, size = write(None)
    if cap is None or size <= cap:
        return reply
    squeeze, last, fitting = 1.0, None, {}
    for _ in range(_TRIES):
        reply, size = write(squeeze)
        if size <= cap:
            fitting[size] = reply
        if _FULL * cap <= size <= cap or (fitting and last and last[1] == size):
            break
        # The size is a fixed part, and a part in proportion to the squeeze.
        slope = (last[1] - size) / (last[0] - squeeze) if last else size
        last = squeeze, size
        if slope > 0:
            aimed = squeeze - (size - _MARGIN * cap) / slope
            squeeze = min(max(aimed, squeeze / 1000), 8 * squeeze)
        else:
            squeeze *= 1 / 2 if size > cap else 2
    if fitting:
        return fitting[max(fitting)]
    raise CapError(
        f"the reply takes {size} bytes at the least, and uploads are capped at {cap}. Only a "
        "rate can shrink: not headers, exact tensors, or an uplink such as raw, topk or quantize"
    )
