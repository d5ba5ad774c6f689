"""Writes one record of a client's reply."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedcomp._arrays import batches, tensors
from fedcomp._arrays.profile import ReplyProfile, profiles
from fedcomp._arrays.tensors import Array, Model, Tensor, TensorSpec
from fedcomp._compressors.base import Compressor, from_spec, small_ones_fetched
from fedcomp._compressors.context import EncodeContext
from fedcomp._compressors.parts.normal_rounding import bits_for, noise_at
from fedcomp._content import exactness
from fedcomp._content.halves import as_loaded
from fedcomp._content.movement import is_nudge, was_nudged
from fedcomp._control.plan import Treatment
from fedcomp._lattice.lattices import Cells, Stepped
from fedcomp._lattice.tensor import LatticeTensor, Version, digest_of, layout_of
from fedcomp._payload.methods import Methods
from fedcomp._tuning import CONTROL, FINE, REPLY
from fedcomp._wire.bounds import write_bounds
from fedcomp._wire.envelope import Kind, packed_length, seal
from fedcomp._wire.layout import write_layout
from fedcomp._wire.shorthand import shorten

from . import choice, clipping, exact, fine, lossy, method
from .differences import differences
from .fields import LONGEST_PARTITION, UNCHANGED, Base, UploadBody, noise_code, write_where
from .reader import MOST_EXPANSION
from .terms import TensorTerms, Terms

# Below this many bits a value, a reply would be a few huge values: unbiased, but ruinous.
_LEAST_SQUEEZED_BITS = 0.005


def write_upload(
    reply: Model,
    base: Version,
    terms: Terms,
    context: EncodeContext,
    *,
    is_capped: bool = False,
    partition: object = None,
) -> bytes:
    """Write an answer to ``base``. If it ``is_capped``, rates shrink by the context's squeeze."""
    layout = {name: TensorSpec.of(x) for name, x in reply.items()}
    allowed = terms.by_tensor(list(base))
    allowed = {n: t for n, t in allowed.items() if n in reply and _has_base(base, n, layout[n])}
    compressor = from_spec(terms.method) if terms.method else None

    def treated_alike(name: str, shape: tuple[int, ...]) -> object:
        return base[name].digest, allowed[name], compressor and compressor.method_for(name, shape)

    ties = batches.find_ties({name: reply[name] for name in allowed}, treated_alike)
    own = small_ones_fetched({name: x for name, x in reply.items() if name not in ties})
    writer = _Writer(own, base, terms, allowed, compressor, context, is_capped)
    position = {name: i for i, name in enumerate(reply)}
    fields = (position[ties[name]] if name in ties else writer.fields[name] for name in reply)
    body = UploadBody(
        digest_of(base),
        write_layout(layout, layout_of(base)),
        writer.methods.specs(),
        shorten(fields, UNCHANGED),
        bytes(noise_code(writer.noises[name]) for name in own if name in writer.noises),
        float(context.shared_norm.own.norm) if context.shared_norm else None,
        writer.clipped_noise is not None,
        None if partition is None else str(partition)[:LONGEST_PARTITION],
    )
    return seal(Kind.UPLOAD, body)


def write_other_record(record: Model, base: Version, bits: Mapping[str, int]) -> bytes:
    """Write a record that is no update: an echo of ``base``, or values of its own.

    The tensors in ``bits`` are fine, to that many. Any that is the base's stands for the server's.
    """

    def field(name: str, x: Array) -> list[Any]:
        is_plain = name in bits and x.size > 1 and tensors.can_round(x) and not _needs_every_bit(x)
        if is_plain and (parts := fine.encode(x, None, bits[name])):
            return _padded([Treatment.FINE.value, Base.NONE.value, *parts], x.nbytes)
        return _exact_field(x, base.get(name), Base.NONE)

    fields = shorten((field(*item) for item in batches.fetch(record).items()), UNCHANGED)
    layout = write_layout({name: TensorSpec.of(x) for name, x in record.items()}, layout_of(base))
    return seal(Kind.UPLOAD, UploadBody(digest_of(base) if base else None, layout, [], fields))


