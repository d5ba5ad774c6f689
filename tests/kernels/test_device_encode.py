"""Tensors on a device are compressed there, into the bytes that the CPU gives."""

import numpy as np
import pytest
import torch

import fedcomp
from fedcomp._arrays import batches as _batches
from helpers import BUILT_IN, is_signed, normal, suited

SPECS = [
    "quantize(bits=4)",
    "quantize(bits=1)",
    "quantize(bits=7, rounding=nearest)",
    "entropy(bits=0.5)",
    "topk(0.99, values=quantize(bits=8))",
    "randk(0.99)",
    "spike_packing",
    "sketch(bits=0.2)",
    "fold",
]


def on_host(model):
    return _batches.fetch(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("spec", sorted({*SPECS, *BUILT_IN, "mean_sign"}))
def test_the_bytes_are_those_of_the_cpu(device, copied, spec, dtype):
    weight = torch.tensor(normal(61, 129)).to(device, dtype)
    weight = weight if is_signed(spec) else weight.abs()
    model = {
        "weight": weight.T,
        "tied": weight.T.clone(),
        "offset": weight.reshape(-1)[1:300],
        "scalar": weight[0, 0],
        "empty": weight[:0],
        "zero": weight * 0,
        "mask": (weight[:3] - 1).log(),
        "double": weight[:5].double(),
        "steps": torch.tensor(3, device=device),
    }
    assert fedcomp.encode(model, spec, seed=5) == fedcomp.encode(on_host(model), spec, seed=5)


@pytest.mark.parametrize("spec", SPECS)
def test_only_a_fraction_of_the_tensor_leaves_the_device(device, copied, spec):
    x = torch.tensor(suited(spec, normal(300_000)), device=device)
    decoded = fedcomp.decode(fedcomp.encode({"x": x}, spec, seed=0))["x"]
    assert 0 < sum(copied) < x.nbytes / 3
    assert np.vdot(decoded, x.cpu().numpy()) > 0


def test_feedback_keeps_its_residual_on_the_device(device, copied):
    here, there = {}, {}
    for seed in range(3):
        model = {"x": torch.tensor(normal(5000, seed=seed), device=device)}
        spec = "feedback(inner=quantize(bits=2))"
        assert fedcomp.encode(model, spec, seed=seed, state=there) == fedcomp.encode(
            on_host(model), spec, seed=seed, state=here
        )
    assert there["x"].device.type == device


@pytest.mark.parametrize("bits", [0.6, 3])
def test_a_large_sketch_is_coded_on_the_device_where_rice_codes_pay(
    device, copied, monkeypatch, bits
):
    monkeypatch.setattr("fedcomp._wire.integers.SEGMENT", 2**14)
    model = {"x": torch.tensor(normal(200, 200), device=device)}
    data = fedcomp.encode(model, f"sketch(bits={bits})", seed=0)
    assert (sum(copied) < 40_000) == (bits < 1)
    assert data == fedcomp.encode(on_host(model), f"sketch(bits={bits})", seed=0)


@pytest.mark.parametrize("bits", [0.6, 16])
def test_sketches_keep_their_places_over_several_waves(device, copied, monkeypatch, bits):
    monkeypatch.setattr("fedcomp._wire.integers.SEGMENT", 2**13)
    monkeypatch.setattr("fedcomp_kernels.gpu.wave_size", lambda _: 15_000)
    model = {
        str(i): torch.tensor(normal(rows, 100, seed=i), device=device)
        for i, rows in enumerate([70, 200, 3, 90])
    }
    model = {**model, "2": normal(50, 100), "4": model["2"]}
    spec = f"sketch(bits={bits})"
    assert fedcomp.encode(model, spec, seed=0) == fedcomp.encode(on_host(model), spec, seed=0)
