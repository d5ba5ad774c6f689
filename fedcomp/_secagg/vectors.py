"""A client's update to the plan's two vectors of integers, and their sum back to a model."""

from collections.abc import Mapping, MutableMapping, Sequence

import numpy as np
import xxhash

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array
from fedcomp._compressors.context import Slot
from fedcomp._compressors.feedback import Feedback
from fedcomp._content.halves import as_loaded
from fedcomp._downlink.publication import Publication
from fedcomp._uplink.unpacked import moved_onto_exact
from fedcomp_kernels import noise

from .plan import Plan

# Fine values are multiples of this, which leaves room for changes of up to 2^29.
_RESOLUTION = 2.0**-34


def contribute(
    plan: Plan,
    reply: Mapping[str, Array],
    sent: Mapping[str, Array],
    weight: float,
    seed: int,
    carried: MutableMapping[Slot, Array],
) -> tuple[Array, Array]:
    """Return the coarse and the fine vector. What is clipped goes into ``carried``."""
    _check_layout(reply, sent)
    share = weight / plan.unit
    coarse, norms = [np.zeros(0, np.int64)], []
    for name, norm in plan.coarse.items():
        update = _update(name, reply[name], sent[name])
        owed = carried.pop(Slot(name), None)
        owed = owed.copy() if owed is not None and owed.shape == update.shape else 0 * update
        norms.append(plan.method.norm_of([update + owed]))
        where = plan.positions[name]
        values = update[where] + owed[where]
        integers, rounded = _round(share * values, norm, plan, seed)
        coarse.append(integers)
        if isinstance(plan.uplink, Feedback):
            owed += update
            owed[where] -= plan.gain(name) * rounded / (share or 1)
        elif share:
            owed[where] = values - np.clip(values, -norm / share, norm / share)
        if owed.any():
            carried[Slot(name)] = owed
    fine = [np.array(norms), *(_update(name, reply[name], sent[name], float) for name in plan.fine)]
    return np.concatenate(coarse), _to_limbs(share * np.concatenate(fine), plan)


def combine(
    plan: Plan, sums: Sequence[Array], weight: float, sent: Publication
) -> tuple[dict[str, Array], dict[str, float]]:
    """Return the weighted mean of the replies, and of the norm that each coarse tensor needed.

    Only the plan's low bits of ``sums`` are read. ``weight`` is that of all who are in them.
    """
    coarse, fine = (_centred(x, width) for x, width in zip(sums, plan.widths, strict=True))
    scale, exact = plan.unit / weight if weight else 0, sent.exact
    model = dict(exact)
    for name, norm in plan.coarse.items():
        if norm:
            integers, coarse = np.split(coarse, [len(plan.positions[name])])
            values = np.array(tensors.widen(exact[name]), order="C")
            step = norm / plan.top * plan.gain(name) * scale
            values.reshape(-1)[plan.positions[name]] += integers * step
            model[name] = tensors.cast(values, exact[name].dtype)
    norms, changes = np.split(scale * _from_limbs(fine, plan), [len(plan.coarse)])
    for name in plan.fine:
        change, changes = np.split(changes, [plan.sizes[name]])
        if change.any():
            x = exact[name]
            values = np.asarray(sent.version[name].values().astype(float) + change.reshape(x.shape))
            if tensors.is_float(x.dtype):
                values = tensors.cast(moved_onto_exact(values, sent, name), x.dtype)
                values = np.where(change.reshape(x.shape) == 0, x, values)
            model[name] = values
    return model, dict(zip(plan.coarse, np.maximum(norms, 0).tolist(), strict=True))


def _check_layout(reply: Mapping[str, Array], sent: Mapping[str, Array]) -> None:
    if list(reply) != list(sent):
        raise ValueError(f"the reply has {len(reply)} tensors, but {len(sent)} were sent")
    for name, x in reply.items():
        if x.shape != sent[name].shape:
            raise ValueError(f"tensor {name!r} has shape {x.shape}, but had {sent[name].shape}")


def _update(name: str, x: Array, sent: Array, dtype: type = np.float32) -> Array:
    if tensors.is_float(x.dtype) and tensors.is_float(sent.dtype):
        x, sent = tensors.widen(x), tensors.widen(as_loaded(sent, x))
    wide = np.promote_types(dtype, np.result_type(x, sent))
    with np.errstate(over="ignore", invalid="ignore"):
        update: Array = np.subtract(x, sent, dtype=wide).real.astype(dtype).reshape(-1)
    if wide.kind == "c" or not np.isfinite(update).all():
        raise ValueError(f"tensor {name!r} is not finite and real, so it would spoil the sum")
    return update


def _round(values: Array, norm: float, plan: Plan, seed: int) -> tuple[Array, Array]:
    """Return the integers and what they stand for. Equal tensors get equal noise."""
    if not norm:
        return np.zeros(0, np.int64), np.zeros_like(values)
    seed = xxhash.xxh3_64_intdigest(values.data, seed)
    if plan.is_wide:
        scaled = np.clip(values.astype(float) / norm, -1, 1) * plan.top
        integers = np.floor(scaled + noise.uniform(seed, len(values))).astype(np.int64)
    else:
        integers = plan.method.to_integers(plan.method.to_codes(values, norm, None, seed))
    return integers, integers * (norm / plan.top)


def _to_limbs(values: Array, plan: Plan) -> Array:
    """Truncation never lengthens a change, so a variance that shrank stays positive."""
    if np.abs(values).max(initial=0) >= 2**63 * _RESOLUTION:
        # The server reads this, so it quotes no value.
        raise ValueError("a weighted change is over 2^29, which is too large to be summed")
    rest, limbs = np.trunc(values / _RESOLUTION), []
    for place in _places(plan):
        limbs.append(np.rint(rest / place))
        rest = rest - limbs[-1] * place
    return np.concatenate(limbs).astype(np.int64)


def _from_limbs(sums: Array, plan: Plan) -> Array:
    limbs = sums.reshape(plan.limbs, -1)
    return np.asarray((limbs * _places(plan)[:, None]).sum(axis=0) * _RESOLUTION)


def _places(plan: Plan) -> Array:
    return 2.0 ** (plan.limb * np.arange(plan.limbs)[::-1])


def _centred(sums: Array, width: int) -> Array:
    half = 1 << (width - 1)
    return np.asarray((sums + half) % (2 * half) - half)
