"""Wall-clock timing for benchmarks."""

import statistics
import time
from collections.abc import Callable


def seconds(call: Callable[[], object], repeats: int = 7) -> float:
    """Return the median time of a call that has been warmed up."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
