"""A GPU: the kernels, and a client with a large model."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from triton.testing import do_bench

import fedcomp
from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import TensorSpec
from fedcomp._compressors.context import EncodeContext
from fedcomp._sync.lattice import LatticeTensor, Uniform
from fedcomp._sync.uplink.guide import Protection, UplinkGuide
from fedcomp._sync.uplink.reader import Upload
from fedcomp._sync.uplink.writer import write_upload
from fedcomp._wire.steps import step_code, step_value
from fedcomp._wire.versions import VERSION
from fedcomp.testing import Federation
from fedcomp_kernels import cpu, gpu, parallel
from fedcomp_simulations.benchmarks.timing import seconds

from . import checks, peers
from .checks import row

# The default for 10 clients is 0.73 bits or more.
_UPLINK = fedcomp.from_spec("entropy(bits=0.79)")
_WEIGHT_SIZE, _UPDATE_SIZE = 0.02, 0.001


def _milliseconds(call: Callable[[], object]) -> float:
    return float(do_bench(call, return_mode="median"))


def kernels_report(count: int) -> Iterator[str]:
    checks.check_awkward_sizes(gpu, lambda x: torch.from_numpy(x).cuda())
    x = torch.randn(count, device="cuda")
    copy = 2 * x.nbytes / _milliseconds(partial(torch.empty_like(x).copy_, x)) / 1e6
    yield f"{torch.cuda.get_device_name()}, {count:,} float32 values, copy at {copy:.0f} GB/s"
    yield row("kernel", "GB/s", "of a copy")
    for case in checks.cases(x, gpu, range(1, 9)):
        # At this size the compiled loops, which are tested against NumPy, stand in for it.
        moved = *case.arguments, *case.checked(gpu, cpu)
        size = sum(part.nbytes for part in moved if isinstance(part, torch.Tensor))
        ours = size / _milliseconds(partial(case.run, gpu)) / 1e6
        yield row(case.label, f"{ours:.0f}", f"{ours / copy:.0%}")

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


def _transformer(layers: int) -> dict[str, torch.Tensor]:
    """The shapes of a Llama model of width 2048. With 22 layers it has 1.1 billion parameters."""
    block = {
        **{"q": (2048, 2048), "k": (256, 2048), "v": (256, 2048), "o": (2048, 2048)},
        **{"gate": (5632, 2048), "up": (5632, 2048), "down": (2048, 5632)},
        **{"attention_norm": (2048,), "mlp_norm": (2048,)},
    }
    shapes = {f"{i}.{name}": shape for i in range(layers) for name, shape in block.items()}
    shapes |= {"embed": (32000, 2048), "head": (32000, 2048), "norm": (2048,)}
    return {
        f"{name}.weight": torch.randn(shape, device="cuda") * _WEIGHT_SIZE
        for name, shape in shapes.items()
    }


def _train(model: dict[str, torch.Tensor]) -> None:
    for x in model.values():
        x.add_(torch.randn_like(x), alpha=_UPDATE_SIZE)
    torch.cuda.synchronize()


def model_report(layers: int) -> Iterator[str]:
    model, uplink = _transformer(layers), _UPLINK
    count, code = sum(x.numel() for x in model.values()), step_code(2 * _UPDATE_SIZE)
    base = {}
    for name, x in model.items():
        integers = (x / step_value(code)).round_()
        base[name] = LatticeTensor(
            TensorSpec.of(x), Uniform(code), integers.to(torch.int16).cpu().numpy().ravel()
        )
        x.copy_(integers * step_value(code))
    _train(model)

    def upload() -> bytes:
        return write_upload(
            model, base, uplink, UplinkGuide(Protection.FULL), EncodeContext(0), VERSION
        )

    data = upload()
    last = [name for name in model if ".up." in name][-1]
    sent = base[last].values()
    update = tensors.to_host(model[last]) - sent
    decoded = Upload(data, {last: sent}, base, lambda _: uplink).decode(last) - sent
    checks.require(abs(np.vdot(decoded, update) / np.vdot(update, update) - 1) < 0.02, "the uplink")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    ours = seconds(upload, 3)
    extra = torch.cuda.max_memory_allocated() - before
    theirs = seconds(partial(ArrayRecord, model), 3)
    yield f"A transformer of {count:,} parameters, with {parallel.threads()} host threads"
    yield row("ArrayRecord(state_dict)", f"{theirs:.2f} s")
    yield row(
        f"to uplink bytes, at {8 * len(data) / count:.2f} bits a value",
        f"{ours:.2f} s",
        f"{theirs / ours:.1f}x",
    )
    yield row("extra device memory, base included, in models", "", f"{extra / 4 / count:.2f}")


def mod_report(layers: int) -> Iterator[str]:
    """Time all that a client does with the model in its third round, but for training."""
    model, times = _transformer(layers), {}
    for label, compressed in ("plain", False), ("fedcomp", True):
        times[label] = _client_seconds(model, compressed=compressed)
    count = sum(x.numel() for x in model.values())
    yield f"A whole client round with {count:,} parameters, download and upload"
    yield row("plain Flower", f"{times['plain']:.2f} s")
    yield row(
        "with the mod", f"{times['fedcomp']:.2f} s", f"{times['plain'] / times['fedcomp']:.1f}x"
    )


def _client_seconds(model: dict[str, torch.Tensor], *, compressed: bool) -> float:
    spent: list[float] = []

    def timed(
        message: Message, context: Context, call_next: Callable[[Message, Context], Message]
    ) -> Message:
        spent.append(-time.perf_counter())
        reply = call_next(message, context)
        spent[-1] += time.perf_counter()
        return reply

    app = ClientApp(mods=[timed, fedcomp.compression_mod])

    @app.train()
    def train(message: Message, context: Context) -> Message:
        record = message.content.array_records["arrays"]
        received = (
            fedcomp.to_state_dict(record, "cuda") if compressed else record.to_torch_state_dict()
        )
        for name, x in model.items():
            x.copy_(received[name])
        torch.cuda.synchronize()
        spent[-1] += time.perf_counter()
        _train(model)
        spent[-1] -= time.perf_counter()
        arrays = fedcomp.from_state_dict(model) if compressed else ArrayRecord(model)
        return Message(RecordDict({"arrays": arrays}), reply_to=message)

    federation = Federation(app, 1)
    grid: Any = fedcomp.CompressedGrid(federation, uplink=_UPLINK) if compressed else federation
    for _ in range(3):
        content = RecordDict({"arrays": ArrayRecord(model)})
        (reply,) = grid.send_and_receive([Message(content, federation.get_node_ids()[0], "train")])
        checks.require(not reply.has_error(), "the client")
    return spent[-1]
