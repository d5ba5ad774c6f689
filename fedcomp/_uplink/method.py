"""The lossy treatment under a compressor of the user's choice."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fedcomp._arrays import batches, tensors
from fedcomp._arrays.tensors import Tensor, TensorSpec
from fedcomp._compressors.base import Compressor, EncodedTensor
from fedcomp._compressors.context import EncodeContext
from fedcomp._payload.methods import Methods
from fedcomp._wire.fields import PayloadError

from .fields import Change, read_where
from .lossy import Update

# Under one step for a whole model, an update below this share of the usual one gets a finer step.
_SMALL_UPDATE = 1 / 2


def encode(
    updates: Mapping[str, Update], compressor: Compressor, context: EncodeContext
) -> dict[str, EncodedTensor]:
    profiles = {name: update.profile for name, update in updates.items() if update.profile.mass}
    usual = sum(p.mass for p in profiles.values()) / max(sum(p.size for p in profiles.values()), 1)
    shares = {name: p.energy / p.mass / usual for name, p in profiles.items()}
    scales = {name: share for name, share in shares.items() if share < _SMALL_UPDATE}
    values = {name: update.values for name, update in updates.items()}
    return compressor.compress_model(values, replace(context, step_scales=scales))


def decode(parts: list[Any], tensor_spec: TensorSpec, methods: Methods) -> Change:
    """Nothing is clipped to a range, since that would upset a method's bias or its feedback."""
    if not parts:
        raise PayloadError("the lossy values have no parts")
    update = methods.read(parts[1:], tensor_spec.widened()).decode()
    return Change(update.reshape(-1), None, read_where(parts[0], tensor_spec.size))


def noises_in(
    encoded: Mapping[str, EncodedTensor], updates: Mapping[str, Update]
) -> dict[str, float]:
    """Return the energy of each tensor's error, over that of its update."""

    def noise_in(name: str) -> Tensor:
        error = tensors.widen(updates[name].values) * 1  # A copy, wherever the values are.
        encoded[name].add_to(error, -1)
        error /= math.sqrt(updates[name].profile.energy or 1)
        return (error * error).sum()

    found = batches.fetch({name: noise_in(name) for name in encoded})
    return {name: float(noise) for name, noise in found.items()}
