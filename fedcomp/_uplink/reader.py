"""Reads one record of a reply onto the server's exact model."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, TensorSpec
from fedcomp._compressors.base import Compressor, from_spec
from fedcomp._control.plan import Treatment
from fedcomp._lattice.lattices import Stepped
from fedcomp._lattice.tensor import Version, digest_of, layout_of
from fedcomp._payload.methods import Methods
from fedcomp._wire.envelope import packed_length
from fedcomp._wire.fields import PayloadError, expect_int, reading
from fedcomp._wire.layout import read_layout
from fedcomp._wire.shorthand import costs, lengthen

from . import exact, fine, lossy, method
from .fields import UNCHANGED, Base, Change, UploadBody, noise_of
from .terms import Terms

# Without a counterpart to bound it, a tensor may take this multiple of its field's bytes.
MOST_EXPANSION = 256


class Field(NamedTuple):
    """One tensor as its client wrote it. ``treatment`` is None if it came back as it was sent."""

    treatment: Treatment | None
    base: Base
    parts: list[Any]
    noise: float = 0


_AS_SENT = Field(None, Base.SERVER, [])
_TREATMENTS, _BASES = tuple(Treatment), tuple(Base)


class Upload:
    """A received record, whose structure has been checked. Tensors are decoded on demand.

    No tensor can expand past the one that the server sent, but by a multiple of its own bytes.
    Without ``terms``, it is an echo or has no counterpart, and nothing in it may be lossy.
    """

    def __init__(
        self, body: UploadBody, server: Mapping[str, Array], sent: Version, terms: Terms | None
    ) -> None:
        if body.base != (digest_of(sent) if sent else None):
            raise PayloadError("the update belongs to another model than the one that was sent")
        self.layout = read_layout(body.layout, layout_of(sent))
        self._server, self._sent = server, sent
        allowed = terms.by_tensor(list(sent)) if terms else {}
        self._roundable = {name for name, t in allowed.items() if t.treatment or t.yields}
        self._methods = None
        if terms and terms.method:
            self._methods = self._learn(from_spec(terms.method), body.specs)
        self.fields: dict[str, Field] = {}
        names, noises = list(self.layout), iter(body.noises)
        for i, item in enumerate(lengthen(body.tensors, len(names), UNCHANGED)):
            with reading(f"tensor {names[i]!r}"):
                if isinstance(item, list):
                    field = self._parse(names[i], item)
                    if field.treatment is Treatment.LOSSY:
                        field = field._replace(noise=noise_of(next(noises, 0)))
                else:
                    field = self._tied(names[i], names[expect_int(item, 0, i - 1, "its tie")])
            self.fields[names[i]] = field
        with reading("the tensors"):
            self.costs = costs(body.tensors, names)

    @property
    def is_unchanged(self) -> bool:
        return all(field.treatment is None for field in self.fields.values())

    def tensor_spec(self, name: str) -> TensorSpec:
        """NumPy strategies cannot work in bfloat16, so it is widened unless they sent it."""
        tensor_spec, sent = self.layout[name], self._server.get(name)
        is_news = sent is None or sent.dtype != tensor_spec.dtype
        is_foreign = is_news and tensors.dtype_name(tensor_spec.dtype) == "bfloat16"
        return tensor_spec.widened() if is_foreign else tensor_spec

    def change(self, name: str) -> Change:
        """Decode a fine or lossy tensor, up to its base."""
        (treatment, _, parts, _), tensor_spec = self.fields[name], self.layout[name]
        with reading(f"tensor {name!r}"):
            if treatment is Treatment.FINE:
                return fine.decode(parts, tensor_spec)
            if self._methods:
                return method.decode(parts, tensor_spec, self._methods)
            lattice = self._sent[name].lattice
            scales = lattice.scales if isinstance(lattice, Stepped) else None
            return lossy.decode(parts, tensor_spec, scales)

    def decode(self, name: str, owed: Array | None = None) -> Array:
        """Return a new array. What is ``owed`` is added to the server's tensor beneath it."""
        with reading(f"tensor {name!r}"):
            values = self._values(name, owed)
        dtype, shape = self.tensor_spec(name)
        # Widening is exact, and unlike a cast it keeps infinities.
        if values.dtype == dtype or dtype.itemsize > values.dtype.itemsize:
            return values.astype(dtype, copy=False).reshape(shape)
        return np.asarray(tensors.cast(values, dtype)).reshape(shape)

    def _values(self, name: str, owed: Array | None) -> Array:
        treatment, base, parts, _ = self.fields[name]
        if treatment is None:
            return self._server[name].copy()
        if treatment is Treatment.EXACT:
            named = self._sent[name].values() if name in self._sent else None
            values = exact.decode(parts, self.layout[name], named)
            if base is Base.NONE or named is None:
                return values
            if owed is None and tensors.identical(named, self._server[name]):
                return values
            if not tensors.can_round(values):
                raise PayloadError("a change is not finite")
            change = exact.as_change(values, self._sent[name])
        else:
            change = self.change(name)
        if not math.isfinite(tensors.peak(values := self._onto(name, change, owed))):
            raise PayloadError("the update is not finite")
        return values

    def _onto(self, name: str, change: Change, owed: Array | None) -> Array:
        base = self.fields[name].base
        if base is Base.NONE:
            return change.onto(None)
        server = self._server[name]
        if base is Base.SENT:
            return change.onto(
                tensors.cast(self._sent[name].values(), self.layout[name].dtype), server
            )
        return change.onto(server) if owed is None else change.onto(server + owed, server)

    def _learn(self, compressor: Compressor, specs: list[str]) -> Methods:
        asked = {str(compressor.method_for(name, t.shape)) for name, t in self.layout.items()}
        if len(specs) > len(asked) or not asked.issuperset(specs):
            raise PayloadError("it uses a compressor that was not asked for")
        return Methods(compressor).learn(specs)

    def _parse(self, name: str, item: list[Any]) -> Field:
        tensor_spec, held = self.layout[name], self._sent.get(name)
        has_base = bool(held and held.tensor_spec.shape == tensor_spec.shape)
        if not has_base:
            known = held.tensor_spec.nbytes if held else 0
            if tensor_spec.nbytes - known > MOST_EXPANSION * packed_length(item):
                raise PayloadError(f"it would expand more than {MOST_EXPANSION} times")
            item = item[:-1]  # Its padding.
        field = _AS_SENT
        if item:
            treatment = _TREATMENTS[expect_int(item[0], 0, len(_TREATMENTS) - 1, "the treatment")]
            base = _BASES[expect_int(item[1], 0, len(_BASES) - 1, "the base")]
            field = Field(treatment, base, item[2:])
        self._check(name, field, has_base)
        return field

    def _tied(self, name: str, first: str) -> Field:
        held = self._sent.get(name)
        if self.layout[first] != self.layout[name] or not held or first not in self._sent:
            raise PayloadError("it is tied to a tensor of another dtype or shape")
        self._check(name, self.fields[first], held.tensor_spec.shape == self.layout[name].shape)
        return self.fields[first]

    def _check(self, name: str, field: Field, has_base: bool) -> None:
        """The client says what it did, and that must be something that it may do."""
        tensor_spec = self.layout[name]
        if not has_base and (field.base is not Base.NONE or field.treatment is Treatment.LOSSY):
            raise PayloadError(f"no tensor of shape {tensor_spec.shape} was sent under that name")
        if field.treatment and has_base and name not in self._roundable:
            raise PayloadError("it must travel exactly")
        is_same = field.treatment is None and tensor_spec == self._sent[name].tensor_spec
        if is_same or (field.treatment is Treatment.EXACT and field.base is Base.NONE):
            return
        dtypes = tensor_spec.dtype, self._server[name].dtype if has_base else tensor_spec.dtype
        if not all(map(tensors.is_float, dtypes)):
            raise PayloadError(f"a tensor of {tensor_spec.dtype} must travel exactly")
