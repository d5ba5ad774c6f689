"""Tensors that a client has before its first download, which both sides name by a hash."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import xxhash

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, TensorSpec
from fedcomp._wire.envelope import fingerprint
from fedcomp._wire.fields import PayloadError

# Asking a client what it has takes an exchange, which pays from about a megabyte.
WORTH_ASKING = 2**20


def name_of(x: Array) -> bytes:
    """Hash a float tensor. A half has the name of the float32 tensor that it equals."""
    bits = tensors.patterns(tensors.widen(x))
    little = bits.astype(bits.dtype.newbyteorder("<"), copy=False)
    return fingerprint(TensorSpec.of(x).widened().write(), xxhash.xxh3_64_digest(little.data))


class Checkpoint:
    """A client's own copy of a model, which is loaded only if the server needs it."""

    def __init__(self, load: Callable[[], Mapping[str, Any]] = dict) -> None:
        self._load = load

    @functools.cached_property
    def tensors(self) -> dict[bytes, Array]:
        usable = (item for item in self._load().items() if not _has_unknown_dtype(item[1]))
        found = (tensors.to_host(tensors.as_tensor(*item)) for item in usable)
        return {name_of(x): x for x in found if tensors.is_float(x.dtype)}

    def recall(self, name: bytes) -> Array:
        if name not in self.tensors:
            raise PayloadError("it builds on a checkpoint that is not here")
        return self.tensors[name]


def _has_unknown_dtype(x: Any) -> bool:
    return hasattr(x, "dtype") and tensors.dtype_name(x.dtype) not in tensors.DTYPE_NAMES
