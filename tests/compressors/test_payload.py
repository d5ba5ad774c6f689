"""encode and decode: what must survive, and what must be refused."""

import ml_dtypes
import msgpack
import numpy as np
import pytest
import torch
import xxhash

import fedcomp
from fedcomp._wire.integers import SEGMENT
from helpers import assert_identical, assert_same_model, normal, relative_error, tamper

LOSSY = ["quantize(bits=2)", "entropy(bits=0.5)", "topk(0.9)", "randk(0.9)", "feedback"]


@pytest.mark.parametrize("spec", ["raw", *LOSSY])
def test_integers_bools_and_non_finite_tensors_travel_exactly(spec):
    one_nan = normal(500)
    one_nan[7] = np.nan
    model = {
        "counter": np.array(3, np.int64),
        "mask": normal(9, 7) > 0,
        "causal": np.triu(np.full((20, 20), -np.inf, np.float32), 1),
        "one nan": one_nan,
        "huge": normal(50, dtype=np.float64) * 1e300,
        "tiny": normal(50, dtype=np.float64) * 1e-300,
        "complex": normal(6).astype(np.complex64) * 1j,
        **{
            t: np.array([np.iinfo(t).min, 1, np.iinfo(t).max], t)
            for t in ("int8", "uint16", "int32", "uint64")
        },
    }
    decoded = fedcomp.decode(fedcomp.encode({"first": normal(999), **model}, spec, state={}))
    assert np.isfinite(decoded.pop("first")).all()
    assert_same_model(decoded, model)


def test_raw_keeps_every_bit_and_packs_bools():
    x = np.array([-0.0, 0.0, -0.0], np.float32)
    assert_identical(fedcomp.decode(fedcomp.encode({"x": x}, "raw"))["x"], x)
    assert len(fedcomp.encode({"x": normal(8000) > 0}, "raw")) < 1040


@pytest.mark.parametrize("spec", LOSSY)
def test_tied_tensors_travel_once_and_stay_equal(spec):
    x = normal(100, 100)
    nearly = x.copy()
    nearly[0, 1] += 1
    data = fedcomp.encode({"embed": x, "head": x.copy()}, spec, seed=0)
    assert len(data) < len(fedcomp.encode({"embed": x}, spec, seed=0)) + 30
    decoded = fedcomp.decode(data)
    assert_identical(decoded["embed"], decoded["head"])
    assert not np.shares_memory(decoded["embed"], decoded["head"])
    assert_identical(fedcomp.decode(fedcomp.encode({"a": x, "b": nearly}, "raw"))["b"], nearly)


def test_torch_tensors_give_the_same_bytes_as_arrays():
    for dtype, twin in (torch.bfloat16, ml_dtypes.bfloat16), (torch.float32, np.float32):
        tensor = torch.tensor(normal(30, 40)).to(dtype)
        array = tensor.float().numpy().astype(twin)
        for spec in "raw", *LOSSY:
            assert fedcomp.encode({"x": tensor}, spec, seed=1) == fedcomp.encode(
                {"x": array}, spec, seed=1
            )


def test_a_tensor_of_several_segments():
    x = np.zeros(2 * SEGMENT + 1, np.float32)
    at = [0, SEGMENT - 1, 2 * SEGMENT]
    x[at] = 1, -2, 3
    for spec in f"topk({1 - 3 / x.size})", "entropy(bits=1)":
        assert relative_error(fedcomp.decode(fedcomp.encode({"x": x}, spec))["x"], x) < 1e-10


def test_tensors_decode_one_at_a_time():
    good = fedcomp.encode({"a": normal(300), "b": normal(300, seed=1)}, "quantize", seed=0)
    payload = fedcomp.Payload(tamper(good, lambda body: body[1][0][3].pop()))
    assert list(payload) == ["a", "b"]
    assert "a" in payload
    assert_identical(payload["b"], fedcomp.decode(good)["b"])
    with pytest.raises(fedcomp.PayloadError, match="tensor 'a'"):
        payload["a"]


def small_payload(spec):
    return fedcomp.encode(
        {"w": normal(8, 9), "n": np.arange(3), "tied": normal(8, 9)}, spec, seed=0
    )


@pytest.mark.parametrize("spec", LOSSY)
def test_every_cut_flip_and_addition_is_caught(spec):
    data = small_payload(spec)
    damaged = [data[:cut] for cut in range(len(data))] + [data + b"\0", b"\0" + data]
    damaged += [
        data[:i] + bytes([data[i] ^ 1 << bit]) + data[i + 1 :]
        for i in range(len(data))
        for bit in range(8)
    ]
    for bad in damaged:
        with pytest.raises(fedcomp.PayloadError):
            fedcomp.decode(bad)


def with_checksum(content):
    return content + b"\xc4\x08" + xxhash.xxh3_64_digest(content)


@pytest.mark.parametrize(
    "spec", [*LOSSY, "mean_sign", "qsgd", "qsgdbp", "terngrad", "eden", "quantize(levels=exp)"]
)
def test_damage_under_a_valid_checksum_gives_arrays_or_a_payload_error(spec):
    data, rng = small_payload(spec), np.random.default_rng(0)
    refused = 0
    for _ in range(600):
        content = bytearray(data[:-10])
        content[rng.integers(len(content))] = rng.integers(256)
        try:
            decoded = fedcomp.decode(with_checksum(bytes(content)))
        except fedcomp.PayloadError:
            refused += 1
        else:
            assert all(isinstance(x, np.ndarray) for x in decoded.values())
    assert refused > 40


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda body: body[0].__setitem__(0, "homemade"),
            r"unknown compressor 'homemade'.*fedcomp\.register",
        ),
        (lambda body: body[1][0].__setitem__(2, [2**20, 2**20]), "'w': the number of values"),
        (lambda body: body[1][0].__setitem__(2, [-8, -9]), "'w': a dimension"),
        (lambda body: body[1][0].__setitem__(1, 99), "'w': the dtype"),
        (lambda body: body[1][2].__setitem__(3, 2), "'tied': its tie"),
        (lambda body: body[1][2].__setitem__(3, 1), "tied to a tensor of another"),
        (lambda body: body[1][2].__setitem__(0, "w"), "appears twice"),
        (lambda body: body[1][0][3].__setitem__(1, b"\xff" * 4), "not finite"),
        (lambda body: body[1][0][3].__setitem__(2, b""), "the codes should take 36 bytes, not 0"),
    ],
)
def test_errors_name_the_tensor_and_the_cause(change, cause):
    with pytest.raises(fedcomp.PayloadError, match=cause):
        fedcomp.decode(tamper(small_payload("quantize"), change))


def test_a_payload_is_one_msgpack_value_with_a_version():
    data = small_payload("quantize")
    assert msgpack.unpackb(data)[:3] == ["fc", 1, 0]
    with pytest.raises(fedcomp.PayloadError, match=r"format version 3.*upgrade"):
        fedcomp.decode(with_checksum(data[:4] + b"\3" + data[5:-10]))
    with pytest.raises(fedcomp.PayloadError, match="not a fedcomp payload"):
        fedcomp.decode(b"\x93NUMPY" + bytes(100))
    with pytest.raises(TypeError, match="mapping from names"):
        fedcomp.encode([normal(3)], "raw")
