"""A client's state: its envelope, and then the tensors' integers as they lie in memory.

Nothing is copied on the way to or from a file. The envelope has the version's digest in place of
the integers, so the one hash that a client needs anyway also proves that they are whole.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from fedcomp._arrays.tensors import Array
from fedcomp._wire.fields import PayloadError, little_endian

Buffer: TypeAlias = bytes | memoryview

_MARK = b"fcst"
_HEADER = struct.Struct("<4sQ")
_ALIGNMENT = 8


def pieces(envelope: bytes, arrays: Sequence[Array]) -> Iterator[Buffer]:
    yield _HEADER.pack(_MARK, len(envelope)) + envelope
    end = _HEADER.size + len(envelope)
    for x in arrays:
        yield bytes(-end % _ALIGNMENT)
        yield little_endian(x).view(np.uint8).data
        end += -end % _ALIGNMENT + x.nbytes


class Reader:
    """Gives the ``envelope``, and then each array in turn."""

    def __init__(self, data: Buffer) -> None:
        mark, length = _HEADER.unpack_from(data)
        if mark != _MARK:
            raise PayloadError("it is damaged, or another release wrote it")
        self._data, self._end = data, _HEADER.size + length
        self.envelope = memoryview(data)[_HEADER.size : self._end]

    def next_array(self, width: int, count: int) -> Array:
        """Return a view of the next ``count`` integers of ``width`` bytes."""
        start = self._end + -self._end % _ALIGNMENT
        self._end = start + width * count
        return np.frombuffer(self._data, f"<i{width}", count, start).astype(f"i{width}", copy=False)
