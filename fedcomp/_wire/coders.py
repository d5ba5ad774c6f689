"""The table of entropy coders. A coded segment's first byte says which one wrote it."""

import functools
from typing import Any, NamedTuple, Protocol, cast

from .fields import PayloadError

# The range coder has no mark of its own: its streams start below this byte, or are empty.
_FIRST_MARK = b"\xc0"


class Coder(Protocol):
    def decode(self, data: bytes, size: int, /, *, with_values: bool) -> tuple[Any, Any]:
        """Return the positions of a segment's non-zeros, and their values."""


class Coders(NamedTuple):
    rangecoder: Any
    tablecoder: Any
    matrixcoder: Any
    ricecoder: Any


@functools.cache
def loaded() -> Coders:
    """Return the coders' modules. They are imported on first use, because Numba is slow to load."""
    from fedcomp_kernels.coders import matrixcoder, rangecoder, ricecoder, tablecoder

    return Coders(rangecoder, tablecoder, matrixcoder, ricecoder)


def coder_of(segment: bytes) -> Coder:
    return _coder_marked(segment[:1])


@functools.cache
def _coder_marked(mark: bytes) -> Coder:
    rangecoder, tablecoder, matrixcoder, ricecoder = loaded()
    marked: dict[bytes, Coder] = {
        tablecoder.MARK: tablecoder,
        matrixcoder.MARK: matrixcoder,
        ricecoder.MARK: ricecoder,
        ricecoder.SHORT_MARK: ricecoder,
    }
    if mark < _FIRST_MARK:
        return cast(Coder, rangecoder)
    if mark not in marked:
        raise PayloadError(f"the coder with the mark {mark.hex()} is unknown: upgrade fedcomp here")
    return marked[mark]
