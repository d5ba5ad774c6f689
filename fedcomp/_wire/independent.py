"""Codes integers that no context would predict, in Rice codes where those near their entropy."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedcomp._arrays import backend, tensors
from fedcomp._arrays.tensors import Array, Tensor

from . import integers
from .integers import Coded

# A GPU codes about this many non-zeros at once.
_WAVE = 2**23


@dataclass
class _Segment:
    """A segment from a GPU. Once it has left, it has either its stream or NumPy arrays."""

    positions: Tensor
    values: Tensor
    data: bytes | None = None

    def write(self) -> bytes:
        return self.data or integers.write_segment(self.positions, self.values)


class IndependentWriter:
    """Gives each tensor a call that returns its field, which any thread may make.

    For a tensor on a GPU, the call must wait for :meth:`flush`, on the thread that added it.
    """

    def __init__(self) -> None:
        self._waves: dict[object, list[_Segment]] = defaultdict(list)
        self._non_zeros = 0

    @property
    def is_full(self) -> bool:
        return self._non_zeros >= _WAVE

    def add(self, positions: Tensor, values: Tensor, size: int) -> Callable[[], Coded]:
        if tensors.on_host(values):
            return partial(integers.write_segments, _write_on_host, positions, values, size)
        starts, cuts = range(0, size, integers.SEGMENT), [0]
        if len(starts) > 1:
            placed = tensors.beside(np.array(starts, np.int32), positions)
            cuts = tensors.namespace(positions).searchsorted(positions, placed).tolist()
        segments = []
        for start, low, high in zip(starts, cuts, [*cuts[1:], len(values)], strict=True):
            self._non_zeros += high - low
            segments.append(_Segment(positions[low:high] - start, values[low:high]))
            self._waves[values.device, self._non_zeros // _WAVE].append(segments[-1])
        return lambda: integers.join_segments([segment.write() for segment in segments])

    def flush(self) -> None:
        """Do all that is left to do on a GPU, and free its memory."""
        while self._waves:
            _leave_the_device(self._waves.popitem()[1])
        self._non_zeros = 0


def _leave_the_device(segments: list[_Segment]) -> None:
    if tried := [x for x in segments if len(x.values) >= integers.WORTH_RICE]:
        coded = backend.gpu().rice_encode([(x.positions, x.values) for x in tried])
        ends = tensors.namespace(tried[0].values).stack([x.positions[-1] for x in tried])
        for x, (data, large), end in zip(tried, coded, ends.tolist(), strict=True):
            x.data = data if _is_small(data, len(x.values), end, large) else None
    for x in segments:
        left = (None if x.data else tensors.to_host(part) for part in (x.positions, x.values))
        x.positions, x.values = left


def _write_on_host(positions: Array, values: Array) -> bytes:
    if data := integers.rice_coded(positions, values):
        magnitudes = abs(values)
        if _is_small(data, len(values), int(positions[-1]), magnitudes[magnitudes > 1]):
            return data
    return integers.write_segment(positions, values)


def _is_small(data: bytes, non_zeros: int, last_position: int, large: Array) -> bool:
    """Compare a Rice stream with the entropy. ``large`` has the magnitudes that are not 1."""
    from fedcomp_kernels.coders import ricecoder

    counts = np.bincount(large, minlength=2)
    if len(counts) > ricecoder.LARGEST + 1:
        return False
    counts[:2] = last_position + 1 - non_zeros, non_zeros - len(large)
    counts = counts[counts > 0]
    entropy = non_zeros + counts @ np.log2(counts.sum() / counts)  # With a bit for each sign.
    return bool(8 * len(data) <= integers.RICE_TOLERANCE * entropy)
