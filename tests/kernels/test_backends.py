"""The compiled and Triton kernels against the NumPy reference, bit for bit."""

import numpy as np
import pytest
import torch

from backends import assert_same, operands
from fedcomp_kernels import cpu, folding, reference
from fedcomp_kernels.operands import RUN, Centres

SIZES = [0, 1, 7, 100, 127, 128, 129, 2047, 4097, 8192]
if torch.cuda.is_available():
    SIZES += [1_000_003]
SEEDS = pytest.mark.parametrize("seed", [None, 2**63 + 5], ids=["nearest", "stochastic"])


def awkward(size):
    """Noise with a zero group, a denormal group, exact ties and very unequal groups."""
    rng = np.random.default_rng(size)
    x = rng.standard_normal(size).astype(np.float32)
    x[128:256] = 0
    x[256:384] *= 1e-41
    x[384:512] = np.round(np.clip(x[384:512] * 8, -14, 14)) / 2
    x[512:640] *= 1e30
    x[640:768] *= 1e-30
    return x


def check_quantization(kernel, x, bits, group, seed, table=None, scale=0):
    packed = reference.quantize_pack(x, bits, group, seed, table, scale)
    assert_same(kernel("quantize_pack", x, bits, group, seed, table=table, scale=scale), packed)
    values = reference.unpack_dequantize(*packed, bits, group, len(x), table)
    assert_same(kernel("unpack_dequantize", *packed, bits, group, len(x), table=table), values)


@SEEDS
@pytest.mark.parametrize("bits", range(1, 9))
def test_every_width(kernel, bits, seed):
    for size in SIZES:
        check_quantization(kernel, awkward(size), bits, 128, seed)


@pytest.mark.parametrize("group", [8, 64, 1024, 4096])
def test_other_groups(kernel, group):
    for size in group - 1, group + 1, 9001:
        check_quantization(kernel, awkward(size), 3, group, 1)


@SEEDS
@pytest.mark.parametrize("bits", range(1, 9))
def test_tables(kernel, bits, seed):
    table = np.linspace(-0.9, 1, max(2, 2**bits - bits % 2), dtype=np.float32) ** 3
    for size in 1, 129, SIZES[-1] + 3:
        check_quantization(kernel, awkward(size), bits, 64, seed, table)
    check_quantization(kernel, awkward(4099), bits, 64, seed, table, scale=1.5)


@pytest.mark.parametrize(
    ("bits", "table", "scale"), [(3, None, 0), (2, np.float32([-1, 0, 1]), 2.5)]
)
def test_many_operands_are_quantised_at_once(kernel, bits, table, scale):
    xs = operands()
    seeds, scales = list(range(len(xs))), [scale * (1 + i) for i in range(len(xs))]
    results = kernel("quantize_all", xs, bits, 128, seeds, table=table, scales=scales)
    for x, seed, given, result in zip(xs, seeds, scales, results, strict=True):
        assert_same(result, reference.quantize_pack(x, bits, 128, seed, table, given))


