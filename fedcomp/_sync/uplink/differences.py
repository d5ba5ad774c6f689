"""A reply minus the version that it was trained from."""

from collections.abc import Mapping

import numpy as np

from fedcomp._arrays import batches, tensors
from fedcomp._arrays.tensors import Array, Model, Tensor
from fedcomp._sync.halves import as_loaded, looks_widened
from fedcomp._sync.lattice import Version
from fedcomp_kernels.operands import Difference


def differences(reply: Model, base: Version, samples: Mapping[str, Array]) -> dict[str, Tensor]:
    """Return the update of each finite float tensor, unless what was sent cannot be a base.

    Where it can, it gives a Difference, which kernels subtract as they read. Neither the reply
    nor the update is then copied, and a lattice's base stays as narrow integers.
    """
    bases, rules, others = {}, {}, {}
    for name, x in reply.items():
        held, dtype = base[name], tensors.dtype_of(x)
        halves = {t for t in (dtype, held.tensor_spec.dtype) if t.itemsize == 2}
        if dtype.itemsize > 4 or (dtype == tensors.FLOAT32 and looks_widened(samples[name])):
            others[name] = x
        elif held.plain_step and len(halves) < 2:
            bases[name], rules[name] = held.integers, (held.plain_step, next(iter(halves), None))
        elif tensors.can_round(sent := held.values()):
            bases[name] = tensors.widen(tensors.cast(sent, dtype)).reshape(-1)
            rules[name] = 1, None
    found: dict[str, Tensor] = {
        name: Difference(reply[name].reshape(-1), placed, *rules[name], tuple(reply[name].shape))
        for name, placed in batches.place(bases, reply).items()
    }
    for name, x in batches.fetch(others).items():
        if tensors.can_round(sent := base[name].values()):
            found[name] = np.asarray(tensors.widen(x) - tensors.widen(as_loaded(sent, x)))
    return {name: found[name] for name in reply if name in found}
