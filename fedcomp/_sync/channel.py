"""Tells apart the models that an app sends under one record's name."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, Shape
from fedcomp._rate.steps import stride_for

from .downlink.message import MOST_SLOTS
from .groups import Group, GroupLineages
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
    as a replacement. A jump back to an earlier model does, and starts another lineage. Where a
    batch has several models, or the slots run out, each group of clients has its own.
    """

    def __init__(self, new_lineage: Callable[[int], Lineage]) -> None:
        self._new_lineage = new_lineage
        self.shared = [new_lineage(0)]
        self._groups: GroupLineages | None = None
        self._slots = 1
        self._earlier: deque[_Sketch] = deque(maxlen=_MOST_SKETCHES)

    @property
    def lineages(self) -> list[Lineage]:
        return [*self.shared, *(self._groups.lineages if self._groups else ())]

    def lineages_for(self, groups: Sequence[Group]) -> list[Lineage]:
        if len(groups) == 1 and (lineage := self._shared_lineage(groups[0])):
            return [lineage]
        is_first = not (self._groups or any(lineage.publisher.last for lineage in self.shared))
        if not self._groups:
            self._groups = GroupLineages(self._new_lineage, self._new_slot)
            first = self.shared.pop(0)
            first.folding.stop()
            self._groups.take_over(first)
            self._slots -= is_first  # No client has anything in its slot.
        return self._groups.assign(groups, is_first=is_first)

    def _new_slot(self) -> int:
        self._slots += 1
        return min(self._slots, MOST_SLOTS) - 1

    def _shared_lineage(self, group: Group) -> Lineage | None:
        """Return None if the model should have a lineage of its group's."""
        sketch = _sketch(group.model)
        own = self._groups.continued_by(group) if self._groups else None
        candidates = [*([own] if own else []), *self.shared]
        if not candidates:
            self.shared.append(self._new_lineage(self._new_slot()))
            return self.shared[0]
        lasts = (lineage.publisher.last for lineage in candidates)
        latest = [_sketch(last.exact if last else {}) for last in lasts]
        distances = [_distance(sketch, each) for each in latest]
        nearest, distance = candidates[best := int(np.argmin(distances))], min(distances)
        if nearest is own:
            return None
        if distance < _LEAST_DISTANCE:
            return nearest
        if not any(_NEARER * _distance(sketch, old) < distance for old in self._earlier):
            self._earlier.append(latest[best])
            return nearest
        if self._slots >= MOST_SLOTS:
            return None
        self.shared[0].publisher.forget_movement()
        self.shared.append(self._new_lineage(self._new_slot()))
        self.shared[-1].inherit(nearest)
        return self.shared[-1]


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
