"""Checks an upload on arrival, and turns it into tensors that are decoded when they are read."""

import functools
import math

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array
from fedcomp._sync import log
from fedcomp._sync.downlink.publisher import Publication
from fedcomp._sync.messages import LazyTensor

from .message import Upload
from .sampler import UpdateSampler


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
        if sampler and upload.is_update(name):
            sampler.add(name, values, sent.exact, sent.version)
        is_comparable = exact is not None and exact.shape == values.shape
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


def _has_nan(x: Array | None) -> bool:
    return x is not None and tensors.is_float(x.dtype) and bool(np.isnan(tensors.peak(x)))
