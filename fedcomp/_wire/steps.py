"""Quantisation steps travel as the upper 16 bits of a positive float32."""

import math
import struct
from typing import Any

from .fields import expect_int


def step_code(step: float) -> int:
    """Return the code of the smallest step that is at least this one."""
    return (int.from_bytes(struct.pack(">f", step)) + 0xFFFF) >> 16


def nearest_code(gain: float) -> int:
    """Return the code nearest to a gain, which rounding up would bias."""
    return step_code(min(max(gain, 2.0**-125), 2.0**127) * (1 - 2**-8.5))


def step_value(code: Any) -> float:
    expect_int(code, 0x0080, 0x7F7F, "the step")
    return math.ldexp(0x80 | code & 0x7F, (code >> 7) - 134)


def finest_step(peak: float) -> float:
    """Return the step below which a tensor's integers would outgrow float32's precision."""
    return peak * 2.0**-23
