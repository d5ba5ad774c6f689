import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcomp_kernels.coders import rangecoder, tablecoder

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
