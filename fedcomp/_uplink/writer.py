"""Writes one record of a client's reply."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedcomp._arrays import batches, tensors
from fedcomp._arrays.profile import profiles
from fedcomp._arrays.tensors import Array, Model, TensorSpec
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
from fedcomp_kernels.operands import ReplyProfile

from . import choice, clipping, exact, fine, lossy, method
from .differences import differences
from .fields import LONGEST_PARTITION, UNCHANGED, Base, UploadBody, noise_code, write_zeros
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

    fetched = small_ones_fetched(reply)
    answers = {name: fetched[name] for name in allowed}
    samples = batches.samples(answers)
    ties = batches.find_ties(answers, treated_alike, samples)
    own = {name: x for name, x in fetched.items() if name not in ties}
    writer = _Writer(own, base, terms, allowed, compressor, context, is_capped, samples)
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
        samples: Mapping[str, Array],
    ) -> None:
        self._reply, self._base, self._allowed = reply, base, allowed
        self._context, self._is_capped, self._has_method = context, is_capped, bool(compressor)
        self.methods = Methods(*filter(None, [compressor]))
        self.fields: dict[str, list[Any]] = {}
        self.noises: dict[str, float] = {}
        self.clipped_noise = _clipped_noise(reply, base, terms)
        roundable = {
            name: reply[name]
            for name, own in allowed.items()
            if name in reply and (own.treatment or (is_capped and own.yields))
        }
        updates, found = differences(roundable, base, samples)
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
        choices = self._choose(found, samples)
        starts = {n: x.base for n, x in choices.items() if x.treatment is Treatment.LOSSY}
        queued = self._for_lossy(starts, updates, found)
        left = batches.fetch(
            {n: x for n, x in reply.items() if n not in queued and n not in self.fields}
        )
        for name, x in left.items():
            self.fields[name] = self._precise_field(x, base.get(name), choices.get(name))
        if compressor:
            self._write_by_method(queued, compressor)
        else:
            coded = lossy.encode({name: update for name, (_, update) in queued.items()}, context)
            for name, (start, update) in queued.items():
                self.fields[name] = [Treatment.LOSSY.value, start.value, *coded[name]]
                self.noises[name] = update.noise

    def _choose(
        self, found: Mapping[str, ReplyProfile], samples: Mapping[str, Array]
    ) -> dict[str, choice.Choice]:
        """Choose for each tensor that has changed, and write the fields of the others."""
        choices = {}
        for name, profile in found.items():
            if profile.unchanged == profile.size:
                self.fields[name] = UNCHANGED
            else:
                choices[name] = choice.choose(self._allowed[name], profile, self._setting)
        suspects = {n: self._reply[n] for n in choices if exactness.is_discrete(samples[n])}
        discrete = (n for n, x in batches.fetch(suspects).items() if exactness.is_discrete(x))
        return choices | dict.fromkeys(discrete, choice.Choice(Treatment.EXACT, Base.NONE))

    def _precise_field(
        self, x: Array, held: LatticeTensor | None, chosen: choice.Choice | None
    ) -> list[Any]:
        """Return the field of a tensor that is fine, or else exact."""
        is_fine = chosen and chosen.treatment is Treatment.FINE
        if held and chosen and is_fine and (parts := self._fine(x, held, chosen.base)):
            return [Treatment.FINE.value, chosen.base.value, *parts]
        return _exact_field(x, held, chosen.base if chosen else None)

    def _fine(self, x: Array, held: LatticeTensor, start: Base) -> list[Any] | None:
        """A half-precision model's bits are fewer than fine ones, even if it replies in float32."""
        sent = tensors.cast(held.values(), x.dtype)
        if _needs_every_bit(x) or not tensors.identical(as_loaded(sent, x), sent):
            return None
        is_rough = start is Base.SERVER and isinstance(held.lattice, Cells)
        base = None if start is Base.NONE else sent
        return fine.encode(x, base, self._fine_bits, is_rough=is_rough)

    def _for_lossy(
        self, starts: Mapping[str, Base], updates: Model, found: Mapping[str, ReplyProfile]
    ) -> dict[str, tuple[Base, lossy.Update]]:
        """Leave out any tensor whose update or noise float32 could not hold. It goes exactly."""
        altered, kept = {}, {}
        for name, start in starts.items():
            x = self._reply[name]
            if start is Base.NONE:  # A change has no range to keep, and its noise is over itself.
                altered[name] = tensors.widen(x)
            elif found[name].zeros > found[name].kept_zeros:  # New zeros are listed instead.
                update = tensors.widen(updates[name])
                is_zero = (tensors.to_host(x) if tensors.on_host(update) else x) == 0
                altered[name] = update * ~is_zero
                kept[name] = tensors.as_floats(~is_zero | (update == 0))
        zeros, again, queued = write_zeros(kept), profiles(altered), {}
        for name, start in starts.items():
            x, lattice, profile = self._reply[name], self._base[name].lattice, found[name]
            bounds = write_bounds(profile.low, profile.high, tensors.dtype_of(x)) if start else None
            profile = again[name]._replace(spread=profile.spread) if name in again else profile
            values, noise = altered.get(name, updates[name]), 0.0
            if not self._has_method:
                fits = profile.mass and tensors.in_lossy_range(
                    math.sqrt(profile.energy / profile.size)
                )
                if not fits or (noise := self._noise(name, profile, start)) < REPLY.least_noise:
                    continue
            scales = lattice.scales if isinstance(lattice, Stepped) else None
            queued[name] = (
                start,
                lossy.Update(values, profile, noise, scales, bounds, zeros.get(name)),
            )
        return queued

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
        found, used = method.encode(updates, compressor, self._context), {}
        for name, encoded in found.items():
            (start, update), x, held = queued[name], self._reply[name], self._base[name]
            if encoded.nbytes <= TensorSpec.of(x).nbytes + 3:
                parts = [update.zeros, *self.methods.write(encoded)]
                self.fields[name] = [Treatment.LOSSY.value, start.value, *parts]
                used[name] = encoded
                continue
            # The values are shorter. Error feedback has counted the rounded ones as sent.
            host, values = tensors.to_host(x), encoded.decode()
            if start is not Base.NONE:
                values = np.where(
                    host == 0, 0, values + tensors.widen(as_loaded(held.values(), host))
                )
            self.fields[name] = _exact_field(tensors.cast(values, host.dtype), held, start)
        self.noises |= method.noises_in(used, updates)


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
