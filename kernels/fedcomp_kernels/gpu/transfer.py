"""Copies between host and device. Many tensors share one transfer, and one wait."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedcomp_kernels.copying import copy_all

# Copies go through pinned memory, which torch reuses, in pieces of about this many bytes.
_PIECE = 2**28
_ALIGNMENT = 16


def download(*tensors: torch.Tensor) -> list[NDArray[Any]]:
    """Copy tensors to the host. This is the only place that waits for a device."""
    copies = [
        torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=x.is_cuda).copy_(
            x, non_blocking=True
        )
        for x in tensors
    ]
    for device in {x.device for x in tensors if x.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return [x.numpy() for x in copies]


def to_device(x: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy a small array without waiting for the kernels that are queued."""
    source = torch.from_numpy(x)
    if device.type == "cuda":  # Torch's own copy would leave a thread spinning on every core.
        source = torch.empty_like(source, pin_memory=True)
        np.asarray(source)[...] = x
    return source.to(device, non_blocking=True)


def fetch(tensors: Sequence[torch.Tensor]) -> list[NDArray[np.uint8]]:
    """Return the bytes of each contiguous tensor. They share one buffer, which has huge pages."""
    starts = _aligned_starts([x.nbytes for x in tensors])
    joined = np.empty(starts[-1], np.uint8)
    found = [joined[start : start + x.nbytes] for x, start in zip(tensors, starts, strict=False)]
    kinds = defaultdict(list)
    for x, target in zip(tensors, found, strict=True):
        kinds[x.device, x.dtype].append((x if x.ndim == 1 else x.reshape(-1), target))
    for (_, dtype), pairs in kinds.items():
        for parts in _pieces([len(target) for _, target in pairs], dtype.itemsize):
            sources = [_part(pairs[i][0], part) for i, part, _ in parts]
            (data,) = download(torch.cat(sources).view(torch.uint8))
            copy_all([(pairs[i][1][part], data[within]) for i, part, within in parts])
    return found


def place(arrays: Sequence[NDArray[Any]], device: Any) -> list[torch.Tensor]:
    """Copy flat arrays of types that torch knows to a device. The results share one buffer."""
    sources = [np.ascontiguousarray(x).view(np.uint8) for x in arrays]
    starts = _aligned_starts([len(x) for x in sources])
    joined, done = torch.empty(starts[-1], dtype=torch.uint8, device=device), 0
    for parts in _pieces([len(x) for x in sources], _ALIGNMENT):
        length = parts[-1][2].stop
        piece = torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=joined.is_cuda)
        data = np.asarray(piece)
        copy_all([(data[within], sources[i][part]) for i, part, within in parts])
        joined[done : done + length].copy_(piece, non_blocking=True)
        done += length + -length % _ALIGNMENT
    views = {x.dtype: joined.view(getattr(torch, x.dtype.name)) for x in _one_of_each(arrays)}
    return [
        views[x.dtype].narrow(0, start // x.itemsize, len(x))
        for x, start in zip(arrays, starts, strict=False)
    ]


def _part(x: torch.Tensor, run: slice) -> torch.Tensor:
    """Return the values in a run of a flat tensor's bytes. Slicing is slow, and seldom needed."""
    is_whole = run.stop - run.start == x.nbytes
    return x if is_whole else x[run.start // x.itemsize : run.stop // x.itemsize]


def _aligned_starts(sizes: Sequence[int]) -> list[int]:
    """Return where runs of so many bytes start, and where the last one ends."""
    return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]


def _one_of_each(arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    return list({x.dtype: x for x in arrays}.values())


def _pieces(sizes: Sequence[int], alignment: int) -> Iterator[list[tuple[int, slice, slice]]]:
    """Lay runs of bytes end to end, and cut that into pieces.

    For each part of a piece, give the run's number, where it is in that, and where in the piece.
    """
    parts, filled = [], 0
    for i, size in enumerate(sizes):
        start = 0
        while start < size:
            length = min(size - start, _PIECE - filled)
            parts.append((i, slice(start, start + length), slice(filled, filled + length)))
            start, filled = start + length, filled + length + -length % alignment
            if filled == _PIECE:
                yield parts
                parts, filled = [], 0
    if parts:
        yield parts
