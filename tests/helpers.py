"""What several test files share. Nothing here imports Flower."""

from dataclasses import dataclass

import msgpack
import numpy as np

import fedcomp
from fedcomp._compressors.catalog import built_in
from fedcomp._compressors.parts.levels import FAMILIES
from fedcomp._compressors.parts.scales import SCALES
from fedcomp._wire import envelope

BUILT_IN = [method.name for method in built_in()]

# The shared suite and the frozen payloads cover each of these, and every registered name.
SPECS = [
    *BUILT_IN,
    "topk(sparse_rate=0.9)",
    "topk(sparse_rate=0.5, values=quantize(bits=3))",
    "topk(0.5, values=eden(2))",
    "randk(sparse_rate=0.5, values=entropy(bits=4), rescale=true)",
    "randk(0.5, values=qsgd(4))",
    *(f"quantize(bits={bits})" for bits in range(1, 9)),
    "quantize(bits=5, rounding=nearest, group=32)",
    *(f"quantize(3, scale={scale}, group=5)" for scale in SCALES),
    *(f"quantize(levels={levels})" for levels in FAMILIES),
    "quantize(levels=[-1, -0.1, 0.3, 1])",
    "quantize(5, levels=exp, signed=false, coder=elias)",
    "quantize(12, levels=uniform, coder=split)",
    "entropy(bits=2)",
    "entropy(bits=2, rounding=nearest)",
    "feedback(inner=quantize(bits=3))",
    "feedback(inner=sm3(history=true))",
    "sm3(0, signed=false)",
    "eden(8)",
    "rules(when(rank(2), nf4), otherwise=terngrad)",
    "max_norm([2, 4, 8], coder=entropy)",
    "max_norm(3, k=50, rescale=true, coder=lanes, clients=100)",
    "feedback(inner=max_norm(4, norm=2.5, k=40, key=7, round=9))",
    "mean_sign(gain=0.5)",
]


def is_signed(compressor):
    return fedcomp.from_spec(compressor).accepts_negative


def suited(compressor, x):
    """Return ``x``, or its magnitudes for a compressor that refuses negative values."""
    return x if is_signed(compressor) else np.asarray(abs(x)).astype(x.dtype)


def round_trip(spec, x, **options):
    compressor = fedcomp.from_spec(spec)
    return compressor.decompress(compressor.compress(x, **options))


def normal(*shape, seed=0, scale=1.0, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype)


def small_model():
    return {
        "layer.weight": normal(200, 250, scale=0.1),
        "layer.bias": normal(200, scale=0.1, seed=1),
    }


def drift(model, client, call):
    """Training, as a random walk with a part that all clients share."""
    return {
        name: (
            x
            + normal(*x.shape, seed=[call, i], scale=0.002)
            + normal(*x.shape, seed=[call, i, client + 1], scale=0.001)
        ).astype(x.dtype)
        for i, (name, x) in enumerate(model.items())
    }


def assert_identical(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def assert_same_model(actual, expected):
    assert list(actual) == list(expected)
    for name in expected:
        assert_identical(actual[name], expected[name])


def relative_error(actual, expected):
    """The squared error over the squared norm."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.sum((actual - expected) ** 2) / np.sum(expected**2)


def tamper(data, change):
    """Apply ``change`` to a payload's body in place, and mend the checksum."""
    _, _, kind, body, _ = msgpack.unpackb(data)
    change(body)
    return envelope.seal(envelope.Kind(kind), body)


@fedcomp.register("mean_sign")
@dataclass(frozen=True)
class MeanSign(fedcomp.Compressor):
    """A user's own compressor."""

    gain: float = 1.0

    def compress_array(self, x, seed):
        return [np.abs(x).mean(), np.packbits(x > 0)]

    def decompress_array(self, parts, shape):
        size, signs = parts
        positive = np.unpackbits(signs, count=int(np.prod(shape))).reshape(shape)
        return np.where(positive, size, -size) * self.gain


def pulled(start, stiffness, pace=0.002):
    """Return training with a known response: a walk that is pulled back to ``start``.

    All clients take the same step, so the model's move has an energy of about ``pace`` squared.
    """

    def train(model, client, call):
        steps = (normal(*x.shape, seed=[call, i], scale=pace) for i, x in enumerate(model.values()))
        return {
            name: (x + step - stiffness * (x - start[name])).astype(x.dtype)
            for (name, x), step in zip(model.items(), steps, strict=True)
        }

    return train


def energy(x):
    return np.mean(np.square(x, dtype=float))
