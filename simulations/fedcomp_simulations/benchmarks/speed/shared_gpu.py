"""Clients in several processes on one GPU, as a simulation runs them, beside one that is alone."""

import contextlib
import multiprocessing
import os
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier

from fedcomp_kernels import parallel

from .checks import row
from .shapes import Shapes
from .synthetic import SyntheticClient
from .whole_round import steady_round

_PROCESSES = 4
_LONGEST_WAIT = 600  # Seconds, after which the others give up on a process that has failed.


def report(title: str, shapes: Shapes) -> Iterator[str]:
    threads = max(parallel.threads() // _PROCESSES, 1)
    alone, together = (_client_seconds(shapes, count, threads) for count in (1, _PROCESSES))
    yield f"A client of {title}, with {threads} host threads. All handle their messages at once."
    yield row("", "alone", f"{_PROCESSES} on the GPU", "ratio")
    yield row("one client", f"{alone:.3f} s", f"{together:.3f} s", f"{together / alone:.2f}x")


def _client_seconds(shapes: Shapes, processes: int, threads: int) -> float:
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(processes, timeout=_LONGEST_WAIT)
    with ProcessPoolExecutor(processes, context, _join, (barrier, threads)) as pool:
        return statistics.mean(pool.map(_time_a_client, [shapes] * processes))


_barrier: Barrier


def _join(barrier: Barrier, threads: int) -> None:
    global _barrier
    _barrier, os.environ["OMP_NUM_THREADS"] = barrier, str(threads)


def _time_a_client(shapes: Shapes) -> float:
    @contextlib.contextmanager
    def in_step() -> Iterator[None]:
        _barrier.wait()
        yield
        _barrier.wait()

    found = steady_round(SyntheticClient(shapes, "cuda"), 1, compressed=True, around=in_step)
    return found.client + found.client_flower
