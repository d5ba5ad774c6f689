"""One compressor as a part of another, to which it hands a vector."""

from fedcomp._arrays.tensors import Array, Tensor, TensorSpec
from fedcomp._wire.fields import expect

from .base import RAW, Compressor, Parts, Wrapper, nested
from .context import EncodeContext


def checked_part(name: str, spec: Compressor | str | None) -> Compressor:
    part = nested(spec)
    if isinstance(part, Wrapper) or getattr(part, "history", False):
        raise ValueError(f"{name}={part} needs whole tensors: put it on the outside")
    return part


def write_nested(part: Compressor, vector: Tensor, context: EncodeContext) -> Parts:
    """Return two parts: whether the vector travels exactly, and its own parts."""
    result = part.compress_model({"values": vector}, context)["values"]
    return [result.method == RAW, result.parts]


def read_nested(part: Compressor, parts: Parts, tensor_spec: TensorSpec) -> Array:
    method, own = open_nested(part, parts)
    return method.decode_parts(own, tensor_spec)


def open_nested(part: Compressor, parts: Parts) -> tuple[Compressor, Parts]:
    """Return the method that wrote the vector, and its parts."""
    method = RAW if expect(parts[0], bool, "the exactness flag") else part
    return method, expect(parts[1], list, "the values")
