import contextlib
import importlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcomp_kernels.coders import rangecoder, ricecoder, tablecoder

NON_ZERO = st.integers(-(2**63), 2**63 - 1).filter(bool)

each_coder = pytest.mark.parametrize("coder", [rangecoder, tablecoder], ids=["range", "table"])


@each_coder
@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.dictionaries(st.integers(0, 2**31 - 2), NON_ZERO, min_size=1, max_size=200))
def test_any_sparse_integers_round_trip(coder, entries):
    positions = np.array(sorted(entries), np.int32)
    values = np.array([entries[at] for at in positions], np.int64)
    decoded = coder.decode(coder.encode(positions, values), 2**31 - 1)
    np.testing.assert_array_equal(decoded, (positions, values))
    alone, _ = coder.decode(coder.encode(positions, None), 2**31 - 1, with_values=False)
    np.testing.assert_array_equal(alone, positions)


@each_coder
def test_incompressible_values_fit_the_buffers(coder):
    values = np.random.default_rng(0).integers(-(2**63), 2**63, 50_000)
    data = coder.encode(np.arange(50_000), values)
    np.testing.assert_array_equal(coder.decode(data, 50_000)[1], values)


@each_coder
@pytest.mark.parametrize("step", [0.05, 1, 4, 24])
def test_size_is_within_two_percent_of_the_entropy(coder, step):
    rng = np.random.default_rng(0)
    integers = np.floor(rng.standard_normal(2**21) / step + rng.random(2**21)).astype(np.int64)
    counts = np.unique(integers, return_counts=True)[1]
    entropy = -np.sum(counts * np.log2(counts / len(integers))) / 8
    positions = np.flatnonzero(integers)
    assert 0.99 < len(coder.encode(positions, integers[positions])) / entropy < 1.02


def test_arbitrary_bytes_give_an_error_or_positions_inside_the_tensor():
    rng = np.random.default_rng(0)
    outcomes = set()
    for _ in range(5000):
        try:
            positions, _ = rangecoder.decode(rng.bytes(rng.integers(0, 12)), 1000)
        except ValueError:
            outcomes.add("refused")
        else:
            outcomes.add("decoded")
            assert np.all(np.diff(positions, prepend=-1, append=1000) > 0)
    assert outcomes == {"refused", "decoded"}


def test_no_range_coded_stream_is_taken_for_a_table():
    most = np.arange(2**22)
    assert rangecoder.encode(most, None)[:1] < tablecoder.MARK
    assert rangecoder.encode(most[:0], None) == b""


def test_a_damaged_table_stream_gives_an_error_or_positions_inside_the_tensor():
    rng = np.random.default_rng(0)
    positions = np.flatnonzero(rng.random(1000) < 0.3)
    data = tablecoder.encode(positions, rng.integers(1, 99, len(positions)))
    outcomes = set()
    for _ in range(3000):
        damaged = bytearray(data[: len(data) - rng.choice([0, 0, 0, 4, 500])])
        damaged[rng.integers(len(damaged))] = rng.integers(256)
        try:
            found, _ = tablecoder.decode(bytes(damaged), 1000)
        except ValueError:
            outcomes.add("refused")
        else:
            outcomes.add("decoded")
            assert np.all(np.diff(found, prepend=-1, append=1000) > 0)
    assert outcomes == {"refused", "decoded"}


def sparse(size, density, largest, seed=0):
    rng = np.random.default_rng(seed)
    positions = np.flatnonzero(rng.random(size) < density).astype(np.int32)
    magnitudes = np.minimum(rng.geometric(1 / largest**0.5, len(positions)), largest)
    return positions, (magnitudes * rng.choice([-1, 1], len(positions))).astype(np.int32)


RICE_CASES = {
    "none": sparse(10, 0, 1),
    "one at the end": (np.int32([2**22 - 1]), np.int32([-ricecoder.LARGEST])),
    "all ones": sparse(3000, 1, 1),
    "a sketch": sparse(30_000, 0.1, 2),
    "far apart": sparse(2**22, 1e-4, 3),
    "large": sparse(3000, 0.5, ricecoder.LARGEST),
    "in bursts": (np.int32(np.arange(2000) ** 2), np.int32(np.arange(2000) % 300 + 1)),
}


@pytest.mark.parametrize("name", RICE_CASES)
def test_rice_codes_round_trip_and_triton_writes_the_same_bytes(name, device):
    positions, values = RICE_CASES[name]
    data = ricecoder.encode(positions, values)
    np.testing.assert_array_equal(ricecoder.decode(data, 2**22), (positions, values))
    gpu = importlib.import_module("fedcomp_kernels.gpu")
    (found,) = gpu.rice_encode([[torch.tensor(x, device=device) for x in RICE_CASES[name]]])
    assert found == data


