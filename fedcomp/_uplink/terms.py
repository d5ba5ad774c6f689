"""What the server tells a client about its upload."""

import itertools
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from fedcomp._arrays.tensors import Array
from fedcomp._control.plan import Noise, RoundPlan, Treatment
from fedcomp._wire.fields import PayloadError, read_array, write_array

# A tensor's byte is its treatment, plus these flags.
_TREATMENT, _WEIGHT, _YIELDS = 3, 4, 8
_FLAGS = {
    treatment + _WEIGHT * is_weight + _YIELDS * yields: (treatment, is_weight, yields)
    for treatment, is_weight, yields in itertools.product(Treatment, (False, True), (False, True))
}


class TensorTerms(NamedTuple):
    """The roughest treatment that a tensor may get, and the noise if that is lossy.

    If the treatment ``yields``, a cap in bytes comes before it.
    """

    treatment: Treatment = Treatment.EXACT
    is_weight: bool = False
    yields: bool = False
    noise: Noise = Noise()


class Terms(msgspec.Struct, array_like=True, frozen=True):
    """The terms for one record.

    Attributes
    ----------
    treatments, noises
        A byte for each tensor that was sent, and three bfloat16 for each lossy one.
    method
        The spec of the user's compressor, which then takes the place of the lossy coder.
    is_averaged, are_changes
        Whether replies go only into a mean, and whether they are changes rather than weights.
    is_forced
        Whether the rate is fixed, so that a lossy tensor need not have been nudged.
    clipping
        A norm in the message's config that no privacy wrapper is seen to have put there, and the
        noise for an update that fills it.
    """

    treatments: bytes
    noises: bytes = b""
    method: str | None = None
    is_averaged: bool = False
    are_changes: bool = False
    is_forced: bool = False
    clipping: tuple[Annotated[float, msgspec.Meta(gt=0)], float] | None = None

    def by_tensor(self, names: Sequence[str]) -> dict[str, TensorTerms]:
        """Raises PayloadError unless the terms fit a model of these tensors."""
        noises, found = map(Noise._make, self.checked_noises(len(names)).tolist()), {}
        for name, code in zip(names, self.treatments, strict=True):
            flags = _FLAGS[code & 15]
            is_lossy = flags[0] is Treatment.LOSSY and not self.method
            found[name] = TensorTerms(*flags, next(noises)) if is_lossy else TensorTerms(*flags)
        return found

    def checked_noises(self, tensors: int) -> Array:
        """Return a row for each lossy tensor, unless the terms do not fit so many tensors."""
        treatments = np.frombuffer(self.treatments, np.uint8) & _TREATMENT
        if len(treatments) != tensors or (treatments > Treatment.LOSSY).any():
            raise PayloadError("the terms of the upload do not fit the model")
        count = 0 if self.method else np.count_nonzero(treatments == Treatment.LOSSY)
        halves = read_array(self.noises, np.uint16, 3 * int(count), "the noises")
        numbers = (halves.astype(np.uint32) << 16).view(np.float32).reshape(-1, 3)
        if not (halves <= 0x7F80).all() or not np.isfinite(numbers[:, 1:]).all():
            raise PayloadError("a noise is negative or not finite")
        return numbers


def write_tensor_terms(plan: RoundPlan, *, with_noises: bool) -> tuple[bytes, bytes]:
    """Return the treatments and the noises. Those are rounded down."""
    tensors = plan.tensors.values()
    noises = [t.noise for t in tensors if with_noises and t.upload is Treatment.LOSSY]
    with np.errstate(over="ignore"):
        halves = (np.array(noises, np.float32).view(np.uint32) >> 16).astype(np.uint16)
    codes = (t.upload + _WEIGHT * t.is_weight + _YIELDS * t.upload_reason.yields for t in tensors)
    return bytes(codes), write_array(halves)