class _Writer:
    """Fills ``fields``, and for each lossy tensor its entry in ``noises``."""

    def __init__(
        self,
        reply: Model,
        base: Version,
        terms: Terms,
        allowed: Mapping[str, TensorTerms],
        compressor: Compressor | None,
        context: EncodeContext,
        is_capped: bool,
    ) -> None:
        self._reply, self._base, self._allowed = reply, base, allowed
        self._context, self._is_capped, self._has_method = context, is_capped, bool(compressor)
        self.methods = Methods(*filter(None, [compressor]))
        self.fields: dict[str, list[Any]] = {}
        self.noises: dict[str, float] = {}
        self.clipped_noise = _clipped_noise(reply, base, terms)
        updates, samples = self._updates()
        found = profiles(reply, updates)
        trained = [
            allowed[name].treatment
            for name, profile in found.items()
            if choice.trains(allowed[name], profile, are_changes=terms.are_changes)
        ]
        self._setting = choice.Setting(
            bool(trained),
            any(p.energy and not is_nudge(p.energy, p.spread) for p in found.values()),
            terms.are_changes,
            terms.is_forced or is_capped,
            bool(compressor) or is_capped,
        )
        is_coarse = self._setting.is_forced or (terms.is_averaged and Treatment.LOSSY in trained)
        self._fine_bits = FINE.bits_beside_weights if is_coarse else FINE.bits
        queued: dict[str, tuple[Base, lossy.Update]] = {}
        for name, x in batches.fetch({n: x for n, x in reply.items() if n not in found}).items():
            self.fields[name] = _exact_field(x, base.get(name), None)
        for name, profile in found.items():
            if left := self._write_unless_lossy(name, updates[name], profile, samples[name]):
                queued[name] = left
        if compressor:
            self._write_by_method(queued, compressor)
        else:
            coded = lossy.encode({name: update for name, (_, update) in queued.items()}, context)
            for name, (start, update) in queued.items():
                self.fields[name] = [Treatment.LOSSY.value, start.value, *coded[name]]
                self.noises[name] = update.noise

    def _updates(self) -> tuple[dict[str, Tensor], dict[str, Array]]:
        """Return the update and a sample of each tensor that may be rounded."""
        names = (
            name
            for name, terms in self._allowed.items()
            if name in self._reply and (terms.treatment or (self._is_capped and terms.yields))
        )
        magnitudes = batches.magnitude_stats_all({name: self._reply[name] for name in names})
        finite = {
            n: self._reply[n] for n, m in magnitudes.items() if tensors.in_lossy_range(m.peak)
        }
        samples = batches.samples(finite)
        return differences(finite, self._base, samples), samples

    def _write_unless_lossy(
        self, name: str, update: Tensor, profile: ReplyProfile, sample: Array
    ) -> tuple[Base, lossy.Update] | None:
        """Write a tensor's field, or return what the lossy coder should write it from."""
        x, held = self._reply[name], self._base[name]
        if profile.unchanged == profile.size:
            self.fields[name] = UNCHANGED
            return None
        if exactness.is_discrete(sample) and exactness.is_discrete(tensors.to_host(x)):
            self.fields[name] = _exact_field(tensors.to_host(x), held, Base.NONE)
            return None
        treatment, start = choice.choose(self._allowed[name], profile, self._setting)
        if treatment is Treatment.LOSSY and (left := self._for_lossy(name, update, profile, start)):
            return start, left
        host = tensors.to_host(x)
        parts = self._fine(host, held, start) if treatment is Treatment.FINE else None
        self.fields[name] = (
            [Treatment.FINE.value, start.value, *parts]
            if parts
            else _exact_field(host, held, start)
        )
        return None

    def _fine(self, x: Array, held: LatticeTensor, start: Base) -> list[Any] | None:
        """A half-precision model's bits are fewer than fine ones, even if it replies in float32."""
        sent = tensors.cast(held.values(), x.dtype)
        if _needs_every_bit(x) or not tensors.identical(as_loaded(sent, x), sent):
            return None
        is_rough = start is Base.SERVER and isinstance(held.lattice, Cells)
        base = None if start is Base.NONE else sent
        return fine.encode(x, base, self._fine_bits, is_rough=is_rough)

    def _for_lossy(
        self, name: str, update: Tensor, profile: ReplyProfile, start: Base
    ) -> lossy.Update | None:
        """Return None if float32 could not hold the update or its noise. It then goes exactly."""
        x, lattice = self._reply[name], self._base[name].lattice
        bounds = zeros = None
        if start is Base.NONE:  # A change has no range to keep, and its noise is over itself.
            update = tensors.widen(x)
            profile = profiles({name: x}, {name: update})[name]
        else:
            bounds = write_bounds(profile.low, profile.high, tensors.dtype_of(x))
            if profile.zeros > profile.kept_zeros:
                update = tensors.widen(update)
                is_zero = (tensors.to_host(x) if tensors.on_host(update) else x) == 0
                zeros, update = write_where(is_zero & (update != 0)), update * ~is_zero
                profile = profiles({name: x}, {name: update})[name]
        if self._has_method:
            return lossy.Update(update, profile, 0, zeros=zeros)
        if not tensors.in_lossy_range(math.sqrt(profile.energy / profile.size)) or not profile.mass:
            return None
        noise = self._noise(name, profile, start)
        scales = lattice.scales if isinstance(lattice, Stepped) else None
        found = lossy.Update(update, profile, noise, scales, bounds, zeros)
        return found if noise >= REPLY.least_noise else None

    def _noise(self, name: str, profile: ReplyProfile, start: Base) -> float:
        noise = self._allowed[name].noise.over(profile.energy / profile.size)
        if self._is_capped:
            bits = self._context.squeeze * bits_for(max(noise, CONTROL.robust_noise))
            return noise_at(max(bits, _LEAST_SQUEEZED_BITS))
        if start is not Base.NONE and not self._setting.is_forced:
            noise = min(noise, REPLY.noise_over_variance * profile.spread / profile.energy)
        return min(noise, self.clipped_noise or math.inf)

    def _write_by_method(
        self, queued: Mapping[str, tuple[Base, lossy.Update]], compressor: Compressor
    ) -> None:
        updates = {name: update for name, (_, update) in queued.items()}
        for name, encoded in method.encode(updates, compressor, self._context).items():
            (start, update), x, held = queued[name], self._reply[name], self._base[name]
            if encoded.nbytes <= TensorSpec.of(x).nbytes + 3:
                parts = [update.zeros, *self.methods.write(encoded)]
                self.fields[name] = [Treatment.LOSSY.value, start.value, *parts]
                self.noises[name] = method.noise_in(encoded, update.values, update.profile.energy)
                continue
            # The values are shorter. Error feedback has counted the rounded ones as sent.
            host, values = tensors.to_host(x), encoded.decode()
            if start is not Base.NONE:
                values = np.where(
                    host == 0, 0, values + tensors.widen(as_loaded(held.values(), host))
                )
            self.fields[name] = _exact_field(tensors.cast(values, host.dtype), held, start)


