"""Carries arrays that are not real numbers as tensors that are, with a label on their name.

A complex array is real numbers with a last axis of 2. An array that fedcomp cannot read, such as
float8 or text, is *opaque*: it is bytes, and what Flower says about it is in the label. So the rest
of the protocol sees only ordinary tensors.
"""

import json
from typing import NamedTuple

import numpy as np

from fedcomp._arrays.tensors import Array, Shape, TensorSpec

from .fields import PayloadError, expect, expect_int, reading

_MARK, _COMPLEX = "\0opaque ", "\0complex"


class Opaque(NamedTuple):
    """An array's own name, and what Flower keeps beside its bytes."""

    name: str
    dtype: str
    shape: Shape
    stype: str

    def label(self, length: int) -> str:
        """A shape that is just the length is left out, so an array keeps its label as it grows."""
        shape = None if self.shape == (length,) else self.shape
        return self.name + _MARK + json.dumps([self.dtype, shape, self.stype])

    @classmethod
    def read(cls, label: str, tensor_spec: TensorSpec) -> "Opaque":
        name, _, description = label.rpartition(_MARK)
        with reading(f"the description of {name!r}"):
            if tensor_spec.dtype != "uint8" or len(tensor_spec.shape) != 1:
                raise PayloadError("it is not of a byte array")
            dtype, shape, stype = json.loads(description)
            sizes = tensor_spec.shape if shape is None else expect(shape, list, "the shape")
            shape = tuple(expect_int(size, 0, 2**31 - 1, "a dimension") for size in sizes)
            return cls(name, expect(dtype, str, "the dtype"), shape, expect(stype, str, "the type"))


def is_opaque(name: str) -> bool:
    return _MARK in name


def is_complex(name: str) -> bool:
    return name.endswith(_COMPLEX)


def own_name(name: str) -> str:
    return name.rpartition(_MARK)[0] if is_opaque(name) else name.removesuffix(_COMPLEX)


def as_real(name: str, x: Array) -> tuple[str, Array]:
    """Return the label and a view of a contiguous complex array."""
    return name + _COMPLEX, x.reshape(-1).view(x.real.dtype).reshape(*x.shape, 2)


def own_spec(name: str, tensor_spec: TensorSpec) -> TensorSpec:
    """Return the type and shape that the app knows, for any tensor but an opaque one."""
    if not is_complex(name):
        return tensor_spec
    return TensorSpec(np.result_type(tensor_spec.dtype, np.complex64), tensor_spec.shape[:-1])


def own_values(name: str, x: Array) -> Array:
    """Undo :func:`as_real`, if that gave the name."""
    dtype, shape = own_spec(name, TensorSpec.of(x))
    return np.ascontiguousarray(x).view(dtype).reshape(shape) if is_complex(name) else x


def check_label(name: str, tensor_spec: TensorSpec) -> None:
    """Refuse a received tensor that does not fit its label."""
    if is_opaque(name):
        Opaque.read(name, tensor_spec)
    elif is_complex(name) and (tensor_spec.shape[-1:], tensor_spec.dtype.char in "fd") != (
        (2,),
        True,
    ):
        raise PayloadError(f"{name!r} does not hold pairs of float32 or float64")
