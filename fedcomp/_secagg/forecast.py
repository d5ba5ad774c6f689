"""Sets each round's grid from earlier sums, so that no client has to report anything."""

from collections.abc import Mapping, Sequence

from fedcomp._arrays import tensors
from fedcomp._arrays.sampling import weighted_median
from fedcomp._arrays.tensors import Array
from fedcomp._compressors.base import Compressor
from fedcomp._compressors.summable.maxnorm import MaxNorm
from fedcomp._control.plan import Reason, RoundPlan, TensorPlan, Treatment
from fedcomp._tuning import SECAGG
from fedcomp._wire.envelope import fingerprint

from .plan import FINE, KEPT, MOST_COHORT, Plan, summable


class Forecast:
    """Until it has heard a sum, it trusts the range and weight that the user gave SecAgg+."""

    def __init__(self, seed: int | None, span: float, weight: float) -> None:
        self._seed, self._span, self._unit = seed, span, weight
        self._norms: dict[tuple[str, int], float] = {}
        self._round, self._cohort, self._knows_weights = 0, 1, False

    def begin(self, cohort: int) -> None:
        """Start a round of this many clients."""
        if cohort > MOST_COHORT:
            raise ValueError(f"at most {MOST_COHORT} clients can be summed, not {cohort}")
        self._cohort = cohort

    def plan(self, model: Mapping[str, Array], asked: RoundPlan) -> Plan:
        """Lay out a round whose treatments and noise the controller has ``asked`` for."""
        marks = {name: _mark(x, asked.tensors[name]) for name, x in model.items()}
        sizes = {name: x.size for name, x in model.items()}
        coarse = {name: sizes[name] for name, mark in marks.items() if not mark}
        uplink = asked.conditions.uplink
        if not isinstance(uplink, Compressor):
            uplink = _method_for(coarse, asked)
        given = summable(uplink).norm
        is_wide = not (self._knows_weights and (given or self._norms.keys() >= coarse.items()))
        norms = [
            mark or float(self._span if is_wide else given or self._norms[name, sizes[name]])
            for name, mark in marks.items()
        ]
        seed = int.from_bytes(fingerprint(str(self._seed), self._round)[:4])
        terms = uplink, self._round, self._cohort, self._unit, is_wide, norms, sizes
        return Plan(*terms, None if self._seed is None else seed)

    def learn(self, plan: Plan, norms: Mapping[str, float], weights: Sequence[int]) -> None:
        """Take in the mean of the norms that clients needed, and the clients' weights."""
        self._round += 1
        if any(weights):
            self._norms = {(n, plan.sizes[n]): SECAGG.headroom * norm for n, norm in norms.items()}
            self._unit = max(*weights, SECAGG.weight_memory * self._unit * self._knows_weights)
            self._knows_weights = True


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
