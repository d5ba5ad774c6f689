"""Scales: the divisor S of each value, rebuilt from a few float32 statistics."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedcomp._arrays.tensors import Array, Shape


@dataclass(frozen=True)
class Scale:
    """``measure`` takes magnitudes and gives statistics, of the shapes that ``shapes`` foretells.

    ``combine`` turns those into a divisor that broadcasts against the tensor.
    """

    shapes: list[Shape]
    measure: Callable[[Array], list[Array]]
    combine: Callable[..., Array]

    @property
    def count(self) -> int:
        return sum(map(math.prod, self.shapes))

    def statistics(self, x: Array) -> Array:
        flat = [np.ravel(statistic) for statistic in self.measure(np.abs(x))]
        return np.concatenate([np.empty(0), *flat]).astype(np.float32)

    def divisor(self, statistics: Array) -> Array:
        pieces = np.split(statistics, np.cumsum([math.prod(s) for s in self.shapes], dtype=int))
        return self.combine(*(p.reshape(s) for p, s in zip(pieces, self.shapes, strict=False)))


def divide(x: Array, divisor: Array) -> Array:
    """Where the divisor is zero, so is the result."""
    out = np.zeros(np.broadcast_shapes(x.shape, divisor.shape), np.result_type(x, divisor))
    return np.divide(x, divisor, out=out, where=divisor != 0)


def constant(value: float) -> Scale:
    return Scale([], lambda _: [], lambda: np.asarray(value, np.float32))


def _whole(reduce: Callable[[Array], object]) -> Scale:
    return Scale([()], lambda m: [np.asarray(reduce(m))], np.asarray)


def _energy(magnitudes: Array) -> float:
    return float(np.square(magnitudes, dtype=np.float64).sum())


def _along(shape: Shape, axis: int) -> Shape:
    return tuple(size if i == axis else 1 for i, size in enumerate(shape))


def _maxima(magnitudes: Array, axis: int) -> Array:
    """Return the largest magnitude at each index on an axis."""
    others = tuple(i for i in range(magnitudes.ndim) if i != axis)
    return np.asarray(magnitudes.max(axis=others, keepdims=True))


def _least_of_axes(shape: Shape, *axes: int) -> Scale:
    return Scale(
        [_along(shape, axis) for axis in axes],
        lambda m: [_maxima(m, axis) for axis in axes],
        lambda *maxima: functools.reduce(np.minimum, maxima),
    )


def _in_turn(shape: Shape, first: int, second: int) -> Scale:
    def measure(magnitudes: Array) -> list[Array]:
        outer = _maxima(magnitudes, first)
        return [outer, _maxima(divide(magnitudes, outer), second)]

    return Scale([_along(shape, first), _along(shape, second)], measure, np.multiply)


def _run_maxima(magnitudes: Array, group: int, axis: int) -> Array:
    return np.maximum.reduceat(magnitudes, np.arange(0, magnitudes.shape[axis], group), axis)


def _spread(maxima: Array, group: int, size: int, axis: int) -> Array:
    return np.take(maxima, np.arange(size) // group, axis)


def _groups(shape: Shape, group: int) -> Scale:
    size = math.prod(shape)
    return Scale(
        [(-(-size // group),)],
        lambda m: [_run_maxima(m.reshape(-1), group, 0)],
        lambda maxima: _spread(maxima, group, size, 0).reshape(shape),
    )


def _rank1(shape: Shape, group: int) -> Scale:
    return _least_of_axes(shape, *range(len(shape))) if len(shape) > 1 else _groups(shape, 128)


def _rank1_group(shape: Shape, group: int) -> Scale:
    if len(shape) != 2:
        return _rank1(shape, group)
    rows, columns = shape
    return Scale(
        [(rows, -(-columns // group)), (-(-rows // group), columns)],
        lambda m: [_run_maxima(m, group, 1), _run_maxima(m, group, 0)],
        lambda a, b: np.minimum(_spread(a, group, columns, 1), _spread(b, group, rows, 0)),
    )


def _adafactor(shape: Shape) -> Scale:
    """Row sum times column sum over the total, viewing the tensor as first axis by the rest."""

    def measure(magnitudes: Array) -> list[Array]:
        matrix = magnitudes.reshape(shape[0], -1)
        columns = matrix.sum(axis=0, dtype=np.float64)
        return [matrix.sum(axis=1, dtype=np.float64), columns / columns.sum()]

    return Scale([_along(shape, 0), (1, *shape[1:])], measure, np.multiply)


def _matrices(scale: Callable[[Shape], Scale]) -> Callable[[Shape, int], Scale]:
    return lambda shape, group: scale(shape) if len(shape) > 1 else _groups(shape, group)


# Each takes a shape of at least one dimension, and the group size.
SCALES: dict[str, Callable[[Shape, int], Scale]] = {
    "id": lambda shape, group: constant(1),
    "l2": lambda shape, group: _whole(lambda m: math.sqrt(_energy(m))),
    "rms": lambda shape, group: _whole(lambda m: math.sqrt(_energy(m) / m.size)),
    "tensor": lambda shape, group: _whole(np.max),
    "dim0": lambda shape, group: _least_of_axes(shape, 0),
    "dim1": _matrices(lambda shape: _least_of_axes(shape, 1)),
    "dim01": _matrices(lambda shape: _in_turn(shape, 0, 1)),
    "dim10": _matrices(lambda shape: _in_turn(shape, 1, 0)),
    "group": _groups,
    "rank1": _rank1,
    "rank1-group": _rank1_group,
    "sm3": lambda shape, group: _least_of_axes(shape, *range(len(shape))),
    "adafactor": _matrices(_adafactor),
}
# These can be smaller than the values that they divide.
UNBOUNDED = ("id", "rms", "adafactor")
# These are plain maxima, so they can be carried from call to call.
RUNNING = ("tensor", "sm3")
