"""The server's side of one model, from round to round."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from fedcomp import _log as log
from fedcomp._arrays import batches, tensors
from fedcomp._arrays.tensors import Array, Shape
from fedcomp._compressors.base import Compressor
from fedcomp._control.controller import MEASURED_VALUES, Controller
from fedcomp._control.plan import Conditions, Reason
from fedcomp._control.probation import Probation
from fedcomp._downlink.publication import Publication
from fedcomp._downlink.publisher import Publisher
from fedcomp._uplink.unpacked import without_rounding

# The bytes that are kept for each value that is measured, and for each tensor.
_MEASUREMENTS, _BOOKKEEPING = 12, 4096


@dataclass
class _Answers:
    """The training replies since the model last moved.

    ``fresh`` is the weight of those that answered the latest model, rather than an older one.
    """

    weights: list[float] = field(default_factory=list)
    fresh: float = 0
    nodes: set[int] = field(default_factory=set)
    has_updates: bool = False


@dataclass(eq=False)
class TrackedModel:
    """Owns a model's controller and publisher. A round is a new model, however it is sent.

    Clients keep it in ``slot`` under the record's ``key``. If it ``is_interrupted``, the next model
    comes from the user, and not from a round.
    """

    key: str
    slot: int
    _publisher: Publisher = field(default_factory=Publisher)
    _controller: Controller = field(default_factory=Controller)
    is_interrupted: bool = False
    _probation: Probation = field(default_factory=Probation)
    _answers: _Answers = field(default_factory=_Answers)
    # The model as the strategy gave it.
    _given: Mapping[str, Array] = field(default_factory=dict)
    # Whether any node that was asked had a part of the first model. None until one answers.
    _checkpoint_found: bool | None = None

    @property
    def name(self) -> str:
        return f"{self.key} (model {self.slot + 1})" if self.slot else self.key

    @property
    def last(self) -> Publication | None:
        return self._publisher.last

    @property
    def controller(self) -> Controller:
        return self._controller

    def awaits(self, model: Mapping[str, Array]) -> bool:
        """Whether clients have trained it, and this may be what the strategy made of that."""
        return bool(self._answers.weights) and model.keys() == self._given.keys()

    def fork(self, slot: int) -> "TrackedModel":
        """Return another that goes on from here, for clients whose model parts from this one."""
        answers, publisher = copy.deepcopy(self._answers), self._publisher.fork()
        return replace(self, slot=slot, _answers=answers, _publisher=publisher)

    @staticmethod
    def most_bytes(model: Mapping[str, Array]) -> int:
        """Bound the memory: the exact model, the published one, history and measurements."""
        size, values = sum(x.nbytes for x in model.values()), sum(x.size for x in model.values())
        measured = _MEASUREMENTS * min(values, MEASURED_VALUES)
        return 3 * size + measured + _BOOKKEEPING * (len(model) + 4)

    def publish(
        self,
        model: Mapping[str, Array],
        conditions: Conditions,
        nodes: Collection[int] | None = None,
    ) -> Publication:
        """Publish a model for some ``nodes``, or with None, for a new round of the strategy's."""
        last = self._publisher.last
        if self._checkpoint_found is False:
            self._publisher.forget_origin()
        is_new = not _same_model(model, self._given)
        if self.is_interrupted:
            self.is_interrupted, self._answers = False, _Answers()
            if is_new:
                return self._resume(model, conditions)
        # A model that comes back to clients who have answered it has been kept on purpose.
        was_kept = self._answers.nodes and (
            nodes is None or not self._answers.nodes.isdisjoint(nodes)
        )
        if not last or is_new or (was_kept and not self._probation.has_passed):
            self._given, exact = model, self._observe(model, last)
            return self._publish(exact, conditions)
        planned = last.plan.conditions
        is_trained = conditions.is_trained or planned.is_trained
        conditions = self._with_past(
            replace(conditions, exact=planned.exact, is_trained=is_trained)
        )
        # A fixed ratio's rates change from round to round, which is no reason to round again.
        is_the_same = replace(conditions, downlink=planned.downlink) == planned
        return last if is_the_same else self._publish(last.exact, conditions)

    def note_reply(self, sent: Publication, node: int, weight: float, *, has_update: bool) -> None:
        """Record a training reply. It has no update if that went some other way, or nowhere."""
        last, answers = self._publisher.last, self._answers
        weight = 1 if sent.plan.conditions.is_private else weight
        answers.weights.append(weight)
        answers.fresh += weight * bool(last and sent.exact is last.exact)
        answers.nodes.add(node)
        answers.has_updates |= has_update

    def note_checkpoint(self, *, found: bool) -> None:
        self._checkpoint_found = self._checkpoint_found or found

    def publish_again(self, sent: Publication) -> Publication:
        """Return a version of the same model that heeds all that is now known, unless it is old."""
        last = self._publisher.last
        is_latest = last and last.exact is sent.exact
        return self.publish(self._given, sent.plan.conditions, ()) if is_latest else sent

    def publish_exactly(self, failed: Publication) -> Publication | None:
        """After every client failed on a version, return an exact one, if that may help."""
        probation, last = self._probation.after_failure(), self._publisher.last
        plans = failed.plan.tensors.values()
        could_help = any(t.download and t.download_reason is not Reason.FIXED for t in plans)
        if not (probation.is_exact and could_help and last and last.exact is failed.exact):
            return None
        self._probation, self._answers = probation, _Answers()
        return self.publish_again(failed)

    def _resume(self, model: Mapping[str, Array], conditions: Conditions) -> Publication:
        self._given = model
        if self._controller.is_continued_by(model):
            self._controller = self._controller.resumed(model)
        else:
            self._publisher, self._controller = (
                self._publisher.afresh(),
                Controller().observe(model),
            )
            self._probation, self._checkpoint_found = Probation(), None
        return self._publish(model, conditions)

    def _with_past(self, conditions: Conditions) -> Conditions:
        return replace(
            conditions,
            is_on_probation=self._probation.is_exact,
            has_checkpoint=bool(self._checkpoint_found),
        )

    def _observe(self, model: Mapping[str, Array], last: Publication | None) -> Mapping[str, Array]:
        """Close the round that led to a model. Return what to publish for it."""
        answers, self._answers = self._answers, _Answers()
        if not last:
            self._controller = self._controller.observe(model)
            return model
        if answers.weights and not answers.has_updates:
            given, model = model, without_rounding(model, last)
            answers = _Answers() if model is given else answers  # Then nobody trained it.
        moved = self._controller.moved(model)
        if answers.has_updates:
            plans = last.plan.tensors
            self._judge(has_moved=any(n not in plans or plans[n].content for n in moved))
        total = sum(answers.weights)
        share = answers.fresh / total if total else 0
        self._controller = self._controller.observe(
            model, moved, answers.weights, last.plan, last.version, share
        )
        return model

    def _judge(self, *, has_moved: bool) -> None:
        before = self._probation
        self._probation = before.after_success() if has_moved else before.after_failure()
        if self._probation.is_for_good and not before.is_for_good:
            log.warn(
                f"record {self.key!r} travels exactly from now on. Twice, training failed or got "
                "nowhere while it was rounded, and then worked on exact values. Does the app check "
                "a hash or a signature of the arrays?"
            )

    def _publish(self, model: Mapping[str, Array], conditions: Conditions) -> Publication:
        def method_for(name: str, shape: Shape) -> object:
            is_fixed = isinstance(conditions.downlink, Compressor)
            return is_fixed and conditions.downlink.method_for(name, shape)  # type: ignore[union-attr]

        ties = batches.find_ties(model, method_for)
        named = {ties.get(name, name) for name in conditions.exact}
        exact = frozenset(name for name in model if ties.get(name, name) in named)
        plan = self._controller.plan(self._with_past(replace(conditions, exact=exact)))
        ties = {
            n: t for n, t in ties.items() if plan.tensors[n].download is plan.tensors[t].download
        }
        return self._publisher.publish(model, plan, ties)


def _same_model(a: Mapping[str, Array], b: Mapping[str, Array]) -> bool:
    return list(a) == list(b) and all(tensors.identical(a[name], b[name]) for name in a)