@pytest.mark.parametrize("seed", range(3))
def test_segments_that_triton_codes_together_are_as_they_are_alone(device, seed):
    cases = [*RICE_CASES.values(), RICE_CASES["none"], sparse(128, 1, 1), sparse(256, 1, 9)]
    cases = [cases[i] for i in np.random.default_rng(seed).permutation(len(cases))]
    gpu = importlib.import_module("fedcomp_kernels.gpu")
    coded = gpu.rice_encode([[torch.tensor(x, device=device) for x in case] for case in cases])
    assert coded == [ricecoder.encode(*case) for case in cases]


@pytest.mark.parametrize("step", [2.5, 3.3, 4.3])
def test_rice_codes_are_within_three_percent_of_the_range_coder_on_a_sketch(step):
    integers = np.rint(np.random.default_rng(0).standard_normal(2**20) / step).astype(np.int32)
    found = np.flatnonzero(integers), integers[integers != 0]
    assert len(ricecoder.encode(*found)) < 1.03 * len(rangecoder.encode(*found))


def test_a_damaged_rice_stream_gives_an_error_or_positions_inside_the_tensor():
    rng, data, outcomes = np.random.default_rng(0), ricecoder.encode(*sparse(1000, 0.3, 9)), set()
    for _ in range(5000):
        damaged = bytearray(data[: len(data) - rng.choice([0, 0, 0, 1, 100])])
        damaged[rng.integers(1, len(damaged))] = rng.integers(256)
        try:
            found, _ = ricecoder.decode(bytes(damaged), 1000)
        except ValueError:
            outcomes.add("refused")
        else:
            outcomes.add("decoded")
            assert np.all(np.diff(found, prepend=-1, append=1000) > 0)
    assert outcomes == {"refused", "decoded"}


def added_on_the_device(device, targets, streams):
    gpu = importlib.import_module("fedcomp_kernels.gpu")
    placed = [torch.tensor(x, device=device) for x in targets]
    return gpu.add_rice(placed, streams), [x.cpu().numpy() for x in placed]


def test_triton_adds_many_rice_streams_to_integers_of_each_width(device):
    cases = [*RICE_CASES.values(), sparse(128, 1, 1), sparse(257, 1, 9), sparse(9000, 0.02, 40)]
    if device == "cuda":
        cases += [sparse(2**22, 0.06, 3), sparse(2**22, 0.7, 90)]
    rng, targets = np.random.default_rng(0), []
    for positions, values in cases:
        kind = np.min_scalar_type(-21 - int(abs(values).max(initial=0)))
        targets.append(rng.integers(-20, 20, positions.max(initial=0) + 1).astype(kind))
    assert {x.itemsize for x in targets} == {1, 2, 4}
    fitted, found = added_on_the_device(device, targets, [ricecoder.encode(*x) for x in cases])
    assert all(fitted)
    for actual, expected, (positions, values) in zip(found, targets, cases, strict=True):
        expected[positions] += values
        np.testing.assert_array_equal(actual, expected)


def test_triton_reports_a_sum_that_wraps_and_a_position_past_the_end(device):
    cases = ([3], [1]), ([3], [2]), ([3], [-200]), ([4], [1]), ([0, 2**21], [-3, -3])
    streams = [ricecoder.encode(*map(np.int32, case)) for case in cases]
    fitted, _ = added_on_the_device(device, [np.int8([0, 0, 0, 126])] * 5, streams)
    assert fitted == [True, False, True, False, False]


def test_triton_takes_a_damaged_rice_stream_as_the_host_does(device):
    positions, values = sparse(5000, 0.03, 9)
    rng, data, streams = np.random.default_rng(0), ricecoder.encode(positions, values), {}
    size = int(positions[-1]) + 1
    for _ in range(400 if device == "cuda" else 40):
        damaged = bytearray(data)
        damaged[rng.integers(1, len(data))] ^= 3 << rng.integers(7)
        with contextlib.suppress(ValueError):
            ricecoder.locate(bytes(damaged), size)
            streams[bytes(damaged)] = None
        with contextlib.suppress(ValueError):
            decoded = ricecoder.decode(bytes(damaged), size)
            assert bytes(damaged) in streams
            streams[bytes(damaged)] = decoded
    fitted, found = added_on_the_device(device, [np.zeros(size, "i")] * len(streams), list(streams))
    assert fitted == [decoded is not None for decoded in streams.values()]
    assert set(fitted) == {False, True}
    for actual, decoded in zip(found, streams.values(), strict=True):
        if decoded:
            np.testing.assert_array_equal([np.flatnonzero(actual), actual[actual != 0]], decoded)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_rice_codes_take_no_magnitude_beyond_their_largest(dtype):
    values = np.tile(np.array([ricecoder.LARGEST, -ricecoder.LARGEST], dtype), 50)
    assert ricecoder.can_encode(values)
    for beyond in ricecoder.LARGEST + 1, -ricecoder.LARGEST - 1, np.iinfo(dtype).min:
        values[-1] = beyond
        assert not ricecoder.can_encode(values)
