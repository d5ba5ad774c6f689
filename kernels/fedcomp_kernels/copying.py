"""Copies or compares many runs of bytes. A thread lets go of the GIL once for all of its share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from . import parallel
from .jit import compiled, writable

_SHARE = 2**23

Pairs: TypeAlias = Sequence[tuple[NDArray[np.uint8], NDArray[np.uint8]]]


def copy_all(pairs: Pairs) -> None:
    """Copy each second array into the first. They are flat and contiguous, and none overlap."""
    _in_shares(_copy, [(writable(target), source) for target, source in pairs])


def are_equal(pairs: Pairs) -> bool:
    return all(_in_shares(_compare, pairs))


def _in_shares(loop: Callable[[Any, int, int], Any], pairs: Pairs) -> list[Any]:
    """Give a loop the table of the runs, laid end to end, and the ends of each share of them."""
    runs, end = [], 0
    for a, b in pairs:
        if not (a.flags.c_contiguous and b.flags.c_contiguous) or a.nbytes != b.nbytes:
            raise ValueError("runs of bytes are contiguous arrays of one length")
        runs.append((a.ctypes.data, b.ctypes.data, end, end := end + a.nbytes))
    table, lows = np.array(runs, np.int64).reshape(-1, 4), range(0, end, _SHARE)
    return parallel.each(lambda low: loop(table, low, low + _SHARE), lows, end // 4)


@intrinsic
def _memcpy(_: Any, target: Any, source: Any, length: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)

    return types.none(types.int64, types.int64, types.int64), emit


@intrinsic
def _memcmp(_: Any, a: Any, b: Any, length: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        kind = ir.FunctionType(cgutils.int32_t, [cgutils.voidptr_t] * 2 + [cgutils.intp_t])
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        function = cgutils.get_or_insert_function(builder.module, kind, "memcmp")
        return builder.call(function, [*pointers, args[2]])

    return types.int32(types.int64, types.int64, types.intp), emit


@compiled
def _copy(table: Any, low: int, high: int) -> None:
    for i in range(len(table)):
        target, source, start, end = table[i, 0], table[i, 1], table[i, 2], table[i, 3]
        first, last = max(start, low), min(end, high)
        if first < last:
            _memcpy(target + first - start, source + first - start, last - first)


@compiled
def _compare(table: Any, low: int, high: int) -> bool:
    for i in range(len(table)):
        a, b, start, end = table[i, 0], table[i, 1], table[i, 2], table[i, 3]
        first, last = max(start, low), min(end, high)
        if first < last and _memcmp(a + first - start, b + first - start, last - first):
            return False
    return True
