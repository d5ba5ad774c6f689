import contextlib

import numpy as np
import pytest
from scipy.linalg import hadamard

from fedcomp_kernels import reference
from fedcomp_kernels.coders import bitstreams
from fedcomp_kernels.cpu import rotation
from helpers import normal


@pytest.mark.parametrize("width", [0, 1, 3, 8, 9, 17, 32])
def test_fixed_width_matches_the_reference(width):
    for count in 0, 1, 7, 8, 1001:
        codes = np.random.default_rng(count).integers(0, 2**width, count)
        data = bitstreams.pack(codes, width)
        assert data.tobytes() == reference.pack(codes, width).tobytes()
        np.testing.assert_array_equal(bitstreams.unpack(data, width, count), codes)


def test_elias_covers_every_magnitude():
    magnitudes = np.arange(2**16)
    data = bitstreams.elias_encode(magnitudes % 2 == 1, magnitudes)
    np.testing.assert_array_equal(
        bitstreams.elias_decode(data, 2**16), (magnitudes % 2, magnitudes)
    )


def test_streams_of_the_wrong_length_are_refused():
    values = np.arange(100)
    for stream, decode in (
        (bitstreams.elias_encode(values > 50, values), bitstreams.elias_decode),
        (bitstreams.four_mode_encode(values), bitstreams.four_mode_decode),
        (bitstreams.pack(values, 7), lambda data, count: bitstreams.unpack(data, 7, count)),
    ):
        for wrong in stream[:-1], np.concatenate([stream, stream[:1]]), stream[:0]:
            with pytest.raises(ValueError, match=r"(do|are) not"):
                decode(wrong, 100)


def test_arbitrary_bytes_give_an_error_or_bounded_magnitudes():
    rng, decoded = np.random.default_rng(0), []
    for _ in range(3000):
        with contextlib.suppress(ValueError):
            decoded.append(bitstreams.elias_decode(rng.integers(0, 256, 4, np.uint8), 3)[1])
    assert 0 < len(decoded) < 3000
    assert np.max(decoded) < 2**17


@pytest.mark.parametrize("size", [1, 2, 4, 8, 256])
def test_the_fast_transform_is_the_hadamard_matrix(size):
    x = np.round(normal(size, scale=100))
    expected = hadamard(size) @ x
    rotation.hadamard(x)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("size", [1, 3, 16, 17, 31, 1000])
def test_a_rotation_keeps_lengths_and_can_be_undone(size):
    x = normal(size)
    y = rotation.rotate(x, 5)
    assert np.linalg.norm(y) == pytest.approx(np.linalg.norm(x), rel=1e-5)
    np.testing.assert_allclose(rotation.unrotate(y, 5), x, atol=1e-5)
