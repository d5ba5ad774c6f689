"""Other Tritons, default dtypes, devices and kinds of tensor."""

import numpy as np
import pytest
import torch
import triton
from flwr.app import ArrayRecord
from torch import distributed

import fedcomp
from fedcomp._arrays import backend
from fedcomp_kernels import gpu
from helpers import normal


def cannot_compile(device):
    raise RuntimeError("Failed to find C compiler\nand more")


@pytest.mark.parametrize(
    ("owner", "name", "value", "cause"),
    [
        (triton, "__version__", "3.4.0+git", "Triton 3.4.0+git is too old"),
        (gpu, "probe", cannot_compile, "Failed to find C compiler"),
    ],
)
def test_a_triton_that_does_not_work_gets_one_warning(
    owner, name, value, cause, device, monkeypatch, caplog
):
    monkeypatch.setattr(owner, name, value)
    assert not backend.gpu_works.__wrapped__(device)
    assert not backend.gpu_works.__wrapped__(device)
    assert caplog.text.count(cause) == 1


def test_right_kernels_are_used(device):
    assert backend.gpu_works.__wrapped__(device)


@pytest.mark.parametrize(
    ("module", "kernel"),
    [("batch", "_write_out"), ("lines", "_reply_sums"), ("folding", "_fold"), ("rice", "_pack")],
)
def test_a_kernel_that_skips_part_of_its_work_is_not_used(
    module, kernel, device, monkeypatch, caplog
):
    owner, launch = getattr(gpu, module), gpu.common.launch

    def one_short(function, programs, *arguments, **constants):
        launch(function, programs - (function is getattr(owner, kernel)), *arguments, **constants)

    monkeypatch.setattr(owner, "launch", one_short)
    monkeypatch.setattr(torch, "empty", torch.zeros)  # Freed memory may hold the right answer.
    backend._say_that_it_runs_on_the_host.cache_clear()
    assert not backend.gpu_works.__wrapped__(device)
    assert "gave a wrong answer" in caplog.text


@pytest.mark.parametrize("default", [torch.float64, torch.float16, torch.bfloat16])
def test_torchs_default_dtype_changes_no_byte(default, device, copied):
    x, specs = normal(70, 64), ("entropy(bits=4)", "sketch(bits=0.5)", "nf4", "topk", "fold")
    torch.set_default_dtype(default)
    try:
        found = [fedcomp.encode({"w": torch.tensor(x, device=device)}, s, seed=0) for s in specs]
    finally:
        torch.set_default_dtype(torch.float32)
    assert found == [fedcomp.encode({"w": x}, spec, seed=0) for spec in specs]


def test_tensors_without_values_of_their_own_are_refused():
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)  # No socket.
    try:
        spread = DTensor.from_local(torch.ones(4), init_device_mesh("cpu", (1,)), [Replicate()])
        with pytest.raises(TypeError, match=r"'w' is a DTensor; call \.full_tensor\(\)"):
            fedcomp.from_state_dict({"w": spread})
    finally:
        distributed.destroy_process_group()
    with pytest.raises(TypeError, match="on meta with no values"):
        fedcomp.encode({"w": torch.ones(4, device="meta")}, "raw")


def test_a_device_without_float64_is_never_given_any(monkeypatch):
    to, empty = torch.Tensor.to, torch.empty
    monkeypatch.setattr(torch.Tensor, "to", lambda x, where: x if where == "mps" else to(x, where))
    monkeypatch.setattr(torch, "empty", lambda *size, device, **named: empty(*size, **named))
    record = ArrayRecord([np.array(3.0), np.arange(2)])
    found = [[x.dtype for x in fedcomp.to_state_dict(record, d).values()] for d in ("mps", "cpu")]
    assert found == [[torch.float32, torch.int64], [torch.float64, torch.int64]]
