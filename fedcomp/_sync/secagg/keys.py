"""Deflates SecAgg+'s public keys and encrypted shares, which Flower sends as base64 text.

With a folded update, those are most of a round's bytes. Nothing here reads or changes them.
"""

import zlib
from collections.abc import Mapping
from typing import Any

from fedcomp._wire.envelope import Kind, seal, unseal
from fedcomp._wire.fields import PayloadError, expect, expect_list, reading
from fedcomp._wire.versions import VERSION

_MOST_BYTES = 2**26


def pack_keys(config: Mapping[str, Any]) -> tuple[dict[str, Any], bytes]:
    """Return a config without its lists of bytes, and those as one payload."""
    lists = {key: value for key, value in config.items() if _is_list_of_bytes(value)}
    rest = {key: value for key, value in config.items() if key not in lists}
    inner = seal(Kind.KEYS, [list(map(list, lists.items()))], VERSION)
    return rest, seal(Kind.KEYS, [zlib.compress(inner)], VERSION)


def unpack_keys(data: object) -> dict[str, list[bytes]]:
    (deflated,) = unseal(expect(data, bytes, "the keys"), Kind.KEYS, 1)
    with reading("the keys"):
        inner = zlib.decompressobj().decompress(expect(deflated, bytes, "their bytes"), _MOST_BYTES)
    (items,) = unseal(inner, Kind.KEYS, 1)
    pairs = [expect_list(item, 2, "a list of keys") for item in expect(items, list, "the lists")]
    if not all(isinstance(key, str) and _is_list_of_bytes(value) for key, value in pairs):
        raise PayloadError("the keys are not named lists of bytes")
    return dict(pairs)


def _is_list_of_bytes(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(x) is bytes for x in value)
