"""Published methods that the curves compare with, written from their papers' descriptions.

Each client compresses by itself. PowerSGD (Vogels et al. 2019) takes a few power steps from a
random start, in place of its warm start.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

import fedcomp
from fedcomp._arrays.tensors import Array, Shape, Tensor
from fedcomp._compressors.base import EncodedTensor, Parts
from fedcomp._compressors.context import EncodeContext
from fedcomp._compressors.feedback import Feedback
from fedcomp_kernels import reference

_POWER_STEPS = 4
_CHUNK = 4096


@fedcomp.register("power_sgd")
@dataclass(frozen=True)
class PowerSgd(fedcomp.Compressor):
    """Two float32 factors of this rank for each matrix (Vogels, Karimireddy and Jaggi 2019).

    The paper takes one power step from the last round's factor. A few from a random start stand
    in for that, so that the downlink, which has no state, is not at a disadvantage.
    """

    rank: int = 2

    def compress_array(self, x: Array, seed: int) -> Parts:
        matrix = x.reshape(len(x) if x.ndim > 1 else 1, -1).astype(np.float32)
        if self.rank * sum(matrix.shape) >= x.size:
            return [matrix]
        right = np.random.default_rng(seed).standard_normal((matrix.shape[1], self.rank))
        for _ in range(_POWER_STEPS):
            left = np.linalg.qr(matrix @ right)[0]
            right = matrix.T @ left
        return [left.astype(np.float32), right.astype(np.float32)]

    def decompress_array(self, parts: Parts, shape: Shape) -> Array:
        return np.reshape(parts[0] if len(parts) == 1 else parts[0] @ parts[1].T, shape)


@fedcomp.register("scaled_sign")
@dataclass(frozen=True)
class ScaledSign(fedcomp.Compressor):
    """Signs times the mean magnitude: signSGD for error feedback (Karimireddy et al. 2019)."""

    def compress_array(self, x: Array, seed: int) -> Parts:
        return [float(np.abs(x).mean()), np.packbits(x >= 0)]

    def decompress_array(self, parts: Parts, shape: Shape) -> Array:
        bits = np.unpackbits(parts[1], count=math.prod(shape)).reshape(shape)
        return np.where(bits, 1.0, -1.0) * float(parts[0])


@fedcomp.register("chunked_topk")
class ChunkedTopk(fedcomp.SparseCompressor):
    """Keeps its share of each run of 4,096 values, as SparseLoCo does (Sarfi et al. 2025)."""

    def select(self, x: Array, k: int, seed: int) -> Array:
        kept = []
        for start in range(0, len(x), _CHUNK):
            chunk = x[start : start + _CHUNK]
            count = max(self._count(len(chunk)), 1)
            kept.append(start + reference.largest(chunk, count))
        return np.concatenate(kept)


@fedcomp.register("decayed_feedback")
@dataclass(frozen=True, eq=False, repr=False)
class DecayedFeedback(Feedback):
    """Error feedback that carries only ``decay`` times the error into the next round."""

    decay: float = 0.95

    def compress_model(
        self, model: Mapping[str, Tensor], context: EncodeContext
    ) -> dict[str, EncodedTensor]:
        if context.state is not None:
            for slot in filter(context.state.__contains__, map(context.slot, model)):
                context.state[slot] = self.decay * context.state[slot]
        return super().compress_model(model, context)
