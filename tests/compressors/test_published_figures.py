"""Agreement with figures from the reference implementations, which published.json holds."""

import json
from pathlib import Path

import numpy as np
import pytest

import fedcomp
from fedcomp._compressors.parts import levels, scales
from fedcomp_kernels.coders import bitstreams, lanes
from helpers import relative_error, round_trip

FIGURES = json.loads(Path(__file__).with_name("published.json").read_text())
INPUTS = {name: np.float32(values) for name, values in FIGURES["inputs"].items()}
EXACT, ERRORS = FIGURES["deterministic"], FIGURES["nmse"]
MATRIX = INPUTS["matrix"]
NOISE = np.random.default_rng(0).standard_normal(16384).astype(np.float32)


def plain(name):
    return name.removesuffix("_corrected")


def table(name, bits, signed, option=None):
    return levels.table(name, levels.Request(bits, signed, option)).values


def assert_close(actual, expected, rtol=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=1e-12)


@pytest.mark.parametrize("sign", ["signed", "unsigned"])
@pytest.mark.parametrize(
    "name", sorted(FIGURES["levels"].keys() - {"one_bit", "exp", "qsgd", "nuqsgd"})
)
def test_tables(name, sign):
    for bits, expected in FIGURES["levels"][name][sign].items():
        assert_close(table(plain(name), int(bits), sign == "signed"), expected, 1e-4)
    assert table(plain(name), 1, sign == "signed").tolist() == FIGURES["levels"]["one_bit"][sign]


@pytest.mark.parametrize("sign", ["signed", "unsigned"])
def test_fitted_tables(sign):
    x = INPUTS["vector_nonzero"] if sign == "signed" else abs(INPUTS["vector_nonzero"])
    for bits, expected in FIGURES["levels"]["exp"][sign].items():
        quantizer = fedcomp.from_spec(f"quantize({bits}, id, exp, signed={sign == 'signed'})")
        _, fitted, _ = quantizer._read(quantizer.compress_array(x, 0), x.shape)
        assert_close(fitted.values, expected, 1e-4)


@pytest.mark.parametrize(("key", "name"), [("qsgd", "uniform"), ("nuqsgd", "powers-of-two")])
def test_magnitudes(key, name):
    for bits, expected in FIGURES["levels"][key].items():
        assert_close(table(name, int(bits), False), expected)
        assert_close(table(name, int(bits), True), [-level for level in expected[:0:-1]] + expected)


@pytest.mark.parametrize("key", FIGURES["apot"])
def test_apot_tables(key):
    (bits, k), expected = map(int, key.split(",")), FIGURES["apot"][key]
    exact = levels.table("apot", levels.Request(bits, False, k))
    assert 1 / exact.denominator == pytest.approx(expected["gamma"])
    assert_close(exact.values, expected.get("unsigned", expected.get("unsigned_exact")))
    assert len(np.unique(exact.numerators)) == 2**bits
    termwise = table("apot-termwise", bits, True, k)
    assert len(termwise) == expected["termwise_distinct_exact"]
    if "termwise_signed" in expected:
        assert_close(termwise, expected["termwise_signed"])


@pytest.mark.parametrize("name", FIGURES["scales"])
def test_scales(name):
    x = INPUTS[name]
    for kind, expected in FIGURES["scales"][name].items():
        scale = scales.SCALES[kind](x.shape, 4)
        assert_close(np.broadcast_to(scale.divisor(scale.statistics(x)), x.shape), expected)


def codes_and_values(spec, x):
    quantizer = fedcomp.from_spec(spec)
    parts = quantizer.compress_array(x, 0)
    return quantizer._read(parts, x.shape)[2].astype(int), quantizer.decompress_array(
        parts, x.shape
    )


@pytest.mark.parametrize("key", EXACT["quantize"])
def test_deterministic_rounding(key):
    name, sign, scale, rounding = map(plain, key.split("/"))
    expected, signed = EXACT["quantize"][key], sign == "signed"
    spec = f"quantize(4, {scale}, {name}, {rounding}, group=4, signed={signed})"
    codes, values = codes_and_values(spec, MATRIX if signed else abs(MATRIX))
    certain = np.delete(np.arange(MATRIX.size), expected.get("borderline", []))
    assert_close(values.ravel()[certain], np.take(expected["decoded"], certain), 1e-4)
    if "codes" in expected:
        codes -= 7 * (name == "linear" and signed)
        assert codes[certain].tolist() == np.take(expected["codes"], certain).tolist()


@pytest.mark.parametrize(
    ("key", "name"), [("qsgd_truncated", "uniform"), ("nuqsgd_truncated", "powers-of-two")]
)
def test_truncation(key, name):
    for bits, expected in EXACT[key].items():
        spec = f"quantize({bits}, {expected['shared_norm']}, {name}, truncate)"
        assert_close(round_trip(spec, INPUTS["vector"]), expected["decoded"])
        shared = f"{key.split('_')[0]}_max_norm_biased({bits}, norm={expected['shared_norm']})"
        assert_close(round_trip(shared, INPUTS["vector"]), expected["decoded"])
    for bits, error in ERRORS[key].items():
        result = round_trip(f"quantize({bits}, tensor, {name}, truncate)", NOISE)
        assert relative_error(result, NOISE) == pytest.approx(error, rel=1e-3)


def test_topk():
    for rate, expected in EXACT["topk_matrix"].items():
        assert round_trip(f"topk({rate})", MATRIX).tolist() == expected
    for rate, error in ERRORS["topk_by_drop_rate"].items():
        assert relative_error(round_trip(f"topk({rate})", NOISE), NOISE) == pytest.approx(
            error, 1e-4
        )


