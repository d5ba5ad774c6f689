"""For replies that bypass fedcomp, as under stock SecAgg+, and so keep the download's rounding."""

from collections.abc import Mapping

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.sampling import sample, stride_for
from fedcomp._arrays.tensors import Array
from fedcomp._content.movement import was_nudged
from fedcomp._control.response import Probe, measure, pooled
from fedcomp._downlink.publication import Publication
from fedcomp._tuning import CONTROL

from .exact import as_change


def without_rounding(model: Mapping[str, Array], last: Publication) -> Mapping[str, Array]:
    """Move a model from the last version onto the exact one, if it carries that version's error.

    Otherwise updates of under half a step would be lost for good, and the errors would build up.
    """
    names, responses = [], []
    for name, x in model.items():
        held = last.version.get(name)
        if held and held.bounds and held.tensor_spec.shape == x.shape and tensors.can_round(x):
            stride = stride_for(x.shape)
            start = sample(last.exact[name], stride)
            error, move = (y - start for y in (held.sample(stride), sample(x, stride)))
            error, move = (tensors.cast(y, tensors.FLOAT32) for y in (error, move))
            responses.append(measure(Probe(error, error, move), None))
            names.append(name)
    response = pooled(responses)
    if response.mean > 0 or response.at_least < CONTROL.solved_response:
        return model
    return dict(model) | {name: moved_onto_exact(model[name], last, name) for name in names}


def moved_onto_exact(x: Array, sent: Publication, name: str) -> Array:
    """Add a nudge of a published tensor to the server's own. Any other values stay as they are."""
    held = sent.version[name]
    if not (held.bounds and was_nudged(x, held.values())):
        return x
    moved = as_change(x, held).onto(sent.exact[name])
    return np.asarray(tensors.cast(moved, x.dtype)).reshape(x.shape)
