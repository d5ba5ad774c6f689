"""One CPU core: the kernels and the public functions."""

import platform
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import fedcomp
from fedcomp._arrays.tensors import Array
from fedcomp_kernels import cpu, parallel, reference
from fedcomp_simulations.benchmarks.timing import seconds

from . import checks, peers
from .checks import row

# Each with the squared error that it should give on a standard normal.
_SPECS = {"quantize(bits=4)": 0.0276, "entropy(bits=0.25)": 17.5}


def report(count: int) -> Iterator[str]:
    x = np.random.default_rng(0).standard_normal(count, np.float32)
    yield f"One {platform.machine()} core, {count:,} float32 values"
    with parallel.one_thread():
        checks.check_awkward_sizes(cpu, np.asarray)
        yield row("kernel", "MB/s", "of np.copyto", "over NumPy")
        copy = seconds(partial(np.copyto, x.copy(), x))
        for case in checks.cases(x, cpu, [1, 4, 8]):
            case.checked(cpu)
            ours, theirs = seconds(partial(case.run, cpu)), seconds(partial(case.run, reference), 3)
            yield row(
                case.label,
                f"{x.nbytes / ours / 1e6:.0f}",
                f"{copy / ours:.0%}",
                f"{theirs / ours:.1f}x",
            )
        for spec in _SPECS:
            yield from _public(spec, x)


def _public(spec: str, x: Array) -> Iterator[str]:
    encode = partial(fedcomp.encode, {"x": x}, spec, seed=0)
    data = encode()
    error = checks.relative_error(fedcomp.decode(data)["x"], x)
    checks.require(0.6 < error / _SPECS[spec] < 1.5, spec)
    yield f"{spec} through encode and decode, at {8 * len(data) / x.size:.2f} bits a value"
    copy, ours = seconds(partial(np.copyto, x.copy(), x)), seconds(encode)
    yield row("encode, of np.copyto", f"{x.nbytes / ours / 1e6:.0f} MB/s", f"{copy / ours:.1%}")
    yield _against_peer(spec, x, ours)
    allocate = seconds(lambda: np.empty_like(x).fill(0)) - seconds(partial(x.copy().fill, 0))
    decode = seconds(partial(fedcomp.decode, data)) - allocate
    yield row("decode less allocation, over encode's time", "", f"{decode / ours:.2f}x")

    large = np.tile(x, 10)
    encode = partial(fedcomp.encode, {"x": large}, spec, seed=0)
    yield row("ten times the size: time per value", "", f"{seconds(encode, 3) / ours / 10:.2f}x")
    yield row(
        "ten times the size: extra memory, in models",
        "",
        f"{peak_bytes(encode) / large.nbytes:.2f}",
    )


def _against_peer(spec: str, x: Array, ours: float) -> str:
    if spec.startswith("entropy"):
        if (encode := peers.nncodec(x)) is None:
            return row("NNCodec is not installed")
        start = time.perf_counter()
        bits, theirs = 8 * len(encode()) / x.size, time.perf_counter() - start
        return row(f"encode, over NNCodec at {bits:.2f} bits", "", f"{theirs / ours:.1f}x")
    if (quantize := peers.bitsandbytes_nf4(x)) is None:
        return row("bitsandbytes is not installed")
    torch = sys.modules["torch"]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    theirs = seconds(quantize, 3)
    torch.set_num_threads(threads)
    return row("encode, over bitsandbytes", "", f"{theirs / ours:.1f}x")


def peak_bytes(call: Callable[[], object]) -> int:
    """Return the most memory that a call holds at once, as Python and NumPy count it."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
