"""A first download as a compressor, for models that are stored rather than sent."""

from fedcomp._arrays.tensors import Array, Shape, TensorSpec, dtype_named
from fedcomp._compressors.base import Compressor, Parts
from fedcomp._spec.registry import register
from fedcomp._sync import tensor_roles
from fedcomp._sync.lattice import read_lattice
from fedcomp._wire.fields import expect, expect_list

from .changes import Full
from .rounding import first_lattice, rounded


@register("auto")
class Auto(Compressor):
    """Rounds each tensor as finely as its role needs, so that a model still works afterwards.

    Weights take about 8 bits a value. Short tensors are exact, and values of mixed size keep
    their relative precision.
    """

    is_stateless = True

    def compress_array(self, x: Array, seed: int) -> Parts:
        content = tensor_roles.content_of(x)
        full = Full.of(rounded(x, first_lattice(x, content), content))
        return [x.itemsize == 8, full.lattice.field, full.data]

    def decompress_array(self, parts: Parts, shape: Shape) -> Array:
        is_double, lattice, data = expect_list(parts, 3, "the parts")
        dtype = dtype_named("float64" if expect(is_double, bool, "the width") else "float32")
        tensor_spec = TensorSpec(dtype, shape)
        return Full(read_lattice(lattice, tensor_spec), data).apply(None, tensor_spec).values()
