"""The versioned, checksummed msgpack envelope. No other module knows msgpack."""

import enum
import io
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import msgpack
import msgspec
import numpy as np
import xxhash

from fedcomp._arrays.tensors import TensorSpec, as_tensor

from .fields import (
    Binary,
    PayloadError,
    expect_list,
    little_endian,
    read_array,
    read_tensor_spec,
    reading,
    write_array,
)

_Body = TypeVar("_Body", bound=msgspec.Struct)

# The version of what ``encode`` writes, which users store, and that of everything else.
PAYLOAD_VERSION, PROTOCOL_VERSION = 1, 3

# Default limits on what is decoded.
MAX_BYTES, MAX_TENSORS, MAX_DEPTH = 2**36, 10**6, 32

START = b"\x95\xa2fc"  # An array of five items, and the first of them: "fc".
_CHECKSUM_START = b"\xc4\x08"
_BIN32, _EXT32 = b"\xc6", b"\xc9"
_LARGE = 2**16  # From this many bytes, msgpack gives a length in four.
_BYTES, _LISTS, _NESTING = (bytes, Binary), (list, tuple), {list, dict}
_INTEGER_LENGTHS = [len(msgpack.packb(2**bits - 1)) for bits in range(65)]
_TRAILER = len(_CHECKSUM_START) + 8
_ARRAY_EXTENSION = 1
# A list of one byte takes 64 in memory, so their number is limited: this many, and some more for
# each tensor's header.
_MOST_LISTS, _LISTS_PER_TENSOR = 2**19, 16


class TooLargeError(ValueError):
    """One part of a payload is past msgpack's limit."""


class VersionError(PayloadError):
    """Another release of fedcomp wrote it."""


class Kind(enum.IntEnum):
    """What a body holds."""

    TENSORS = 0
    DOWNLOAD = 1
    UPLOAD = 2
    MISS = 3
    STATE = 4
    QUESTION = 5
    PROPOSAL = 6
    PLAN = 7
    MASKED = 8
    KEYS = 9


def seal(kind: Kind, body: list[Any] | msgspec.Struct) -> bytes:
    """A struct is written as the list of its fields."""
    packer = msgpack.Packer(default=_extend)
    out, checksum = io.BytesIO(), xxhash.xxh3_64()

    def put(piece: bytes | memoryview) -> None:
        out.write(piece)
        checksum.update(piece)

    def write(value: object, depth: float) -> None:
        """As ``packer.pack``, but down to a depth, large bytes are copied only once."""
        if isinstance(value, msgspec.Struct) and depth > 0:
            write(msgspec.structs.astuple(value), depth + 1)
        elif isinstance(value, _LISTS) and (depth > 0 or _ends_in_large_bytes(value)):
            put(packer.pack_array_header(len(value)))
            for item in value:
                write(item, depth - 1)
        elif isinstance(value, _BYTES) and len(value) >= _LARGE:
            put(_BIN32 + _length(len(value)))
            put(value if isinstance(value, bytes) else value.data)
        elif type(value) is np.ndarray and value.nbytes >= _LARGE:
            x = as_tensor("a compressor's part", value)
            head = b"\x93" + b"".join(map(packer.pack, TensorSpec.of(x).write()))
            head += _BIN32 + _length(x.nbytes)
            put(_EXT32 + _length(len(head) + x.nbytes) + bytes([_ARRAY_EXTENSION]) + head)
            put(little_endian(x).view(np.uint8).data)
        else:
            put(packer.pack(value))

    put(START)
    for item in _version_of(kind), int(kind), body:
        # A message's tensors are packed whole, which is far quicker where there are many.
        write(item, math.inf if kind is Kind.TENSORS else 1)
    out.write(_CHECKSUM_START + checksum.digest())
    data = out.getvalue()
    out.close()  # `write` refers to itself, so the bytes would otherwise await the collector.
    return data


def _ends_in_large_bytes(field: Sequence[object]) -> bool:
    """A field whose values are in one piece has that among its last two items."""
    return any(isinstance(x, _BYTES) and len(x) >= _LARGE for x in field[-2:])


def _length(count: int) -> bytes:
    if count >= 2**32:
        raise TooLargeError(
            f"a tensor takes {count:,} bytes even when it is coded, and a payload holds under "
            "4 GiB for one tensor: split it"
        )
    return count.to_bytes(4)


def unseal(data: bytes | memoryview, kind: Kind, struct: type[_Body]) -> _Body:
    """Verify a message, and return its body as a struct whose fields have been checked."""
    body = open_envelope(data, kind)
    with reading(f"the {kind.name.lower()} is malformed"):
        return msgspec.convert(body, struct, builtin_types=[bytes])


