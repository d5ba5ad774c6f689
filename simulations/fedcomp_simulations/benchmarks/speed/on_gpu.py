"""The kernels on a GPU."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from triton.testing import do_bench

from fedcomp._arrays import tensors
from fedcomp._compressors.parts.normal_rounding import noise_at, step_for
from fedcomp._wire.integers import SEGMENT
from fedcomp_kernels import cpu, gpu
from fedcomp_kernels.coders import rangecoder, ricecoder

from . import checks, peers
from .checks import row
from .whole_round import UPLINK_BITS


def _milliseconds(call: Callable[[], object]) -> float:
    return float(do_bench(call, return_mode="median"))


def kernels_report(count: int) -> Iterator[str]:
    checks.check_awkward_sizes(gpu, lambda x: torch.from_numpy(x).cuda())
    x = torch.randn(count, device="cuda")
    copy = 2 * x.nbytes / _milliseconds(partial(torch.empty_like(x).copy_, x)) / 1e6
    yield f"{torch.cuda.get_device_name()}, {count:,} float32 values, copy at {copy:.0f} GB/s"
    yield row("kernel", "GB/s", "of a copy")
    for case in itertools.chain(checks.cases(x, gpu, range(1, 9)), checks.folding_cases(x, gpu)):
        # At this size the compiled loops, which are tested against NumPy, stand in for it.
        moved = *case.arguments, *case.checked(gpu, cpu)
        size = sum(part.nbytes for part in moved if isinstance(part, torch.Tensor))
        ours = size / _milliseconds(partial(case.run, gpu)) / 1e6
        yield row(case.label, f"{ours:.0f}", f"{ours / copy:.0%}")

    yield _entropy_coding(x)
    if (theirs := peers.bitsandbytes_nf4(x)) is None:
        yield row("bitsandbytes is not installed")
    else:
        ratio = _milliseconds(theirs) / _milliseconds(partial(checks.nf4_case(x).run, gpu))
        yield row("NF4, over bitsandbytes", "", f"{ratio:.1f}x")
    k = max(1, count // 100)
    checks.Case("top-k", "largest", (x, k)).checked(gpu)
    # torch gets the magnitudes ready made, and need not sort.
    ratio = _milliseconds(partial(x.abs().topk, k, sorted=False)) / _milliseconds(
        partial(gpu.largest, x, k)
    )
    yield row("top 1%, over torch.topk", "", f"{ratio:.1f}x")


def _entropy_coding(x: torch.Tensor) -> str:
    """Code one segment of a sketch, at the rate that the default preset has on gpt-finetune."""
    step = step_for(noise_at(UPLINK_BITS))
    segment = gpu.round_sparse(x[:SEGMENT], 1 / step, None)
    on_host = [tensors.to_host(part) for part in segment]
    (data,) = gpu.rice_encode([segment])
    checks.require(data == ricecoder.encode(*on_host), "the Rice coder")
    ratio = len(data) / len(rangecoder.encode(*on_host))
    return row("Rice codes' bytes, over the range coder's", "", f"{ratio:.3f}x")
