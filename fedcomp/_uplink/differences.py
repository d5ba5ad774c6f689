"""A reply minus the version that it was trained from."""

from collections.abc import Mapping

import numpy as np

from fedcomp._arrays import batches, tensors
from fedcomp._arrays.profile import of_doubles, profiles
from fedcomp._arrays.tensors import Array, Model, Tensor
from fedcomp._content.halves import as_loaded, looks_widened
from fedcomp._lattice.tensor import Version
from fedcomp_kernels.operands import Centres, Difference, ReplyProfile


def differences(
    reply: Model, base: Version, samples: Mapping[str, Array]
) -> tuple[dict[str, Tensor], dict[str, ReplyProfile]]:
    """Return the update and the profile of each float tensor, if it and its base can be rounded.

    Where it can, it gives a Difference, which kernels subtract as they read. What was sent stays
    as its narrow integers, and crosses to a GPU as those.
    """
    usable = {
        name: x
        for name, x in reply.items()
        if tensors.is_float(tensors.dtype_of(x)) and tensors.size_of(x)
        if base[name].bounds or tensors.can_round(base[name].values())
    }
    bases: dict[str, Array | Centres] = {}
    on_host = {}
    for name, x in usable.items():
        held, dtype = base[name], tensors.dtype_of(x)
        if dtype.itemsize > 4 or (dtype.itemsize == 4 and looks_widened(samples[name])):
            on_host[name] = x
        elif held.centres is None:
            bases[name] = tensors.widen(tensors.cast(held.values(), dtype)).reshape(-1)
        else:
            bases[name] = held.centres
    updates: dict[str, Tensor] = {
        name: _minus(reply[name], x) for name, x in batches.place(bases, reply).items()
    }
    doubles = {}
    for name, x in batches.fetch(on_host).items():
        if tensors.can_round(x):
            sent = as_loaded(base[name].values(), x)
            if x.itemsize > 4:
                doubles[name] = np.asarray(x - sent), x
            else:
                updates[name] = _minus(x, sent.reshape(-1))
    found = profiles(updates) | {n: of_doubles(x, update) for n, (update, x) in doubles.items()}
    updates |= {name: update for name, (update, _) in doubles.items()}
    names = [name for name in usable if name in found and tensors.in_lossy_range(found[name].peak)]
    return {name: updates[name] for name in names}, {name: found[name] for name in names}


def _minus(x: Tensor, base: Array | Centres) -> Difference:
    dtype = tensors.dtype_of(x)
    return Difference(x.reshape(-1), base, 1, dtype if dtype.itemsize < 4 else None, tuple(x.shape))