def open_envelope(
    data: bytes | bytearray | memoryview,
    kind: Kind,
    depth: int = MAX_DEPTH,
    max_tensors: int = MAX_TENSORS,
) -> object:
    """Verify a payload of this kind, and return its body."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"a payload is bytes, not {type(data).__name__}")
    view = memoryview(data).cast("B")
    if view[: len(START)] != START or len(view) < len(START) + 3 + _TRAILER:
        raise PayloadError("this is not a fedcomp payload, or its start is missing")
    if view[-_TRAILER:] != _CHECKSUM_START + xxhash.xxh3_64_digest(view[:-_TRAILER]):
        raise PayloadError("the payload is damaged or cut short: its checksum does not match")
    version, found = view[len(START) : len(START) + 2]
    if (found == Kind.TENSORS) == (kind is Kind.TENSORS) and version != _version_of(kind):
        subject, remedy = "message has protocol", "use one release on both sides"
        if kind is Kind.TENSORS:
            subject, remedy = "payload has format", "upgrade fedcomp"
        ours = f"this fedcomp reads version {_version_of(kind)}"
        raise VersionError(f"the {subject} version {version}, and {ours}: {remedy}")
    if found != kind:
        raise PayloadError(f"the payload is not of the kind '{kind.name.lower()}'")
    with reading("the payload cannot be read"):
        count = _ListCounter(max_tensors) if len(view) > _MOST_LISTS else None
        _, _, _, body, _ = msgpack.unpackb(
            view, ext_hook=_restore, list_hook=count, object_hook=count
        )
    _check_depth(body, depth)
    return body


def is_of_kind(data: bytes, kind: Kind) -> bool:
    """Whether a message says that it is. Nothing is verified."""
    return data[len(START) + 1 : len(START) + 2] == bytes([kind])


def _version_of(kind: Kind) -> int:
    return PAYLOAD_VERSION if kind is Kind.TENSORS else PROTOCOL_VERSION


class _ListCounter:
    """Sees each list or map as msgpack finishes it, and stops a payload that has too many."""

    def __init__(self, max_tensors: int) -> None:
        self._max_tensors, self._tensors, self._lists = max_tensors, 0, 0

    def __call__(self, found: Any) -> Any:
        self._lists += 1
        if len(found) == 4 and type(found) is list and type(found[0]) is str:  # Like a header.
            self._tensors = min(self._tensors + 1, self._max_tensors)
        if self._lists > _MOST_LISTS + _LISTS_PER_TENSOR * self._tensors:
            raise PayloadError(
                f"it has more lists than {self._tensors:,} tensors need (max_tensors is "
                f"{self._max_tensors:,})"
            )
        return found


def _check_depth(body: object, limit: int) -> None:
    level: list[Any] = [body] if isinstance(body, list | dict) else []
    for _ in range(limit):
        inner = (x.values() if type(x) is dict else x for x in level)
        if not (level := [x for items in inner for x in items if type(x) in _NESTING]):
            return
    raise PayloadError(f"the payload's lists are nested more than {limit} deep")


def packed_length(value: object) -> int:
    """Return the bytes that a value takes in a body, without copying the large ones."""
    if value is None:
        return 1
    if type(value) is int and value >= 0:
        return _INTEGER_LENGTHS[value.bit_length()]
    if isinstance(value, _BYTES):
        return len(value) + (2 if len(value) < 2**8 else 3 if len(value) < 2**16 else 5)
    if isinstance(value, _LISTS):
        header = 1 if len(value) < 2**4 else 3 if len(value) < 2**16 else 5
        return header + sum(map(packed_length, value))
    return len(msgpack.packb(value, default=_extend))


def fingerprint(*values: object) -> bytes:
    """Hash a few small values to 8 bytes."""
    return xxhash.xxh3_64_digest(msgpack.packb(values))


def _extend(value: object) -> object:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.astuple(value)
    if isinstance(value, Binary):
        return value.tobytes()
    if isinstance(value, np.ndarray):
        x = as_tensor("a compressor's part", value)
        return msgpack.ExtType(
            _ARRAY_EXTENSION, msgpack.packb([*TensorSpec.of(x).write(), write_array(x)])
        )
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(
        f"a compressor returned a {type(value).__name__}; "
        "parts may be numbers, strings, bytes, arrays and lists of them"
    )


def _restore(code: int, data: bytes) -> object:
    if code != _ARRAY_EXTENSION:
        raise PayloadError(f"unknown extension type {code}")
    dtype, shape, values = expect_list(msgpack.unpackb(data), 3, "an array")
    tensor_spec = read_tensor_spec(dtype, shape)
    return (
        read_array(values, tensor_spec.dtype, tensor_spec.size, "an array")
        .reshape(tensor_spec.shape)
        .copy()
    )
