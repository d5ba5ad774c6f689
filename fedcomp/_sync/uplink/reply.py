"""Checks an upload on arrival, and turns it into tensors that are decoded when they are read."""

import functools
import math
from typing import NamedTuple

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.profile import profiles
from fedcomp._arrays.tensors import Array
from fedcomp._compressors.base import RAW
from fedcomp._compressors.entropy import Entropy
from fedcomp._rate.steps import nominal_noise
from fedcomp._sync import log, tensor_roles
from fedcomp._sync.downlink.publication import Publication
from fedcomp._sync.messages import LazyTensor
from fedcomp._sync.opaque import is_opaque
from fedcomp._sync.tensor_roles import Role
from fedcomp._sync.zeros import may_have_meant_zeros, meant_zeros
from fedcomp_kernels import parallel

from .mean import Summand
from .reader import Upload
from .sampler import Noise, Sample, UpdateSampler, measuring_stride, sampled_update
from .steps import Update, is_uneven


class _Seen(NamedTuple):
    """What one tensor showed. ``energy`` is that of its update, if that counts towards a norm."""

    sample: Sample | None = None
    has_new_nan: bool = False
    energy: float | None = None
    is_summed: bool = False


def checked_tensors(
    upload: Upload,
    sent: Publication,
    node: int,
    sampler: UpdateSampler | None,
    norm: float | None,
    summand: Summand | None,
) -> dict[str, LazyTensor]:
    """Decode each tensor now, since a failure inside the strategy would end the run.

    An update that rounding has made longer than ``norm`` is scaled back to it. Otherwise updates
    are added to the ``summand``'s mean as they are decoded.
    """
    total = sum(x.size for x in sent.exact.values())

    def examine(name: str) -> _Seen:
        stride = measuring_stride(sent.exact[name], total) if sampler and name in sent.exact else 0
        if norm or not upload.is_plain_update(name) or sent.roles[name] is Role.EXACT:
            return _examine_values(upload, name, sent, stride, has_norm=bool(norm))
        update, sample = None if upload.is_unchanged(name) else upload.update(name), None
        if summand:
            summand.mean.add(name, update, summand)
        if stride and update is not None:
            values = np.ascontiguousarray(update.reshape(-1)[::stride])
            sample = _sample(upload, name, values, stride, upload.role(name), sent)
        return _Seen(sample, is_summed=bool(summand))

    seen = dict(zip(upload.layout, parallel.each(examine, upload.layout, total), strict=True))
    for name, found in seen.items():
        if found.has_new_nan:
            log.warn(f"node {node} returned NaN in tensor {name!r:.200}")
        if sampler and found.sample:
            sampler.add_update(name, found.sample, sent.exact, sent.version)
    floats = {name for name in seen if tensors.is_float(upload.layout[name].dtype)}
    energy = sum(seen[name].energy or 0 for name in floats)
    # Integers cannot be scaled, so the floats get what they leave of the norm.
    room = max((norm or 0) ** 2 - sum(seen[name].energy or 0 for name in seen.keys() - floats), 0)
    share = math.sqrt(room / energy) if norm and energy > room else 1
    clipped = {name for name in floats if share != 1 and seen[name].energy is not None}

    def decode(name: str) -> Array:
        values = upload.decode(name)
        if name not in clipped:
            return values
        exact = sent.exact[name].astype(float)
        return np.asarray(tensors.cast(np.asarray(exact + share * (values - exact)), values.dtype))

    return {
        name: LazyTensor(
            upload.tensor_spec(name),
            functools.partial(decode, name),
            summand if found.is_summed else None,
        )
        for name, found in seen.items()
    }


