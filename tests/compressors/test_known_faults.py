"""Mistakes found in the reference implementations, and the right behaviour in each case."""

import math
import tracemalloc

import numpy as np
import pytest

import fedcomp
from fedcomp._compressors.parts import levels
from fedcomp._compressors.parts.scales import SCALES
from fedcomp._compressors.summable.maxnorm import MaxNorm
from fedcomp_kernels.coders import bitstreams, lanes
from helpers import assert_identical, normal, round_trip, tamper


def bits_per_value(spec, x):
    return 8 * fedcomp.from_spec(spec).compress(x).nbytes / x.size


class TestGradientCompression:
    def test_elias_tells_zero_from_one(self):
        x = np.float32([0, 1, 0, -2, 0, 2, 0])
        assert_identical(round_trip("qsgd(2)", x), x)

    def test_the_top_level_has_a_codeword_and_is_divided_once(self):
        for bits in 1, 8, 16:
            assert round_trip(f"qsgd({bits})", np.float32([0, -5, 0])).tolist() == [0, -5, 0]

    @pytest.mark.parametrize("spec", ["qsgd", "nuqsgd_mod", "terngrad", "qsgdbp"])
    def test_zero_and_huge_input(self, spec):
        assert not round_trip(spec, np.zeros(9, np.float32)).any()
        huge = np.float32([3e20, -4e20])
        mean = np.mean(
            [round_trip(spec, huge, seed=seed) for seed in range(200)], axis=0, dtype=float
        )
        np.testing.assert_allclose(mean, huge, rtol=0.15)

    def test_integers_do_not_wrap(self):
        assert round_trip("nuqsgd_mod(7)", np.float32([1, 0])).tolist() == [1, 0]
        assert round_trip("quantize(7, 1, uniform)", np.float32([9, -9])).tolist() == [1, -1]

    @pytest.mark.parametrize(
        ("spec", "needed"),
        [
            ("qsgdwec", 9),
            ("qsgdwec_mod", 9),
            ("nuqsgd_mod", 5),
            ("terngrad", 2),
            ("terngrad_mod", 2),
        ],
    )
    def test_defaults_send_only_the_bits_that_the_levels_need(self, spec, needed):
        assert bits_per_value(spec, normal(20_000)) == pytest.approx(needed, abs=0.01)

    def test_feedback_subtracts_decoded_values(self):
        state, x = {}, normal(99, scale=1e-3)
        sent = round_trip("feedback(inner=qsgdwec(3))", x, state=state)
        assert_identical(state["0"], x - sent)

    def test_four_mode_refuses_what_does_not_fit_and_keeps_negatives(self):
        for value in 256, -1:
            with pytest.raises(ValueError, match="from 0 to 255"):
                bitstreams.four_mode_encode(np.array([1, value]))
        with pytest.raises(ValueError, match="up to 255"):
            fedcomp.from_spec("qsgdbp(9)")
        x = np.arange(-255, 256, dtype=np.float32)
        np.testing.assert_allclose(round_trip("qsgdbp", x), x, rtol=1e-6)

    def test_sums_do_not_wrap_and_the_shared_norm_clips(self):
        payload = fedcomp.encode({"x": np.float32([1, -1, 7] * 9)}, "qsgd_max_norm(6, norm=1)")
        assert fedcomp.decode_sum([payload] * 3)["x"].tolist() == [3, -3, 3] * 9
        assert round_trip("nuqsgd_max_norm(7)", np.float32([1, 0])).tolist() == [1, 0]

    def test_shared_integers_and_masks_are_packed(self):
        assert bits_per_value("qsgd_max_norm", normal(20_000)) == pytest.approx(9, abs=0.01)
        assert 7 < bits_per_value("qsgd_max_norm_two_scale", normal(20_000)) < 8

    @pytest.mark.parametrize("value", [0.19, 0.21, 0.25])
    def test_values_near_a_change_of_scale_are_unbiased(self, value):
        x = np.full(100_000, value, np.float32)  # The scale changes at 3 / 15.
        y = round_trip("qsgd_max_norm_two_scale([2, 4], norm=1)", x, seed=0)
        assert y.mean() == pytest.approx(value, abs=0.002)

    def test_multi_scale_keeps_no_state_and_leaves_its_list_alone(self):
        bits = [8, 2, 4]
        compressor, x = MaxNorm(bits), normal(999)
        first, second = (fedcomp.encode({"x": x}, compressor, seed=0) for _ in range(2))
        assert first == second
        assert bits == [8, 2, 4]
        assert compressor == fedcomp.from_spec("max_norm([2, 4, 8])")

    def test_global_blocks_zero_the_rest_cover_the_model_and_are_reshuffled(self):
        model = [np.ones(70, np.float32), np.ones((3, 5), np.float32), np.ones(10, np.float32)]
        kept = np.array(
            [
                np.concatenate(round_trip(f"global_rand_k_max_norm(k=20, round={r})", model), None)
                for r in range(10)
            ]
        )
        assert kept.sum(axis=1).tolist() == [20, 20, 20, 20, 15] * 2
        assert (kept[:5].sum(axis=0) == 1).all()
        assert (kept[5:].sum(axis=0) == 1).all()
        assert (kept[:5] != kept[5:]).any(axis=1).all()

    def test_clients_share_a_block_but_not_their_noise(self):
        x, spec = (
            np.full(9999, 0.5, np.float32),
            "global_rand_k_max_norm(2, norm=1, k=999, round=3)",
        )
        first, second = (round_trip(spec, x, seed=seed) for seed in (0, 1))
        assert_identical(first != 0, second != 0)
        assert 400 < np.sum(first != second) < 600

    @pytest.mark.parametrize("bits", [1, 7, 8, 16])
    def test_lanes_neither_wrap_nor_carry_when_words_are_added(self, bits):
        top, compressor = 2**bits - 1, fedcomp.from_spec(f"qsgdbp_all_reduce({bits}, clients=5)")
        x = np.float32([1, -1, -1, 1, 1, 0, -1] * 3)
        clients, data = compressor.compress_array(x, 0)[3]
        width = math.ceil(math.log2(2 * 5 * top + 1))
        words = np.frombuffer(data, "<u8") * np.uint64(clients)
        assert (lanes.unpack(words, width, len(x)) - 5 * top == 5 * top * x).all()
        with pytest.raises(ValueError, match="cannot hold"):
            lanes.pack(np.array([256]), 8)


