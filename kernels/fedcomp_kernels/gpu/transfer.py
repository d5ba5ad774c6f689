"""Copies between host and device, with small tensors sharing one transfer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_SMALL = 2**20
_PIECE = 2**22
_ALIGNMENT = 16


def download(x: torch.Tensor) -> NDArray[Any]:
    """Copy through pinned memory, which torch reuses: fresh pages are ten times slower."""
    return torch.empty_like(x, device="cpu", pin_memory=x.is_cuda).copy_(x).numpy()


def to_device(x: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy a small array without waiting for the kernels that are queued."""
    source = torch.from_numpy(x)
    return (source.pin_memory() if device.type == "cuda" else source).to(device, non_blocking=True)


def fetch(tensors: Sequence[torch.Tensor]) -> list[NDArray[np.uint8]]:
    """Return the bytes of each contiguous tensor."""
    flat = [
        x.reshape(-1).view(torch.uint8) if x.numel() else x.new_empty(0, dtype=torch.uint8)
        for x in tensors
    ]
    results: dict[int, NDArray[np.uint8]] = {}
    for device in {x.device for x in flat}:
        small = [i for i, x in enumerate(flat) if x.device == device and len(x) < _SMALL]
        if small:
            joined = download(torch.cat([flat[i] for i in small]))
            pieces = np.split(joined, np.cumsum([len(flat[i]) for i in small]))
            results |= {i: piece.copy() for i, piece in zip(small, pieces, strict=False)}
    return [results[i] if i in results else x.cpu().numpy() for i, x in enumerate(flat)]


def place(arrays: Sequence[NDArray[Any]], device: Any) -> list[torch.Tensor]:
    """Copy flat arrays of types that torch knows to a device."""
    small = [i for i, x in enumerate(arrays) if 0 < x.nbytes < _SMALL]
    starts = np.cumsum([0, *(-(-arrays[i].nbytes // _ALIGNMENT) * _ALIGNMENT for i in small)])
    joined = np.zeros(starts[-1], np.uint8)
    for i, start in zip(small, starts, strict=False):
        joined[start : start + arrays[i].nbytes] = np.ascontiguousarray(arrays[i]).view(np.uint8)
    moved = torch.from_numpy(joined).to(device)
    results = {
        i: moved[start : start + arrays[i].nbytes].view(getattr(torch, arrays[i].dtype.name))
        for i, start in zip(small, starts.tolist(), strict=False)
    }
    return [results[i] if i in results else _upload(x, device) for i, x in enumerate(arrays)]


def _upload(x: NDArray[Any], device: Any) -> torch.Tensor:
    """Torch's threads fill one pinned piece while the one before crosses."""
    source = torch.from_numpy(np.require(x, requirements="W"))
    target = torch.empty_like(source, device=device)
    for start in range(0, len(x), _PIECE):
        piece, place = source[start : start + _PIECE], target[start : start + _PIECE]
        place.copy_(piece.pin_memory() if target.is_cuda else piece, non_blocking=True)
    return target
