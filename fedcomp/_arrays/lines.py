"""A tensor as a matrix, and powers of two that scale its rows and columns, or "lines"."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from . import backend, tensors
from .tensors import Array, Shape, Tensor

# A vector is cut into rows of this length, since it may be many tensors laid end to end.
_RUN = 256
LARGEST_EXPONENT = 60


@functools.lru_cache(maxsize=4096)
def is_vector(shape: Shape) -> bool:
    return math.prod(shape) == max(shape, default=1)


@functools.lru_cache(maxsize=4096)
def matrix_shape(shape: Shape) -> tuple[int, int]:
    """Split the axes where that gives the squarest matrix. A vector's last row may be short."""
    size = math.prod(shape)
    if is_vector(shape):
        return -(-size // _RUN), _RUN
    heights = (math.prod(shape[:axis]) for axis in range(1, len(shape)))
    rows = min(heights, key=lambda height: height + size // height)
    return rows, size // rows


def count(shape: Shape) -> int:
    """Return the number of rows and columns together. A vector's columns mean nothing."""
    rows, columns = matrix_shape(shape)
    return rows if is_vector(shape) else rows + columns


def split(each_line: Array, shape: Shape) -> tuple[Array, Array]:
    """Cut an array with an item for each line into the rows' items and the columns'."""
    rows, _ = matrix_shape(shape)
    return each_line[:rows], each_line[rows:]


def scaled(x: Tensor, rows: Array, columns: Array) -> Tensor:
    """Multiply each entry by its row's factor and then its column's, in a new tensor."""
    shape = tuple(x.shape)
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        if is_vector(shape):
            factors = np.repeat(rows, _RUN)[: math.prod(shape)]
            return (x.reshape(-1) * tensors.beside(factors, x)).reshape(shape)
        product = x.reshape(len(rows), -1) * tensors.beside(rows[:, None], x)
        product *= tensors.beside(columns, x)
    return product.reshape(shape)


def scaled_with_sums(x: Tensor, rows: Array, columns: Array) -> tuple[Tensor, Array, float]:
    """As :func:`scaled`, in float32 and without -0.0, with the result's peaks and its energy.

    There is a peak for each row where that comes free, and otherwise one for the whole tensor.
    """
    shape = tuple(x.shape)
    if tensors.on_host(x) and tensors.dtype_of(x).itemsize <= 4:
        across = _across(shape, columns)
        flat, peaks, energy = backend.cpu().scale_lines(tensors.kernels_for(x)[1], rows, across)
        return flat.reshape(shape), peaks.max(keepdims=True) if is_vector(shape) else peaks, energy
    result = tensors.cast(scaled(tensors.widen(x), rows, columns), tensors.FLOAT32) + 0
    return result, np.array([tensors.peak(result)]), tensors.energy(result)


def scale_in_place(x: Array, rows: Array, columns: Array) -> float:
    """As :func:`scaled_with_sums`, over a contiguous float32 array. Return its new peak."""
    return backend.cpu().scale_in_place(x.reshape(-1), rows, _across(x.shape, columns))


def _across(shape: Shape, columns: Array) -> Array:
    return np.ones(_RUN, np.float32) if is_vector(shape) else columns


def blocks(shape: Shape, values: int) -> Iterator[tuple[slice, tuple[int, int]]]:
    """Yield runs of whole rows that hold about this many values: where, and in what shape."""
    size, (_, columns) = math.prod(shape), matrix_shape(shape)
    whole, length = size // columns * columns, max(values // columns, 1) * columns
    for start in range(0, whole, length):
        stop = min(start + length, whole)
        yield slice(start, stop), ((stop - start) // columns, columns)
    if whole < size:
        yield slice(whole, size), (1, size - whole)


@dataclass(frozen=True, eq=False)
class LineScales:
    """An entry's scale is 2 to the power of its row's exponent plus its column's."""

    shape: Shape
    rows: Array
    columns: Array

    @classmethod
    def none(cls, shape: Shape) -> "LineScales":
        return cls(shape, *(np.zeros(count, np.int32) for count in matrix_shape(shape)))

    def __bool__(self) -> bool:
        return bool(self.rows.any() or self.columns.any())

    def plus(self, axis: int, exponents: Array) -> "LineScales":
        """Return these scales with more for the rows, on axis 0, or for the columns."""
        lines = [self.rows, self.columns]
        total = np.clip(lines[axis] + exponents, -LARGEST_EXPONENT, LARGEST_EXPONENT)
        lines[axis] = total.astype(np.int32)
        return LineScales(self.shape, *lines)

    def sample(self, stride: int) -> Array:
        """Return the scale of every ``stride``-th entry."""
        rows, columns = np.divmod(np.arange(0, math.prod(self.shape), stride), len(self.columns))
        return np.asarray(np.ldexp(1.0, self.rows[rows] + self.columns[columns]))

    def divide(self, x: Tensor) -> Tensor:
        return self._times(x, -1)

    def multiply(self, x: Tensor) -> Tensor:
        return self._times(x, 1)

    def _times(self, x: Tensor, sign: int) -> Tensor:
        rows, columns = (np.ldexp(np.float32(1), sign * e) for e in (self.rows, self.columns))
        return scaled(x.reshape(self.shape), rows, columns)
