"""How work is shared among threads, and that a tensor in pieces gives what it gives whole."""

import threading

import numpy as np
import pytest

from fedcomp._flower import records
from fedcomp_kernels import copying, cpu, jit, parallel
from helpers import assert_identical, normal

LARGE = 2**30


@pytest.fixture(autouse=True)
def four_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")


def meet(count, values):
    """Return the threads of so many items, or fail unless they all run at once."""
    barrier = threading.Barrier(count, timeout=30)
    return parallel.each(lambda _: (barrier.wait(), threading.get_ident())[1], range(count), values)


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


def test_small_tensors_are_done_first_on_the_callers_thread():
    barrier, order = threading.Barrier(2, timeout=30), []

    def work(name):
        order.append(name)
        return barrier.wait() * 0 if name.isupper() else threading.get_ident()

    found = parallel.each_tensor(work, {"A": LARGE, "b": 9, "C": LARGE, "d": 0})
    caller = threading.get_ident()
    assert list(found.items()) == [("A", 0), ("b", caller), ("C", 0), ("d", caller)]
    assert order[:2] == ["b", "d"]


@pytest.mark.parametrize("kind", [ValueError, IndexError])
def test_the_error_is_that_of_the_first_item_that_fails(kind):
    later_one_failed = threading.Event()

    def work(i):
        if i in (3, 9):
            later_one_failed.wait(30) if i == 3 else later_one_failed.set()
            raise kind(f"item {i}")

    with pytest.raises(kind, match="item 3"):
        parallel.each(work, range(99), LARGE)


def test_a_loop_that_threads_first_call_together_is_not_looked_up_again(monkeypatch):
    @jit.compiled
    def first(x):
        return x[0]

    x, barrier, compile_ = np.frombuffer(bytes([7]), np.uint8), threading.Barrier(4), first.compile
    monkeypatch.setattr(first, "compile", lambda types: (barrier.wait(30), compile_(types))[1])
    assert parallel.each(first, [x] * 4, LARGE) == [7] * 4
    monkeypatch.setattr(first, "compile", None)
    assert first(x) == 7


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
    for name, value in ("PIECE", 1000), ("_A_THREADS_START", 1), ("_WORTH_A_THREAD", 1):
        monkeypatch.setattr(parallel, name, value)
    for found, expected in zip(results(), whole, strict=True):
        assert_identical(found, expected)


def test_runs_of_bytes_are_copied_and_compared_across_the_threads_shares(monkeypatch):
    for owner, name in (parallel, "_A_THREADS_START"), (parallel, "_WORTH_A_THREAD"):
        monkeypatch.setattr(owner, name, 1)
    monkeypatch.setattr(copying, "_SHARE", 100)
    source, found = np.random.default_rng(0).integers(1, 256, 999, np.uint8), np.zeros(999, "u1")
    runs, expected = [slice(3, 103), slice(110, 111), slice(120, 120), slice(200, 777)], found * 0
    copying.copy_all(pairs := [(found[run], source[1:][run]) for run in runs])
    for run in runs:
        expected[run] = source[1:][run]
    assert_identical(found, expected)
    for at in 3, 102, 110, 200, 776, 998:
        found[at] ^= 1
        assert copying.are_equal(pairs) == (at > 777)
        found[at] ^= 1
    for wrong in source[:8], source[:18:2]:
        with pytest.raises(ValueError, match="contiguous arrays of one length"):
            copying.copy_all([(found[:9], wrong)])
