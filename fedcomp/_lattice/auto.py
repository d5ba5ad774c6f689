"""Lattices as a compressor, for models that are stored rather than sent."""

import math

import numpy as np

from fedcomp._arrays import lines, tensors
from fedcomp._arrays.tensors import Array, Shape, TensorSpec, dtype_named
from fedcomp._compressors.base import Compressor, Parts
from fedcomp._content import exactness, weights
from fedcomp._spec.registry import register
from fedcomp._tuning import BALANCED, CONTENT, FINE
from fedcomp._wire.fields import expect, expect_list
from fedcomp._wire.steps import finest_step, step_code

from .fitting import exact_lattice, fine_lattice
from .lattices import EXACT, Floating, Lattice, Uniform, read_lattice
from .tensor import LatticeTensor

# A vector of up to this many values may hold constants, such as rotary frequencies.
_SHORT_VECTOR = 4096


@register("auto")
class Auto(Compressor):
    """Rounds each tensor as finely as its content needs, so that a model still works afterwards.

    Weights take about 8 bits a value. Short and discrete tensors are exact, and any other value
    keeps its sign and three digits.
    """

    def compress_array(self, x: Array, seed: int) -> Parts:
        lattice = _lattice_for(x)
        integers = lattice.integers(x)
        if isinstance(lattice, Uniform) and not x.all():  # Its zeros may be a mask: make no more.
            integers = np.where(integers == 0, np.sign(x.reshape(-1)).astype(np.int32), integers)
        coded = LatticeTensor(TensorSpec.of(x), lattice, integers).write()
        return [x.itemsize == 8, lattice.field, coded]

    def decompress_array(self, parts: Parts, shape: Shape) -> Array:
        is_double, lattice, data = expect_list(parts, 3, "the parts")
        dtype = dtype_named("float64" if expect(is_double, bool, "the width") else "float32")
        tensor_spec = TensorSpec(dtype, shape)
        return LatticeTensor.read(data, tensor_spec, read_lattice(lattice, tensor_spec)).values()


def _lattice_for(x: Array) -> Lattice:
    is_short = x.size <= (_SHORT_VECTOR if lines.is_vector(x.shape) else BALANCED.tiny_values)
    if is_short or exactness.is_discrete(x) or exactness.has_structure(x):
        return exact_lattice(x)
    content = weights.examine(x)
    assert content  # Only tensors that can be rounded get here.
    peak = tensors.peak(content.scales.divide(x) if content.scales else x)
    if content.is_weight and (step := CONTENT.harmless_step * content.magnitude) > finest_step(
        peak
    ):
        return Uniform(step_code(step), content.scales)
    # Values that lie far from zero need more bits for their spread.
    offset = math.log2(max(abs(float(x.mean(dtype=float))) / content.spread, 1))
    lattice = fine_lattice(x, FINE.bits + math.ceil(offset), math.inf)
    return Floating(lattice.shift, lattice.floor) if isinstance(lattice, Floating) else EXACT
