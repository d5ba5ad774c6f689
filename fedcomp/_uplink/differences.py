"""A reply minus the version that it was trained from."""

from collections.abc import Mapping

import numpy as np

from fedcomp._arrays import batches, tensors
from fedcomp._arrays.tensors import Array, Model, Tensor
from fedcomp._content.halves import as_loaded, looks_widened
from fedcomp._lattice.tensor import Version
from fedcomp_kernels.operands import Difference


def differences(reply: Model, base: Version, samples: Mapping[str, Array]) -> dict[str, Tensor]:
    """Return the update of each finite float tensor, unless what was sent cannot be a base.

    Where it can, it gives a Difference, which kernels subtract as they read. What was sent crosses
    to a GPU as its narrow integers.
    """
    bases, compact, others = {}, set(), {}
    for name, x in reply.items():
        held, dtype = base[name], tensors.dtype_of(x)
        if dtype.itemsize > 4 or (dtype == tensors.FLOAT32 and looks_widened(samples[name])):
            others[name] = x
        elif held.expands_on_a_device and not tensors.on_host(x):
            bases[name] = held.integers
            compact.add(name)
        elif held.bounds or tensors.can_round(held.values()):
            bases[name] = tensors.widen(tensors.cast(held.values(), dtype)).reshape(-1)
    found: dict[str, Tensor] = {}
    for name, placed in batches.place(bases, reply).items():
        x, dtype = reply[name], tensors.dtype_of(reply[name])
        if name in compact:
            placed = tensors.widen(tensors.cast(base[name].expand(placed), dtype))
        found[name] = Difference(x.reshape(-1), placed, 1, None, tuple(x.shape))
    for name, x in batches.fetch(others).items():
        if tensors.can_round(sent := base[name].values()):
            found[name] = np.asarray(tensors.widen(x) - tensors.widen(as_loaded(sent, x)))
    return {name: found[name] for name in reply if name in found}
