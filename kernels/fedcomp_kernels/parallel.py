"""Spreads work over threads. Compiled loops release the GIL."""

import contextlib
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Starting a thread takes as long as working through about this many values. They start in turn, so
# the best number grows as the root of the work.
_A_THREADS_START = 2**18
# Work on fewer values than this is mostly Python's, and threads would only fight over its lock.
_WORTH_A_THREAD = 2**16
_PIECE = 2**21
_MOST_THREADS = 32


class _Local(threading.local):
    """In a pool: how many threads each value of its work is worth, and its caller's cores."""

    threads_a_value: float | None = None
    cores: list[int] | None = None


_local = _Local()


def threads() -> int:
    """Use every core, unless OMP_NUM_THREADS says otherwise, as Ray makes it do."""
    if _local.threads_a_value == 0:
        return 1
    if (wanted := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(wanted):
        return int(wanted)
    return min(len(_cores()), _MOST_THREADS)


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
    count = math.isqrt(values // _A_THREADS_START)
    if isinstance(items, Sized):
        count = min(count, len(items)) * (values >= _WORTH_A_THREAD * (tensors or len(items)))
    if count <= 1 or (count := min(count, _threads_for(values))) <= 1:
        return [function(item) for item in items]
    results: list[_Result] = []
    running: deque[Future[_Result]] = deque()
    with _pool(count, _local.threads_a_value or 2 * threads() / values) as pool:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > 4 * count and not isinstance(items, Sized):
                results.append(running.popleft().result())
    return results + [future.result() for future in running]


def in_pieces(function: Callable[[slice], _Result], size: int, width: int = 1) -> list[_Result]:
    """As :func:`each`, over the pieces of one flat tensor. They are whole rows of this width."""
    if size <= (length := -(-_PIECE // width) * width):
        return [function(slice(0, size))]
    return each(function, [slice(i, i + length) for i in range(0, size, length)], size)


def _threads_for(values: int) -> int:
    share = _local.threads_a_value
    return threads() if share is None else min(int(share * values), threads())


def _cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return _local.cores or sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _pool(count: int, threads_a_value: float) -> ThreadPoolExecutor:
    """Each thread keeps to its own share of the cores.

    They often sleep for a moment on the GIL, so a virtual machine's scheduler would otherwise take
    them for light work, and crowd them onto one or two.
    """
    cores = _cores()
    shares = [cores[i % len(cores) :: count] for i in range(count)]

    def start() -> None:
        _local.threads_a_value, _local.cores = threads_a_value, cores
        with contextlib.suppress(AttributeError, OSError):  # Not every system lets it choose.
            os.sched_setaffinity(0, shares.pop())

    return ThreadPoolExecutor(count, initializer=start)
