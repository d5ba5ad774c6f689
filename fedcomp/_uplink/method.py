"""The lossy treatment under a compressor of the user's choice."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fedcomp._arrays import tensors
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


def noise_in(encoded: EncodedTensor, values: Tensor, energy: float) -> float:
    """Return the energy of the error over that of the values, whose sum of squares is given."""
    error = tensors.widen(values) * 1  # A copy, wherever the values are.
    encoded.add_to(error, -1)
    error /= math.sqrt(energy or 1)
    return float((error * error).sum())
