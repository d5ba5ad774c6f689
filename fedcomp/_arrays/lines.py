"""A tensor as a matrix, and powers of two that scale its rows and columns, or "lines"."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from . import tensors
from .tensors import Array, Shape, Tensor

# A vector is cut into rows of this length, since it may be many tensors laid end to end.
_RUN = 256
LARGEST_EXPONENT = 60
_ONES = np.ones(_RUN, np.float32)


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


@functools.lru_cache(maxsize=4096)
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


def factors(each_line: Array, shape: Shape) -> tuple[Array, Array]:
    """As :func:`split`, with ones for a vector's columns, as the kernels want them."""
    rows, columns = split(each_line, shape)
    return rows, _ONES if is_vector(shape) else columns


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
        return self._has_any

    @functools.cached_property
    def _has_any(self) -> bool:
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

    @functools.cached_property
    def factors(self) -> tuple[Array, Array]:
        """The powers themselves, as the kernels take them."""
        exponents = np.concatenate([self.rows, self.columns])
        return factors(np.ldexp(np.float32(1), exponents), self.shape)

    def divide(self, x: Tensor) -> Tensor:
        return self._times(x, -1)

    def multiply(self, x: Tensor) -> Tensor:
        return self._times(x, 1)

    def _times(self, x: Tensor, sign: int) -> Tensor:
        rows, columns = (np.ldexp(np.float32(1), sign * e) for e in (self.rows, self.columns))
        return scaled(x.reshape(self.shape), rows, columns)
