"""A client's update to the plan's vectors of integers, and their sum back to a model."""

import math
from collections.abc import Mapping, MutableMapping, Sequence
from typing import NamedTuple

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

from . import marks
from .mixing import MARGIN, centred
from .plan import Plan

# Fine values are multiples of this, which leaves room for changes of up to 2^29.
_RESOLUTION = 2.0**-34
_NONE = np.zeros(0, np.int64)


class Total(NamedTuple):
    """What a round's sum gives.

    Attributes
    ----------
    model
        The weighted mean of the replies. If the mixed totals ``has_wrapped``, it lacks that part.
    norms
        The weighted mean of the norm that each coarse tensor needed.
    moved, energies
        For each watched tensor: where it moved, and the mean square of its decoded update.
    """

    model: dict[str, Array]
    norms: dict[str, float]
    moved: dict[str, marks.Moved]
    energies: dict[str, float]
    has_wrapped: bool


def contribute(
    plan: Plan,
    reply: Mapping[str, Array],
    sent: Mapping[str, Array],
    weight: float,
    seed: int,
    carried: MutableMapping[Slot, Array],
) -> tuple[Array, ...]:
    """Return the plan's four vectors. What a coarse grid cuts off goes into ``carried``."""
    _check_layout(reply, sent)
    share = plan.counted(weight) / plan.unit
    updates = {name: _update(name, reply[name], sent[name]) for name in (*plan.coarse, *plan.mixed)}
    coarse, norms = _coarse(plan, updates, share, seed, carried)
    changes = (_update(name, reply[name], sent[name], float) for name in plan.fine)
    fine = np.concatenate([np.array(norms), *changes])
    for name in plan.mixed:  # It may have been coarse in the last round.
        updates[name] = updates[name] + _owed(carried, name, updates[name]) * (
            not plan.clipping_norm
        )
    with np.errstate(over="ignore"):
        scaled = (updates[name] / np.float32(scale) for name, scale in plan.mixed.items())
        flat, room = np.concatenate([np.zeros(0, np.float32), *scaled]), None
    if norm := plan.clipping_norm:  # Flower's mod has clipped, but rounding to a type undoes that.
        length = math.sqrt(tensors.energy(fine) + tensors.energy(flat))
        factor = min(norm * (1 - MARGIN) / length, 1) if length else 1
        fine, flat = factor * fine, np.float32(factor) * flat
        room = share * math.sqrt(norm**2 - tensors.energy(fine))
    mixed = plan.mixing.to_integers(np.float32(share) * flat, seed, room) if plan.mixing else _NONE
    flags = (marks.write(updates[n] * bool(share), plan.shapes[n], seed) for n in plan.watched)
    return coarse, _to_limbs(share * fine, plan), mixed, np.concatenate([_NONE, *flags])


def combine(plan: Plan, sums: Sequence[Array], weight: float, sent: Publication) -> Total:
    """Only the plan's low bits of ``sums`` are read. ``weight`` is that of all who are in them."""
    coarse, fine, mixed, flags = (centred(x, w) for x, w in zip(sums, plan.widths, strict=True))
    scale, exact = plan.unit / weight if weight else 0, sent.exact
    updates: dict[str, Array] = {}
    for name, norm in plan.coarse.items():
        updates[name] = np.zeros(plan.sizes[name], np.float32)
        if norm:
            integers, coarse = np.split(coarse, [len(plan.positions[name])])
            updates[name][plan.positions[name]] = integers * (
                norm / plan.top * plan.gain(name) * scale
            )
    energies = {name: tensors.energy(x) / x.size / plan.gain(name) for name, x in updates.items()}
    has_wrapped = bool(plan.mixing and plan.mixing.has_wrapped(mixed))
    if plan.mixing and not has_wrapped:
        flat = plan.mixing.to_values(mixed, sum(plan.sizes[name] for name in plan.mixed))
        for name, own_scale in plan.mixed.items():
            part, flat = np.split(flat, [plan.sizes[name]])
            updates[name] = part * np.float32(own_scale * plan.mixing.step * scale)
            energies[name] = tensors.energy(updates[name]) / len(part)
    moved = {}
    for name in plan.watched:
        part, flags = np.split(flags, [marks.count(plan.shapes[name])])
        moved[name] = marks.read(part, plan.shapes[name])
        if name in plan.mixed and name in updates:
            updates[name] *= moved[name].block.reshape(-1)
    norms, changes = np.split(scale * _from_limbs(fine, plan), [len(plan.coarse)])
    model = dict(exact)
    for name in plan.fine:
        updates[name], changes = np.split(changes, [plan.sizes[name]])
    for name, update in updates.items():
        x, change = exact[name], update.reshape(plan.shapes[name])
        if plan.clipping_norm:  # Rounding to a narrower type would add to a client's effect.
            model[name] = np.asarray(x.astype(float) + change)
        elif name not in plan.fine:
            model[name] = tensors.cast(tensors.widen(x) + change, x.dtype)
        elif change.any():
            model[name] = _with_fine_change(sent, name, change)
    needed = dict(zip(plan.coarse, np.maximum(norms, 0).tolist(), strict=True))
    return Total(model, needed, moved, energies, has_wrapped)


def _with_fine_change(sent: Publication, name: str, change: Array) -> Array:
    x, values = sent.exact[name], np.asarray(sent.version[name].values().astype(float) + change)
    if not tensors.is_float(x.dtype):
        return values
    return np.where(change == 0, x, tensors.cast(moved_onto_exact(values, sent, name), x.dtype))


def _coarse(
    plan: Plan,
    updates: Mapping[str, Array],
    share: float,
    seed: int,
    carried: MutableMapping[Slot, Array],
) -> tuple[Array, list[float]]:
    """Return the vector, and the norm that each of its tensors needed."""
    coarse, norms = [_NONE], []
    for name, norm in plan.coarse.items():
        update, where = updates[name], plan.positions[name]
        owed = _owed(carried, name, update)
        norms.append(plan.method.norm_of([update + owed]))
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
    return np.concatenate(coarse), norms


def _owed(carried: MutableMapping[Slot, Array], name: str, update: Array) -> Array:
    owed = carried.pop(Slot(name), None)
    return owed.copy() if owed is not None and owed.shape == update.shape else 0 * update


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
