"""Tries a compressor on some arrays, for its bytes, error and speed."""

import contextlib
import time
from collections.abc import Container, Mapping
from dataclasses import dataclass

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array
from fedcomp._compressors.base import Compressor

from .payload import Payload, encode

_CHUNK = 2**18
_WARM_UP = 2**20


@dataclass(frozen=True)
class Trial:
    """``error`` is squared error over squared norm, for the tensors that may be rounded.

    ``worst`` is the tensor for which that is largest, and its own figure.
    """

    values: int
    nbytes: int
    error: float
    encode_seconds: float
    decode_seconds: float
    worst: tuple[str, float] | None

    @property
    def bits(self) -> float:
        return 8 * self.nbytes / max(self.values, 1)

    @property
    def ratio(self) -> float:
        return 4 * self.values / self.nbytes


def measure(
    arrays: Mapping[str, Array], compressor: Compressor, seed: int, unscored: Container[str] = ()
) -> Trial:
    """Try it after a warm-up, which loads or compiles its code."""
    sample, room = {}, _WARM_UP
    for name, x in sorted(arrays.items(), key=lambda item: -item[1].size):
        if room > 0:
            sample[name] = x if x.size <= room else x.reshape(-1)[:room]
            room -= x.size
    with contextlib.suppress(ValueError):  # The trial itself will say what is wrong.
        attempt(sample, compressor, seed)
    return attempt(arrays, compressor, seed, unscored)[1]


def attempt(
    arrays: Mapping[str, Array],
    compressor: Compressor,
    seed: int | None,
    unscored: Container[str] = (),
) -> tuple[bytes, Trial]:
    """Encode once, and decode one tensor at a time so that no second model is held.

    Tensors that are ``unscored`` count towards the bytes, but not the error.
    """
    started = time.perf_counter()
    data = encode(arrays, compressor, seed=seed)
    encoded = time.perf_counter()
    payload = Payload(data)
    decoding, sums = time.perf_counter() - encoded, np.zeros(2)
    errors = {}
    for name, x in arrays.items():
        before = time.perf_counter()
        decoded = payload[name]
        decoding += time.perf_counter() - before
        if name not in unscored and tensors.can_round(x):
            own = _squares(x.reshape(-1), decoded.reshape(-1))
            sums += own
            errors[name] = float(own[0] / own[1]) if own[1] else 0.0
        del decoded
    error = float(sums[0] / sums[1]) if sums[1] else 0.0
    values = sum(x.size for x in arrays.values())
    worst = max(errors.items(), key=lambda item: item[1], default=None)
    return data, Trial(values, len(data), error, encoded - started, decoding, worst)


def _squares(x: Array, decoded: Array) -> tuple[float, float]:
    error = norm = 0.0
    for start in range(0, len(x), _CHUNK):
        wanted = x[start : start + _CHUNK].astype(np.float64)
        gap = decoded[start : start + _CHUNK].astype(np.float64)
        gap -= wanted
        error += np.einsum("i,i", gap, gap)
        norm += np.einsum("i,i", wanted, wanted)
    return error, norm