class TestSecretFlow:
    def test_random_positions_are_distinct(self):
        assert_identical(round_trip("randk(0)", normal(30, 30)), normal(30, 30))
        assert np.count_nonzero(round_trip("randk(0.5)", np.ones(1000)) == 1) == 500

    def test_keeping_none_keeps_nothing(self):
        assert not round_trip("topk(0.999)", normal(100)).any()

    @pytest.mark.parametrize("shape", [(), (8,), (2, 2, 2)])
    def test_any_rank_and_float16_give_plain_arrays(self, shape):
        result = round_trip("topk(0.4)", normal(*shape, dtype=np.float16))
        assert (type(result), result.shape, result.dtype) == (np.ndarray, shape, np.float16)


class TestSpikingJelly:
    def test_the_threshold_is_a_half(self):
        x = np.float32([0.2, 0.5, 0.7, 2, 0, 1, 0.51, 0, 0.1])
        assert_identical(round_trip("spike_packing", x), np.float32([0, 0, 1, 1, 0, 1, 1, 0, 0]))

    @pytest.mark.parametrize("dtype", [np.float16, np.float32, np.uint8, np.int64, bool])
    def test_the_dtype_comes_back_from_one_bit_a_value(self, dtype):
        x = (normal(8000) > 0).astype(dtype)
        assert_identical(round_trip("spike_packing", x), x)
        assert bits_per_value("spike_packing", x) < 1.01

    def test_a_short_buffer_is_refused(self):
        data = fedcomp.encode({"x": np.ones(17, np.float32)}, "spike_packing")
        with pytest.raises(fedcomp.PayloadError, match="2 bytes do not make 17"):
            fedcomp.decode(tamper(data, lambda body: body[1][0][3].__setitem__(2, b"\xff\xff")))


