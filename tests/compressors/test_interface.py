"""What holds for every compressor."""

import copy
import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import fedcomp
from fedcomp._compressors.base import RAW
from helpers import SPECS, assert_identical, normal, relative_error, suited

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


@pytest.fixture(params=SPECS)
def compressor(request):
    return fedcomp.from_spec(request.param)


def test_it_is_an_immutable_description(compressor):
    for twin in fedcomp.from_spec(str(compressor)), pickle.loads(pickle.dumps(compressor)):
        assert twin == compressor
        assert hash(twin) == hash(compressor)
    assert compressor != fedcomp.from_spec("quantize(bits=7, group=8)")
    for name in {"bits", "inner", "sparse_rate", "cases"} & vars(compressor).keys():
        with pytest.raises(AttributeError):
            setattr(compressor, name, 1)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (100,), (127,), (129,), (2, 3, 4, 5)])
def test_shape_and_dtype_come_back_and_the_bytes_agree(compressor, shape):
    for dtype in FLOATS:
        x = suited(compressor, normal(*shape, dtype=dtype))
        y = compressor.decompress(compressor.compress(x, seed=1))
        assert (type(y), y.shape, y.dtype, y.flags.writeable) == (np.ndarray, shape, x.dtype, True)
        # Methods that aim at a rate leave room in their budget for the header.
        if not any(name in str(compressor) for name in ("entropy", "lowrank")):
            assert_identical(fedcomp.decode(fedcomp.encode({"0": x}, compressor, seed=1))["0"], y)


@pytest.mark.parametrize("dtype", FLOATS[2:])
def test_the_one_array_methods_do_what_compress_does(compressor, dtype):
    x = suited(compressor, normal(80, 64, dtype=dtype))
    y = compressor.decompress_array(compressor.compress_array(x, 1), x.shape)
    expected = relative_error(compressor.decompress(compressor.compress(x, seed=1)), x)
    assert y.shape == x.shape
    assert relative_error(y, x) == pytest.approx(expected, rel=0.5)


def test_the_container_comes_back(compressor):
    items = [abs(normal(5, 6)), np.arange(4), torch.ones(3, requires_grad=True)]
    for container in list, tuple:
        results = compressor.decompress(compressor.compress(container(items)))
        assert type(results) is container
        assert [result.shape for result in results] == [(5, 6), (4,), (3,)]
        assert_identical(results[1], items[1])
    assert compressor.decompress(compressor.compress([])) == []


def test_layout_and_byte_order_do_not_matter_and_the_input_is_untouched(compressor):
    x = suited(compressor, normal(20, 30))
    expected = fedcomp.encode({"x": x}, compressor, seed=3)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    variants = [np.asfortranarray(x), x.astype(">f4"), np.repeat(x, 2, 1)[:, ::2], unaligned]
    variants += [x[::-1].copy()[::-1], np.ma.array(x), torch.tensor(x.T.copy()).T]
    for variant in variants:
        before = copy.deepcopy(variant)
        assert fedcomp.encode({"x": variant}, compressor, seed=3, state={}) == expected
        assert (variant == before).all()
    assert compressor.decompress(compressor.compress(np.asfortranarray(x))).flags.f_contiguous


def test_zeros_stay_zeros_and_cost_almost_nothing(compressor):
    x = np.zeros((300, 300), np.float32)
    assert_identical(compressor.decompress(compressor.compress(x)), x)
    assert len(fedcomp.encode({"x": x}, compressor)) < 40


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_half_precision_never_takes_more_than_sixteen_bits(compressor, dtype):
    assert (
        len(fedcomp.encode({"x": suited(compressor, normal(100, 100, dtype=dtype))}, compressor))
        < 20_000 + 100
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_only_raw_compresses_what_is_not_finite(compressor, bad):
    x = np.array([1, bad], np.float32)
    if compressor.method_for("0", (2,)) == RAW:
        assert_identical(compressor.decompress(compressor.compress(x)), x)
    else:
        with pytest.raises(ValueError, match="array 1 holds NaN or infinity"):
            compressor.compress([abs(normal(3)), x], state={})


def test_declared_unbiasedness_is_real(compressor):
    x, draws = suited(compressor, normal(12, 25)), 250
    found = (compressor.decompress(compressor.compress(x, seed=s)) for s in range(draws))
    results = np.array(list(itertools.islice(found, 5)))
    if (results != results[0]).any():  # Otherwise it draws no noise, and more would tell nothing.
        results = np.array([*results, *found])
    spread = results.var(axis=0, dtype=np.float64).sum() / draws
    bias = np.sum((results.mean(axis=0, dtype=np.float64) - x) ** 2)
    if compressor.unbiased:
        assert bias <= 2 * spread + 1e-12
    elif spread < 1e-12:
        assert bias > 0, "an exact compressor should say that it is unbiased"


def test_noise_follows_the_seed_and_differs_between_tensors():
    c, x = fedcomp.from_spec("quantize(bits=2)"), normal(1000)
    first, second = c.decompress(c.compress([x, x], seed=1))
    assert_identical(c.decompress(c.compress(x, seed=1)), first)
    assert (first != second).any()
    assert (c.decompress(c.compress(x)) != c.decompress(c.compress(x))).any()


@settings(derandomize=True, deadline=None, max_examples=1200)
@given(
    st.sampled_from(SPECS),
    arrays.arrays(
        st.sampled_from([np.float16, np.float32, np.float64]),
        arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=9),
    ),
)
def test_any_floats_give_finite_values_or_travel_exactly(spec, x):
    x = suited(spec, x)
    y = fedcomp.decode(fedcomp.encode({"x": x}, spec, seed=0, state={}))["x"]
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    if np.isfinite(x).all():
        assert np.isfinite(y).all()
    else:
        assert_identical(y, x)


@pytest.mark.parametrize(
    ("value", "error", "cause"),
    [
        ([[1.0]], TypeError, "is a list, not a NumPy array"),
        (np.array(["a"]), TypeError, "has dtype <U1"),
        (np.array([None]), TypeError, "has dtype object"),
        (torch.eye(2).to_sparse(), TypeError, "to_dense"),
        (np.broadcast_to(np.float32(1), (2**31 + 1,)), ValueError, "split it into parts"),
    ],
    ids=["list", "text", "objects", "sparse", "over 2^31"],
)
def test_unusable_input_is_refused_by_name(value, error, cause):
    with pytest.raises(error, match=f"'weights'.*{cause}"):
        fedcomp.encode({"weights": value}, "quantize")