@SEEDS
def test_sparse_rounding_in_segments(kernel, seed, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("fedcomp_kernels.gpu.sparse._WAVE", 5000 + SIZES[-1] // 2)
    xs = [*operands(), *(np.clip(awkward(4097), -7, 7) for _ in range(3))]
    factors = [(0.0625, 1.0, 2.0**20)[i % 3] for i in range(len(xs))]
    seeds = [seed and seed + i for i in range(len(xs))]
    found = [[] for _ in xs]
    for i, work in kernel("round_segments", xs, factors, seeds, 4096):
        positions, integers = work()
        found[i].append((positions + np.int32(4096 * len(found[i])), integers))
    for x, factor, own_seed, segments in zip(xs, factors, seeds, found, strict=True):
        assert len(segments) == -(-len(x) // 4096)
        joined = tuple(map(np.concatenate, zip(*segments, strict=True)))
        assert_same(joined, reference.round_sparse(x, factor, own_seed))


def test_gathering(kernel):
    xs = operands()
    for x, whole in zip(xs, kernel("gather", xs, [None] * len(xs)), strict=True):
        assert_same(whole, reference.materialize(x))
    runs = [np.array([7, 0]) if len(x) > 2000 else None for x in xs]
    for x, chosen, sample in zip(xs, runs, kernel("gather", xs, runs), strict=True):
        whole = reference.materialize(x)
        assert_same(
            sample, whole if chosen is None else np.append(whole[7 * RUN : 8 * RUN], whole[:RUN])
        )


def test_compiled_loops_agree_across_chunks_and_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    x, table = np.clip(awkward(2**20 + 77), -7, 7), np.float32([-1, -0.1, 0, 0.3, 1])

    def kernel(name, *arguments, **named):
        return getattr(cpu, name)(*arguments, **named)

    check_quantization(kernel, x, 5, 128, 1)
    check_quantization(kernel, x, 3, 128, 1, table)
    assert_same(cpu.round_sparse(x, 0.25, 1), reference.round_sparse(x, 0.25, 1))
    assert_same(cpu.pack_bits(x), reference.pack_bits(x))


def test_single_bits(kernel):
    for size in SIZES:
        x = awkward(size)
        data = reference.pack_bits(x)
        assert_same(kernel("pack_bits", x), data)
        assert_same(kernel("unpack_bits", data, size), (x > 0.5).astype(np.float32))


def test_largest_breaks_ties_towards_the_lower_index(kernel):
    x = np.round(np.random.default_rng(0).standard_normal(1000) * 3).astype(np.float32)
    for k in 0, 1, 333, 1000:
        assert_same(kernel("largest", x, k), np.sort(np.argsort(-np.abs(x), kind="stable")[:k]))


@pytest.mark.parametrize("kind", ["noise", "ties", "hidden from the sample", "mostly zero"])
def test_largest_by_threshold(kernel, kind):
    x = np.random.default_rng(0).standard_normal(2**18 + 1001).astype(np.float32)
    if kind == "ties":
        x = np.round(x * 2)
    elif kind == "hidden from the sample":
        x[::3] *= 100
    elif kind == "mostly zero":
        x[500:] = 0
    np.testing.assert_array_equal(kernel("largest", x, 2600), reference.largest(x, 2600))


def test_magnitude_stats(kernel):
    xs = [*operands(), awkward(700)]
    for x, (peak, mass) in zip(xs, kernel("magnitude_stats_all", xs), strict=True):
        assert (peak, pytest.approx(mass, rel=1e-4)) == reference.magnitude_stats(x)
    spoilt = [np.insert(awkward(300), 150, bad) for bad in (np.nan, -np.nan, -np.inf)]
    assert not np.isfinite([stats.peak for stats in kernel("magnitude_stats_all", spoilt)]).any()


def test_short_buffers_are_refused(kernel):
    data, scales = reference.quantize_pack(awkward(300), 4, 128, None)
    for short in (data[:-1], scales), (data, scales[:-1]):
        with pytest.raises(ValueError, match="do not make 300 values"):
            kernel("unpack_dequantize", *short, 4, 128, 300)
    with pytest.raises(ValueError, match="do not make 17 bits"):
        kernel("unpack_bits", data[:2], 17)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_triton_reads_half_precision(device, dtype):
    from fedcomp_kernels import gpu

    x = torch.randn(5001, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    wide = x.float().cpu().numpy()
    actual = tuple(part.cpu().numpy() for part in gpu.quantize_pack(x, 4, 128, 9))
    assert_same(actual, reference.quantize_pack(wide, 4, 128, 9))


def test_triton_reaches_the_last_index_and_past_four_gigabytes():
    if not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] < 2**35:
        pytest.skip("needs a GPU with 32 GB free")
    from fedcomp_kernels import gpu

    x = torch.zeros(2**31 - 1, device="cuda")
    x[-1] = 63
    assert gpu.magnitude_stats_all([x]) == [(63, 63)]
    assert gpu.unpack_dequantize(*gpu.quantize_pack(x, 7, 128, 1), 7, 128, len(x)).equal(x)
    assert [part[-1] for part in list(gpu.round_segments([x], [1], [1], 2**22))[-1][1]()] == [
        2**22 - 2,
        63,
    ]
    assert [whole[-1] for whole in gpu.gather([x, x], [None, None])] == [63, 63]


FOLDS = [(1, 1), (64, 1), (100, 2), (5000, 1), (9000, 47), (8193, 129), (70_001, 1100)]
if torch.cuda.is_available():
    FOLDS += [(3_000_001, 46_876), (3_000_001, 999)]


@pytest.mark.parametrize(("size", "columns"), FOLDS)
def test_folding_and_unfolding(kernel, size, columns):
    x, seed = awkward(size), 2**63 + size
    sums = folding.fold(x, columns, seed)
    assert_same(kernel("fold", [x], [columns], [seed])[0], sums)
    assert_same(kernel("unfold", sums, size, seed), folding.unfold(sums, size, seed))


def test_many_operands_of_every_kind_are_folded_at_once(kernel):
    xs = [x for x in operands() if len(x) > 1 and not isinstance(x, Centres)][:12]
    columns, seeds = [len(x) // (40 + 30 * i) + 1 for i, x in enumerate(xs)], list(range(len(xs)))
    for found, *own in zip(kernel("fold", xs, columns, seeds), xs, columns, seeds, strict=True):
        assert_same(found, folding.fold(*own))
