"""Carries an array that fedcomp cannot read, such as float8 or text, as a tensor of bytes.

What Flower says about such an array is appended to its name, so the rest of the protocol sees an
ordinary tensor. A release that lacks this would show the app that name, so it is never sent one.
"""

import json
from typing import NamedTuple

from fedcomp._arrays.tensors import Shape, TensorSpec
from fedcomp._wire.fields import PayloadError, expect, expect_int, reading

_MARK = "\0opaque "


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


def own_name(name: str) -> str:
    return name.rpartition(_MARK)[0] if is_opaque(name) else name