def _clipped_noise(reply: Model, base: Version, terms: Terms) -> float | None:
    """Return the noise that an update within the clipping norm may have, or None for any other.

    Noise that fits within the norm is harmless. More would be scaled back, signal and all.
    """
    if not terms.clipping:
        return None
    norm, least = terms.clipping
    length = clipping.length_if_within(batches.fetch(reply), base, norm)
    return None if length is None else max(least, (norm / length) ** 2 - 1 if length else math.inf)


def _exact_field(x: Array, held: LatticeTensor | None, start: Base | None) -> list[Any]:
    """``held`` is whatever was sent under the name. Without a ``start``, the values decide it."""
    named = held.values() if held else None
    if held and named is not None and named.shape == x.shape:
        is_rounded = held.bounds is not None and tensors.can_round(x)
        if tensors.identical(as_loaded(named, x) if is_rounded else named, x):
            return UNCHANGED
        if start is None and tensors.can_round(x) and tensors.can_round(named):
            is_own = exactness.is_discrete(x)
            start = Base.NONE if is_own else Base.SERVER if was_nudged(x, named) else Base.SENT
    field = [Treatment.EXACT.value, (start or Base.NONE).value, *exact.encode(x, named)]
    is_bounded = named is not None and named.shape == x.shape
    return (
        field if is_bounded else _padded(field, x.nbytes - (0 if named is None else named.nbytes))
    )


def _padded(field: list[Any], unbounded_bytes: int) -> list[Any]:
    """A tensor without a counterpart ends in padding, which bounds how far it can expand."""
    return [*field, bytes(max(unbounded_bytes // MOST_EXPANSION - packed_length(field), 0))]


def _needs_every_bit(x: Array) -> bool:
    return exactness.is_discrete(x) or exactness.has_structure(x)


def _has_base(base: Version, name: str, tensor_spec: TensorSpec) -> bool:
    return base[name].tensor_spec.shape == tensor_spec.shape
