"""Keeps a decoded update within the norm to which its client clipped it.

Rounding lengthens an update, which would void the guarantee of differential privacy.
"""

import math
from collections.abc import Callable, Collection, Mapping

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array
from fedcomp._lattice.float_bits import mantissa_bits
from fedcomp._lattice.tensor import Version
from fedcomp._wire.labels import is_opaque

# A norm that is summed in float32 is right to about this share.
_SUMMING_ERROR = 2.0**-16
_TRIES = 24


def length_if_within(reply: Mapping[str, Array], sent: Version, norm: float) -> float | None:
    """Return the length of a client's update, unless rounding to its types cannot explain that
    it is over the norm.
    """
    energy = rounding = 0.0
    for name, x in reply.items():
        if name in sent:
            energy += _energy(name, x, sent[name].values())
            if tensors.can_round(x):
                rounding += tensors.energy(tensors.widen(x)) * 4.0 ** -mantissa_bits(x.dtype)
    allowed = norm * (1 + _SUMMING_ERROR) + math.sqrt(rounding)
    return math.sqrt(energy) if math.sqrt(energy) <= allowed else None


def bounded(
    decode: Callable[[str], Array],
    names: Collection[str],
    exact: Collection[str],
    server: Mapping[str, Array],
    norm: float,
) -> Callable[[str], Array]:
    """Return a decoder whose update to the ``server``'s model is no longer than ``norm``.

    Integers and the tensors that travelled ``exact`` stay as they are, and the rest share what
    those leave of the norm. If they leave nothing, the client did not clip, and all floats shrink.
    """
    energies, floats = {}, set()
    for name in filter(server.__contains__, names):
        energies[name] = _energy(name, x := decode(name), server[name])
        floats |= {name} if energies[name] and tensors.is_float(x.dtype) else set()
    scaled = floats - set(exact)
    if sum(energies[name] for name in energies.keys() - scaled) > norm**2 * (1 + _SUMMING_ERROR):
        scaled = floats
    room = max(norm**2 - sum(energies[name] for name in energies.keys() - scaled), 0)
    energy, share = sum(energies[name] for name in scaled), 1.0

    def shrunk(name: str) -> Array:
        values = decode(name)
        if share == 1 or name not in scaled:
            return values
        start = server[name].astype(float)
        return np.asarray(tensors.cast(np.asarray(start + share * (values - start)), values.dtype))

    # Rounding to the reply's type can lengthen it again, so measure what the strategy will get.
    for attempt in range(_TRIES):
        if energy <= room:
            return shrunk
        share *= math.sqrt(room / energy) * (1 - min(_SUMMING_ERROR * 2**attempt, 1))
        energy = sum(_energy(name, shrunk(name), server[name]) for name in scaled)
    return shrunk


def _energy(name: str, x: Array, before: Array) -> float:
    """Return the squared length of a change, or 0 where there is no such thing."""
    if x.shape != before.shape or is_opaque(name):
        return 0
    with np.errstate(over="ignore", invalid="ignore"):
        energy = float(np.sum((x.astype(float) - before.astype(float)) ** 2))
    return energy if math.isfinite(energy) else 0
