"""A folder that changes whole or not at all, at a cost in proportion to what changed.

It has pieces, each named after a hash of its bytes, and one index. New pieces are written first.
Replacing the index then makes them count, and the pieces that it no longer names are removed.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import xxhash

from fedcomp._output import replacing

_Item = TypeVar("_Item")

_INDEX = "fedcomp.index"
# A piece, or a file that a killed process was writing.
_OURS = re.compile(r"[0-9a-f]{32}\.piece|\.fedcomp-[0-9a-f]{16}\.(piece|index)")
_ITEMS_IN_A_PIECE = 128


class StateFolder:
    """Whatever is read has been checked against its hash. Any fault raises an error."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._sound: set[str] = set()  # The pieces that this process has read or written.
        self._needed: set[str] = set()  # Those that the next index names.

    @property
    def is_empty(self) -> bool:
        return not (self.path / _INDEX).exists()

    def put(self, data: bytes) -> str:
        """Return a piece's name, having written it unless it is there."""
        if (name := xxhash.xxh3_128_hexdigest(data)) not in self._sound:
            self._write(f"{name}.piece", data)
            self._sound.add(name)
        self._needed.add(name)
        return name

    def put_list(self, items: Sequence[Any]) -> list[str]:
        """As :meth:`put`, for a list that mostly grows at its end."""
        starts = range(0, len(items), _ITEMS_IN_A_PIECE)
        return [self.put(msgspec.msgpack.encode(items[i : i + _ITEMS_IN_A_PIECE])) for i in starts]

    def keep(self, names: Sequence[str]) -> None:
        """Have the next index keep pieces that were put earlier."""
        self._needed.update(names)

    def commit(self, index: bytes) -> None:
        """Make all that was put or kept since the last call the folder's content."""
        self._write(_INDEX, self.put(index).encode())
        self._sound, self._needed = self._needed, set()
        for path in self.path.iterdir():
            if _OURS.fullmatch(path.name) and path.stem not in self._sound:
                with contextlib.suppress(OSError):
                    path.unlink()

    def index(self) -> bytes:
        return self.get((self.path / _INDEX).read_text("ascii"))

    def get(self, name: str) -> bytes:
        is_a_name = _OURS.fullmatch(f"{name}.piece")
        data = (self.path / f"{name}.piece").read_bytes() if is_a_name else b""
        if xxhash.xxh3_128_hexdigest(data) != name:
            raise ValueError("a file in it is damaged")
        self._sound.add(name)
        return data

    def get_list(self, names: Sequence[str], kind: type[_Item]) -> Iterator[_Item]:
        for name in names:
            yield from msgspec.msgpack.decode(self.get(name), type=list[kind])  # type: ignore[valid-type]

    def _write(self, name: str, data: bytes) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(self.path / name) as partial:
            partial.touch(0o600)
            partial.write_bytes(data)