def test_sm3_and_adafactor():
    expected = EXACT["sm3_matrix"]
    assert_close(round_trip("sm3(0)", MATRIX), expected["b0_signed"])
    assert_close(round_trip("sm3(0, signed=false)", abs(MATRIX)), expected["b0_unsigned"])
    assert_close(round_trip("sm3(4, rounding=down)", MATRIX), expected["b4_signed_down"])
    state, spec = {}, "sm3(0, signed=false, history=true)"
    round_trip(spec, np.full_like(MATRIX, 2), state=state)
    assert_close(round_trip(spec, abs(MATRIX), state=state), expected["b0_unsigned_history_all_2"])
    assert_close(round_trip("adafactor", MATRIX), EXACT["adafactor_matrix"]["signed"])
    assert_close(
        round_trip("adafactor(signed=false)", abs(MATRIX)), EXACT["adafactor_matrix"]["unsigned"]
    )


@pytest.mark.parametrize("rounding", ["up", "down"])
def test_symmetric(rounding):
    expected = EXACT["symmetric"]
    spec = f"symmetric({expected['bits']}, {expected['step']}, {rounding})"
    codes, values = codes_and_values(spec, INPUTS["vector"])
    assert {"codes": codes.tolist(), "decoded": values.tolist()} == expected[rounding]


def test_the_apot_transfer_curve(tmp_path):
    x, y = fedcomp.plot_transfer("apot(4, 2)", tmp_path / "curve.png")
    assert_close(x[3::50], EXACT["apot_curve_4_2"]["x"])
    assert_close(y[3::50], EXACT["apot_curve_4_2"]["y"])


def test_packed_bytes():
    spikes = fedcomp.from_spec("spike_packing")
    for case in FIGURES["packing"]["bits"]:
        assert list(spikes.compress_array(np.float32(case["values"]), 0)[1]) == case["bytes"]
    for case in FIGURES["packing"]["four_mode"]:
        words = bitstreams.four_mode_encode(np.array(case["values"]))
        assert words.tolist() == case["words"]
        assert bitstreams.four_mode_decode(words, len(case["values"])).tolist() == case["values"]
    for case in FIGURES["packing"]["byte_lanes"]:
        words = lanes.pack(np.array(case["values"]) % 256, 8)
        assert [f"{word:016x}" for word in words] == case["words"]


def test_elias_codewords():
    numbers = np.array([int(number) for number in FIGURES["elias_omega"]])
    negative = numbers % 3 == 0
    expected = "".join(
        f"{sign:d}{word}"
        for sign, word in zip(negative.tolist(), FIGURES["elias_omega"].values(), strict=True)
    )
    data = bitstreams.elias_encode(negative, numbers - 1)
    assert "".join(map(str, np.unpackbits(data, bitorder="little"))) == expected + "0" * (
        -len(expected) % 8
    )
    np.testing.assert_array_equal(
        bitstreams.elias_decode(data, len(numbers)), (negative, numbers - 1)
    )


def random_cases():
    yield "terngrad", ERRORS["terngrad"]
    yield "terngrad_mod", ERRORS["terngrad_merged"]
    for key, name in {
        "qsgd_max": "qsgdwec",
        "qsgd_max_merged": "qsgdwec_mod",
        "qsgd_four_mode": "qsgdbp",
        "qsgd_l2_elias_corrected": "qsgd",
        "nuqsgd": "nuqsgd_mod",
        "qsgd_maxnorm": "qsgd_max_norm",
        "nuqsgd_maxnorm": "nuqsgd_max_norm",
    }.items():
        yield from ((f"{name}({bits})", figures) for bits, figures in ERRORS[key].items())
    for bits, figures in ERRORS["multi_scale_corrected"].items():
        yield f"qsgd_max_norm_multi_scale([{bits}])", figures
    yield "randk(0.75)", ERRORS["random_k_4096_corrected"]["plain"]
    yield "randk(0.75, rescale=true)", ERRORS["random_k_4096_corrected"]["rescaled"]
    for key, figures in ERRORS["tables_group128_signed"].items():
        if "legacy" not in key:
            name, bits = key.split("/")
            yield f"quantize({bits}, levels={plain(name)})", figures
    for scale, figures in ERRORS["linear4_by_scale_group32"].items():
        yield f"quantize(4, {scale}, group=32)", figures


@pytest.mark.parametrize(
    ("spec", "figures"), dict(random_cases()).items(), ids=lambda v: v if isinstance(v, str) else ""
)
def test_errors(spec, figures):
    x, draws = NOISE.reshape(128, 128), 40
    mean = np.mean([relative_error(round_trip(spec, x, seed=seed), x) for seed in range(draws)])
    # A figure that is itself a mean of 40 draws adds its own spread.
    spread = figures["sd"] / draws**0.5 * (1 if "expected_exact" in figures else 2**0.5)
    assert mean == pytest.approx(figures.get("expected_exact", figures["mean"]), abs=5 * spread)
    if "nearest" in figures:
        nearest = round_trip(spec.replace(")", ", rounding=nearest)"), x)
        assert relative_error(nearest, x) == pytest.approx(figures["nearest"], rel=1e-3)
    if "bits_per_value" in figures:
        size = fedcomp.from_spec(spec).compress(x, seed=0).nbytes
        assert 8 * size / x.size == pytest.approx(figures["bits_per_value"], abs=0.03)
