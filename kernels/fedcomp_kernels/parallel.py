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
_MOST_THREADS = 32
_local = threading.local()


def threads() -> int:
    """Use every core, unless OMP_NUM_THREADS says otherwise, as Ray makes it do."""
    if getattr(_local, "alone", False):
        return 1
    if (wanted := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(wanted):
        return int(wanted)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    before, _local.alone = getattr(_local, "alone", False), True
    try:
        yield
    finally:
        _local.alone = before


def each(
    function: Callable[[_Item], _Result], items: Iterable[_Item], values: int, tensors: int = 0
) -> list[_Result]:
    """Map a function over items that hold this many values in all, keeping their order.

    If each item is several tensors, say how many ``tensors`` there are in all.

    Items are drawn only a little ahead of the work, so a generator can bound its memory. The
    threads end with the call, which makes it safe to fork afterwards.
    """
    are_unfit = isinstance(items, Sized) and (
        len(items) == 1 or values < _WORTH_A_THREAD * (tensors or len(items))
    )
    if values < _WORTHWHILE or are_unfit or (count := threads()) == 1:
        return [function(item) for item in items]
    results: list[_Result] = []
    running: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(count, initializer=setattr, initargs=(_local, "alone", True)) as pool:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > 4 * count:
                results.append(running.popleft().result())
        return results + [future.result() for future in running]
