"""Spreads work over threads. Compiled loops release the GIL."""

import contextlib
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Starting a thread takes as long as working through about this many values. They start in turn, so
# the best number grows as the root of the work.
_A_THREADS_START = 2**18
# Work on fewer values than this is mostly Python's, and threads would only fight over its lock.
_WORTH_A_THREAD = 2**16
PIECE = 2**21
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
    function: Callable[[_Item], _Result], items: Iterable[_Item], values: int
) -> list[_Result]:
    """Map a function over items that hold this many values in all, keeping their order.

    A call within another gets threads by its share of the values, so that none waits long for one
    large tensor.

    A generator is drawn only a little ahead of the work, so it can bound its memory. The threads
    end with the call, which makes it safe to fork afterwards.
    """
    count = math.isqrt(values // _A_THREADS_START)
    if isinstance(items, Sized):
        count = min(count, len(items)) * (values >= _WORTH_A_THREAD * len(items))
    if count <= 1 or (count := min(count, _threads_for(values))) <= 1:
        return [function(item) for item in items]
    share = _local, "threads_a_value", _local.threads_a_value or 2 * threads() / values
    with ThreadPoolExecutor(count, initializer=setattr, initargs=share) as pool:
        if isinstance(items, Sized):
            return _drawn_by_threads(pool, count, function, list(items))
        results, running = list[_Result](), deque[Future[_Result]]()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > 4 * count:
                results.append(running.popleft().result())
        return results + [future.result() for future in running]


def each_tensor(
    function: Callable[[_Item], _Result], sizes: Mapping[_Item, int]
) -> dict[_Item, _Result]:
    """As :func:`each`, over tensors of these sizes. The small ones go first, without threads.

    Each of their brief loops would hand the GIL to another thread, which takes longer than it does.
    """
    found = {key: function(key) for key, size in sizes.items() if size < _WORTH_A_THREAD}
    large = [key for key in sizes if key not in found]
    found.update(zip(large, each(function, large, sum(sizes[key] for key in large)), strict=True))
    return {key: found[key] for key in sizes}


def in_pieces(function: Callable[[slice], _Result], size: int, width: int = 1) -> list[_Result]:
    """As :func:`each`, over the pieces of one flat tensor. They are whole rows of this width."""
    if size <= (length := -(-PIECE // width) * width):
        return [function(slice(0, size))]
    return each(function, [slice(i, i + length) for i in range(0, size, length)], size)


def _threads_for(values: int) -> int:
    share = _local.threads_a_value
    return threads() if share is None else min(int(share * values), threads())


def _drawn_by_threads(
    pool: ThreadPoolExecutor, count: int, function: Callable[[_Item], _Result], items: list[_Item]
) -> list[_Result]:
    """Each thread takes the next item by itself. A future for each would wake threads in turn."""
    waiting, results, errors = deque(enumerate(items)), {}, dict[int, Exception]()

    def work() -> None:
        with contextlib.suppress(IndexError):  # None is left.
            while not errors:
                i, item = waiting.popleft()
                try:
                    results[i] = function(item)
                except Exception as error:
                    errors[i] = error

    for future in [pool.submit(work) for _ in range(count)]:
        future.result()
    if errors:
        raise errors[min(errors)]
    return [results[i] for i in range(len(items))]
