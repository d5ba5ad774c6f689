"""Writes a client's reply: each tensor in the way that its role calls for."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedcomp._arrays import batches, tensors
from fedcomp._arrays.profile import ReplyProfile, profiles
from fedcomp._arrays.tensors import Array, Model, Tensor, TensorSpec
from fedcomp._compressors.base import RAW, Compressor, EncodedTensor, small_ones_fetched
from fedcomp._compressors.context import EncodeContext
from fedcomp._compressors.entropy import Entropy
from fedcomp._payload.methods import Methods
from fedcomp._sync import float_bits, structure, tensor_roles
from fedcomp._sync.halves import as_loaded
from fedcomp._sync.lattice import Version, digest_of, layout_of
from fedcomp._sync.layout import write_layout
from fedcomp._sync.tensor_roles import Role
from fedcomp._sync.zeros import has_new_zeros, may_have_meant_zeros, meant_zeros
from fedcomp._wire.envelope import Kind, packed_length, seal
from fedcomp._wire.fields import write_array
from fedcomp._wire.scales import write_scales
from fedcomp._wire.shorthand import shorten
from fedcomp._wire.steps import step_value
from fedcomp._wire.versions import FIRST_VERSION
from fedcomp_kernels.operands import MagnitudeStats

from . import dense, relative
from .differences import differences
from .fields import (
    UNCHANGED,
    Way,
    has_base,
    is_unchanged,
    write_exact,
    write_unsigned,
    write_whole,
    write_zeros,
)
from .guide import Protection, UplinkGuide, noise_code
from .steps import Update, share_step
from .unrounded import write_first_format, write_unrounded

# A replaced tensor keeps at least this many bits of its change, which resolves its spread.
_REPLACED_BITS = 4
# The bits kept of each value: to a sixty-fourth of it, or to an eighth in a bias or its like.
_VALUE_BITS, _SHORT_VALUE_BITS = 6, 3
_DELTA_BITS = 2  # Those of a change that goes value by value.
# The noise of a short tensor that is rounded to a step.
_SHORT_NOISE = 1 / 2
# Biases and the like are paid for out of the weights' rate, up to this share of it.
_SHARE_FOR_OTHERS = 1 / 8
# A shared step cannot reach less noise than this in float32.
_LEAST_NOISE = 2.0**-28
# Fewer zeros than this that turn into values cannot make a tensor's positive part.
_FEWEST_BORN = 40


def write_upload(
    reply: Model,
    base: Version,
    uplink: Compressor,
    guide: UplinkGuide,
    context: EncodeContext,
    format_version: int,
) -> bytes:
    layout = {name: TensorSpec.of(x) for name, x in reply.items()}
    based = {name: base[name] for name in reply if has_base(base, name, layout[name])}
    ties = batches.find_ties(
        {name: reply[name] for name in based},
        lambda name, shape: (based[name].digest, uplink.method_for(name, shape)),
    )
    own = small_ones_fetched({n: x for n, x in reply.items() if n not in ties})
    writer = _Writer(own, base, uplink, guide, context, format_version)
    writer.write(is_tiny=sum(t.nbytes for t in layout.values()) <= tensor_roles.TINY_RECORD_BYTES)
    position = {name: i for i, name in enumerate(reply)}
    fields = (position[ties[name]] if name in ties else writer.fields[name] for name in reply)
    needed = [float(context.shared_norm.own.norm)] if context.shared_norm else []
    known, items = write_layout(layout, layout_of(base)), shorten(fields, UNCHANGED)
    body = [digest_of(base), known, writer.methods.specs(), items, *needed]
    noisy = [name for name in own if not is_unchanged(writer.fields[name])] if writer.noise else []
    noise = bytes(noise_code(writer.noise.get(name, 0)) for name in noisy)
    notes = {"noise": noise} if noise and format_version > FIRST_VERSION else {}
    return seal(Kind.UPLOAD, body, format_version, notes)


class _Writer:
    """Fills ``fields``, and for each tensor that is rounded, its ``noise`` over its update."""

    def __init__(
        self,
        reply: Model,
        base: Version,
        uplink: Compressor,
        guide: UplinkGuide,
        context: EncodeContext,
        format_version: int,
    ) -> None:
        self._reply, self._held, self._uplink = reply, base, uplink
        self._base = {n: base[n] for n, x in reply.items() if has_base(base, n, TensorSpec.of(x))}
        self._guide, self._context, self._format_version = guide, context, format_version
        self.methods = Methods(uplink)
        self.fields: dict[str, list[Any]] = {}
        self.noise: dict[str, float] = {}
        # What is left for the compressor, those among them that are no updates, and zeros.
        self._updates: dict[str, Update] = {}
        self._as_values: set[str] = set()
        self._as_deltas: set[str] = set()
        self._may_be_deltas: set[str] = set()
        self._zeros: dict[str, list[Any]] = {}
        # Tensors with a positive part that the server could not see, since it was still zeros.
        self._newly_mixed: set[str] = set()

    def write(self, *, is_tiny: bool) -> None:
        reply, protection = self._reply, self._guide.protection
        magnitudes = batches.magnitude_stats_all(reply)
        lossy = {
            name: reply[name]
            for name, stats in magnitudes.items()
            if name in self._base
            and tensors.size_of(reply[name]) > 1
            and tensors.in_lossy_range(stats.peak)
            and self._method(name) != RAW
            and not (is_tiny and protection is Protection.FULL)
        }
        samples = batches.samples(lossy)
        updates = differences(lossy, self._base, samples)
        for name, x in batches.fetch({n: x for n, x in reply.items() if n not in updates}).items():
            self.fields[name] = self._exact(name, x)
        found = profiles(reply, updates)
        delicate: set[str] = set()
        if protection is Protection.FULL:
            self._may_be_deltas = self._deltas(found, magnitudes)
            delicate = self._delicate(found, magnitudes)
            born = (n for n, p in found.items() if p.sent_zeros - p.kept_zeros >= _FEWEST_BORN)
            self._newly_mixed = structure.names_with_positive_part({n: reply[n] for n in born})
        for name, profile in found.items():
            if profile.unchanged == profile.size and protection:
                self.fields[name] = UNCHANGED
            elif name in delicate:
                self.fields[name] = self._exact(name, tensors.to_host(reply[name]))
            elif name in self._may_be_deltas and self._queue_delta(name, profile, samples[name]):
                continue
            elif field := self._protected(name, profile, samples[name]):
                self.fields[name] = field
            else:
                self._queue(name, updates[name], profile, magnitudes[name].mass)
        self._compress()

    def _delicate(
        self, found: Mapping[str, ReplyProfile], magnitudes: Mapping[str, MagnitudeStats]
    ) -> set[str]:
        """Return the tensors that no rounding would leave fit for use."""
        changed = {name: p for name, p in found.items() if p.unchanged < p.size}
        news = {n: x for n, x in self._reply.items() if n in changed or n not in self._base}
        symmetric = structure.symmetric_names(news)
        replaced = [
            name
            for name, p in changed.items()
            if tensor_roles.is_replacement(p.energy, p.spread)
            and name not in self._may_be_deltas
            and not tensor_roles.is_small(magnitudes[name].mass, p.mass)
        ]
        shapes = {name: tuple(news[name].shape) for name in (*changed, *symmetric)}
        if tensor_roles.are_statistics(shapes, symmetric, replaced):
            return set(changed)
        in_range = (name for name, p in changed.items() if p.low >= 0 and p.high <= 1)
        return symmetric | {
            name for name in in_range if structure.is_distribution(tensors.to_host(news[name]))
        }

    def _method(self, name: str) -> Compressor:
        return self._uplink.method_for(name, tuple(self._reply[name].shape))

    def _host(self, name: str) -> tuple[Array, Array, Array]:
        """Return a tensor of the reply, what was sent, and that as the client's model held it."""
        x, sent = tensors.to_host(self._reply[name]), self._base[name].values()
        return x, sent, as_loaded(sent, x)

    def _exact(self, name: str, x: Array) -> list[Any]:
        if self._format_version == FIRST_VERSION:
            return write_first_format(x, self._base.get(name))
        return write_unrounded(x, self._held.get(name))

    def _noise_limit(self, name: str, profile: ReplyProfile) -> float:
        guide = self._guide
        if guide.protection is not Protection.FULL or not profile.energy:
            return math.inf
        by_spread = guide.spread_limit * profile.spread / profile.energy
        return min(guide.noise_limits.get(name, math.inf), by_spread)

    def _protected(self, name: str, profile: ReplyProfile, sample: Array) -> list[Any] | None:
        """Return the field of a tensor whose role keeps it from the compressor."""
        protection, shape = self._guide.protection, tuple(self._reply[name].shape)
        if not protection:
            if not profile.mass or not tensor_roles.may_be_variance(profile, shape):
                return None
            x, sent, loaded = self._host(name)
            if sent.min() < 0:
                return None
            if self._format_version == FIRST_VERSION:
                return write_unsigned(x, loaded, self._context.seed_for(name))
            return self._relative(name, Way.RELATIVE, 0)
        if tensor_roles.is_discrete(sample) and tensor_roles.is_discrete(self._host(name)[0]):
            x, sent, _ = self._host(name)
            return write_whole(x, sent) or write_exact(x, sent)
        role = tensor_roles.role_of_reply(profile, shape, self._guide.roles.get(name))
        if (limit := self._noise_limit(name, profile)) < _LEAST_NOISE or not profile.energy:
            return self._exact(name, self._host(name)[0])
        if protection is not Protection.FULL and not tensor_roles.is_one_signed(profile):
            return None
        is_delta = name in self._may_be_deltas and self._is_confirmed
        if is_delta and not tensor_roles.is_one_signed(profile):
            limit = self._guide.noise_limits.get(name, math.inf)
            return self._relative(name, Way.REPLACED, relative.bits_for(limit), _DELTA_BITS)
        if role is Role.REPLACED:
            return self._relative(name, Way.REPLACED, max(relative.bits_for(limit), _REPLACED_BITS))
        if role.is_weight and name not in self._newly_mixed:
            return None
        if role is Role.SHORT and self._is_beside_a_fold(name):
            return None
        value_bits = _SHORT_VALUE_BITS if role is Role.SHORT else _VALUE_BITS
        return self._relative(name, Way.RELATIVE, relative.bits_for(limit), value_bits)

    @property
    def _is_confirmed(self) -> bool:
        """Whether the server has seen its deltas to be such."""
        return self._guide.delta_noise > 1

    def _deltas(
        self, found: Mapping[str, ReplyProfile], magnitudes: Mapping[str, MagnitudeStats]
    ) -> set[str]:
        """Return the tensors that may be coded as changes, if together they are small enough."""
        names = {n for n in found if n in self._guide.deltas and found[n].unchanged < found[n].size}
        mass, change = (sum(x[name].mass for name in names) for x in (magnitudes, found))
        if not tensor_roles.is_small(mass * (1 if self._is_confirmed else 2), change):
            return set()
        return {n for n in names if tensor_roles.is_replacement(found[n].energy, found[n].spread)}

    def _queue_delta(self, name: str, profile: ReplyProfile, sample: Array) -> bool:
        """Treat a change as an update, if it is like a plain weight's. Return whether it is."""
        guide, x = self._guide, self._reply[name]
        if profile.low == profile.high == 0:
            self.fields[name] = [Way.DELTA.value, None, None, 0]
            return True
        is_plain = not (
            tensor_roles.is_one_signed(profile) or tensor_roles.is_short(tuple(x.shape))
        )
        if not is_plain or (sample.any() and tensor_roles.has_two_values(sample)):
            return False
        limit = min(guide.noise_limits.get(name, math.inf), guide.delta_noise)
        if limit < _LEAST_NOISE or structure.names_with_positive_part({name: x}):
            return False
        x = tensors.widen(x)
        self._updates[name] = Update.of(x, profiles({name: x}, {name: x})[name], limit)
        self._as_deltas.add(name)
        self._even_out(name)
        return True

    def _is_beside_a_fold(self, name: str) -> bool:
        """A folded model's biases would be a fifth of its bytes, so even ones are rounded."""
        if not self._guide.fold or name in self._newly_mixed:
            return False
        return tensor_roles.content_of(self._host(name)[0]).role is Role.SHORT

    def _relative(self, name: str, way: Way, bits: int, value_bits: int = _VALUE_BITS) -> list[Any]:
        x, sent, loaded = self._host(name)
        if bits > float_bits.mantissa_bits(x.dtype) - 2:
            return self._exact(name, x)
        old = tensors.cast(sent, TensorSpec.of(x).widened().dtype).reshape(-1)
        new = np.where((x == loaded).reshape(-1), old, tensors.widen(x).reshape(-1))
        field = relative.write_relative(new, old, bits, value_bits, self._context.seed_for(name))
        if packed_length(field) >= x.nbytes:
            return self._exact(name, x)
        error, change = (
            np.subtract(a, new, dtype=float) for a in (relative.read_relative(field, old), old)
        )
        self.noise[name] = float(error @ error / (change @ change or 1))
        return [way.value, *field]

    def _queue(self, name: str, update: Tensor, profile: ReplyProfile, mass: float) -> None:
        limit, x = self._noise_limit(name, profile), self._reply[name]
        if tensor_roles.is_small(mass, profile.mass):
            self._as_values.add(name)
            update = tensors.widen(x)
            profile = profiles({name: x}, {name: update})[name]
        elif self._may_have_meant_zeros(name, profile):
            x, sent, loaded = self._host(name)
            if (zeros := meant_zeros(x, loaded)).any():
                self._zeros[name] = write_zeros(zeros, sent)
                update = np.where(zeros, 0, tensors.widen(x) - tensors.widen(loaded))
                profile = profiles({name: x}, {name: update})[name]
        if self._guide.fold and tensor_roles.is_short(tuple(x.shape)):
            limit = min(limit, _SHORT_NOISE)
        self._updates[name] = Update.of(update, profile, limit)
        if name not in self._as_values:
            self._even_out(name)

    def _even_out(self, name: str) -> None:
        if self._guide.roles.get(name) is Role.UNEVEN:
            if self._guide.protection is Protection.FULL and self._updates[name].energy:
                self._updates[name].limit_rare_steps()
            self._updates[name].make_even()

    def _may_have_meant_zeros(self, name: str, profile: ReplyProfile) -> bool:
        """An adopted tensor's zeros gather in hardly trained lines, so only new ones count."""
        guide, dtype = self._guide, tensors.dtype_of(self._reply[name])
        if guide.fold and name in guide.fold.columns and name not in guide.with_zeros:
            return has_new_zeros(profile, dtype)
        return bool(guide.protection) and may_have_meant_zeros(profile, dtype)

    def _compress(self) -> None:
        before = sum(map(packed_length, self.fields.values()))
        self._compress_dense()
        updates = {name: u for name, u in self._updates.items() if name not in self.fields}
        context = self._context
        methods = {name: self._method(name) for name in updates}
        rates = {name: m.bits for name, m in methods.items() if isinstance(m, Entropy)}
        if self._guide.protection and rates:
            shared = {name: updates[name] for name in rates if name not in self._as_values}
            multiples, limits = share_step(shared, max(rates.values()) * context.squeeze)
            allowed = (
                max(rates.values()) * sum(tensors.size_of(u.values) for u in shared.values()) / 8
            )
            overhead = int(min(before, _SHARE_FOR_OTHERS * allowed))
            context = replace(context, step_scales=multiples, step_limits=limits, overhead=overhead)
        lossy = {name: update.values for name, update in updates.items()}
        for name, encoded in self._uplink.compress_model(lossy, context).items():
            self.fields[name] = self._field(name, encoded)
            if updates[name].energy and self._format_version > FIRST_VERSION:
                self.noise[name] = _noise(updates[name], encoded)

    def _compress_dense(self) -> None:
        """Fold or sketch the weights that allow it. The rest are left for the compressor."""
        guide, context = self._guide, self._context
        chosen = {
            name: update
            for name, update in self._updates.items()
            if guide.dense
            and name not in self._as_values
            and name not in self._zeros
            and dense.bears_dense_noise(update)
            and not (name in guide.with_zeros and dense.keeps_zeros(update, self._reply[name]))
        }
        nudges = {name: update for name, update in chosen.items() if name not in self._as_deltas}
        for name, found in dense.folded(nudges, guide, context).items():
            self.fields[name], self.noise[name] = found
            del chosen[name]
        least_bytes = (m.min_bytes for m in self._uplink.tensor_methods if isinstance(m, Entropy))
        size = sum(math.prod(update.shape) for update in self._updates.values())
        least_bits = 8 * max(least_bytes, default=0) / max(size, 1)
        for name, (parts, added) in dense.sketched(chosen, guide, context, least_bits).items():
            encoded = EncodedTensor(dense.SKETCH, parts, TensorSpec.of(self._reply[name]).widened())
            self.fields[name], self.noise[name] = self._field(name, encoded), added

    def _field(self, name: str, encoded: EncodedTensor) -> list[Any]:
        x, scales, zeros = self._reply[name], self._updates[name].scales, self._zeros.get(name)
        way = Way.VALUES if name in self._as_values else Way.UPDATE
        if (
            encoded.nbytes > TensorSpec.of(x).nbytes + 3
        ):  # A half's update is compressed as float32.
            if self._guide.protection:
                return self._exact(name, tensors.to_host(x))
            # Error feedback has counted the rounded values as sent, so those are what must travel.
            value = encoded.decode() + (
                tensors.widen(self._host(name)[2]) if way == Way.UPDATE else 0
            )
            field = [Way.PLAIN.value, write_array(tensors.cast(value, tensors.dtype_of(x)))]
            return [Way.REBASED.value, *field] if way == Way.UPDATE else field
        if name in self._as_deltas:
            way = Way.DELTA
        elif scales or zeros is not None:
            way = Way.SCALED
        else:
            return [way.value, *self.methods.write(encoded)]
        return [
            way.value,
            write_scales(scales) if scales else None,
            zeros,
            *self.methods.write(encoded),
        ]


def _noise(update: Update, encoded: EncodedTensor) -> float:
    """A step tells its noise, which spares the default uplink a pass to decode."""
    if encoded.method == RAW:
        return 0
    if isinstance(encoded.method, Entropy) and encoded.method.unbiased:
        return update.noise_at(step_value(encoded.parts[0]))
    error = tensors.widen(update.values) * 1  # A copy, wherever the update is.
    encoded.add_to(error, -1)
    error /= math.sqrt(update.energy)
    return float((error * error).sum())
