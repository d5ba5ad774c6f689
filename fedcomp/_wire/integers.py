"""The entropy-coded field for a tensor of integers, or for a set of positions in one."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from fedcomp._arrays import backend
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
# Rice codes may take this multiple of another coder's bytes. With fewer non-zeros than the second
# number they are not tried, since any coder is quick enough then.
RICE_TOLERANCE, WORTH_RICE = 1.04, 2**13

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
    return write_segments(write_segment, positions, values, size)


def write_for_many_readers(positions: Array, values: Array, size: int) -> Coded:
    """Use Rice codes, which are far quicker to read, if a trial shows them to be about as small."""

    def write(at: Array, found: Array) -> bytes:
        first = max(len(at) - WORTH_RICE, 0) // 2
        run = slice(first, first + WORTH_RICE)
        trial = at[run] - at[run][:1], found[run]
        quick = rice_coded(*trial)
        is_small = quick and len(quick) <= RICE_TOLERANCE * len(write_segment(*trial))
        return (rice_coded(at, found) if is_small else None) or write_segment(at, found)

    return write_segments(write, positions, values, size)


def rice_coded(positions: Array, values: Array) -> bytes | None:
    from fedcomp_kernels.coders import ricecoder

    if len(positions) < WORTH_RICE or max(-int(values.min()), values.max()) > ricecoder.LARGEST:
        return None
    return ricecoder.encode(positions, values)


def write_segments(
    write: Callable[[Array, Any], bytes], positions: Array, values: Array | None, size: int
) -> Coded:
    if size <= SEGMENT:
        return write(positions, values)

    def write_from(start: int) -> bytes:
        lasts = np.array([start - 1, min(start + SEGMENT, size) - 1], positions.dtype)
        low, high = np.searchsorted(positions, lasts, "right")
        return write(positions[low:high] - start, None if values is None else values[low:high])

    return parallel.each(write_from, _starts(size), len(positions))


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
    add_unless_wrapped(integers, coded)
    return integers


def add_unless_wrapped(integers: Array, coded: object) -> bool:
    """As :func:`add_into`, but return whether every sum fitted the array's type."""
    fitted: list[bool] = []

    def add(start: int, positions: Array, values: Array) -> None:
        fitted.append(backend.cpu().add_at(integers[start:], positions, values))

    read_segments(coded, len(integers), add)
    return all(fitted)


def add_multiples(values: Array, coded: object, step: float) -> None:
    """Add coded integers, times a step, to a flat float32 or float64 array in place."""

    def add(start: int, positions: Array, integers: Array) -> None:
        backend.cpu().add_multiples_at(values[start:], positions, integers, step)

    read_segments(coded, len(values), add)


def _starts(size: int) -> range:
    return range(0, max(size, 1), SEGMENT)
