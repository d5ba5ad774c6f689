"""Lays out each round's vectors as the controller's plan allows."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.sampling import weighted_median
from fedcomp._arrays.tensors import Array
from fedcomp._compressors.base import Compressor
from fedcomp._compressors.summable.maxnorm import MaxNorm
from fedcomp._control.plan import Reason, RoundPlan, TensorPlan, Treatment
from fedcomp._downlink.publication import Publication
from fedcomp._tuning import SECAGG
from fedcomp._wire.envelope import fingerprint
from fedcomp_kernels.folding import ROWS

from .mixing import Mixing, full_columns
from .plan import FINE, KEPT, MIXED, MOST_COHORT, Plan, limb_bits, summable
from .vectors import Total

# Under clipping, a client's mixed values are cut off at this many standard deviations.
_CUT = 3
# After totals have wrapped around, later ones get this many more bits.
_BITS_AFTER_WRAPPING = 4


class Cohort(NamedTuple):
    """How many clients were chosen, those that are still there, and any norm that they clip to."""

    size: int
    nodes: Sequence[int]
    norm: float | None = None


class Layouts:
    """Until it has heard a sum, it trusts the range and weight that the user gave SecAgg+.

    Under clipping it never uses what it has heard, since no noise protects that.
    """

    def __init__(self, seed: int | None, span: float, max_weight: float, first_round: int) -> None:
        self._seed, self._span, self._round = seed, span, first_round
        self._max_weight = self._unit = max_weight
        self._norms: dict[tuple[str, int], float] = {}
        # For each tensor that can be mixed: the mean square of the clients' mean update.
        self._energies: dict[tuple[str, int], float] = {}
        self._weights: dict[int, int] = {}  # By node.
        self._spare_bits = 0

    def plan(self, sent: Publication, cohort: Cohort) -> Plan:
        """Lay out a round whose treatments and noise the controller has chosen."""
        if cohort.size > MOST_COHORT:
            raise ValueError(f"at most {MOST_COHORT} clients can be summed, not {cohort.size}")
        seed = int.from_bytes(fingerprint(str(self._seed), self._round)[:4])
        if cohort.norm:
            return self._clipped_plan(sent, cohort, seed)
        model, asked = sent.exact, sent.plan
        uplink, watched = asked.conditions.uplink, _mixable(sent)
        mixed = [name for name in watched if (name, model[name].size) in self._energies]
        marks = {n: MIXED if n in mixed else _mark(x, asked.tensors[n]) for n, x in model.items()}
        coarse = {name: model[name].size for name, mark in marks.items() if not mark}
        if not isinstance(uplink, Compressor):
            uplink = _method_for(coarse, asked)
        given = summable(uplink).norm
        is_wide = not (self._weights and (given or self._norms.keys() >= coarse.items()))
        norms = [
            mark or float(self._span if is_wide else given or self._norms[name, coarse[name]])
            for name, mark in marks.items()
        ]
        return Plan(
            *(uplink, self._round, cohort.size, self._unit, is_wide, norms),
            {name: x.shape for name, x in model.items()},
            None if self._seed is None else seed,
            self._mixing(sent, mixed, cohort, seed) if mixed else None,
            watched,
        )

    def learn(
        self, sent: Publication, plan: Plan, total: Total, weights: Mapping[int, int]
    ) -> None:
        """Take in a round's total, and the weight of each node that is in it."""
        self._round += 1
        if plan.clipping_norm or not any(weights.values()):
            return
        self._norms = {(n, plan.sizes[n]): SECAGG.headroom * x for n, x in total.norms.items()}
        self._unit = max(*weights.values(), SECAGG.weight_memory * self._unit * bool(self._weights))
        self._weights |= weights
        self._spare_bits += _BITS_AFTER_WRAPPING * total.has_wrapped
        before, self._energies = self._energies, {}
        for name, moved in total.moved.items() if not total.has_wrapped else ():
            key, x = (name, plan.sizes[name]), total.model[name]
            keeps_zeros = np.any((x == 0).reshape(moved.block.shape) & moved.block)
            if not moved.rows.any():
                self._energies |= {key: before[key]} if key in before else {}
            elif (
                total.energies[name] and moved.still_share <= SECAGG.still_share and not keeps_zeros
            ):
                noise = sent.plan.tensors[name].noise.most * (name in plan.mixed)
                self._energies[key] = total.energies[name] / (1 + noise)

    def _mixing(self, sent: Publication, names: Sequence[str], cohort: Cohort, seed: int) -> Mixing:
        """Each tensor is divided by the noise that it may have, so a value may then have 1.

        Adding F values to a sum gives each the energy of the other F - 1. Rounding has the rest.
        """
        sizes = [sent.exact[name].size for name in names]
        noises = [sent.plan.tensors[name].noise.most for name in names]
        energies = [self._energies[key] for key in zip(names, sizes, strict=True)]
        energy = float(np.average(np.reciprocal(noises, dtype=float), weights=sizes))
        folds = max((1 + 1 / energy) / (1 + SECAGG.rounding_share), 1)
        columns = math.ceil(full_columns(sum(sizes)) / folds)
        folds = full_columns(sum(sizes)) / columns
        step = math.sqrt(6 * (1 - (folds - 1) * energy) / len(cohort.nodes))
        width = math.ceil(math.log2(2 * SECAGG.reach * math.sqrt(folds * energy) / step))
        usual = sum(self._weights.values()) / len(self._weights)
        weight = sum(self._weights.get(node, usual) for node in cohort.nodes) or usual
        return Mixing(
            seed,
            np.sqrt(np.multiply(noises, energies)).clip(1e-30, 1e30).tolist(),
            columns,
            step * weight / self._unit,
            min(width + self._spare_bits, limb_bits(cohort.size)),
        )

    def _clipped_plan(self, sent: Publication, cohort: Cohort, seed: int) -> Plan:
        """The weights are unknown, so the step must do for 1 and the range for ``max_weight``."""
        model, asked, mixing = sent.exact, sent.plan, None
        marks = [
            MIXED if t.upload is Treatment.LOSSY else _mark(model[name], t) or FINE
            for name, t in asked.tensors.items()
        ]
        mixed = {n: asked.tensors[n] for n, mark in zip(model, marks, strict=True) if mark == MIXED}
        if mixed and cohort.norm:
            columns = full_columns(sum(model[name].size for name in mixed))
            spread, noise = (
                cohort.norm / math.sqrt(ROWS * columns),
                asked.conditions.reply_noise or 0,
            )
            # Rounding must add little to an update that fills the norm, and to the model's move.
            move = min(t.move_energy for t in mixed.values())
            step = math.sqrt(6 * noise * min(spread**2, move * cohort.size))
            most = 2 ** (limb_bits(cohort.size) - 1)
            levels = math.floor(_CUT * spread / step) * max(self._max_weight, 1) if step else most
            width = (2 * cohort.size * int(min(levels, most))).bit_length()
            top = min((2**width - 1) // (2 * cohort.size), most)
            mixing = Mixing(seed, [1.0] * len(mixed), columns, _CUT * spread / top, width, top)
        return Plan(
            *(MaxNorm(16), self._round, cohort.size, self._max_weight, False, marks),
            {name: x.shape for name, x in model.items()},
            None if self._seed is None else seed,
            mixing,
            clipping_norm=cohort.norm,
        )


def _mixable(sent: Publication) -> list[str]:
    """Noise that is the same everywhere would part tied tensors, and drown small lines."""
    copies = Counter(map(id, sent.version.values()))
    return [
        name
        for name, t in sent.plan.tensors.items()
        if t.upload_reason is Reason.WEIGHT and t.content and not t.content.scales
        if copies[id(sent.version[name])] == 1
    ]


def _mark(x: Array, plan: TensorPlan) -> str | None:
    """Return None for a tensor that goes on a coarse grid, where a frozen one costs nothing."""
    if tensors.is_float(x.dtype) and not tensors.peak(x) < float("inf"):
        return KEPT
    is_frozen_weight = plan.upload_reason is Reason.FROZEN and plan.is_weight
    return None if plan.upload is Treatment.LOSSY or is_frozen_weight else FINE


def _method_for(coarse: Mapping[str, int], asked: RoundPlan) -> Compressor:
    """Return the method with the noise that most values may have.

    Sending one shared block in B, and multiplying it by B, adds a noise of B - 1. Where there is no
    room for that, every value is sent, on a grid that is finer the less noise it may have.
    """
    lossy = [name for name in coarse if asked.tensors[name].upload is Treatment.LOSSY]
    noises = [asked.tensors[name].noise.most for name in lossy]
    noise = weighted_median(noises, [coarse[name] for name in lossy]) if lossy else 0
    if (blocks := int(1 + noise)) > 1:
        k = max(-(-sum(coarse.values()) // blocks), 1)
        return MaxNorm(asked.conditions.preset.summed_bits, k=k, rescale=True)
    return MaxNorm(16 if noise < SECAGG.noise_of_8_bits else 8)
