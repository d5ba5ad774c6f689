"""How work is shared among threads, and that a tensor in pieces gives what it gives whole."""

import os
import threading

import numpy as np
import pytest

from fedcomp._flower import records
from fedcomp_kernels import cpu, parallel
from helpers import assert_identical, normal

LARGE = 2**30


@pytest.fixture(autouse=True)
def four_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")


def meet(count, give=threading.get_ident, values=LARGE):
    """Fails unless so many items run at once."""
    barrier = threading.Barrier(count, timeout=30)
    return parallel.each(lambda _: (barrier.wait(), give())[1], range(count), values)


def test_a_slow_first_item_holds_up_no_other():
    last_is_done = threading.Event()

    def work(i):
        return last_is_done.wait(30) if i == 0 else last_is_done.set() if i == 99 else i

    assert parallel.each(work, range(100), LARGE) == [True, *range(1, 99), None]


def test_a_generator_is_drawn_only_a_little_ahead():
    done = []

    def items():
        for i in range(200):
            assert i - len(done) <= 20
            yield i

    parallel.each(done.append, items(), LARGE)
    assert sorted(done) == list(range(200))


def test_only_a_large_share_of_the_work_gets_threads_of_its_own():
    def work(share):
        if share < 0.1:
            return parallel.each(lambda _: threading.get_ident(), range(8), int(share * LARGE))
        return meet(4, values=int(share * LARGE))

    large, small = parallel.each(work, [0.9, 0.05], LARGE)
    assert (len(set(large)), len(set(small))) == (4, 1)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="threads cannot choose cores")
def test_threads_share_out_the_callers_cores_and_leave_it_all_of_them():
    cores = os.sched_getaffinity(0)
    first, second = meet(2, lambda: os.sched_getaffinity(0))
    assert first | second == cores == os.sched_getaffinity(0)
    assert first.isdisjoint(second) or len(cores) == 1


def test_threads_work_where_they_may_not_choose_cores(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setaffinity", refuse, raising=False)
    assert len(set(meet(4))) == 4


@pytest.mark.parametrize("last", [1.0, np.nan, np.inf])
def test_pieces_give_what_the_whole_tensor_gives(last, monkeypatch):
    x, update = normal(37 * 301 - 5), normal(37 * 301 - 5, seed=1)
    update[-1] = last
    listed = np.array([2, 30, 99]), np.array([1, -3, 4]), np.array([35])

    def results():
        total, mean, restored = x.copy(), update.copy(), update.copy()
        cpu.add_weighted(total, update, 3)
        is_finite = cpu.add_mean(mean, 3, x, -1, 1)
        peak = cpu.restore_lines(restored, 37, 301, listed, 0)
        moves = cpu.cell_moves(x, cpu.cells(x + 0.1, 1, False), 1, False, 0, (-9, 9))
        sums = np.float32([is_finite, peak, *cpu.change_sums(x, update)])
        return total, mean, restored, sums, *moves, records.to_array(x).numpy()

    whole = results()
    for name, value in ("_PIECE", 1000), ("_A_THREADS_START", 1), ("_WORTH_A_THREAD", 1):
        monkeypatch.setattr(parallel, name, value)
    for found, expected in zip(results(), whole, strict=True):
        assert_identical(found, expected)
