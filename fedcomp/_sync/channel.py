"""Tells apart the models that an app sends under one record's name."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, Shape
from fedcomp._rate.steps import stride_for

from .downlink.message import MOST_SLOTS
from .lineage import Lineage

# A few values of each of a model's largest tensors, by name and shape.
_Sketch: TypeAlias = dict[tuple[str, Shape], Array]

_TENSORS, _VALUES = 8, 256
_MOST_SKETCHES = 256
# A model has come back if it is this many times nearer to an earlier one than to any latest one.
_NEARER = 4
# Models nearer than a first download's rounding are one, such as one that wavers at its optimum.
_LEAST_DISTANCE = 2**-8


class Channel:
    """Gives each model to the lineage that it continues.

    One model may move any distance in a round, so a jump proves nothing, and is published finely
    as a replacement. A jump back to an earlier model does, and starts another lineage.
    """

    def __init__(self, new_lineage: Callable[[int], Lineage]) -> None:
        self._new_lineage = new_lineage
        self.lineages = [new_lineage(0)]
        self._earlier: deque[_Sketch] = deque(maxlen=_MOST_SKETCHES)

    def lineage_for(self, model: Mapping[str, Array]) -> tuple[Lineage, bool]:
        """Return a model's lineage, and whether it must share that with other models."""
        sketch = _sketch(model)
        lasts = (lineage.publisher.last for lineage in self.lineages)
        latest = [_sketch(last.exact if last else {}) for last in lasts]
        distances = [_distance(sketch, each) for each in latest]
        slot = int(np.argmin(distances))
        if distances[slot] < _LEAST_DISTANCE:
            return self.lineages[slot], False
        has_returned = any(
            _NEARER * _distance(sketch, old) < distances[slot] for old in self._earlier
        )
        if has_returned and len(self.lineages) < MOST_SLOTS:
            old, new = self.lineages[slot], self._new_lineage(len(self.lineages))
            self.lineages[0].publisher.forget_movement()
            new.inherit(old)
            self.lineages.append(new)
            return new, False
        self._earlier.append(latest[slot])
        return self.lineages[slot], has_returned


def _sketch(model: Mapping[str, Array]) -> _Sketch:
    floats = [name for name, x in model.items() if tensors.is_float(x.dtype) and x.size]
    found = {}
    for name in sorted(floats, key=lambda name: -model[name].size)[:_TENSORS]:
        x = model[name]
        sample = x.reshape(-1)[:: stride_for([x], _VALUES)].astype(float)
        found[name, x.shape] = np.nan_to_num(sample, posinf=0, neginf=0).clip(-1e150, 1e150)
    return found


def _distance(a: _Sketch, b: _Sketch) -> float:
    """Return the mean relative distance between entries. A tensor that one lacks is at 1."""
    total = 0.0
    for key in a.keys() & b.keys():
        sizes = abs(a[key]) + abs(b[key])
        total += float(np.mean(abs(a[key] - b[key]) / np.where(sizes > 0, sizes, 1)))
    return (total + len(a.keys() ^ b.keys())) / max(len(a.keys() | b.keys()), 1)
