"""A client's reply, as its difference from the version that it was sent."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcomp._arrays import backend, batches, tensors
from fedcomp._arrays.tensors import Array, Tensor, TensorSpec
from fedcomp._compressors.base import RAW, Compressor
from fedcomp._compressors.context import EncodeContext
from fedcomp._payload.methods import Methods
from fedcomp._sync import tensor_roles
from fedcomp._sync.lattice import (
    COARSEST_SHIFT,
    LatticeTensor,
    Version,
    digest_of,
    from_pattern,
    layout_of,
    to_pattern,
)
from fedcomp._sync.layout import read_layout, write_layout
from fedcomp._sync.proposals import read_norm
from fedcomp._wire.envelope import Kind, open_envelope, packed_length, seal
from fedcomp._wire.fields import (
    PayloadError,
    expect,
    expect_int,
    expect_list,
    read_array,
    reading,
    write_array,
)
from fedcomp._wire.integers import add_into, write_dense, write_sparse
from fedcomp._wire.shorthand import costs, lengthen, shorten
from fedcomp._wire.versions import version_for
from fedcomp_kernels.operands import Difference, MagnitudeStats


class _Way(enum.IntEnum):
    """How one tensor travels."""

    UPDATE = 0  # A compressed difference, for the server to add to its exact tensor.
    VALUES = 1  # Compressed values, when the reply is nothing like what was sent.
    PLAIN = 2  # The bytes of the values.
    BITS = 3  # The values exactly, as coded differences between bit patterns.
    RELATIVE = 4  # The values to a relative precision, as differences between shortened patterns.
    REBASED = 5  # Wraps PLAIN or BITS: the server moves the values onto its exact tensor.


_UNCHANGED = [_Way.UPDATE.value, 0]  # Method 0 without parts: all zeros.


def write_upload(
    reply: Mapping[str, Tensor],
    base: Version,
    uplink: Compressor,
    context: EncodeContext,
    server_reads: int,
) -> bytes:
    layout = {name: TensorSpec.of(x) for name, x in reply.items()}
    based = {name: base[name] for name in reply if _has_base(base, name, layout[name])}
    ties = batches.find_ties(
        {name: reply[name] for name in based},
        lambda name, shape: (based[name].digest, uplink.method_for(name, shape)),
    )
    position = {name: i for i, name in enumerate(reply)}
    fields: dict[str, Any] = {name: position[first] for name, first in ties.items()}
    own = {name: x for name, x in reply.items() if name not in ties}
    is_raw = {name: uplink.method_for(name, layout[name].shape) == RAW for name in own}
    magnitudes = batches.magnitude_stats_all(own)
    updates = _updates_in_place(
        {
            name: own[name]
            for name, stats in magnitudes.items()
            if name in based and not is_raw[name] and tensors.in_lossy_range(stats.peak)
        },
        based,
    )
    for name, x in batches.fetch({n: x for n, x in own.items() if n not in updates}).items():
        sent = based[name].values() if name in based else None
        if sent is None or tensor_roles.must_be_exact(x) or not tensors.can_round(sent):
            fields[name] = _write_exact(x, sent)
            continue
        loaded = tensor_roles.as_loaded(sent, x)
        update = np.asarray(tensors.widen(x) - tensors.widen(loaded))
        variance = tensor_roles.is_variance_like(name, x) and not (sent < 0).any()
        if is_raw[name]:
            field, related = (
                _write_exact(x, sent),
                _is_update(magnitudes[name], tensors.magnitude_stats(update)),
            )
            fields[name] = [_Way.REBASED.value, *field] if related or variance else field
        elif variance and update.any():
            fields[name] = _write_relative(x, loaded, sent, context.seed_for(name))
        else:
            updates[name] = update
    ways = {
        name: _Way.UPDATE if _is_update(magnitudes[name], stats) else _Way.VALUES
        for name, stats in batches.magnitude_stats_all(updates).items()
    }
    lossy = {
        name: updates[name] if ways[name] == _Way.UPDATE else tensors.widen(x)
        for name, x in own.items()
        if name in ways
    }
    methods = Methods(uplink)
    for name, compressed in uplink.compress_model(lossy, context).items():
        if compressed.nbytes > layout[name].nbytes + 3:  # A half's update is compressed as float32.
            value = compressed.decode()
            if ways[name] == _Way.UPDATE:
                value += tensors.widen(
                    tensor_roles.as_loaded(based[name].values(), tensors.to_host(reply[name]))
                )
            field = [_Way.PLAIN.value, write_array(tensors.cast(value, layout[name].dtype))]
            fields[name] = [_Way.REBASED.value, *field] if ways[name] == _Way.UPDATE else field
        else:
            fields[name] = [ways[name].value, *methods.write(compressed)]
    known = write_layout(layout, layout_of(base))
    items = shorten((fields[name] for name in reply), _UNCHANGED)
    needed = [float(context.shared_norm.own.norm)] if context.shared_norm else []
    body = [digest_of(base), known, methods.specs(), items, *needed]
    return seal(Kind.UPLOAD, body, version_for(server_reads), notes={})


def _is_update(reply: MagnitudeStats, update: MagnitudeStats) -> bool:
    """A reply far smaller than its difference from the model, such as a gradient, is not one."""
    return 2 * reply.mass >= update.mass


def _updates_in_place(reply: Mapping[str, Tensor], base: Version) -> dict[str, Tensor]:
    """Return, for the ordinary tensors among these, updates that kernels subtract as they read.

    Neither the reply nor the update is copied, and a lattice's base stays as narrow integers.
    """
    ordinary = {
        name: x
        for name, x in reply.items()
        if tensors.size_of(x) > 1
        and tensors.dtype_of(x).itemsize <= 4
        and not tensor_roles.may_be_variance(name, tuple(x.shape))
    }
    bases, rules = {}, {}
    for name, sample in batches.samples(ordinary).items():
        held, dtype = base[name], tensors.dtype_of(ordinary[name])
        if dtype == tensors.FLOAT32 and tensor_roles.looks_widened(sample):
            continue
        halves = {t for t in (dtype, held.tensor_spec.dtype) if t.itemsize == 2}
        if held.lattice > 0 and len(halves) < 2:
            bases[name], rules[name] = held.integers, (held.step, next(iter(halves), None))
        elif tensors.can_round(sent := held.values()):
            bases[name], rules[name] = (
                tensors.widen(tensors.cast(sent, dtype)).reshape(-1),
                (1, None),
            )
    return {
        name: Difference(reply[name].reshape(-1), placed, *rules[name], tuple(reply[name].shape))
        for name, placed in batches.place(bases, reply).items()
    }


@dataclass(frozen=True)
class _Tensor:
    field: list[Any]
    tensor_spec: TensorSpec
    base_name: str | None


class Upload:
    """A received upload. Each tensor is decoded on demand, onto the server's exact model.

    Nothing in it can expand past the size of the tensor that the server itself sent.
    """

    def __init__(
        self, data: bytes, exact: Mapping[str, Array], base: Version, uplink: Compressor
    ) -> None:
        envelope = open_envelope(data, Kind.UPLOAD, 5, last_is_optional=True)
        digest, layout, specs, fields, norm = envelope.body
        self.reads = envelope.reads
        self.norm = None if norm is None else read_norm(norm)
        if expect(digest, bytes, "the base") != digest_of(base):
            raise PayloadError("the update belongs to another model than the one that was sent")
        self.layout = read_layout(layout, layout_of(base))
        self._exact, self._base = exact, base
        if specs := expect(specs, list, "the specs"):
            asked = {
                str(uplink.method_for(name, tensor_spec.shape))
                for name, tensor_spec in self.layout.items()
            }
            if len(specs) > len(asked) or any(expect(s, str, "a spec") not in asked for s in specs):
                raise PayloadError("it uses a compressor that was not asked for")
        self._methods = Methods(uplink).learn(specs)
        self._tensors: dict[str, _Tensor] = {}
        names = list(self.layout)
        for i, field in enumerate(lengthen(fields, len(names), _UNCHANGED)):
            name, tensor_spec = names[i], self.layout[names[i]]
            base_name = name if _has_base(base, name, tensor_spec) else None
            with reading(f"tensor {name!r}"):
                if not isinstance(field, list):
                    first = self._tensors[names[expect_int(field, 0, i - 1, "its tie")]]
                    if first.tensor_spec != tensor_spec or base_name is None:
                        raise PayloadError("it is tied to a tensor of another dtype or shape")
                    field = first.field
            self._tensors[name] = _Tensor(field, tensor_spec, base_name)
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

    def is_update(self, name: str) -> bool:
        """Whether a tensor was trained from the one sent, rather than kept or replaced."""
        field = self._tensors[name].field
        return field[0] in (_Way.UPDATE, _Way.REBASED) and len(field) > len(_UNCHANGED)

    def decode(self, name: str) -> Array:
        values, dtype = self._read(name), self.tensor_spec(name).dtype
        # Widening is exact, and unlike a cast it keeps infinities.
        is_wider = dtype.itemsize > values.dtype.itemsize
        return values.astype(dtype) if is_wider else np.asarray(tensors.cast(values, dtype))

    def _read(self, name: str) -> Array:
        tensor = self._tensors[name]
        with reading(f"tensor {name!r}"):
            way, *rest = tensor.field
            if way == _Way.PLAIN:
                return _read_exact(tensor.field, tensor.tensor_spec, None)
            if tensor.base_name is None:
                raise PayloadError(
                    f"no tensor of shape {tensor.tensor_spec.shape} was sent under that name"
                )
            return self._decode(
                _Way(way), rest, tensor.tensor_spec, self._base[name], self._exact[name]
            )

    def _decode(
        self, way: _Way, rest: list[Any], tensor_spec: TensorSpec, held: LatticeTensor, exact: Array
    ) -> Array:
        if way == _Way.BITS:
            return _read_exact([way, *rest], tensor_spec, held.values())
        if not tensors.is_float(tensor_spec.dtype) or not tensors.is_float(exact.dtype):
            raise PayloadError(f"a tensor of {tensor_spec.dtype} must travel exactly")
        if way == _Way.REBASED:
            values = tensor_roles.rebase(
                _read_exact(rest, tensor_spec, held.values()), held.values(), exact
            )
        elif way == _Way.RELATIVE:
            values = tensor_roles.rebase(_read_relative(rest, held.values()), held.values(), exact)
        elif way == _Way.UPDATE:
            values = exact.astype(
                np.promote_types(TensorSpec.of(exact).widened().dtype, tensor_spec.widened().dtype)
            )
            self._methods.read(rest, tensor_spec.widened()).add_to(values)
        else:
            values = self._methods.read(rest, tensor_spec.widened()).decode()
        if not math.isfinite(tensors.peak(values)):
            raise PayloadError("the update is not finite")
        return values


def _has_base(base: Version, name: str, tensor_spec: TensorSpec) -> bool:
    return name in base and base[name].tensor_spec.shape == tensor_spec.shape


def _comparable(sent: Array | None, tensor_spec: TensorSpec) -> Array | None:
    """Return the bits that a reply's bits are compared with, if the types allow it."""
    if sent is None or sent.dtype == tensor_spec.dtype:
        return None if sent is None else tensors.patterns(sent)
    if tensors.is_float(tensor_spec.dtype) and tensors.can_round(sent):
        return tensors.patterns(tensors.cast(sent, tensor_spec.dtype))
    if tensor_spec.dtype.kind in "biu" and tensors.can_round(sent) and tensors.peak(sent) < 2**31:
        return tensors.patterns(
            np.rint(tensors.widen(sent)).astype(np.int64).astype(tensor_spec.dtype)
        )
    return None


