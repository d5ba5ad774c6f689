"""Exact tensors as Zstandard frames: a byte plane at a time, or against earlier bytes."""

from typing import Any

import numpy as np
import zstandard

from fedcomp._arrays.tensors import Array, TensorSpec, is_float
from fedcomp_kernels import parallel

from .fields import PayloadError, expect, expect_list, little_endian, read_array
from .integers import SEGMENT

# Up to this many bytes, the slower level costs a few milliseconds.
_SMALL, _SLOW_LEVEL, _FAST_LEVEL = 2**18, 12, 3
_LONGEST_PATCHED = 2**29


def write_planes(x: Array) -> list[bytes]:
    """Return a frame for each byte of a value in each segment. Exponents then lie together."""
    words = little_endian(x)
    planes = words.view(np.uint8).reshape(len(words), words.itemsize)
    level = _SLOW_LEVEL if x.nbytes <= _SMALL else _FAST_LEVEL
    options: dict[str, Any] = {"window_log": _window_log(SEGMENT), "write_content_size": 0}
    if is_float(x.dtype):  # Matches among exponents are chance, and cost more than they save.
        level, options = 1, options | {"hash_log": 6, "min_match": 7}
    parameters = zstandard.ZstdCompressionParameters.from_level(
        level, source_size=min(len(words), SEGMENT), **options
    )

    def write(piece: tuple[slice, int]) -> bytes:
        plane = np.ascontiguousarray(planes[piece])
        return zstandard.ZstdCompressor(compression_params=parameters).compress(plane.data)

    return parallel.each(write, _pieces(*planes.shape), x.nbytes)


def read_planes(frames: object, tensor_spec: TensorSpec) -> Array:
    width = tensor_spec.dtype.itemsize // (2 if tensor_spec.dtype.kind == "c" else 1)
    pieces = _pieces(count := tensor_spec.nbytes // width, width)
    found = expect_list(frames, len(pieces), "the frames")
    planes = np.empty((count, width), np.uint8)

    def read(i: int) -> None:
        planes[pieces[i]] = _read(found[i], len(planes[pieces[i]]), SEGMENT, None)

    parallel.each(read, range(len(pieces)), planes.size)
    return _values(planes.tobytes(), tensor_spec)


def may_patch(before: TensorSpec, after: TensorSpec) -> bool:
    """Whether both are byte arrays, of which the second is no shorter."""
    is_bytes = (
        before.dtype == after.dtype and after.dtype.kind in "iu" and after.dtype.itemsize == 1
    )
    is_flat = len(before.shape) == len(after.shape) == 1
    return is_bytes and is_flat and 0 < before.size <= after.size <= _LONGEST_PATCHED


def write_patch(x: Array, before: Array) -> bytes:
    """Return a frame that may copy from anywhere in ``before``, so only what is new costs."""
    window = _window_log(2 * len(x))
    parameters = zstandard.ZstdCompressionParameters.from_level(
        _SLOW_LEVEL if len(x) <= _SMALL else _FAST_LEVEL,
        window_log=window,
        hash_log=min(window, 26),
        chain_log=min(window, 24),
        write_content_size=0,
    )
    earlier = _dictionary(before)
    earlier.precompute_compress(compression_params=parameters)
    compressor = zstandard.ZstdCompressor(dict_data=earlier, compression_params=parameters)
    return compressor.compress(x.tobytes())


def read_patch(frame: object, tensor_spec: TensorSpec, before: Array) -> Array:
    if not may_patch(TensorSpec.of(before), tensor_spec):
        raise PayloadError("only a byte array that has not shrunk can build on earlier bytes")
    size = tensor_spec.size
    return _values(_read(frame, size, 2 * size, _dictionary(before)).tobytes(), tensor_spec)


def _pieces(count: int, width: int) -> list[tuple[slice, int]]:
    return [(slice(at, at + SEGMENT), i) for at in range(0, count, SEGMENT) for i in range(width)]


def _window_log(size: int) -> int:
    return max((size - 1).bit_length(), 10)


def _dictionary(x: Array) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(x.tobytes(), zstandard.DICT_TYPE_RAWCONTENT)


def _read(
    frame: object, size: int, window: int, earlier: zstandard.ZstdCompressionDict | None
) -> Array:
    """A stream stops at the size that is due, whatever the frame claims."""
    decompressor = zstandard.ZstdDecompressor(earlier, max_window_size=2 ** _window_log(window))
    try:
        data = decompressor.stream_reader(expect(frame, bytes, "a frame")).read(size + 1)
    except zstandard.ZstdError as error:
        raise PayloadError(f"a frame is damaged: {error}") from error
    return read_array(data, np.uint8, size, "a frame's content")


def _values(data: bytes, tensor_spec: TensorSpec) -> Array:
    dtype, shape = tensor_spec
    values = read_array(data, dtype, tensor_spec.size, "the values").reshape(shape)
    return values.view(np.uint8) != 0 if dtype.kind == "b" else values.copy()
