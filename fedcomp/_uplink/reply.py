"""Checks an upload on arrival, and turns it into tensors that are decoded when they are read."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedcomp import _log as log
from fedcomp._arrays import tensors
from fedcomp._arrays.sampling import sample, stride_for
from fedcomp._arrays.tensors import Array, TensorSpec
from fedcomp._control.plan import Reason, Treatment
from fedcomp._downlink.publication import Publication
from fedcomp._tuning import CONTROL, REPLY
from fedcomp._wire.fields import reading
from fedcomp_kernels import parallel

from . import clipping
from .fields import Base
from .mean import Summand
from .reader import Upload

# A tensor of up to this many bytes stays decoded, since its packed form saves little memory.
_KEPT_BYTES = 2**12


class LazyTensor(NamedTuple):
    """A tensor that has been checked, and is decoded afresh whenever it is read.

    With a ``summand``, it is in a running mean too.
    """

    tensor_spec: TensorSpec
    decode: Callable[[], Array]
    summand: Summand | None = None


def checked_update(
    upload: Upload, sent: Publication, node: int, norm: float | None, summand: Summand | None
) -> dict[str, LazyTensor]:
    """Check each tensor now, since a failure inside the strategy would end the run.

    An update that is longer than ``norm`` is scaled back to it. Otherwise updates are added to the
    ``summand``'s mean as they are checked.
    """
    plans, server = sent.plan.tensors, sent.exact
    if _mostly_undoes(upload, sent):
        for name, field in upload.fields.items():
            if field.base is Base.SERVER and plans[name].upload_reason is not Reason.REQUESTED:
                upload.fields[name] = field._replace(treatment=None)

    kept: dict[str, Array] = {}

    def decode(name: str) -> Array:
        if name in kept:
            return kept[name].copy()
        return upload.decode(name, plans[name].owed if name in plans else None)

    def examine(name: str) -> bool:
        """Return whether it was summed."""
        if _is_an_update(upload, sent, name):
            change = upload.change(name) if upload.fields[name].treatment else None
            with reading(f"tensor {name!r}"):
                if summand and not norm and (not change or change.positions is None):
                    summand.mean.add(name, change, summand)
                    return True
                if not change or change.is_surely_finite:
                    return False
        values = decode(name)
        if values.nbytes <= _KEPT_BYTES:
            kept[name] = values
        if _has_nan(values) and not _has_nan(server.get(name)):
            log.warn(f"node {node} returned NaN in tensor {name!r:.200}")
        return False

    summed = parallel.each_tensor(examine, {name: x.size for name, x in upload.layout.items()})
    final: Callable[[str], Array] = decode
    if norm:
        exact = [name for name, field in upload.fields.items() if not field.treatment]
        final = clipping.bounded(decode, upload.layout, exact, server, norm)
    return {
        name: LazyTensor(
            upload.tensor_spec(name), functools.partial(final, name), summand if is_summed else None
        )
        for name, is_summed in summed.items()
    }


def checked_values(upload: Upload) -> dict[str, LazyTensor]:
    """As :func:`checked_update`, for a record that is no update."""
    for name in upload.layout:
        upload.decode(name)
    return {
        name: LazyTensor(upload.tensor_spec(name), functools.partial(upload.decode, name))
        for name in upload.layout
    }


def _is_an_update(upload: Upload, sent: Publication, name: str) -> bool:
    """Whether it is a finite tensor of the server's plus a float32 update, or else unchanged."""
    field = upload.fields[name]
    return (
        field.base is Base.SERVER
        and field.treatment in (None, Treatment.LOSSY)
        and upload.tensor_spec(name).dtype == sent.exact[name].dtype == tensors.FLOAT32
        and sent.plan.tensors[name].content is not None
        and sent.plan.tensors[name].owed is None
    )


def _mostly_undoes(upload: Upload, sent: Publication) -> bool:
    """Whether an update is mostly the undoing of a first download's error.

    That error was never earned, and adding its undoing to the server's tensor would leave it there
    with its sign turned. Such a reply is then taken as unchanged, and the next download is exact.

    With a response s to an error of energy N, the undoing has between s²N, if every direction
    responds alike, and sN, if a few are solved. This takes the geometric mean.
    """
    overlap = variance = error_energy = energy = 0.0
    for name, field in upload.fields.items():
        is_nudge = field.treatment is not None and field.base is Base.SERVER
        if is_nudge and sent.plan.tensors[name].is_first and sent.version[name].bounds:
            stride = stride_for(sent.exact[name].shape)
            start = sample(sent.exact[name], stride)
            error = sent.version[name].sample(stride) - start
            update = sample(upload.decode(name), stride) - start
            overlap -= stride * float(update @ error)
            variance += stride**2 * float(np.sum((update * error) ** 2))
            error_energy += stride * float(error @ error)
            energy += stride * float(update @ update) / (1 + field.noise)
    response = (overlap - CONTROL.significance * variance**0.5) / (error_energy or 1)
    return bool(response > 0 and response**1.5 * error_energy > REPLY.undoing * energy)


def _has_nan(x: Array | None) -> bool:
    return x is not None and tensors.is_float(x.dtype) and bool(np.isnan(tensors.peak(x)))
