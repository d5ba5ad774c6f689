"""The entropy-coded field for a tensor of integers, or for a set of positions in one."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from fedcomp._arrays.tensors import Array, Shape
from fedcomp_kernels import parallel

from .coders import coder_of
from .fields import expect, expect_list

# Segments are coded apart, so that a large tensor can be worked on in pieces, and in threads.
SEGMENT = 2**22
# From this many non-zeros, sending a table of frequencies costs about 1%, and is much faster.
_MANY = 2**16
# Contexts by row and column take time for every zero too. They save 3 to 8% of a real update
# where a quarter of it is not zero, and 1 to 3% at the rates of the presets.
_DENSE, _FEW = 1 / 8, 2**10
_MOST_FOR_CONTEXTS = 2**16

Coded: TypeAlias = bytes | list[bytes]


def write_segment(positions: Array, values: Array | None) -> bytes:
    """Code ascending positions within one segment, and their non-zero values if there are any."""
    from fedcomp_kernels.coders import rangecoder, tablecoder

    encode = tablecoder.encode if len(positions) >= _MANY else rangecoder.encode
    return encode(positions, values)


def contexts_pay(shape: Shape, non_zeros: int) -> bool:
    """Whether :func:`write_matrix` is worth its time where speed counts too."""
    return len(shape) > 1 and max(math.prod(shape) / 4, _FEW) <= non_zeros <= _MOST_FOR_CONTEXTS


def write_matrix(integers: Array) -> Coded:
    """Code a small or valuable tensor, with contexts by row and column wherever they pay."""
    from fedcomp_kernels.coders import matrixcoder

    flat, columns = integers.reshape(-1), math.prod(integers.shape[1:])

    def write(start: int) -> bytes:
        segment = flat[start : start + SEGMENT]
        is_dense = np.count_nonzero(segment) >= max(_DENSE * len(segment), _FEW)
        if is_dense and 1 < columns < len(segment):
            return matrixcoder.encode(segment, columns)
        return _write_dense_segment(segment)

    return join_segments(parallel.each(write, _starts(len(flat)), len(flat)))


def join_segments(segments: list[bytes]) -> Coded:
    return segments if len(segments) > 1 else segments[0]


def write_sparse(positions: Array, values: Array | None, size: int) -> Coded:
    def write(start: int) -> bytes:
        low, high = np.searchsorted(positions, [start, start + SEGMENT])
        return write_segment(
            positions[low:high] - start, None if values is None else values[low:high]
        )

    return join_segments(parallel.each(write, _starts(size), len(positions)))


def write_dense(integers: Array) -> Coded:
    segments = [integers[start : start + SEGMENT] for start in _starts(len(integers))]
    return join_segments(parallel.each(_write_dense_segment, segments, len(integers)))


def _write_dense_segment(segment: Array) -> bytes:
    positions = np.flatnonzero(segment != 0)
    return write_segment(positions, segment[positions])


def read_segments(
    coded: object, size: int, use: Callable[[int, Array, Array], None], *, with_values: bool = True
) -> None:
    """Call ``use`` with each segment's start, positions and values, perhaps in several threads."""
    starts = _starts(size)
    segments = [coded] if size <= SEGMENT else expect_list(coded, len(starts), "the segments")

    def read(start: int) -> None:
        data = expect(segments[start // SEGMENT], bytes, "a coded segment")
        length = min(SEGMENT, size - start)
        use(start, *coder_of(data).decode(data, length, with_values=with_values))

    parallel.each(read, starts, size if size > SEGMENT else 0)


def read_positions(coded: object, size: int) -> Array:
    found: dict[int, Array] = {}
    read_segments(
        coded, size, lambda start, at, _: found.update({start: at + start}), with_values=False
    )
    return np.concatenate([found[start] for start in _starts(size)])


def add_into(integers: Array, coded: object) -> Array:
    """Add coded integers to a flat array in place, wrapping at its width, and return it."""

    def add(start: int, positions: Array, values: Array) -> None:
        integers[start:][positions] += values.astype(integers.dtype)

    read_segments(coded, len(integers), add)
    return integers


def _starts(size: int) -> range:
    return range(0, max(size, 1), SEGMENT)
