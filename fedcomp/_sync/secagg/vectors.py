"""A client's update to the plan's two vectors of integers, and their sum back to a model."""

import math
from collections.abc import Mapping, MutableMapping, Sequence

import numpy as np
import xxhash

from fedcomp._arrays import backend, tensors
from fedcomp._arrays.tensors import Array, Shape
from fedcomp._compressors.context import Slot
from fedcomp._compressors.feedback import Feedback
from fedcomp._sync.folding.shared import without_lines
from fedcomp._sync.halves import as_loaded
from fedcomp._sync.rebase import rebase_if_nudged
from fedcomp_kernels import noise

from .folded import fold_within, moved_lines
from .plan import Plan

# Fine values are multiples of this, which leaves room for changes of up to 2^29.
_RESOLUTION = 2.0**-34
# The norm that a folded tensor needs, over its root mean square, before the server's headroom.
_FOLDED_NORM = 1.5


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
        if name in plan.fold:
            total = (update + owed).reshape(sent[name].shape)
            norms.append(_FOLDED_NORM * math.sqrt(tensors.energy(total) / total.size))
            integers, sent_share = _fold(plan, name, total, share, seed)
            coarse.append(integers)
            if sent_share < 1:
                carried[Slot(name)] = total.reshape(-1) * np.float32(1 - sent_share)
            continue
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
    plan: Plan,
    sums: Sequence[Array],
    weight: float,
    exact: Mapping[str, Array],
    sent: Mapping[str, Array],
) -> tuple[dict[str, Array], dict[str, float]]:
    """Return the weighted mean of the replies, and of the norm that each coarse tensor needed.

    Only the plan's low bits of ``sums`` are read. ``weight`` is that of all who are in them.
    """
    coarse, fine = (_centred(x, width) for x, width in zip(sums, plan.widths, strict=True))
    scale, model = plan.unit / weight if weight else 0, dict(exact)
    for name, norm in plan.coarse.items():
        if norm:
            integers, coarse = np.split(coarse, [plan.count(name)])
            values = np.array(tensors.widen(exact[name]), order="C")
            if name in plan.fold:
                values += _unfold(plan, name, integers, scale, values.shape)
            else:
                step = norm / plan.top * plan.gain(name) * scale
                values.reshape(-1)[plan.positions[name]] += integers * step
            model[name] = tensors.cast(values, exact[name].dtype)
    norms, changes = np.split(scale * _from_limbs(fine, plan), [len(plan.coarse)])
    for name in plan.fine:
        change, changes = np.split(changes, [plan.sizes[name]])
        if change.any():
            x = exact[name]
            values = np.asarray(sent[name].astype(float) + change.reshape(x.shape))
            is_float = tensors.is_float(x.dtype)
            model[name] = (
                tensors.cast(rebase_if_nudged(values, sent[name], x), x.dtype)
                if is_float
                else values
            )
    return model, dict(zip(plan.coarse, np.maximum(norms, 0).tolist(), strict=True))


def _fold(plan: Plan, name: str, update: Array, share: float, seed: int) -> tuple[Array, float]:
    """Return a folded tensor's integers, and the share of the update that they carry."""
    if not (reach := plan.coarse[name] * math.sqrt(plan.gain(name))):
        return np.zeros(0, np.int64), 0
    fold = plan.fold.shared
    sums, sent = fold_within(np.float32(share) * update, fold.columns[name], fold.seed, reach)
    flags = moved_lines(update)[plan.fold.suspects[name]]
    return np.concatenate([_round(sums, reach, plan, seed)[0], flags]), sent


def _unfold(plan: Plan, name: str, integers: Array, scale: float, shape: Shape) -> Array:
    """Return the mean change, and note in the fold which lines nobody moved."""
    fold, (sums, flags) = plan.fold.shared, np.split(integers, [plan.fold.sums(name)])
    still = plan.fold.suspects[name].copy()
    still[plan.fold.suspects[name]] = flags == 0
    fold.note_reply({name: still})
    step = plan.coarse[name] * math.sqrt(plan.gain(name)) / plan.top * scale
    change = backend.cpu().unfold((sums * step).astype(np.float32), plan.sizes[name], fold.seed)
    return without_lines(change.reshape(shape), still)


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
    if (peak := np.abs(values).max(initial=0)) >= 2**63 * _RESOLUTION:
        raise ValueError(f"a weighted change of {peak:g} is too large to be summed")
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
