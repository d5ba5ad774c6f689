"""Compressed tensors as fields of a message, which names each method once."""

from collections.abc import Sequence
from typing import Any

from fedcomp._arrays.tensors import TensorSpec
from fedcomp._compressors.base import RAW, Compressor, EncodedTensor, exactly, from_spec
from fedcomp._spec.registry import REGISTRY, fold
from fedcomp._wire.fields import PayloadError, expect, expect_int, reading

_MOST_METHODS = 1024


class Methods:
    """A message's table of methods. It starts with ``raw`` and any that both sides know."""

    def __init__(self, *known: Compressor) -> None:
        self._methods = [RAW, *known]
        self._known = len(self._methods)

    def specs(self) -> list[str]:
        """Return the field that tells the receiver the rest."""
        return [spec_to_send(method) for method in self._methods[self._known :]]

    def learn(self, specs: object) -> "Methods":
        """Read that field."""
        with reading("the payload names a compressor that cannot be used"):
            expect_int(len(expect(specs, list, "the specs")), 0, _MOST_METHODS, "their number")
            for spec in expect(specs, list, "the specs"):
                self._methods.append(from_spec(expect(spec, str, "a spec")))
        return self

    def write(self, compressed: EncodedTensor) -> list[Any]:
        if compressed.method != RAW and compressed.nbytes > compressed.tensor_spec.nbytes + 3:
            compressed = exactly(compressed.decode())  # The same values, in fewer bytes.
        if compressed.method not in self._methods:
            self._methods.append(compressed.method)
        return [self._methods.index(compressed.method), *compressed.parts]

    def read(self, entry: Sequence[Any], tensor_spec: TensorSpec) -> EncodedTensor:
        if not entry:
            raise PayloadError("the entry names no method")
        method = expect_int(entry[0], 0, len(self._methods) - 1, "the method")
        return EncodedTensor(self._methods[method], list(entry[1:]), tensor_spec)


def spec_to_send(compressor: Compressor) -> str:
    """Return the spec, having checked that a receiver would rebuild the same compressor."""
    spec, kind = str(compressor), type(compressor)
    if fold(vars(kind).get("_spec_name", "")) not in REGISTRY:
        raise ValueError(
            f"{kind.__name__} is not registered, so nobody could decode it: "
            'decorate the class with @fedcomp.register("its_name")'
        )
    if str(from_spec(spec)) != spec:
        raise ValueError(f"the spec {spec!r} does not rebuild the {kind.__name__} that gave it")
    return spec
