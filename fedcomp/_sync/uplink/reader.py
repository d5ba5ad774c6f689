"""Reads an upload onto the server's exact model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, TensorSpec
from fedcomp._compressors.base import Compressor
from fedcomp._compressors.entropy import Entropy
from fedcomp._compressors.sketch import Fold, Sketch
from fedcomp._payload.methods import Methods
from fedcomp._sync.folding.shared import SharedFold
from fedcomp._sync.halves import as_loaded
from fedcomp._sync.lattice import Version, digest_of, layout_of
from fedcomp._sync.layout import read_layout
from fedcomp._sync.proposals import read_norm
from fedcomp._sync.rebase import rebase, rebase_if_nudged
from fedcomp._sync.tensor_roles import Role, is_discrete, was_replaced
from fedcomp._wire.envelope import Kind, open_envelope
from fedcomp._wire.fields import PayloadError, expect, expect_int, reading
from fedcomp._wire.scales import read_scales
from fedcomp._wire.shorthand import costs, lengthen
from fedcomp_kernels.folding import ROWS

from .dense import SKETCH
from .fields import (
    UNCHANGED,
    Way,
    check_expansion,
    has_base,
    is_unchanged,
    read_exact,
    read_rounded,
    read_unsigned,
    read_whole,
    read_zeros,
)
from .folded import read_folded, weak_lines
from .guide import noise_of
from .relative import read_relative
from .steps import is_uneven

_ROLES = {
    Way.UPDATE: Role.WEIGHT,
    Way.FOLDED: Role.WEIGHT,
    Way.DELTA: Role.REPLACED,
    Way.VALUES: Role.REPLACED,
    Way.UNSIGNED: Role.ONE_SIGNED,
    Way.REPLACED: Role.REPLACED,
    Way.WHOLE: Role.DISCRETE,
}


@dataclass(frozen=True)
class _Tensor:
    field: list[Any]
    tensor_spec: TensorSpec
    base_name: str | None
    noise: float | None


class Upload:
    """A received upload. Each tensor is decoded on demand, onto the server's exact model.

    No tensor can expand past the one that the server sent, but by a multiple of its own bytes.
    """

    def __init__(
        self,
        data: bytes,
        exact: Mapping[str, Array],
        base: Version,
        uplink_for: Callable[[int], Compressor],
        fold: SharedFold | None = None,
    ) -> None:
        """``uplink_for`` gives the compressor that a client of each format was asked to use."""
        envelope = open_envelope(data, Kind.UPLOAD, 5, last_is_optional=True)
        digest, layout, specs, fields, norm = envelope.body
        self.reads, self.uplink = envelope.reads, uplink_for(envelope.version)
        uplink, noise = (
            self.uplink,
            iter(expect(envelope.notes.get("noise", b""), bytes, "the noise")),
        )
        self.norm = None if norm is None else read_norm(norm)
        if expect(digest, bytes, "the base") != digest_of(base):
            raise PayloadError("the update belongs to another model than the one that was sent")
        self.layout = read_layout(layout, layout_of(base))
        self._exact, self._base, self._fold = exact, base, fold
        if specs := expect(specs, list, "the specs"):
            asked = {
                str(uplink.method_for(name, tensor_spec.shape))
                for name, tensor_spec in self.layout.items()
            }
            asked |= (
                {str(SKETCH)}
                if any(isinstance(m, Entropy) for m in uplink.tensor_methods)
                else set()
            )
            if len(specs) > len(asked) or any(expect(s, str, "a spec") not in asked for s in specs):
                raise PayloadError("it uses a compressor that was not asked for")
        self._methods = Methods(uplink).learn(specs)
        self._tensors: dict[str, _Tensor] = {}
        names = list(self.layout)
        for i, field in enumerate(lengthen(fields, len(names), UNCHANGED)):
            name, tensor_spec = names[i], self.layout[names[i]]
            base_name = name if has_base(base, name, tensor_spec) else None
            with reading(f"tensor {name!r}"):
                if not isinstance(field, list):
                    first = self._tensors[names[expect_int(field, 0, i - 1, "its tie")]]
                    if first.tensor_spec != tensor_spec or base_name is None:
                        raise PayloadError("it is tied to a tensor of another dtype or shape")
                    field, share = first.field, first.noise
                else:
                    code = None if is_unchanged(field) else next(noise, None)
                    share = None if code is None else noise_of(code)
                if base_name is None:
                    known = base[name].tensor_spec.nbytes if name in base else 0
                    check_expansion(field, tensor_spec.nbytes - known)
            self._tensors[name] = _Tensor(field, tensor_spec, base_name, share)
        with reading("the tensors"):
            self.costs = costs(fields, names)

    def tensor_spec(self, name: str) -> TensorSpec:
        """NumPy strategies cannot work in bfloat16, so it is widened unless they sent it."""
        tensor_spec, sent = self.layout[name], self._exact.get(name)
        is_news = sent is None or sent.dtype != tensor_spec.dtype
        return (
            tensor_spec.widened()
            if is_news and tensors.dtype_name(tensor_spec.dtype) == "bfloat16"
            else tensor_spec
        )

    def is_unchanged(self, name: str) -> bool:
        return is_unchanged(self._tensors[name].field)

    def is_delta(self, name: str) -> bool:
        """Whether a decodable tensor was coded as a change, so its noise is over its own energy."""
        return bool(self._tensors[name].field[0] == Way.DELTA)

    def noise(self, name: str) -> float | None:
        """Return the noise over the energy of the update, if the client said."""
        return self._tensors[name].noise

    def is_dense(self, name: str) -> bool:
        """Whether a decodable tensor has noise in every entry."""
        tensor = self._tensors[name]
        way, *rest = tensor.field
        if way not in (Way.UPDATE, Way.SCALED, Way.DELTA):
            return bool(way == Way.FOLDED)
        entry = rest if way == Way.UPDATE else rest[2:]
        return isinstance(self._methods.read(entry, tensor.tensor_spec).method, Sketch | Fold)

    def folds(self, name: str) -> float:
        """Return how many values each sum holds in the round's shared fold, or 0."""
        if not self._fold or self._tensors[name].field[0] != Way.FOLDED:
            return 0
        return self.layout[name].size / (ROWS * self._fold.columns[name])

    def weak_lines(self) -> dict[str, Array]:
        """Return the weak lines of each decodable tensor that is folded."""
        return {
            name: weak_lines(tensor.field[1:], tensor.tensor_spec.shape)
            for name, tensor in self._tensors.items()
            if self.folds(name)
        }

    def role(self, name: str) -> Role | None:
        """Return the role that a decodable tensor's way shows, if it shows one."""
        tensor = self._tensors[name]
        way, *rest = tensor.field
        if way == Way.REBASED:  # After a rough download, only what was sent can show this.
            sent = self._base[name].values()
            values = read_exact(rest, tensor.tensor_spec, sent)
            is_new = was_replaced(values, sent) and (values != sent).any()
            return Role.REPLACED if is_new and not is_discrete(values) else None
        if way != Way.SCALED:
            return _ROLES.get(way)
        if rest[1] is not None:
            return Role.SPARSE
        is_scaled = rest[0] is not None and is_uneven(
            read_scales(rest[0], tensor.tensor_spec.shape)
        )
        return Role.UNEVEN if is_scaled else Role.WEIGHT

    def is_plain_update(self, name: str) -> bool:
        """Whether a tensor is the server's plus an :meth:`update`, and is shown as float32."""
        tensor = self._tensors[name]
        way, _, zeros = [*tensor.field, None, None, None][:3]
        return (
            tensor.base_name is not None
            and self.tensor_spec(name).dtype == tensors.FLOAT32
            and type(way) is int
            and (way == Way.UPDATE or (way == Way.SCALED and zeros is None))
        )

    def update(self, name: str) -> Array:
        """Return a plain update. It is finite, as is its sum with any rounded tensor."""
        way, *rest = self._tensors[name].field
        with reading(f"tensor {name!r}"):
            update = self._scaled_update(rest if way == Way.SCALED else [None, None, *rest], name)
            if way == Way.SCALED and not math.isfinite(tensors.peak(update)):
                raise PayloadError("the update is not finite")
        return update

    def decode(self, name: str) -> Array:
        values, dtype = self._read(name), self.tensor_spec(name).dtype
        # Widening is exact, and unlike a cast it keeps infinities.
        is_wider = dtype.itemsize > values.dtype.itemsize
        return values.astype(dtype) if is_wider else np.asarray(tensors.cast(values, dtype))

    def _read(self, name: str) -> Array:
        tensor = self._tensors[name]
        with reading(f"tensor {name!r}"):
            way, *rest = tensor.field
            if way == Way.PLAIN:
                return read_exact(tensor.field, tensor.tensor_spec, None)
            if way == Way.FRAMES:
                held = None if isinstance(rest[0], list) else self._base[name].values()
                return read_exact(tensor.field, tensor.tensor_spec, held)
            if way == Way.ROUNDED:
                return read_rounded(tensor.field, tensor.tensor_spec)
            if tensor.base_name is None:
                raise PayloadError(
                    f"no tensor of shape {tensor.tensor_spec.shape} was sent under that name"
                )
            if way == Way.BITS:
                return read_exact(tensor.field, tensor.tensor_spec, self._base[name].values())
            if not all(map(tensors.is_float, (tensor.tensor_spec.dtype, self._exact[name].dtype))):
                raise PayloadError(f"a tensor of {tensor.tensor_spec.dtype} must travel exactly")
            values = self._read_floats(Way(way), rest, name)
            if not math.isfinite(tensors.peak(values)):
                raise PayloadError("the update is not finite")
            return values

    def _read_floats(self, way: Way, rest: list[Any], name: str) -> Array:
        tensor_spec, exact = self.layout[name], self._exact[name]
        wide = tensor_spec.widened()
        if way == Way.VALUES:
            return self._methods.read(rest, wide).decode()
        if way == Way.DELTA:
            return self._scaled_update(rest, name)
        if way in (Way.UPDATE, Way.SCALED, Way.FOLDED):
            values = exact.astype(
                np.promote_types(TensorSpec.of(exact).widened().dtype, wide.dtype)
            )
            if way == Way.FOLDED:
                return self._add_folded(values, rest, name)
            if way == Way.SCALED:
                return self._add_scaled(values, rest, name)
            self._methods.read(rest, wide).add_to(values)
            return values
        sent = self._base[name].values()
        if way == Way.WHOLE:
            return read_whole(rest, sent)
        if way == Way.UNSIGNED:
            return rebase(read_unsigned(rest, sent), sent, exact)
        if way == Way.REBASED:
            values = read_exact(rest, tensor_spec, sent)
            is_exact = tensors.identical(sent, exact)
            return values if is_exact else rebase_if_nudged(values, as_loaded(sent, values), exact)
        sent = tensors.cast(sent, wide.dtype)
        values = read_relative(rest, sent.reshape(-1)).reshape(sent.shape)
        return values if way == Way.REPLACED else rebase(values, sent, exact)

    def _add_folded(self, values: Array, rest: list[Any], name: str) -> Array:
        if not (fold := self._fold) or name not in fold.columns:
            raise PayloadError("it is folded, which was not asked for")
        weak = weak_lines(rest, values.shape) & fold.weak.get(name, True)
        with np.errstate(over="ignore", invalid="ignore"):
            values += read_folded(rest, values.shape, fold.columns[name], fold.seed, weak)
        return values

    def _add_scaled(self, values: Array, rest: list[Any], name: str) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            values += self._scaled_update(rest, name)
        if (zeros := rest[1]) is not None:
            values[read_zeros(zeros, self._base[name].values())] = 0
        return values

    def _scaled_update(self, rest: list[Any], name: str) -> Array:
        scales, _, *entry = rest
        update = self._methods.read(entry, self.layout[name].widened()).decode()
        return update if scales is None else read_scales(scales, update.shape).multiply(update)


def base_of(data: bytes) -> bytes | None:
    """Return the digest of the version that an upload builds on, or None if there is none."""
    digest = open_envelope(data, Kind.UPLOAD, 5, last_is_optional=True).body[0]
    return None if expect(digest, bytes, "the base") == digest_of({}) else digest
