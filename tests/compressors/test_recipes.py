"""Sizes against their formulas, and the parts for which no figures were published."""

import math
from statistics import NormalDist

import ml_dtypes
import numpy as np
import pytest

import fedcomp
from fedcomp._cli import main
from fedcomp._compressors.parts import levels
from helpers import BUILT_IN, assert_identical, normal, relative_error, round_trip, suited

ROWS, COLUMNS = 96, 200
SIZE = ROWS * COLUMNS


def omega_length(number):
    return 1 if number == 1 else number.bit_length() + omega_length(number.bit_length() - 1)


def elias_bits(x, y):
    magnitudes = np.rint(abs(y) / np.linalg.norm(x) * 255).astype(int)
    return 32 + sum(1 + omega_length(j + 1) for j in magnitudes.ravel().tolist())


def four_mode_bits(x, y):
    values, words = np.rint(abs(y) / abs(x).max() * 255).ravel().tolist(), math.ceil(SIZE / 15)
    while values:
        fields = next(
            n for n, width in [(15, 2), (7, 4), (4, 7), (3, 8)] if max(values[:n]) < 2**width
        )
        values, words = values[fields:], words + 1
    return 32 + 32 * words


def two_scale_bits(count):
    def bits(x, y):
        kept = x if count == SIZE else x[y != 0]
        fine = np.mean(1023 * abs(x) <= 63 * abs(kept).max())
        return count * (7 - fine * math.log2(fine) - (1 - fine) * math.log2(1 - fine))

    return bits


