"""The running sum of one tensor, kept as integers until the end."""

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, TensorSpec
from fedcomp._compressors.base import RAW, EncodedTensor
from fedcomp_kernels.coders import lanes

from .maxnorm import Grid, MaxNorm, why_not_summable


class TensorSum:
    """One tensor: its integers for each scale, packed words, and values that came exactly."""

    def __init__(self, tensor_spec: TensorSpec) -> None:
        self._tensor_spec = tensor_spec
        self._exact: Array | None = None
        self._first: tuple[MaxNorm, Grid, bytes] | None = None
        self._integers = np.zeros((0, 0), np.int64)
        self._words, self._room, self._used = np.zeros(0, np.uint64), 0, 0

    def obstacle(self, item: EncodedTensor) -> str | None:
        method = item.method
        if item.tensor_spec.shape != self._tensor_spec.shape:
            ours, first = item.tensor_spec.shape, self._tensor_spec.shape
            return f"its shape is {ours}, and the first one's is {first}"
        if not isinstance(method, MaxNorm):
            return None if method == RAW else why_not_summable(method)
        if self._first and method != self._first[0]:
            return f"it uses {method}, and an earlier one uses {self._first[0]}"
        if self._first and item.parts[:1] != [self._first[2]]:
            return "its norm is not that of the earlier ones: give every client the same norm="
        return None

    def add(self, item: EncodedTensor, weight: int) -> None:
        method, size = item.method, self._tensor_spec.size
        if not isinstance(method, MaxNorm):
            if item.parts:
                values = item.decode()
                values = tensors.widen(values) if tensors.is_float(values.dtype) else values
                values = weight * values.astype(np.promote_types(values.dtype, float))
                self._exact = values if self._exact is None else self._exact + values
            return
        grid = method.read_grid(item.parts, size)
        if not self._first:
            self._first = method, grid, item.parts[0]
            self._integers = np.zeros((len(method.scale_sizes), size), np.int64)
        integers = method.read_integers(item.parts, grid.length)
        if method.coder == "lanes" and grid.mask is None and grid.positions is None:
            room, words = method.read_lanes(item.parts, size)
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
            offset = lanes.unpack(
                self._words, method.lane_width(self._room), self._tensor_spec.size
            )
            self._integers[0] += offset - self._used * method.top
            self._used = 0

    def decode(self) -> Array:
        total = np.zeros(self._tensor_spec.shape) if self._exact is None else self._exact
        if self._first:
            method, grid, _ = self._first
            self._empty_lanes(method)
            values = (grid.norm * grid.gain * self._integers / method.scale_sizes[:, None]).sum(
                axis=0
            )
            total = total + values.reshape(self._tensor_spec.shape)
        return np.asarray(total)
