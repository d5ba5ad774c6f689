"""Fits a reply under a cap in bytes."""

from collections.abc import Callable
from typing import TypeVar

_Reply = TypeVar("_Reply")
_TRIES = 8
_MARGIN = 0.97


class CapError(ValueError):
    """A reply cannot be made small enough."""


def fit(write: Callable[[float | None], tuple[_Reply, int]], cap: int | None) -> _Reply:
    """Call ``write`` with a falling share of its usual rate, until its bytes are within the cap.

    The first call has None, for a reply that takes what it needs.
    """
    reply, size = write(None)
    if cap is None or size <= cap:
        return reply
    squeeze, last = 1.0, None
    for _ in range(_TRIES):
        reply, size = write(squeeze)
        if size <= cap:
            return reply
        # The size is a fixed part, and a part in proportion to the squeeze.
        slope = (last[1] - size) / (last[0] - squeeze) if last else size
        last = squeeze, size
        aimed = squeeze - (size - _MARGIN * cap) / slope if slope > 0 else squeeze / 2
        squeeze = max(aimed, squeeze / 1000)
    raise CapError(
        f"the reply takes {size} bytes at the least, and uploads are capped at {cap}. Only a "
        "rate can shrink: not headers, exact tensors, or an uplink such as raw, topk or quantize"
    )
