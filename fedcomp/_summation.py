"""Adds payloads as integers, and decodes once."""

import itertools
import numbers
from collections.abc import Iterable

import numpy as np

from fedcomp_kernels import lanes

from . import _tensors as tensors
from ._compressors.base import RAW, Compressed
from ._compressors.maxnorm import Grid, MaxNorm
from ._payload import Payload
from ._tensors import Array
from ._wire.fields import Form, reading

# Integers are at most 2^16, so sums stay below 2^63.
_MOST_WEIGHT = 2**46


def decode_sum(payloads: Iterable[bytes], weights: Iterable[int] | None = None) -> dict[str, Array]:
    """Return the weighted sum of payloads from :func:`encode`, by adding their integers.

    They must come from one max-norm compressor, with one ``norm``. They are read one at a time,
    and no sum can overflow. Results are float64, or complex128 for complex tensors.

    Parameters
    ----------
    weights
        A whole number for each payload, such as its count of examples. By default all are 1.
    """
    if isinstance(payloads, bytes | bytearray | memoryview):
        raise TypeError("decode_sum takes several payloads; use decode for one")
    sums: dict[str, _Sum] = {}
    count = total = 0
    for data, weight in itertools.zip_longest(payloads, () if weights is None else weights):
        if data is None or (weight is None and weights is not None):
            raise ValueError("there must be one weight for each payload")
        weight = _whole(1 if weight is None else weight)
        if (total := total + weight) > _MOST_WEIGHT:
            raise ValueError(f"the weights add up to more than {_MOST_WEIGHT}")
        with reading(f"payload {count}"):
            found = Payload(data)._tensors
        sums = sums if count else {name: _Sum(item._form) for name, item in found.items()}
        if odd := found.keys() ^ sums.keys():
            raise ValueError(f"only one of payloads 0 and {count} has the tensor {min(odd)!r}")
        for name, item in found.items():
            if reason := sums[name].obstacle(item):
                raise ValueError(f"tensor {name!r} of payload {count} cannot be summed: {reason}")
            with reading(f"tensor {name!r} of payload {count}"):
                sums[name].add(item, weight)
        count += 1
    if not count:
        raise ValueError("there are no payloads to sum")
    return {name: sums.pop(name).decode() for name in list(sums)}


def _whole(weight: object) -> int:
    if isinstance(weight, numbers.Real) and not weight < 0 and float(weight).is_integer():
        return int(float(weight))
    raise ValueError(
        f"a weight must be a whole number from 0 up, not {weight!r}: multiply an update by any "
        "other weight before it is encoded"
    )


class _Sum:
    """One tensor: its integers for each scale, packed words, and values that came exactly."""

    def __init__(self, form: Form) -> None:
        self._form = form
        self._exact: Array | None = None
        self._first: tuple[MaxNorm, Grid, bytes] | None = None
        self._integers = np.zeros((0, 0), np.int64)
        self._words, self._room, self._used = np.zeros(0, np.uint64), 0, 0

    def obstacle(self, item: Compressed) -> str | None:
        method = item._method
        if item.shape != self._form.shape:
            return f"its shape is {item.shape}, and the first one's is {self._form.shape}"
        if not isinstance(method, MaxNorm):
            return None if method == RAW else method._why_not_summable()
        if self._first and method != self._first[0]:
            return f"it uses {method}, and an earlier one uses {self._first[0]}"
        if self._first and item._parts[:1] != [self._first[2]]:
            return "its norm is not that of the earlier ones: give every client the same norm="
        return None

    def add(self, item: Compressed, weight: int) -> None:
        method, size = item._method, self._form.size
        if not isinstance(method, MaxNorm):
            if item._parts:
                values = item._decode()
                values = tensors.widen(values) if tensors.is_float(values.dtype) else values
                values = weight * values.astype(np.promote_types(values.dtype, float))
                self._exact = values if self._exact is None else self._exact + values
            return
        grid = method._read_grid(item._parts, size)
        if not self._first:
            self._first = method, grid, item._parts[0]
            self._integers = np.zeros((len(method._scales), size), np.int64)
        integers = method._read_integers(item._parts, grid.length)
        if method.coder == "lanes" and grid.mask is None and grid.positions is None:
            room, words = method._read_lanes(item._parts, size)
            if weight <= room:
                if room != self._room or self._used + weight > room:
                    self._empty_lanes(method)
                    self._words, self._room = np.zeros_like(words), room
                self._words += words * np.uint64(weight)
                self._used += weight
                return
        columns = np.arange(size) if grid.positions is None else grid.positions
        self._integers[0 if grid.mask is None else grid.mask, columns] += weight * integers

    def _empty_lanes(self, method: MaxNorm) -> None:
        if self._used:
            offset = lanes.unpack(self._words, method._lane_width(self._room), self._form.size)
            self._integers[0] += offset - self._used * method._top
            self._used = 0

    def decode(self) -> Array:
        total = np.zeros(self._form.shape) if self._exact is None else self._exact
        if self._first:
            method, grid, _ = self._first
            self._empty_lanes(method)
            values = (grid.norm * grid.gain * self._integers / method._scales[:, None]).sum(axis=0)
            total = total + values.reshape(self._form.shape)
        return np.asarray(total)