class TestLowBitOptimizers:
    @pytest.mark.parametrize("group", [8, 9])
    def test_linear_nearest_rounding_works_and_ties_go_to_even(self, group):
        x = np.float32([7, 0.5, 1.5, -2.5, -3.5, 1.2, -6.9])
        result = round_trip(f"quantize(rounding=nearest, group={group})", x)
        np.testing.assert_allclose(result, [7, 0, 2, -2, -4, 1, -7], rtol=1e-6)

    @pytest.mark.parametrize("scale", sorted(SCALES.keys() - {"id", "rms", "adafactor"}))
    def test_a_zero_row_and_column_spoil_nothing(self, scale):
        x = normal(6, 8)
        x[2] = x[:, 5] = 0
        result = round_trip(f"quantize(8, {scale}, group=4, rounding=nearest)", x)
        np.testing.assert_allclose(result, x, atol=0.03)
        assert not result[2].any()

    def test_a_zero_scale_gives_zero_even_where_the_table_has_none(self):
        x = abs(normal(6, 8))
        x[2] = 0
        for spec in (
            "second_moment_4bit",
            "quantize(scale=dim01, levels=log)",
            "adafactor(signed=false)",
        ):
            assert_identical(round_trip(spec, x)[2], x[2])

    def test_float_subnormals_continue_the_first_binade(self):
        steps = np.diff(levels.table("float", levels.Request(5, False, 2)).numerators)
        assert len(set(steps[:16])) == 1

    @pytest.mark.parametrize("signed", [True, False])
    def test_dynamic_tables_are_always_full(self, signed):
        for bits in range(2, 9):
            for decades in range(1, bits):
                table = levels.table("dynamic", levels.Request(bits, signed, decades)).numerators
                assert len(set(table)) == len(table) == 2**bits

    def test_the_signed_dynamic_table_clips_and_is_not_called_unbiased(self):
        assert round_trip("quantize(levels=nonlinear)", np.float32([-1]))[0] == np.float32(-0.8875)
        assert not fedcomp.from_spec("quantize(levels=dynamic)").unbiased
        assert fedcomp.from_spec("quantize(levels=dynamic, signed=false)").unbiased

    def test_senseless_combinations(self):
        for rounding in "sr1", "sr2":
            with pytest.raises(ValueError, match="not defined for signed linear"):
                fedcomp.from_spec(f"quantize(rounding={rounding})")
        assert set(round_trip("quantize(1, tensor)", np.linspace(-1, 1, 99))) == {-1, 1}
        with pytest.raises(ValueError, match=r"unsigned levels, but 'v' holds -0\.5"):
            fedcomp.encode({"v": np.float32([1, -0.5])}, "quantize(signed=false)")

    def test_exp_levels_fit_around_zeros_and_have_names(self):
        x = np.float32([0, 0.01, 0.1, 1, 0])
        np.testing.assert_allclose(
            round_trip("quantize(2, id, exp, nearest, signed=false)", x), x, rtol=1e-6
        )
        assert round_trip("quantize(4, id, exp-zero, nearest)", -x)[0] == 0
        assert np.isfinite(round_trip("quantize(levels=log)", x)).all()

    def test_an_empty_excluded_suffix_excludes_nothing(self):
        data = fedcomp.encode({"weight": normal(99, 99)}, "standard_policy(exclude=[''])")
        assert len(data) < 99 * 99

    def test_input_is_not_clipped_in_place(self):
        x = np.float32([5, -5, 0.1])
        assert round_trip("quantize(scale=id)", x)[:2].tolist() == [1, -1]
        assert x[0] == 5

    def test_groups_restore_the_shape_and_the_step_is_a_plain_number(self):
        assert round_trip("quantize(group=4)", normal(3, 5, 2)).shape == (3, 5, 2)
        assert round_trip(
            "symmetric(2, step=1, rounding=nearest)", np.float32([0.4, -9])
        ).tolist() == [0.5, -1.5]

    @pytest.mark.parametrize("bits", [3, 5, 6, 7])
    def test_odd_widths_are_really_packed(self, bits):
        assert bits_per_value(f"quantize({bits}, tensor, dynamic)", normal(20_000)) < bits + 0.01

    @pytest.mark.parametrize("scale", ["group", "l2"])
    def test_table_search_takes_no_memory_for_each_level(self, scale):
        x, spec = normal(100_000), f"quantize(8, {scale}, dynamic)"
        round_trip(spec, x)  # Compile first.
        tracemalloc.start()
        round_trip(spec, x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 128 * x.size  # Even a byte for each of the 256 levels would be twice this.


class TestApot:
    def test_input_beyond_alpha_is_clipped(self):
        assert round_trip("apot(4, 2, alpha=1)", np.float32([1.5, -7])).tolist() == [1, -1]

    @pytest.mark.parametrize(
        ("options", "count", "width"),
        [("signed=false", 16, 4), ("", 31, 5), ("termwise=true", 39, 6)],
    )
    def test_codes_ascend_without_duplicates(self, options, count, width):
        apot = fedcomp.from_spec(f"apot({options})")
        x = np.linspace(-apot.signed, 1, 20_000, dtype=np.float32)
        _, table, codes = apot._read(apot.compress_array(x, 0), x.shape)
        assert np.all(np.diff(codes.astype(int)) >= 0)
        assert len(set(codes)) == len(set(table.values)) == count
        assert bits_per_value(apot, x) == pytest.approx(width, abs=0.01)

    def test_decoding_gives_new_floats_each_time(self):
        apot = fedcomp.from_spec("apot")
        compressed = apot.compress(np.float32([48, 9, -3, 33]) / 48)
        apot.decompress(compressed)[:] = 7
        np.testing.assert_allclose(apot.decompress(compressed) * 48, [48, 9, -3, 33], rtol=1e-6)
