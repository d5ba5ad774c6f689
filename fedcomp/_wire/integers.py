"""The entropy-coded field for a tensor of integers, or for a set of positions in one."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np

from fedcomp._arrays import backend
from fedcomp._arrays.tensors import Array, Shape
from fedcomp_kernels import parallel

from .coders import coder_of, loaded
from .fields import expect, expect_list

# Segments are coded apart, so that a large tensor can be worked on in pieces, and in threads.
SEGMENT = 2**22
# From this many non-zeros, sending a table of frequencies costs about 1%, and is much faster.
_MANY = 2**16
# Contexts by row and column take time for every zero too. They save 3 to 8% of a real update
# where a quarter of it is not zero, and 1 to 3% at the rates of the presets.
_DENSE, _FEW = 1 / 8, 2**10
_MOST_FOR_CONTEXTS = 2**16
# Rice codes may take this multiple of another coder's bytes, in a trial on so many non-zeros.
_RICE_TOLERANCE, _TRIAL = 1.03, 2**13
# With fewer non-zeros than this, their header counts, and any coder is quick enough.
WORTH_RICE = 2**9

Coded: TypeAlias = bytes | list[bytes]
_Result = TypeVar("_Result")


def write_segment(positions: Array, values: Array | None) -> bytes:
    """Code ascending positions within one segment, and their non-zero values if there are any."""
    coder = loaded().tablecoder if len(positions) >= _MANY else loaded().rangecoder
    return coder.encode(positions, values) if len(positions) else b""


def contexts_pay(shape: Shape, non_zeros: int) -> bool:
    """Whether :func:`write_matrix` is worth its time where speed counts too."""
    return len(shape) > 1 and max(math.prod(shape) / 4, _FEW) <= non_zeros <= _MOST_FOR_CONTEXTS


def write_matrix(integers: Array) -> Coded:
    """Code a small or valuable tensor, with contexts by row and column wherever they pay."""
    flat, columns = integers.reshape(-1), math.prod(integers.shape[1:])

    def write(start: int) -> bytes:
        segment = flat[start : start + SEGMENT]
        is_dense = np.count_nonzero(segment) >= max(_DENSE * len(segment), _FEW)
        if is_dense and 1 < columns < len(segment):
            return bytes(loaded().matrixcoder.encode(segment, columns))
        return _write_dense_segment(segment)

    return join_segments(parallel.each(write, _starts(len(flat)), len(flat)))


def join_segments(segments: list[bytes]) -> Coded:
    return segments if len(segments) > 1 else segments[0]


def write_sparse(positions: Array, values: Array | None, size: int) -> Coded:
    return write_segments(write_segment, positions, values, size)


def write_for_many_readers(
    positions: Array, values: Array, size: int, *, is_tried: bool = False
) -> Coded:
    """Use Rice codes, which are far quicker to read, if a trial shows them to be about as small.

    If such a tensor ``is_tried`` already, and they were, there is no trial.
    """
    ricecoder = loaded().ricecoder

    def write(at: Array, found: Array) -> Any:
        if len(at) < WORTH_RICE or not ricecoder.can_encode(found):
            return write_segment(at, found)
        if is_tried:
            return ricecoder.encode(at, found)
        is_whole, first = len(at) <= _TRIAL, (len(at) - _TRIAL) // 2
        run = slice(first, first + _TRIAL)
        trial = (at, found) if is_whole else (at[run] - at[first], found[run])
        quick, slow = ricecoder.encode(*trial), write_segment(*trial)
        is_small = len(quick) <= _RICE_TOLERANCE * len(slow)
        if is_whole:
            return quick if is_small else slow
        return (ricecoder.encode if is_small else write_segment)(at, found)

    return write_segments(write, positions, values, size)


def is_rice(coded: Coded) -> bool:
    """Whether all of a field's segments are in Rice codes."""
    if isinstance(coded, list):
        return all(map(is_rice, coded))
    return coded[:1] in loaded().ricecoder.MARKS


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
    if len(integers) <= SEGMENT:
        return _write_dense_segment(integers)
    segments = [integers[start : start + SEGMENT] for start in _starts(len(integers))]
    return join_segments(parallel.each(_write_dense_segment, segments, len(integers)))


def _write_dense_segment(segment: Array) -> bytes:
    (positions,) = (segment != 0).nonzero()
    return write_segment(positions, segment[positions])


def read_segments(
    coded: object,
    size: int,
    use: Callable[[int, Array, Array], _Result],
    *,
    with_values: bool = True,
) -> list[_Result]:
    """Call ``use`` with each segment's start, positions and values, perhaps in several threads."""
    if size <= SEGMENT:
        return [use(0, *_read_segment(coded, size, with_values))]
    segments = expect_list(coded, len(starts := _starts(size)), "the segments")

    def read(start: int) -> _Result:
        length = min(SEGMENT, size - start)
        return use(start, *_read_segment(segments[start // SEGMENT], length, with_values))

    return parallel.each(read, starts, size)


def _read_segment(coded: object, size: int, with_values: bool) -> tuple[Array, Array]:
    data = expect(coded, bytes, "a coded segment")
    return coder_of(data).decode(data, size, with_values=with_values)


def read_sparse(coded: object, size: int, *, with_values: bool = True) -> tuple[Array, Array]:
    """Undo :func:`write_sparse`."""
    if size <= SEGMENT:
        return _read_segment(coded, size, with_values)
    found = read_segments(
        coded, size, lambda start, at, x: (at + start, x), with_values=with_values
    )
    return np.concatenate([at for at, _ in found]), np.concatenate([x for _, x in found])


def read_positions(coded: object, size: int) -> Array:
    return read_sparse(coded, size, with_values=False)[0]


def read_narrow(coded: object, size: int) -> Array | None:
    """Return all the coded integers as int8, or None if that cannot hold them."""
    if size <= SEGMENT and type(coded) is bytes and is_rice(coded):
        return loaded().ricecoder.decode_narrow(coded, size)  # type: ignore[no-any-return]
    return integers if add_unless_wrapped(integers := np.zeros(size, np.int8), coded) else None


def add_into(integers: Array, coded: object) -> Array:
    """Add coded integers to a flat array in place, wrapping at its width, and return it."""
    add_unless_wrapped(integers, coded)
    return integers


def add_unless_wrapped(integers: Array, coded: object) -> bool:
    """As :func:`add_into`, but return whether every sum fitted the array's type."""

    def add(start: int, positions: Array, values: Array) -> bool:
        return backend.cpu().add_at(integers[start:], positions, values)

    return all(read_segments(coded, len(integers), add))


def add_multiples(values: Array, coded: object, step: float) -> None:
    """Add coded integers, times a step, to a flat float32 or float64 array in place."""

    def add(start: int, positions: Array, integers: Array) -> None:
        backend.cpu().add_multiples_at(values[start:], positions, integers, step)

    read_segments(coded, len(values), add)


def _starts(size: int) -> range:
    return range(0, max(size, 1), SEGMENT)
