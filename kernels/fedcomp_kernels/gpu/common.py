"""Launching, noise and rounding, which all the Triton kernels share."""

import contextlib
from typing import Any

import torch
import triton
import triton.language as tl

from fedcomp_kernels import noise

_STRIDE = tl.constexpr(noise.STRIDE)
_FIRST_MULTIPLIER = tl.constexpr(noise.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(noise.SECOND_MULTIPLIER)

BLOCK = 2048
# A wave's values are scaled, folded and listed. That takes up to this many bytes for each.
_BYTES_A_VALUE, _LARGEST_WAVE = 24, 2**29


def launch(
    kernel: Any, programs: int, device: torch.device, *arguments: object, **constants: object
) -> None:
    if programs:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            kernel[(programs,)](*arguments, **constants, num_warps=4, enable_fp_fusion=False)


def wave_size(device: torch.device) -> int:
    """Return how many values may be sketched at once, in half of the memory that is free."""
    if device.type != "cuda":
        return _LARGEST_WAVE
    return min(max(torch.cuda.mem_get_info(device)[0] // 2 // _BYTES_A_VALUE, 2**24), _LARGEST_WAVE)


def signed_keys(seed: int | None) -> list[int]:
    """Keys go in as signed integers, so that every key selects the same compiled kernel."""
    return [(key ^ 2**31) - 2**31 for key in noise.keys(seed or 0)]


@triton.jit
def noise_word(index: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    word = index.to(tl.uint32) * _STRIDE + tl.cast(first, tl.uint32)
    word = (word ^ (word >> 16)) * _FIRST_MULTIPLIER
    return (word ^ (word >> 15) ^ tl.cast(second, tl.uint32)) * _SECOND_MULTIPLIER


@triton.jit
def uniform(index: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return (noise_word(index, first, second) >> 8).to(tl.float32) * 2**-24


@triton.jit
def round_randomly(value: tl.tensor, chance: tl.tensor) -> tl.tensor:
    below = tl.floor(value)
    return tl.where(chance < value - below, below + 1, below)


@triton.jit
def count_ones(words: tl.tensor) -> tl.tensor:
    bits = words.to(tl.uint32)
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return ((((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)
