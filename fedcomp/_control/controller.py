"""The controller: it observes each model that the strategy publishes, and plans the next round.

It never sees a reply, so no client's arrays can affect what another is sent, but through the
strategy. ``fedcomp._tuning`` defines E, N and s.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from fedcomp._arrays.tensors import Array
from fedcomp._compressors.base import RAW, Compressor
from fedcomp._lattice.tensor import Version
from fedcomp._tuning import CONTENT, CONTROL, FINE
from fedcomp_kernels import parallel

from . import levels
from .history import TensorHistory
from .plan import Conditions, Reason, RoundPlan, Setting, TensorPlan, Treatment
from .response import Estimate, pooled
from .traits import Aggregation

# The response is measured on a sample of the model of about this many values, which bounds the
# time and the memory. No tensor is sampled down to under the second number.
MEASURED_VALUES, _FEWEST_MEASURED = 2**22, 2**12


class Controller(msgspec.Struct, frozen=True):
    """The state of one model. :meth:`observe` returns the next state, and :meth:`plan` is pure.

    Attributes
    ----------
    clients
        The effective number of clients in the latest mean: (Σw)² / Σw².
    is_trained
        Whether the latest model came of training the one before.
    last_plan
        The plan under which that one was sent.
    """

    tensors: Mapping[str, TensorHistory] = {}
    clients: float = 1
    is_trained: bool = False
    last_plan: RoundPlan | None = None

    def moved(self, model: Mapping[str, Array]) -> set[str]:
        """Return the tensors that differ from the last model by more than averaging would."""
        known = self.tensors
        return {n for n, x in model.items() if n not in known or not known[n].stands_still(x)}

    def is_continued_by(self, model: Mapping[str, Array]) -> bool:
        """Whether half of a model or more is this one, a few rounds earlier or later."""
        known = (n for n, x in model.items() if n in self.tensors)
        alike = sum(model[n].size for n in known if self.tensors[n].is_continued_by(model[n]))
        return bool(self.tensors) and 2 * alike >= sum(x.size for x in model.values())

    def resumed(self, model: Mapping[str, Array]) -> "Controller":
        """Go on from a model that the user has brought, of whose way here nothing is known."""

        def resume(name: str) -> TensorHistory:
            x, before = model[name], self.tensors.get(name)
            if not (before and before.is_continued_by(x)):
                return TensorHistory.of(x)
            return replace(before.with_values(x), owed=None)

        return replace(self, tensors={name: resume(name) for name in model})

    def observe(
        self,
        model: Mapping[str, Array],
        moved: Collection[str] = (),
        weights: Sequence[float] = (),
        plan: RoundPlan | None = None,
        sent: Version | None = None,
        share: float = 1,
    ) -> "Controller":
        """Take in the strategy's next model.

        Parameters
        ----------
        moved
            What :meth:`moved` gives for it.
        weights
            Those of the replies since the last model.
        plan, sent
            How that model was sent, and what clients got for it.
        share
            The part of the weights that answered it, and not an older one.
        """
        total = max(sum(x.size for x in model.values()), 1)

        def advance(name: str) -> TensorHistory:
            x, before = model[name], self.tensors.get(name)
            if not (before and plan and sent):
                return TensorHistory.of(x)
            if name not in moved:
                return before.after_standing(x)
            after = before.after_moving(x, plan.tensors[name].noise_in_move * bool(weights))
            is_lossy = plan.tensors[name].download is Treatment.LOSSY
            if is_lossy and weights and x.shape != before.values.shape:
                return after.solved()  # A reply of a new shape keeps all of the download's error.
            values = max(x.size * MEASURED_VALUES // total, _FEWEST_MEASURED)
            return after.measured(before, sent[name], values, share * bool(weights))

        if not moved and self.is_trained and model.keys() == self.tensors.keys():
            # A round that the strategy skipped says nothing of any tensor.
            kept = {n: replace(t, values=model[n], owed=None) for n, t in self.tensors.items()}
            return replace(self, tensors=kept, last_plan=plan)
        tensors = parallel.each_tensor(advance, {name: x.size for name, x in model.items()})
        responses = _responses(tensors)
        squares = sum(weight**2 for weight in weights)
        return Controller(
            {name: found.judged(responses[name]) for name, found in tensors.items()},
            sum(weights) ** 2 / squares if squares else self.clients,
            bool(weights and moved),
            plan,
        )

    def plan(self, conditions: Conditions) -> RoundPlan:
        """Return how to send the latest model, and how clients should answer it."""
        responses, histories = _responses(self.tensors), self.tensors.values()
        record = _Record.of(histories, conditions.preset.tiny_values)

        privacy_noise = _privacy_noise(histories, conditions.noise_over_norm)

        def plan_tensor(name: str, found: TensorHistory) -> TensorPlan:
            reasons = list(self._reasons(name, conditions, responses[name], record))
            plan = TensorPlan(
                _first(reasons, conditions.downlink, name, found),
                _first(reasons, conditions.uplink, name, found),
                found.content,
                is_first=not found.move,
                move_energy=found.move.energy if found.move else 0,
                response=responses[name].at_least and abs(responses[name].mean),
                owed=found.owed,
            )
            last = self.last_plan.tensors.get(name) if self.last_plan else None
            response = responses[name].at_most
            plan = levels.with_step(plan, last, found, response, conditions, privacy_noise)
            if plan.upload is not Treatment.LOSSY:
                return plan
            return levels.with_noise(plan, found.move, response, self.clients, conditions)

        is_coarse = conditions.is_query or (
            record.trains_weights and conditions.aggregation is Aggregation.MEAN
        )
        return RoundPlan(
            conditions,
            {name: plan_tensor(name, found) for name, found in self.tensors.items()},
            FINE.bits_beside_weights if is_coarse else FINE.bits,
        )

    def _reasons(
        self, name: str, conditions: Conditions, response: Estimate, record: "_Record"
    ) -> Iterator[Reason]:
        """Yield each reason why a tensor is not lossy, in the order of :class:`Reason`."""
        found = self.tensors[name]
        if name in conditions.exact:
            yield Reason.REQUESTED
        if not (content := found.content):
            yield Reason.NOT_FLOATS
            return
        size, is_replaced = found.values.size, bool(found.move and not found.move.is_nudge)
        is_untrained = not (self.is_trained or (conditions.is_trained and not found.move))
        is_on_trial = bool(found.times_solved) and response.at_most > CONTROL.solved_response
        holds = (
            (Reason.STRUCTURE, found.has_structure),
            (Reason.TINY, record.is_tiny or size <= conditions.preset.tiny_values),
            (Reason.PROBATION, conditions.is_on_probation),
            (Reason.SOLVED, found.exact_rounds > 0),
            (Reason.DISCRETE, found.is_discrete),
            (Reason.FROZEN, found.is_frozen),
            (Reason.STATISTICS, record.holds_statistics and not conditions.is_query),
            (Reason.ONE_SIGNED, not content.has_both_signs),
            (Reason.SMALL, size < CONTENT.smallest_weight),
            (Reason.NOT_A_WEIGHT, not content.is_weight),
            (Reason.REPLACED, is_replaced),
            (Reason.NOT_TRAINED, is_untrained),
            (Reason.ON_TRIAL, is_on_trial),
            (Reason.NO_MEAN, conditions.aggregation is Aggregation.OTHER),
        )
        yield from (reason for reason, is_so in holds if is_so)


def _first(reasons: list[Reason], setting: Setting, name: str, found: TensorHistory) -> Reason:
    """Return the reason that decides one direction."""
    if setting is None:
        return reasons[0] if reasons else Reason.WEIGHT
    if isinstance(setting, Compressor) and setting.method_for(name, found.values.shape) == RAW:
        return Reason.REQUESTED
    return next((reason for reason in reasons if not reason.yields), Reason.FIXED)


def _privacy_noise(histories: Collection[TensorHistory], noise_over_norm: float) -> float:
    """Return the least energy that privacy noise can have had in the latest move.

    The rest of the move is no longer than the clipping norm, so its value need not be known.
    """
    moves = [(found.values.size, found.move.energy) for found in histories if found.move]
    count, share = sum(size for size, _ in moves), noise_over_norm**2
    return sum(size * energy for size, energy in moves) * share / (1 + count * share)


def _responses(tensors: Mapping[str, TensorHistory]) -> dict[str, Estimate]:
    """Pool the estimates. A tensor that was ever solved must show its own."""
    usual = {name: found.response for name, found in tensors.items() if not found.times_solved}
    pool = pooled(usual.values())
    return {n: usual[n].beside(pool) if n in usual else t.response for n, t in tensors.items()}


class _Record(NamedTuple):
    """What a model's tensors show together."""

    is_tiny: bool
    trains_weights: bool
    holds_statistics: bool

    @classmethod
    def of(cls, histories: Collection[TensorHistory], tiny_values: int) -> "_Record":
        """A symmetric matrix such as X'X is computed afresh, however little it moves."""
        trained = structured = 0
        has_replaced = False
        for found in histories:
            if found.content and found.move and not found.is_frozen:
                size, is_nudged = found.values.size, found.move.is_nudge and not found.has_structure
                trained += size * (is_nudged and found.content.is_weight)
                structured += size * found.has_structure
                has_replaced |= not is_nudged and size > tiny_values
        is_tiny = sum(found.values.nbytes for found in histories) <= CONTENT.tiny_record
        return cls(is_tiny, trained > structured, has_replaced and trained <= structured)