def _write_exact(x: Array, sent: Array | None) -> list[Any]:
    reference = _comparable(sent, TensorSpec.of(x))
    if reference is not None:
        coded = write_dense(tensors.patterns(x) - reference)
        if packed_length(coded) < x.nbytes:
            return [_Way.BITS.value, coded]
    return [_Way.PLAIN.value, write_array(x)]


def _read_exact(field: list[Any], tensor_spec: TensorSpec, sent: Array | None) -> Array:
    way, data = expect_list(field, 2, "the exact values")
    if way == _Way.PLAIN:
        return (
            read_array(data, tensor_spec.dtype, tensor_spec.size, "the values")
            .reshape(tensor_spec.shape)
            .copy()
        )
    reference = _comparable(sent, tensor_spec)
    if way != _Way.BITS or reference is None:
        raise PayloadError(f"{tensor_spec.dtype} cannot be a difference from what was sent")
    return add_into(reference.copy(), data).view(tensor_spec.dtype).reshape(tensor_spec.shape)


def _write_relative(x: Array, loaded: Array, sent: Array, seed: int) -> list[Any]:
    """Round the change in each logarithm to a step near the mean change: about 2 bits a value."""
    change = (to_pattern(x) - to_pattern(loaded)).astype(np.float32)
    shift = min(
        max(round(math.log2(tensor_roles.mean_magnitude(change) + 1)) + 1, 1), COARSEST_SHIFT
    )
    positions, integers = backend.cpu().round_sparse(change, 2.0**-shift, seed)
    return [_Way.RELATIVE.value, shift, write_sparse(positions, integers, sent.size)]


def _read_relative(fields: list[Any], sent: Array) -> Array:
    shift, coded = expect_list(fields, 2, "the relative values")
    change = add_into(np.zeros(sent.size, np.int32), coded).astype(np.int64)
    change <<= expect_int(shift, 1, COARSEST_SHIFT, "the shift")
    return from_pattern(to_pattern(sent) + change).reshape(sent.shape)
