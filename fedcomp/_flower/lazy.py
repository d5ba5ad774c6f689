"""An Array that is serialised only if somebody asks for its bytes."""

from collections.abc import Callable
from typing import Any

from flwr.app import Array

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import TensorSpec, dtype_name, npy_bytes

NUMPY = "numpy.ndarray"


class LazyArray(Array):
    """Behaves as the Array of ``compute()``, which gives a new ndarray each time.

    ``source`` is what the values come from, for fedcomp to use in their place: a live torch
    tensor, a published one, or a reply's part in a running mean. Insert it by item assignment;
    ArrayRecord's constructor serialises.
    """

    source: object
    _compute: Callable[[], tensors.Array] | None
    _tensor_spec: TensorSpec

    def __init__(
        self, tensor_spec: TensorSpec, compute: Callable[[], tensors.Array], source: object = None
    ) -> None:
        # Array watches each assignment for a change to cached bytes, of which this has none yet.
        vars(self).update(
            dtype=dtype_name(tensor_spec.dtype),
            shape=tensor_spec.shape,
            stype=NUMPY,
            source=source,
            _compute=compute,
            _tensor_spec=tensor_spec,
        )

    @property
    def nbytes(self) -> int:
        """The length of ``data``, without computing it."""
        return npy_bytes(self._tensor_spec) if self._compute else len(self._data)

    def numpy(self) -> tensors.Array:
        return self._compute() if self._compute else super().numpy()

    @property
    def data(self) -> bytes:
        return Array(self._compute()).data if self._compute else self._data

    @data.setter
    def data(self, value: bytes) -> None:
        self._compute, self.source, self._data = None, None, value

    def deflate(self) -> bytes:
        """Flower writes the class's name, and can read back only its own. Fix the bytes, too."""
        if self._compute:
            self.data = self.data
        return self._plain().deflate()

    def _plain(self) -> Array:
        return Array(self.dtype, self.shape, self.stype, self.data)

    def __eq__(self, other: object) -> bool:
        return self._plain() == (other._plain() if isinstance(other, LazyArray) else other)

    def __reduce__(self) -> tuple[Any, ...]:
        return Array, (self.dtype, self.shape, self.stype, self.data)
