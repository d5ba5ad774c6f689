"""Lattices that preserve what a tensor's role demands, and rounding onto them."""

import math

import numpy as np

from fedcomp._arrays import backend, tensors
from fedcomp._arrays.tensors import FLOAT32, Array, DType
from fedcomp._sync import float_bits, tensor_roles
from fedcomp._sync.lattice import EXACT, Lattice, LatticeTensor, Relative, SignedRelative, Uniform
from fedcomp._sync.tensor_roles import Content, Role
from fedcomp._wire.steps import finest_step, step_code

from .changes import LatticeDelta

# Before any movement has been seen, the model may be pretrained: about 8 bits a value.
FIRST_STEP = 1 / 64
# Values that are used once, such as embeddings, take a bit less, for an error of 0.7%.
VALUES_STEP = 1 / 32
# A relative lattice keeps at least this many bits after a value's leading one.
_LEAST_BITS = 6
_SMALLEST_STEP = 2.0**-120


def first_lattice(
    x: Array, content: Content, old: Lattice | None = None, step: float = FIRST_STEP
) -> Lattice:
    """Return the lattice for a tensor that has not been seen to move."""
    if content.role is Role.DISCRETE:
        return discrete_lattice(x)
    # A short tensor may hold constants, such as rotary frequencies.
    if content.role is Role.EXACT or tensor_roles.is_short(x.shape):
        return EXACT
    if content.role.is_weight:
        return uniform_lattice(x, content, step * content.magnitude, old)
    return relative_lattice(x, content, math.inf, old)


def discrete_lattice(x: Array) -> Lattice:
    return Uniform(step_code(1)) if tensor_roles.is_whole(x) else EXACT


def uniform_lattice(
    x: Array, content: Content, step: float, old: Lattice | None = None, slack: float = 1.7
) -> Lattice:
    """The old lattice stays if its step is within a factor ``slack`` of this one."""
    scales = content.scales
    least = 2.0 ** int(scales.rows.min() + scales.columns.min()) if scales else 1
    finest = max(slack * finest_step(content.peak), _SMALLEST_STEP / least)
    if step < finest:
        return relative_lattice(x, content, step, old)
    if isinstance(old, Uniform) and old.scales is scales and 1 / slack <= old.step / step <= slack:
        return old
    return Uniform(step_code(step), scales)


def relative_lattice(x: Array, content: Content, step: float, old: Lattice | None) -> Lattice:
    """Return one that resolves the values' spread, and is as fine as ``step`` at their peak."""
    if not step:
        return EXACT
    bits = math.ceil(max(_LEAST_BITS + content.offset_bits, math.log2(content.peak / step + 1)))
    if bits > float_bits.mantissa_bits(x.dtype) - 2:
        return EXACT
    wide = tensors.widen(x)
    shift = float_bits.mantissa_bits(wide.dtype) - bits
    if isinstance(old, Relative | SignedRelative) and 0 <= shift - old.shift <= 2:
        shift = old.shift
    patterns = float_bits.magnitudes(wide)
    least = int(patterns.min(where=patterns > 0, initial=float_bits.largest(wide.dtype)))
    # The unsigned lattice would round the smallest subnormal numbers to zero.
    if wide.dtype == FLOAT32 and wide.min() >= 0 and least >> shift:
        return Relative(shift)
    if isinstance(old, SignedRelative) and old.shift == shift and old.floor < least >> shift:
        return old
    return SignedRelative(shift, max((least >> shift) - 1, 0))


def rounded(x: Array, lattice: Lattice, content: Content | None) -> LatticeTensor:
    """Round to nearest, but make no new zeros in a sparse tensor, and no new ones in [0, 1]."""
    tensor = LatticeTensor.nearest(x, lattice)
    if content is None or lattice == EXACT or content.role is Role.DISCRETE:
        return tensor
    flat, integers = x.reshape(-1), tensor.integers
    if isinstance(lattice, Uniform):
        if content.is_sparse:
            integers = np.where(integers == 0, np.sign(flat).astype(np.int8), integers)
    elif content.peak <= 1:
        # Averaging ones leaves them a little short of 1, and those should be 1 again.
        is_new_one = (abs(tensor.values().reshape(-1)) == 1) & (abs(flat) < 1 - 2**-19)
        integers = integers - np.sign(integers) * is_new_one
    return LatticeTensor(tensor.tensor_spec, lattice, integers)


def moved_towards(
    x: Array, lattice: Uniform, held: LatticeTensor, band: float
) -> tuple[LatticeTensor, LatticeDelta | None]:
    """Round to nearest, but let a value stay until it is ``band`` steps past the halfway point.

    Return the tensor, and the difference from the one ``held`` if there is any.
    """
    kernels, stays = backend.cpu(), lattice == held.lattice
    old = held if stays else LatticeTensor(held.tensor_spec, lattice, held.predict(lattice))
    flat = tensors.cast(lattice.evened(x), FLOAT32)
    positions, moves = kernels.moves(flat, old.integers, lattice.step, band)
    if stays and not len(positions):
        return held, None
    new = old.moved(lattice, lambda integers: kernels.add_at(integers, positions, moves))
    return new, LatticeDelta.of_moves(positions, moves, new, stays=stays)


def still_fits(held: LatticeTensor, x: Array, reply_type: DType | None) -> bool:
    """Whether a tensor that has not really moved can stay as it was published."""
    lattice, values = held.lattice, held.values()
    if not isinstance(lattice, Uniform | Relative | SignedRelative):
        return tensor_roles.barely_differs(x, values, reply_type)
    gap = tensors.widen(x) - tensors.widen(values)
    if isinstance(lattice, Uniform):
        return tensors.peak(lattice.scales.divide(gap) if lattice.scales else gap) <= lattice.step
    precision = 2.0 ** (lattice.shift - float_bits.mantissa_bits(gap.dtype))
    return bool((np.abs(gap) <= precision * np.abs(tensors.widen(values))).all())
