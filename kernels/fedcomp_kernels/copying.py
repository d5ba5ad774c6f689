"""Copies many runs of bytes. A thread lets go of the GIL once for all of its share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from . import parallel
from .jit import compiled, writable

_SHARE = 2**23


def copy_all(pairs: Sequence[tuple[NDArray[np.uint8], NDArray[np.uint8]]]) -> None:
    """Copy each second array into the first. They are flat and contiguous, and none overlap."""
    runs, end = [], 0
    for target, source in pairs:
        are_whole = target.flags.c_contiguous and source.flags.c_contiguous
        if not are_whole or target.nbytes != source.nbytes:
            raise ValueError("bytes are copied between contiguous arrays of one length")
        runs.append(
            (writable(target).ctypes.data, source.ctypes.data, end, end := end + target.nbytes)
        )
    table = np.array(runs, np.int64).reshape(-1, 4)
    parallel.each(lambda low: _copy(table, low, low + _SHARE), range(0, end, _SHARE), end // 4)


@intrinsic
def _memcpy(_: Any, target: Any, source: Any, length: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.none(types.int64, types.int64, types.int64), emit


@compiled
def _copy(table: Any, low: int, high: int) -> None:
    """Copy the bytes from ``low`` to ``high`` of all the runs, laid end to end."""
    for i in range(len(table)):
        target, source, start, end = table[i, 0], table[i, 1], table[i, 2], table[i, 3]
        first, last = max(start, low), min(end, high)
        if first < last:
            _memcpy(target + first - start, source + first - start, last - first)
