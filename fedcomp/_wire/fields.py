"""Checks for the fields of a received message, none of which can be trusted."""

import math
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec
import numpy as np

from fedcomp._arrays.tensors import (
    DTYPE_NAMES,
    MAX_VALUES,
    Array,
    DType,
    TensorSpec,
    dtype_named,
    patterns,
)

_T = TypeVar("_T")
_MAX_RANK = 32

# The norm of a grid that clients share.
Norm: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=2.0**120)]


class PayloadError(ValueError):
    """A payload is damaged, is not fedcomp's, or needs something that is not installed."""

    __module__ = "fedcomp"


class reading:
    """Turn a failure into a PayloadError that says where it happened.

    Running out of memory says nothing against the payload, so that error passes through.
    """

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, MemoryError):
            raise PayloadError(f"{self._what}: {str(error) or type(error).__name__}") from error


def expect(value: object, kind: type[_T], what: str) -> _T:
    if type(value) is not kind:
        raise PayloadError(f"{what} should be {kind.__name__}, not {type(value).__name__}")
    return value


def expect_int(value: object, low: int, high: int, what: str) -> int:
    if type(value) is int and low <= value <= high:
        return value
    raise PayloadError(f"{what} should be from {low} to {high}, not {expect(value, int, what)}")


def expect_list(value: object, length: int, what: str) -> list[Any]:
    items = expect(value, list, what)
    if len(items) != length:
        raise PayloadError(f"{what} should have {length} items, not {len(items)}")
    return items


class Binary(np.ndarray):
    """A flat uint8 array that travels as plain bytes, which saves copying it into some."""


def expect_bytes(value: object, what: str) -> "bytes | Binary":
    return value if isinstance(value, Binary) else expect(value, bytes, what)


def write_array(x: Array) -> bytes:
    return little_endian(x).tobytes()


def little_endian(x: Array) -> Array:
    """Return the values' bits, flat and in row-major order. It is a view wherever that can be."""
    if x.dtype.kind == "c":
        x = np.ascontiguousarray(x).reshape(-1).view(x.real.dtype)
    bits = patterns(x)
    return bits.astype(bits.dtype.newbyteorder("<"), copy=False)


def read_array(value: object, dtype: Any, count: int, what: str) -> Array:
    """Undo :func:`write_array`. The result is flat, and may be read-only."""
    data, dtype = expect_bytes(value, what), np.dtype(dtype)
    if len(data) != count * dtype.itemsize:
        raise PayloadError(f"{what} should take {count * dtype.itemsize} bytes, not {len(data)}")
    width = dtype.itemsize // (2 if dtype.kind == "c" else 1)
    values: Array = np.frombuffer(data, f"<i{width}").astype(f"i{width}", copy=False).view(dtype)
    return values


def read_dtype(code: object) -> DType:
    return dtype_named(DTYPE_NAMES[expect_int(code, 0, len(DTYPE_NAMES) - 1, "the dtype")])


def read_tensor_spec(dtype: object, shape: object) -> TensorSpec:
    sizes = expect(shape, list, "the shape")
    expect_int(len(sizes), 0, _MAX_RANK, "the rank")
    sizes = [expect_int(size, 0, MAX_VALUES, "a dimension") for size in sizes]
    expect_int(math.prod(sizes), 0, MAX_VALUES, "the number of values")
    return TensorSpec(read_dtype(dtype), tuple(sizes))
