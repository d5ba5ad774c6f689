"""The lattices: the values that a tensor may take, and the integer that stands for each."""

import math
from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import numpy as np

from fedcomp._arrays import backend, tensors
from fedcomp._arrays.lines import LineScales
from fedcomp._arrays.tensors import FLOAT32, Array, DType, TensorSpec
from fedcomp._wire.fields import PayloadError, expect, expect_int, expect_list
from fedcomp._wire.scales import read_scales, write_scales
from fedcomp._wire.steps import step_code, step_value
from fedcomp_kernels.operands import Centres, FloatingGrid

from . import float_bits

Range: TypeAlias = tuple[float, float] | None

# The first item of a lattice's field, where that is a list.
_SCALED, _FLOATING, _CELLS = range(3)
_COARSEST_UNSIGNED_SHIFT = 18
_NO_ENDS = -math.inf, math.inf, -math.inf, math.inf


class Lattice(ABC):
    """Two lattices are equal if their fields on the wire are."""

    field: Any

    @abstractmethod
    def integers(self, x: Array) -> Array:
        """Return the flat integers of the nearest values."""

    def values(self, integers: Array, dtype: DType, within: Range = None) -> Array:
        """Return the flat values that integers stand for, clipped to any range."""
        flat = self._values(integers, dtype)
        if within:
            flat = flat.astype(np.promote_types(flat.dtype, _wide(dtype)), copy=False)
            np.minimum(np.maximum(flat, within[0], out=flat), within[1], out=flat)
        return np.asarray(tensors.cast(flat, dtype))

    @abstractmethod
    def _values(self, integers: Array, dtype: DType) -> Array:
        """Return a new float32 or float64 array."""

    def wide_type(self, dtype: DType) -> DType:
        """Return the type in which a tensor's integers are added."""
        return np.dtype(np.int32)

    def __eq__(self, other: object) -> bool:
        return self is other or self.field == getattr(other, "field", None)


class _Exact(Lattice):
    """The integers are the tensor's bits."""

    field = 0

    def integers(self, x: Array) -> Array:
        return tensors.patterns(x)

    def values(self, integers: Array, dtype: DType, within: Range = None) -> Array:
        return self._values(integers, dtype)

    def _values(self, integers: Array, dtype: DType) -> Array:
        return integers.view(dtype)

    def wide_type(self, dtype: DType) -> DType:
        return tensors.pattern_type(dtype)


EXACT = _Exact()


class Stepped(Lattice):
    """Values lie a step apart, times the ``scales`` of their row and column if there are any."""

    def __init__(self, code: int, scales: LineScales | None) -> None:
        self.step, self.scales = step_value(code), scales

    def evened(self, x: Array) -> Array:
        """Return the flat tensor over any scales, as float32 in which no non-zero has vanished."""
        even = np.asarray(self.scales.divide(tensors.widen(x)) if self.scales else x).reshape(-1)
        if even.dtype.itemsize == 8:
            even = np.sign(even) * np.maximum(np.abs(even), np.finfo(FLOAT32).tiny)
        return np.asarray(tensors.cast(even, FLOAT32))

    def _scaled(self, flat: Array) -> Array:
        return np.asarray(self.scales.multiply(flat)).reshape(-1) if self.scales else flat


class Uniform(Stepped):
    """Multiples of the step, zero among them. ``auto`` and whole numbers use it."""

    def __init__(self, code: int, scales: LineScales | None = None, field: Any = None) -> None:
        super().__init__(code, scales)
        self.field = field or ([_SCALED, code, *write_scales(scales)] if scales else code)

    def integers(self, x: Array) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = self.evened(x) / np.float32(self.step)
        # Only a prediction from very different values can be out of range, or NaN.
        np.fmin(np.fmax(scaled, -(2.0**30), out=scaled), 2.0**30, out=scaled)
        return np.asarray(np.rint(scaled, out=scaled), np.int32)

    def _values(self, integers: Array, dtype: DType) -> Array:
        return self._scaled(backend.cpu().multiples(integers, self.step))


WHOLE = Uniform(step_code(1))


