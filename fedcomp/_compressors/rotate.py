"""A random rotation before another compressor."""

import math
from dataclasses import dataclass

import numpy as np

from fedcomp._arrays.tensors import FLOAT32, Array, Shape, TensorSpec
from fedcomp._spec.registry import register
from fedcomp._wire.fields import expect_int, expect_list

from .base import Compressor, Parts, from_spec, require_signed
from .context import EncodeContext
from .nesting import checked_part, read_nested, write_nested
from .quantize import Quantize

# Shorter vectors have too few rotations to come out normal, and travel exactly.
_SHORTEST = 32


@register("rotate")
@dataclass(frozen=True, eq=False, repr=False)
class Rotate(Compressor):
    """Spreads a tensor's energy with a seeded rotation, and compresses that with ``inner``."""

    inner: Compressor | str = "quantize"

    def __post_init__(self) -> None:
        self._settle(inner=checked_part("inner", self.inner))
        require_signed(from_spec(self.inner), "a rotation")

    @property
    def unbiased(self) -> bool:
        """After a rotation, an error at right angles to the input averages out."""
        inner = from_spec(self.inner)
        return inner.unbiased or (isinstance(inner, Quantize) and inner.rescale)

    def compress_array(self, x: Array, seed: int) -> Parts:
        from fedcomp_kernels.cpu.rotation import rotate

        turn = seed >> 32
        rotated = rotate(x.astype(np.float32, copy=False).reshape(-1), turn)
        return [turn, *write_nested(from_spec(self.inner), rotated, EncodeContext(seed))]

    def decompress_array(self, parts: Parts, shape: Shape) -> Array:
        from fedcomp_kernels.cpu.rotation import unrotate

        turn, *nested = expect_list(parts, 3, "the parts")
        rotated = read_nested(
            from_spec(self.inner), nested, TensorSpec(FLOAT32, (math.prod(shape),))
        )
        with np.errstate(over="ignore", invalid="ignore"):
            return unrotate(rotated, expect_int(turn, 0, 2**32 - 1, "the seed")).reshape(shape)

    def can_compress(self, size: int, peak: float) -> bool:
        return size >= _SHORTEST
