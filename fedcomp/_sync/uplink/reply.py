"""Checks an upload on arrival, and turns it into tensors that are decoded when they are read."""

import functools
import math

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.profile import profiles
from fedcomp._arrays.tensors import Array
from fedcomp._compressors.entropy import Entropy
from fedcomp._rate.steps import nominal_noise
from fedcomp._sync import log, tensor_roles
from fedcomp._sync.downlink.publication import Publication
from fedcomp._sync.messages import LazyTensor
from fedcomp._sync.tensor_roles import Role
from fedcomp._sync.zeros import may_have_meant_zeros, meant_zeros

from .reader import Upload
from .sampler import Noise, UpdateSampler
from .steps import Update, is_uneven


def checked_tensors(
    upload: Upload, sent: Publication, node: int, sampler: UpdateSampler | None, norm: float | None
) -> dict[str, LazyTensor]:
    """Decode each tensor once now, since a failure inside the strategy would end the run.

    An update that rounding has made longer than ``norm`` is scaled back to it.
    """
    energy, clipped = 0.0, set()
    for name in upload.layout:
        values, exact = upload.decode(name), sent.exact.get(name)
        if _has_nan(values) and not _has_nan(exact):
            log.warn(f"node {node} returned NaN in tensor {name!r:.200}")
        is_comparable = exact is not None and exact.shape == values.shape
        if sampler and is_comparable and not upload.is_unchanged(name):
            _sample(sampler, upload, name, values, sent)
        if norm and is_comparable and tensors.can_round(values) and tensors.can_round(exact):
            energy += float(np.sum(np.subtract(values, sent.exact[name], dtype=float) ** 2))
            clipped.add(name)
    share = norm / math.sqrt(energy) if norm and energy > norm**2 else 1

    def decode(name: str) -> Array:
        values = upload.decode(name)
        if share == 1 or name not in clipped:
            return values
        exact = sent.exact[name].astype(float)
        return np.asarray(tensors.cast(np.asarray(exact + share * (values - exact)), values.dtype))

    return {
        name: LazyTensor(upload.tensor_spec(name), functools.partial(decode, name))
        for name in upload.layout
    }


def _sample(
    sampler: UpdateSampler, upload: Upload, name: str, values: Array, sent: Publication
) -> None:
    exact = sent.exact[name]
    if tensor_roles.must_be_exact(values) or tensor_roles.must_be_exact(exact):
        return
    role, noise = upload.role(name), upload.noise(name)
    if noise is None:  # The first format does not say, but a rate implies it.
        method = upload.uplink.method_for(name, values.shape)
        noise = (
            nominal_noise(method.bits) if role is Role.WEIGHT and isinstance(method, Entropy) else 0
        )
    if role is Role.WEIGHT and sent.roles[name] in (Role.UNEVEN, Role.SPARSE):
        role = sent.roles[name]
    if role := role or _role_by_content(values, exact, sent.roles[name]):
        found = Noise(noise, upload.is_dense(name), upload.folds(name))
        sampler.add(name, values, sent.exact, sent.version, role, found)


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
