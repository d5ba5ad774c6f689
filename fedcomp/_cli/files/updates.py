"""The update between two saved models."""

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array


def difference(before: dict[str, Array], after: dict[str, Array]) -> dict[str, Array]:
    """Return ``after - before``, emptying both on the way so that memory is given back.

    Tensors that travel exactly keep their values, if they changed.
    """
    update = {}
    for name in list(after):
        start, x = before.pop(name), after.pop(name)
        if tensors.can_round(x) and tensors.can_round(start):
            update[name] = np.asarray(tensors.widen(x) - tensors.widen(start))
        else:
            update[name] = np.zeros_like(x) if tensors.identical(x, start) else x
    return update