def _examine_values(
    upload: Upload, name: str, sent: Publication, stride: int, *, has_norm: bool
) -> _Seen:
    """A ``stride`` of 0 asks for no sample."""
    values, exact = upload.decode(name), sent.exact.get(name)
    seen = _Seen(has_new_nan=_has_nan(values) and not _has_nan(exact))
    if exact is None or exact.shape != values.shape or not (stride or has_norm):
        return seen
    if has_norm and "c" not in (values.dtype.kind, exact.dtype.kind) and not is_opaque(name):
        with np.errstate(over="ignore", invalid="ignore"):
            energy = float(np.sum((values.astype(float) - exact.astype(float)) ** 2))
        seen = seen._replace(energy=energy if math.isfinite(energy) else None)
    if not (tensors.can_round(values) and tensors.can_round(exact)):
        return seen
    if not stride or upload.is_unchanged(name) or values.size <= 1:
        return seen
    if upload.is_delta(name) and not values.any():
        return seen
    role = upload.role(name) or _role_by_content(values, exact, sent.roles[name])
    update = sampled_update(values, exact, stride)
    sample = _sample(upload, name, update, stride, role, sent)
    if sample and role is Role.REPLACED:
        sample = _with_delta(sample, values, upload.is_delta(name), sent.roles[name])
    return seen._replace(sample=sample)


def _with_delta(sample: Sample, values: Array, is_delta: bool, sent_role: Role) -> Sample:
    """Add the view of a reply as a change. Its noise is the same, but over another energy."""
    own = np.asarray(tensors.cast(values.reshape(-1)[:: sample.stride].copy(), tensors.FLOAT32))
    own_energy, energy, noise = tensors.energy(own), tensors.energy(sample.update), sample.noise
    if not energy:
        return sample
    is_short = tensor_roles.is_short(values.shape)
    role = Role.SHORT if is_short else sent_role if sent_role.is_weight else Role.WEIGHT
    if is_delta:
        share = noise.share / (1 + noise.share) * own_energy / energy
        return sample._replace(noise=Noise(share), as_delta=Sample(own, sample.stride, role, noise))
    share = noise.share * energy / own_energy if own_energy else 0
    return sample._replace(as_delta=Sample(own, sample.stride, role, Noise(share)))


def _sample(
    upload: Upload, name: str, update: Array, stride: int, role: Role | None, sent: Publication
) -> Sample | None:
    noise, is_weight = upload.noise(name), upload.role(name) is Role.WEIGHT
    if noise is None:  # The first format does not say, but a rate implies it.
        method = upload.uplink.method_for(name, upload.layout[name].shape)
        noise = nominal_noise(method.bits) if is_weight and isinstance(method, Entropy) else 0
    if is_weight and sent.roles[name] in (Role.UNEVEN, Role.SPARSE):
        role = sent.roles[name]
    found = Noise(noise, upload.is_dense(name), upload.folds(name))
    return Sample(update, stride, role, found) if role else None


def _role_by_content(values: Array, exact: Array, sent_role: Role) -> Role | None:
    """Judge a precise reply as its client would have. Return None if it has not changed."""
    update = tensors.widen(values) - tensors.widen(exact)
    profile = profiles({"": values}, {"": update})[""]
    if not profile.energy:
        return None
    if tensor_roles.is_discrete(values):
        return Role.DISCRETE
    hint = sent_role if sent_role in (Role.MIXED, Role.UNEVEN) else None
    if (role := tensor_roles.role_of_reply(profile, values.shape, hint)) is not Role.WEIGHT:
        return role
    if may_have_meant_zeros(profile, values.dtype) and meant_zeros(values, exact).any():
        return Role.SPARSE
    (scaled := Update.of(update, profile)).raise_small_lines(profile.mass / profile.size)
    return Role.UNEVEN if is_uneven(scaled.scales) else role


def _has_nan(x: Array | None) -> bool:
    return x is not None and tensors.is_float(x.dtype) and bool(np.isnan(tensors.peak(x)))


def checked_values(data: bytes) -> dict[str, LazyTensor]:
    """Read a record that has no counterpart."""
    upload = Upload(data, {}, {}, lambda _: RAW)
    for name in upload.layout:
        upload.decode(name)
    return {
        name: LazyTensor(upload.tensor_spec(name), functools.partial(upload.decode, name))
        for name in upload.layout
    }
