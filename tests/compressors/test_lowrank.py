"""lowrank, and the coder with contexts by row and column."""

import numpy as np
import pytest

import fedcomp
from fedcomp._compressors import lowrank
from fedcomp._compressors.parts import spectrum
from fedcomp._wire.integers import add_into, write_dense, write_matrix
from helpers import assert_identical, normal, relative_error, round_trip, tamper


def structured(rows=200, columns=300, seed=0):
    strengths = 1 / np.arange(1, 41, dtype=np.float32)
    signal = normal(rows, 40, seed=seed) * strengths @ normal(40, columns, seed=seed + 1)
    return signal + normal(rows, columns, seed=seed + 2, scale=0.1)


@pytest.mark.parametrize("bits", [0.1, 0.25, 1, 2, 8])
def test_the_rate_is_met_and_the_error_is_far_below_plain_rounding(bits):
    model = {
        "tall": structured(300, 120),
        "conv": structured(64, 288, seed=3).reshape(64, 32, 3, 3),
        "bias": normal(64, scale=0.1),
    }
    data = fedcomp.encode(model, f"lowrank(bits={bits})")
    assert 8 * len(data) / sum(x.size for x in model.values()) == pytest.approx(bits, rel=0.03)
    plain = fedcomp.decode(fedcomp.encode(model, f"entropy(bits={bits}, rounding=nearest)"))
    ours, theirs = (
        sum(np.sum((decoded[name] - x) ** 2) for name, x in model.items())
        for decoded in (fedcomp.decode(data), plain)
    )
    assert ours < theirs / 2


@pytest.mark.parametrize("bits", [1, 3])
def test_noise_gets_no_factors_and_an_error_near_the_scalar_bound(bits):
    x = normal(300, 300)
    compressed = fedcomp.from_spec(f"lowrank(bits={bits})").compress(x)
    assert len(compressed._encoded.parts) == 3
    assert relative_error(compressed._encoded.decode(), x) < 1.53 * 4.0**-bits


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_any_scale_gives_the_same_error(scale):
    x = structured()
    scaled = round_trip("lowrank", x * np.float32(scale)).astype(float) / scale
    assert relative_error(scaled, x) == pytest.approx(
        relative_error(round_trip("lowrank", x), x), rel=0.1
    )


@pytest.mark.parametrize("shape", [(200, 300), (300, 200)])
def test_a_sketch_does_nearly_as_well_as_the_full_decomposition(monkeypatch, shape):
    x = structured(*shape)
    full = relative_error(round_trip("lowrank(0.25)", x), x)
    monkeypatch.setattr(spectrum, "_LONGEST_GRAM", 100)
    assert relative_error(round_trip("lowrank(0.25)", x), x) < 1.1 * full


def test_the_product_is_exact_at_its_limits():
    rng = np.random.default_rng(0)
    weights = rng.integers(2**13 - 9, 2**13 + 1, spectrum.MOST_RANK)
    left, right = rng.integers(2**15 - 9, 2**15 + 1, (2, spectrum.MOST_RANK, 7))
    exact = (left * weights[:, None]).T @ right
    assert_identical(lowrank._product(0x3F80, weights, left, right), exact.astype(np.float32))


def test_factors_beyond_those_limits_are_refused():
    def enlarge(body):
        entry = body[1][0][3]
        entry[5] = b"\xff\x7f" + entry[5][2:]

    data = tamper(fedcomp.encode({"x": structured()}, "lowrank"), enlarge)
    with pytest.raises(fedcomp.PayloadError, match="too large"):
        fedcomp.decode(data)


def test_contexts_save_bytes_when_columns_differ_in_scale():
    integers = np.rint(normal(200, 200) * np.exp(normal(200, seed=1, scale=1.5))).astype(np.int32)
    integers[0, :2] = -(2**31), 2**31 - 1
    coded = write_matrix(integers)
    assert len(coded) < 0.85 * len(write_dense(integers.ravel()))
    assert_identical(add_into(np.zeros(integers.size, np.int32), coded), integers.ravel())


def test_entropy_uses_those_contexts():
    x = normal(200, 200) * np.exp(normal(200, seed=1, scale=1.5))
    errors = [relative_error(round_trip("entropy(3)", y), y) for y in (x, x.ravel())]
    assert errors[0] < errors[1] / 1.5