GROUPS = 32 * SIZE / 128
AXES = 32 * (ROWS + COLUMNS)
TOP_1_PERCENT = 32 * SIZE / 100 + math.log2(math.comb(SIZE, SIZE // 100))
BITS = {
    **dict.fromkeys(["raw", "none", "rules", "allow_list"], 32 * SIZE),
    **dict.fromkeys(["float16", "bfloat16"], 16 * SIZE),
    **dict.fromkeys(
        ["quantize", "vectorwise", "first_moment_4bit", "standard_policy", "rotate"],
        4 * SIZE + GROUPS,
    ),
    **dict.fromkeys(["topk", "feedback"], TOP_1_PERCENT),
    **dict.fromkeys(["qsgdwec", "qsgdwec_mod"], 9 * SIZE + 32),
    **dict.fromkeys(["terngrad", "terngrad_mod"], 2 * SIZE + 32),
    **dict.fromkeys(["nuqsgd_mod", "apot"], 5 * SIZE + 32),
    **dict.fromkeys(["second_moment_4bit", "sm3"], 4 * SIZE + AXES),
    **dict.fromkeys(["max_norm", "qsgd_max_norm", "qsgd_max_norm_biased"], 9 * SIZE + 32),
    **dict.fromkeys(["nuqsgd_max_norm", "nuqsgd_max_norm_biased"], 5 * SIZE + 32),
    **dict.fromkeys(["qsgd_max_norm_two_scale", "qsgd_max_norm_multi_scale"], two_scale_bits(SIZE)),
    "global_rand_k_max_norm": 9 * 10_000 + 32 + 96,
    "global_rand_k_max_norm_two_scale": two_scale_bits(10_000),
    "qsgdbp_all_reduce": 64 * math.ceil(SIZE / 7) + 32,
    "qsgdbp_all_reduce(clients=1000)": 64 * SIZE / 3 + 32,
    "randk": 32 * SIZE / 100 + 64,
    # The entropy of a normal distribution, at a step of 1/64 of its mean magnitude.
    "auto": SIZE * math.log2(64 * math.pi * math.sqrt(math.e)),
    "entropy": SIZE,
    "lowrank": SIZE,
    "sketch": SIZE,
    "fold": 64 * math.ceil(SIZE / 512) + 32,
    "qsgd": elias_bits,
    "qsgdbp": four_mode_bits,
    "spike_packing": SIZE,
    "adafactor": 2 * SIZE + AXES,
    "adafactor(signed=false)": AXES,
    "sm3(0, signed=false)": AXES,
    "symmetric": 4 * SIZE + 32,
    "nf4": 4.5 * SIZE,
    "eden": SIZE + 96,
    "eden(3)": 3 * SIZE + 96,
}


@pytest.mark.parametrize("spec", sorted({*BUILT_IN, *BITS}))
def test_size_follows_the_formula(spec):
    x, compressor = suited(spec, normal(ROWS, COLUMNS)), fedcomp.from_spec(spec)
    compressed = compressor.compress(x, seed=0)
    bits = BITS[spec](x, compressor.decompress(compressed)) if callable(BITS[spec]) else BITS[spec]
    if spec in ("auto", "entropy", "lowrank", "topk", "feedback") or spec.endswith("_scale"):
        assert compressed.nbytes == pytest.approx(bits / 8, rel=0.04)
    elif spec == "sketch":  # It aims at the entropy, which Rice codes exceed by a little.
        assert compressed.nbytes == pytest.approx(bits / 8, rel=0.02)
    else:
        assert 0 <= compressed.nbytes - bits / 8 <= 14
    header = len(fedcomp.encode({"0": x}, spec, seed=0)) - compressed.nbytes
    assert header < 35 + len(str(compressed._encoded.method))


def table(name, bits, signed=True):
    return levels.table(name, levels.Request(bits, signed)).values


@pytest.mark.parametrize(
    ("variant", "signed", "grid"),
    [
        ("zero", True, np.linspace(-1, 1, 7)),
        ("shifted", True, np.linspace(-1, 1, 9)[1:]),
        ("zero", False, np.linspace(0, 1, 8)),
    ],
)
def test_variant_grids(variant, signed, grid):
    for name, curve in (
        ("power-2", np.square),
        ("power-3", lambda t: t**3),
        ("log", lambda t: np.expm1(t) / np.expm1(1)),
    ):
        np.testing.assert_allclose(
            table(f"{name}-{variant}", 3, signed), np.sign(grid) * curve(abs(grid)), atol=1e-7
        )


def test_nf4_levels_are_normal_quantiles():
    halves = [[NormalDist().inv_cdf(p) for p in np.linspace(0.5, 0.9677083, n)] for n in (8, 9)]
    expected = np.array([-level for level in halves[0][:0:-1]] + halves[1])
    np.testing.assert_allclose(table("nf4", 4), expected / expected[-1], atol=1e-6)


@pytest.mark.parametrize("bits", range(1, 9))
def test_each_normal_level_is_the_mean_of_its_cell(bits):
    from scipy.stats import truncnorm

    values = table("normal", bits).astype(float)
    edges = np.array([-np.inf, *(values[1:] + values[:-1]) / 2, np.inf])
    np.testing.assert_allclose(truncnorm.mean(edges[:-1], edges[1:]), values, atol=2e-5)


@pytest.mark.parametrize("size", [4096, 4097, 8191])
@pytest.mark.parametrize(("bits", "distortion"), [(1, 1 - 2 / np.pi), (2, 0.1175), (4, 0.009497)])
def test_eden_has_its_theoretical_error_on_any_vector(bits, distortion, size):
    spike = np.zeros(size, np.float32)
    spike[[0, 1]] = 1, 0.9
    for x in normal(size), spike, np.ones(size, np.float32), np.exp(normal(size, scale=3)):
        error = np.mean(
            [relative_error(round_trip(f"eden({bits})", x, seed=s), x) for s in range(8)]
        )
        assert error == pytest.approx(distortion / (1 - distortion), rel=0.06)


@pytest.mark.parametrize("size", [32, 100, 255])
def test_eden_is_unbiased_on_a_sparse_vector(size):
    x, draws = np.zeros(size, np.float32), 700
    x[[0, 1]] = 1, 0.5
    mean = np.mean([round_trip("eden", x, seed=seed) for seed in range(draws)], axis=0)
    assert relative_error(mean, x) < 3 * 0.571 / draws


def test_casts_are_plain_and_never_overflow():
    x = normal(500, scale=100)
    for spec, dtype in ("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16):
        assert_identical(round_trip(spec, x), x.astype(dtype).astype(np.float32))
    assert_identical(round_trip("float16", x * 1e4), x * 1e4)


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("nearest", [-1, -1, -0.5, -0.5, 0.5, 0.5, 0.5, 1]),
        ("real-nearest", [-1, -1, -0.5, -0.5, 0.5, 0.5, 0.5, 1]),
        ("up", [-1, -0.5, -0.5, 0.5, 0.5, 0.5, 1, 1]),
        ("down", [-1, -1, -0.5, -0.5, -0.5, 0.5, 0.5, 1]),
        ("truncate", [-1, -0.5, -0.5, -0.5, 0.5, 0.5, 0.5, 1]),
    ],
)
def test_rounding_rules_on_a_custom_table(rounding, expected):
    x = np.float32([-3, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1])
    assert (
        round_trip(
            f"quantize(scale=id, levels=[-1, -0.5, 0.5, 1], rounding={rounding})", x
        ).tolist()
        == expected
    )


@pytest.mark.parametrize("least", [1, 2])
def test_sr1_and_sr2_raise_the_code(least):
    x = np.linspace(0, 7, 999, dtype=np.float32)
    plain, raised = (
        round_trip(f"quantize(3, tensor, signed=false, rounding={r})", x, seed=0)
        for r in ("real-sr", f"sr{least}")
    )
    np.testing.assert_allclose(raised, np.maximum(plain, least), rtol=1e-6)


@pytest.mark.parametrize("coder", ["split", "elias", "four-mode"])
@pytest.mark.parametrize(
    "options", ["levels=uniform", "levels=apot", "levels=linear", "levels=log, signed=false"]
)
def test_the_coder_does_not_change_the_values(coder, options):
    spec = f"quantize(scale=tensor, {options}, coder=%s)"
    x = suited(spec % coder, normal(1001) ** 3)
    assert_identical(round_trip(spec % coder, x, seed=1), round_trip(spec % "merged", x, seed=1))


def test_higher_ranks_and_vectors():
    x = normal(4, 5, 6)
    np.testing.assert_array_equal(
        round_trip("adafactor", x), round_trip("adafactor", x.reshape(4, 30)).reshape(x.shape)
    )
    for scale in "dim1", "dim01", "dim10", "adafactor":
        ours, groups = (
            round_trip(f"quantize(scale={s}, group=7)", x.ravel(), seed=0) for s in (scale, "group")
        )
        assert_identical(ours, groups)
    assert_identical(round_trip("sm3(0)", x.ravel()), x.ravel())


def test_a_running_maximum_is_kept_apart_from_feedback():
    state, spec = {}, fedcomp.from_spec("feedback(inner=apot(history=true))")
    round_trip(spec, np.float32([48, 1]), state=state)
    assert round_trip(spec, np.float32([5.2, 1]), state=state).tolist() == [6, 1]
    np.testing.assert_allclose(state["0"], [-0.8, 0], atol=1e-6)


def test_levels_can_be_shown_without_their_scale():
    x = np.float32([70, -30, 0, 10])
    for spec in "quantize", "quantize(scale=tensor)":
        compressor = fedcomp.from_spec(spec)
        np.testing.assert_allclose(
            compressor.decompress(compressor.compress(x), scaled=False), x / 70
        )


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("quantize(levels=dinamic)", "did you mean dynamic"),
        ("quantize(levels=[1, 0])", "ascending"),
        ("quantize(levels=log, decades=2)", "decades is not an option"),
        ("quantize(levels=dynamic, decades=4)", "from 1 to 3"),
        ("quantize(levels=float, exponent_bits=4)", "from 1 to 3"),
        ("quantize(3, levels=nf4)", "have 4 bits"),
        ("quantize(levels=log, coder=elias)", "mirrored around zero"),
        ("quantize(history=true)", "history needs"),
        ("quantize(scale=0)", "scale must be a number"),
        ("apot(4, 3)", "divide the 4 bits"),
        ("feedback(inner=second_moment_4bit)", "error feedback gives negative values"),
        ("rotate(inner=spike_packing)", "a rotation gives negative values"),
        ("topk(values=sm3(history=true))", "needs whole tensors"),
    ],
)
def test_senseless_recipes_are_refused(spec, cause):
    with pytest.raises(ValueError, match=cause):
        fedcomp.from_spec(spec)


@pytest.mark.parametrize("name", levels.FAMILIES)
def test_every_level_set_has_a_transfer_curve(name, tmp_path):
    x, y = fedcomp.plot_transfer(f"quantize(levels={name}, rounding=nearest)", tmp_path / "a.svg")
    assert len(x) == 1000
    assert np.all(np.diff(y) >= 0)
    assert y[-1] > 0.9


def test_the_transfer_command(tmp_path, capsys):
    assert main(["transfer", "Power-2", "--plot", str(tmp_path / "a.png")]) == 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert main(["transfer", "topk", "--plot", str(tmp_path / "b.png")]) == 1
    assert "no level set" in capsys.readouterr().err
