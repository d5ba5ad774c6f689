"""Codes many tensors' integers at once, wherever they are, if no context would predict them."""

from collections.abc import Sequence

import numpy as np

from fedcomp._arrays import batches
from fedcomp._arrays.backend import Backend
from fedcomp._arrays.tensors import Tensor
from fedcomp_kernels import parallel
from fedcomp_kernels.operands import Sparse

from . import integers
from .integers import Coded


def write(
    kernels: Backend, tensors: Sequence[Sequence[Sparse]], suit_rice: Sequence[bool]
) -> list[Coded]:
    """Return a field for each tensor's segments. Only Rice codes are written on a GPU."""
    pairs = zip(tensors, suit_rice, strict=True)
    segments = [
        (x, suits and x[0].shape[0] >= integers.WORTH_RICE) for own, suits in pairs for x in own
    ]
    quick = iter(kernels.rice_encode([x for x, is_quick in segments if is_quick]))
    slow = iter(_write_on_host([x for x, is_quick in segments if not is_quick]))
    coded = (next(quick if is_quick else slow) for _, is_quick in segments)
    return [integers.join_segments([next(coded) for _ in own]) for own in tensors]


def round_and_write(
    kernels: Backend, operands: Sequence[Tensor], steps: Sequence[float], seeds: Sequence[int]
) -> list[Coded]:
    """Round each flat operand stochastically to multiples of its step, and return its field."""
    factors = [float(np.float32(1 / step)) for step in steps]
    work = kernels.round_segments(operands, factors, seeds, integers.SEGMENT)
    size, found = sum(map(len, operands)), [list[bytes]() for _ in operands]
    for i, data in parallel.each(lambda x: (x[0], integers.write_segment(*x[1]())), work, size):
        found[i].append(data)
    return list(map(integers.join_segments, found))


def _write_on_host(segments: Sequence[Sparse]) -> list[bytes]:
    if not segments:
        return []
    parts = list(batches.fetch(dict(enumerate(x for pair in segments for x in pair))).values())  # type: ignore[arg-type]
    pairs = list(zip(parts[::2], parts[1::2], strict=True))
    return parallel.each(lambda x: integers.write_segment(*x), pairs, 4 * sum(map(len, parts)))
