"""Deflates SecAgg+'s public keys and encrypted shares, which Flower sends as base64 text.

For a small model, those are most of a round's bytes. Nothing here reads or changes them.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import msgspec

from fedcomp._wire.envelope import Kind, seal, unseal
from fedcomp._wire.fields import expect, reading

_MOST_BYTES = 2**26


class _Keys(msgspec.Struct, array_like=True):
    lists: list[tuple[str, list[bytes]]]


class _Deflated(msgspec.Struct, array_like=True):
    keys: bytes


def pack_keys(config: Mapping[str, Any]) -> tuple[dict[str, Any], bytes]:
    """Return a config without its lists of bytes, and those as one payload."""
    lists = {key: value for key, value in config.items() if _is_list_of_bytes(value)}
    rest = {key: value for key, value in config.items() if key not in lists}
    inner = seal(Kind.KEYS, _Keys(list(lists.items())))
    return rest, seal(Kind.KEYS, _Deflated(zlib.compress(inner)))


def unpack_keys(data: object) -> dict[str, list[bytes]]:
    deflated = unseal(expect(data, bytes, "the keys"), Kind.KEYS, _Deflated).keys
    with reading("the keys"):
        inner = zlib.decompressobj().decompress(deflated, _MOST_BYTES)
    return dict(unseal(inner, Kind.KEYS, _Keys).lists)


def _is_list_of_bytes(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(x) is bytes for x in value)