class Cells(Stepped):
    """The centres of cells one step wide, whose edges include zero. Lossy downloads use it.

    Rounding to it changes no sign and makes no zero. Integer j is the cell from j to j + 1 steps.
    If the tensor ``has_zeros``, 0 stands for those, and the positive cells count from 1.

    The outermost cells stand for the ends of the tensor's range. A reply is kept within the range
    of the true one, so if clients never saw the largest value, no weight could grow past it.
    """

    def __init__(
        self, code: int, scales: LineScales | None, *, has_zeros: bool, field: Any = None
    ) -> None:
        super().__init__(code, scales)
        self.has_zeros = has_zeros
        self.field = field or [_CELLS, code, has_zeros, write_scales(scales) if scales else None]

    def integers(self, x: Array) -> Array:
        return backend.cpu().cells(self.evened(x), self.step, self.has_zeros)

    def end_cells(self, within: tuple[float, float]) -> tuple[int, int]:
        """Return the integers of the two ends of a range."""
        return backend.cpu().cell_ends(*within, self.step, self.has_zeros)[0]

    def centres(self, integers: Array, within: Range) -> Centres:
        """Return the values as a float32 operand. Any range must be one of float32 numbers."""
        ends = (*self._ends(within), *within) if within else _NO_ENDS
        scales = self.scales.factors if self.scales else None
        return Centres(integers, self.step, self.has_zeros, ends, scales)

    def values(self, integers: Array, dtype: DType, within: Range = None) -> Array:
        if within and dtype.itemsize > 4:
            flat, (bottom, top) = self._values(integers, dtype).astype(dtype), self._ends(within)
            flat[flat <= bottom], flat[flat >= top] = within
            return flat
        flat = backend.cpu().materialize(self.centres(integers, within))
        return np.asarray(tensors.cast(flat, dtype))

    def _values(self, integers: Array, dtype: DType) -> Array:
        return backend.cpu().materialize(self.centres(integers, None))

    def _ends(self, within: tuple[float, float]) -> tuple[float, float]:
        """Return the values from which on each end of a range is meant."""
        return backend.cpu().cell_ends(*within, self.step, self.has_zeros)[1]


class Floating(Lattice):
    """Floats without the last ``shift`` bits of their patterns. Fine tensors use it.

    The error is in proportion to the value, no sign changes, and 0 stands only for zero. An
    integer counts up from the shortened pattern ``floor``, so that crossing zero is cheap. From
    2 to the power of ``knee`` on, the values stay as far apart as they are there.
    """

    def __init__(self, shift: int, floor: int, knee: int | None = None) -> None:
        self.shift, self.floor, self.knee = shift, floor, knee
        self.field = [_FLOATING, shift, floor, *([] if knee is None else [knee])]

    def integers(self, x: Array) -> Array:
        flat = tensors.widen(x).reshape(-1)
        return backend.cpu().floating_integers(flat, self._grid(flat.dtype))

    def _values(self, integers: Array, dtype: DType) -> Array:
        return backend.cpu().floating_values(integers, self._grid(_wide(dtype)), _wide(dtype))

    def _grid(self, wide: DType) -> FloatingGrid:
        if self.knee is None:
            return FloatingGrid(self.shift, self.floor)
        count = float_bits.pattern_of_power(self.knee, wide) >> self.shift
        step = math.ldexp(1, self.knee + self.shift - float_bits.mantissa_bits(wide))
        return FloatingGrid(self.shift, self.floor, math.ldexp(1, self.knee), count, step)

    def wide_type(self, dtype: DType) -> DType:
        return np.dtype(np.int64)


class _Unsigned(Lattice):
    """Float32 values from zero up, without the last ``shift`` bits. Stored payloads have it."""

    def __init__(self, shift: int) -> None:
        self.shift, self.field = shift, -shift

    def integers(self, x: Array) -> Array:
        return (float_bits.magnitudes(tensors.cast(x, FLOAT32)) >> (self.shift - 1)) + 1 >> 1

    def _values(self, integers: Array, dtype: DType) -> Array:
        return float_bits.from_magnitudes(integers.astype(np.int64) << self.shift, FLOAT32)


def read_lattice(field: object, tensor_spec: TensorSpec) -> Lattice:
    if type(field) is int and field == 0:
        return EXACT
    if not tensors.is_float(tensor_spec.dtype):
        raise PayloadError(f"a tensor of {tensor_spec.dtype} must travel exactly")
    if not isinstance(field, list):
        number = expect_int(field, -_COARSEST_UNSIGNED_SHIFT, 0x7F7F, "the lattice")
        return Uniform(number) if number > 0 else _Unsigned(-number)
    if (kind := field[0] if field else None) == _SCALED:
        _, code, *scales = expect_list(field, 4, "the lattice")
        return Uniform(code, read_scales(scales, tensor_spec.shape), field)
    if kind == _CELLS:
        _, code, has_zeros, coded = expect_list(field, 4, "the lattice")
        found = None if coded is None else read_scales(coded, tensor_spec.shape)
        return Cells(code, found, has_zeros=expect(has_zeros, bool, "its zeros"), field=field)
    return _read_floating(field, _wide(tensor_spec.dtype))


def _read_floating(field: list[Any], wide: DType) -> Floating:
    kind, shift, floor, knee = expect_list(field + [None] * (len(field) == 3), 4, "the lattice")
    expect_int(kind, _FLOATING, _FLOATING, "the kind of lattice")
    shift = expect_int(shift, 1, float_bits.mantissa_bits(wide), "the shift")
    floor = expect_int(floor, 0, float_bits.largest(wide) >> shift, "the floor")
    limits = np.finfo(wide).minexp, np.finfo(wide).maxexp - 1
    return Floating(shift, floor, None if knee is None else expect_int(knee, *limits, "the knee"))


def _wide(dtype: DType) -> DType:
    return dtype if dtype.itemsize > 2 else FLOAT32
