"""Plain casts to half precision."""

import math
from typing import ClassVar

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, Shape
from fedcomp._spec.registry import register
from fedcomp._wire.fields import expect_list, read_array, write_array

from .base import Compressor, Parts


class _Cast(Compressor):
    takes_any_tensor = True
    _dtype: ClassVar[str]

    def compress_array(self, x: Array, seed: int) -> Parts:
        return [write_array(tensors.to_host(tensors.cast(x, tensors.dtype_named(self._dtype))))]

    def decompress_array(self, parts: Parts, shape: Shape) -> Array:
        (data,) = expect_list(parts, 1, "the parts")
        dtype = tensors.dtype_named(self._dtype)
        return read_array(data, dtype, math.prod(shape), "the values").reshape(shape)


@register("float16")
class Float16(_Cast):
    """A cast, rounded to nearest. A tensor that would overflow travels exactly."""

    _dtype = "float16"

    def can_compress(self, size: int, peak: float) -> bool:
        return peak <= 65504


@register("bfloat16")
class Bfloat16(_Cast):
    """A cast, rounded to nearest."""

    _dtype = "bfloat16"
