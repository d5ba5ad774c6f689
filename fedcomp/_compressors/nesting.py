"""One compressor as a part of another, to which it hands a vector."""

from .._tensors import Array, Tensor
from .._wire.fields import Form, expect
from .base import RAW, Composite, Compressor, Parts, nested
from .job import Job


def checked_part(name: str, spec: Compressor | str | None) -> Compressor:
    part = nested(spec)
    if (isinstance(part, Composite) and part != RAW) or getattr(part, "history", False):
        raise ValueError(f"{name}={part} needs whole tensors: put it on the outside")
    return part


def write_nested(part: Compressor, vector: Tensor, job: Job) -> Parts:
    """Return two parts: whether the vector travels exactly, and its own parts."""
    result = part._compress_model({"values": vector}, job)["values"]
    return [result._method == RAW, result._parts]


def read_nested(part: Compressor, parts: Parts, form: Form) -> Array:
    method = RAW if expect(parts[0], bool, "the exactness flag") else part
    return method._decode(expect(parts[1], list, "the values"), form)
