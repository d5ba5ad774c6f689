"""Spreads work over threads. Compiled loops release the GIL."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Starting threads takes as long as working through about this many values.
_WORTHWHILE = 2**20
# Work on fewer values than this is mostly Python's, and threads would only fight over its lock.
_WORTH_A_THREAD = 2**16
_PIECE = 2**21
_MOST_THREADS = 32


class _Local(threading.local):
    """In a pool's thread: how many threads each value of the pool's work is worth."""

    threads_a_value: float | None = None


_local = _Local()


def threads() -> int:
    """Use every core, unless OMP_NUM_THREADS says otherwise, as Ray makes it do."""
    if _local.threads_a_value == 0:
        return 1
    if (wanted := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(wanted):
        return int(wanted)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    before, _local.threads_a_value = _local.threads_a_value, 0
    try:
        yield
    finally:
        _local.threads_a_value = before


def each(
    function: Callable[[_Item], _Result], items: Iterable[_Item], values: int, tensors: int = 0
) -> list[_Result]:
    """Map a function over items that hold this many values in all, keeping their order.

    If each item is several tensors, say how many ``tensors`` there are in all. A call within
    another gets threads by its share of the values, so that none waits long for one large tensor.

    A generator is drawn only a little ahead of the work, so it can bound its memory. The threads
    end with the call, which makes it safe to fork afterwards.
    """
    are_unfit = isinstance(items, Sized) and (
        len(items) == 1 or values < _WORTH_A_THREAD * (tensors or len(items))
    )
    if values < _WORTHWHILE or are_unfit or (count := _threads_for(values)) <= 1:
        return [function(item) for item in items]
    results: list[_Result] = []
    running: deque[Future[_Result]] = deque()
    share = _local, "threads_a_value", _local.threads_a_value or 2 * count / values
    with ThreadPoolExecutor(count, initializer=setattr, initargs=share) as pool:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > 4 * count and not isinstance(items, Sized):
                results.append(running.popleft().result())
    return results + [future.result() for future in running]


def in_pieces(function: Callable[[slice], _Result], size: int) -> list[_Result]:
    """As :func:`each`, over the pieces of one flat tensor."""
    if size <= _PIECE:
        return [function(slice(0, size))]
    return each(function, [slice(i, i + _PIECE) for i in range(0, size, _PIECE)], size)


def _threads_for(values: int) -> int:
    share = _local.threads_a_value
    return threads() if share is None else min(int(share * values), threads())
