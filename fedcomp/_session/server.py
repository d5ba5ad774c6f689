"""The server's side of a run: its rounds, its models, and the exchanges that it opens."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fedcomp._arrays.tensors import Array, TensorSpec, digest
from fedcomp._compressors.base import RAW
from fedcomp._compressors.summable.maxnorm import max_norm_methods
from fedcomp._control.ratio import RatioBudget
from fedcomp._control.traits import Aggregation, Clipping, StrategyTraits
from fedcomp._downlink.publication import Publication
from fedcomp._telemetry.ledger import Ledger
from fedcomp._telemetry.live import report_round
from fedcomp._tuning import FINE
from fedcomp._uplink.mean import RunningMean
from fedcomp._wire.envelope import fingerprint

from .agreement import NormAgreement, NormHistory
from .broadcast import Broadcast
from .conditions import conditions_for, terms_for
from .config import Config
from .exchange import Exchange
from .matching import Group, Matcher
from .messages import Done, Failed, Instruction, Record, Task
from .model import TrackedModel
from .nodes import Nodes
from .remarks import Remarks
from .resuming import Progress, Saved, StateDir


class _Published(NamedTuple):
    model: TrackedModel
    publication: Publication


class ServerSession:
    """Turns the app's messages into exchanges, which :mod:`.loop` then drives.

    Parameters
    ----------
    channel_of
        Gives the name under which a record's versions are kept, from its key.
    readers
        Gives what has been seen to read the replies' arrays so far, or None if nothing has.
    """

    def __init__(
        self,
        config: Config,
        ledger: Ledger | None = None,
        channel_of: Callable[[str], str] = str,
        readers: Callable[[], Aggregation | None] = lambda: None,
    ) -> None:
        self.config, self.ledger = config, ledger or Ledger()
        self.ledger.is_private |= bool(config.traits.privacy_wrapper)
        self.remarks = Remarks(self.ledger, config.exact)
        self._channel_of, self._readers = channel_of, readers
        self._budget = RatioBudget(config.ratio, None) if config.ratio else None
        self._state_dir: StateDir | None = None
        # What was loaded from there, until the first model shows whether this is the same run.
        self._saved: Saved | None = None
        self._earlier_readers: Aggregation | None = None
        self._matchers: dict[str, Matcher] = {}
        self._norms: dict[str, NormHistory] = defaultdict(NormHistory)
        self._nodes, self._batches = Nodes(), 0
        # Whether this round has sent training messages, and whether an answer has come since.
        self._has_trained = self._is_answered = False
        self._is_between_starts = True  # Until this start's first round.
        self._working = Task.QUERY  # What makes a round: queries, unless anything is trained.

    @property
    def aggregation(self) -> Aggregation:
        """What the user declared, or else the least tolerant of what is known and what was seen."""
        found = [x for x in (self.config.traits.aggregation, self._seen_readers) if x is not None]
        if self.config.aggregation:  # It does not overrule Flower's own medians.
            return Aggregation.ROBUST if Aggregation.ROBUST in found else Aggregation.MEAN
        return max(found, default=Aggregation.OTHER)

    def begin(self, traits: StrategyTraits, rounds: int | None) -> None:
        """Start on so many rounds, if that is known. They follow any that there have been."""
        self.serve(traits)
        if self.config.state_dir and not self._state_dir:
            self._state_dir = StateDir(self.config.state_dir)
            self._saved = self._state_dir.load(self.ledger, self.config.seed or 0)
        self.ledger.rounds_before = done = len(self.ledger.traffic.rounds)
        self.remarks.is_open_ended, self._is_between_starts = not rounds, True
        if self._budget and self._batches:
            self._budget.extend(done, rounds)
        elif self.config.ratio:
            self._budget = RatioBudget(self.config.ratio, rounds, done)
        for model in self._models:
            model.is_interrupted = True

    def note_run(self, run_id: int | None) -> None:
        """A node's context does not last from one of Flower's runs to the next."""
        if run_id != self.ledger.run_id:
            self.ledger.run_id, self._nodes = run_id, Nodes()

    def conclude(self, model: Mapping[str, Array]) -> None:
        """Learn from the model that the last round led to, although it is sent to nobody."""
        found = [tracked for tracked in self._models if tracked.awaits(model)]
        if len(found) == 1 and (last := found[0].last):
            found[0].publish(model, last.plan.conditions)

    def serve(self, traits: StrategyTraits) -> None:
        """Go on under a strategy with these traits. If they are new, its models start afresh."""
        if traits != self.config.traits:
            self.config, self._matchers = self.config.meeting(traits), {}
            self.ledger.is_private |= bool(traits.privacy_wrapper)

    def start_round(self) -> None:
        """Begin a round. A driver need not call this: training again after an answer does."""
        self.end_round()
        self.remarks.after_round(self.config, self.aggregation)
        self.ledger.start_round()
        self._has_trained = self._is_between_starts = False

    def end_round(self) -> None:
        """Give out the round's figures. The user's callback gets them once."""
        self.ledger.log_round()
        report_round(self.ledger, self.config.on_round)

    def pause(self) -> None:
        """Note that no message is under way, which may well be the end of a round."""
        self.ledger.log_round()
        if self._has_trained:
            self.end_round()

    def finish(self) -> None:
        """Say whatever there is to say of the whole run."""
        self.end_round()
        self.remarks.after_run(self.config, self.aggregation)
        self._save(is_final=True)

    def note_answer(self) -> None:
        """Record that a reply or a timeout has come, after which training is a new round."""
        self._is_answered = True

    def open(
        self, instructions: Sequence[Instruction], *, is_whole: bool = False
    ) -> list[Exchange]:
        """Publish the models in a batch of messages, and return an exchange for each message.

        If the batch ``is_whole``, the strategy has aggregated all the replies before it.
        """
        if not instructions:
            return []
        self._resume_if_continued(instructions)
        tasks = {instruction.task for instruction in instructions}
        if Task.TRAIN in tasks:
            self._working = Task.TRAIN
        trains = self._working in tasks
        if self._is_between_starts or (trains and self._has_trained and self._is_answered):
            self.start_round()
        if trains:
            self._has_trained, self._is_answered = True, False
        exchanges = [
            Exchange(x, self._nodes.seen(x.node), self.ledger, self._cap(x)) for x in instructions
        ]
        with self.ledger.timing():
            self._begin(exchanges, self._publish(instructions, is_whole=is_whole))
        return exchanges

    def repeat_exactly(
        self, exchanges: Sequence[Exchange], outcomes: Mapping[Exchange, Done | Failed]
    ) -> bool:
        """Start a batch again with exact models, if rounded ones may be why every client failed.

        Nothing was trained, so nothing is trained twice. Under privacy that would show each client
        what the others did.
        """
        is_forced = self.config.forcing_options or self.config.traits.privacy_wrapper
        if is_forced or not all(e.broadcasts and _has_failed(outcomes.get(e)) for e in exchanges):
            return False
        failed = {b.publication: b.model for e in exchanges for b in e.broadcasts.values()}
        with self.ledger.timing():
            exact = {old: model.publish_exactly(old) for old, model in failed.items()}
            if not any(exact.values()):
                return False
            published = {
                (key, e.instruction.records[key]): _Published(
                    b.model, exact[b.publication] or b.publication
                )
                for e in exchanges
                for key, b in e.broadcasts.items()
            }
            self._begin(exchanges, published)
        for exchange in exchanges:
            node = exchange.instruction.node
            self.ledger.note_event(exchange.round_index, node, "repeated exactly")
        return True

    def refuse_misshapen(self, done: Mapping[Exchange, Done]) -> dict[Exchange, Failed]:
        """Refuse replies whose names or shapes are not the majority's, if the strategy needs that.

        Clients may all change the model together. In a tie, the shapes that were sent win.
        """
        instructions = [exchange.instruction for exchange in done]
        if not (done and self.config.traits.equal_shapes):
            return {}
        if not all(map(self._wants_upload, instructions)):
            return {}
        sent = {item for r in instructions[0].records.values() for item in r.shapes.items()}
        votes = Counter(reply.shapes for reply in done.values())
        usual = max(votes, key=lambda shapes: (votes[shapes], shapes == sent))
        reason = "was dropped: its tensors' names or shapes differ from those of the other replies"
        return {
            exchange: exchange.refuse(f"the reply of node {exchange.instruction.node} {reason}")
            for exchange, reply in done.items()
            if reply.shapes != usual
        }

    @property
    def _models(self) -> list[TrackedModel]:
        return [model for matcher in self._matchers.values() for model, _ in matcher.models()]

    @property
    def _seen_readers(self) -> Aggregation | None:
        found = (x for x in (self._earlier_readers, self._readers()) if x is not None)
        return max(found, default=None)

    def _resume_if_continued(self, instructions: Sequence[Instruction]) -> None:
        """Take up what was saved if these are the first models, and are those of the saved run."""
        sent = {
            record: self._channel_of(key)
            for instruction in (instructions if self._saved else ())
            for key, record in instruction.records.items()
            if record.arrays and instruction.task is not Task.OTHER
        }
        if not (sent and self._saved and self._state_dir):
            return
        saved, progress, self._saved = self._saved, self._saved.progress, None
        is_same_strategy = progress.traits == self.config.traits
        if is_same_strategy and any(
            saved.is_continued_by(channel, record.arrays or {}) for record, channel in sent.items()
        ):
            self._matchers, self._earlier_readers = saved.matchers, progress.readers
            self._batches += progress.batches
            if self._budget:
                self._budget.take_over(progress.budget)
            return
        self._state_dir.give_up(f"is for another {'model' if is_same_strategy else 'strategy'}")
        if not self._batches:  # Otherwise, messages that are under way count in its rounds.
            self.ledger.take_over(Ledger())
            self._budget = self._budget and self._budget.from_the_start()
            self._is_between_starts = True

    def _save(self, *, is_final: bool = False) -> None:
        if self._state_dir and not self._saved:
            budget = vars(self._budget) if self._budget else {}
            progress = Progress(self._batches, self.config.traits, self._seen_readers, budget)
            self._state_dir.save(Saved(progress, self._matchers), self.ledger, is_final=is_final)

    def _wants_upload(self, instruction: Instruction) -> bool:
        is_off = self.config.preset == "off" or self.config.traits.secure_sum
        return instruction.task is Task.TRAIN and not is_off

    def _cap(self, instruction: Instruction) -> int | None:
        return self.config.max_upload_bytes if self._wants_upload(instruction) else None

    def _publish(
        self, instructions: Sequence[Instruction], *, is_whole: bool
    ) -> dict[tuple[str, Record], _Published]:
        by_key: dict[str, dict[Record, list[Instruction]]] = defaultdict(lambda: defaultdict(list))
        for instruction in instructions if self.config.preset != "off" else ():
            for key, record in instruction.records.items():
                if record.arrays and instruction.task is not Task.OTHER:
                    by_key[key][record].append(instruction)
        if self._budget:
            self._budget.observe(self.ledger.traffic.rounds[:-1])
        published: dict[tuple[str, Record], _Published] = {}
        for key, records in by_key.items():
            equal = _equal_models(list(records))
            served = [[x for record in alike for x in records[record]] for alike in equal]
            groups = [
                Group(
                    alike[0].arrays or {},
                    [x.node for x in theirs],
                    {x.action for x in theirs},
                    any(x.task is Task.TRAIN for x in theirs),
                )
                for alike, theirs in zip(equal, served, strict=True)
            ]
            channel = self._channel_of(key)
            self.remarks.note_names(channel, groups[0].model)
            matcher = self._matchers.setdefault(channel, Matcher(channel, self.config.seed or 0))
            for alike, theirs, group, model in zip(
                equal, served, groups, matcher.match(groups), strict=True
            ):
                conditions = replace(
                    conditions_for(self.config, self.aggregation, self._budget, theirs),
                    exact=frozenset(self.config.exact_names(channel, group.model)),
                )
                found = model.publish(group.model, conditions, None if is_whole else group.nodes)
                published |= {(key, record): _Published(model, found) for record in alike}
        return published

    def _begin(
        self, exchanges: Sequence[Exchange], published: Mapping[tuple[str, Record], _Published]
    ) -> None:
        """Give each exchange its broadcasts. Messages on equal terms share theirs."""
        self._batches += 1
        agreements = self._agreements([e.instruction for e in exchanges], published)
        shared: dict[object, Broadcast] = {}
        repeats: Counter[int] = Counter()
        for exchange in exchanges:
            asked, broadcasts = exchange.instruction, {}
            for key, record in asked.records.items() if asked.task is not Task.OTHER else ():
                if found := published.get((key, record)):
                    if (same := (key, found, asked.task, asked.clipping_norm)) not in shared:
                        shared[same] = self._broadcast(asked, *found, agreements.get(key))
                    broadcasts[key] = shared[same]
            repeats[asked.node] += 1
            digests = [broadcast.publication.digest for broadcast in broadcasts.values()]
            unique = fingerprint(self._batches, repeats[asked.node], *digests)
            exchange.begin(broadcasts, int.from_bytes(unique[:4]))
        if published:  # Before any node can come to hold a version, it must be on the disk.
            self._save()

    def _broadcast(
        self,
        asked: Instruction,
        model: TrackedModel,
        publication: Publication,
        agreement: NormAgreement | None,
    ) -> Broadcast:
        config, traits, index = self.config, self.config.traits, self.ledger.round_index
        terms = None
        if self._wants_upload(asked):
            terms = terms_for(config, publication.plan, asked.clipping_norm)
        is_exact = publication.plan.conditions.uplink == RAW
        is_clipped = traits.clipping is Clipping.CLIENTS and not is_exact
        bits = {Task.TRAIN: FINE.bits, Task.QUERY: FINE.bits_beside_weights}.get(asked.task)
        may_round = not (
            is_exact or traits.privacy_wrapper or publication.plan.conditions.is_on_probation
        )
        seed = fingerprint(str(config.seed), self._batches)[:4]
        self.ledger.note_publication(model.name, publication, is_trained=asked.task is Task.TRAIN)
        return Broadcast(
            model,
            publication,
            self.ledger,
            index,
            terms,
            agreement if terms else None,
            asked.clipping_norm if is_clipped else None,
            RunningMean(publication.exact) if traits.takes_only_the_mean else None,
            traits.secure_sum,
            None if config.seed is None else int.from_bytes(seed),
            (bits, config.exact) if bits and may_round else None,
            self._state_dir.resume_key if self._state_dir else None,
        )

    def _agreements(
        self,
        instructions: Sequence[Instruction],
        published: Mapping[tuple[str, Record], _Published],
    ) -> dict[str, NormAgreement]:
        """A client trains once for all its records, so they go through the same stages."""
        uplink, index = self.config.uplink, self.ledger.round_index
        if not uplink or not max_norm_methods(uplink):
            return {}
        norms = {key: self._norms[self._channel_of(key)] for key, _ in published}
        uploaders = filter(self._wants_upload, instructions)
        cohort = sum(not instruction.records.keys().isdisjoint(norms) for instruction in uploaders)
        all_known = all(history.before(index) for history in norms.values())
        return {k: NormAgreement(uplink, index, cohort, x, all_known) for k, x in norms.items()}


def _has_failed(outcome: Done | Failed | None) -> bool:
    """Whether the app raised an error or gave the model back. Our own refusals do not count."""
    if isinstance(outcome, Failed):
        return bool(outcome.error and outcome.error.from_app and "fedcomp: " not in outcome.reason)
    return bool(outcome and outcome.is_unchanged)


def _equal_models(records: Sequence[Record]) -> list[list[Record]]:
    """Group records with equal arrays. The legacy API makes a new record for each client."""
    if len(records) == 1:
        return [list(records)]
    groups: dict[object, list[Record]] = defaultdict(list)
    for record in records:
        arrays = (record.arrays or {}).items()
        groups[tuple((name, TensorSpec.of(x), digest(x)) for name, x in arrays)].append(record)
    return list(groups.values())
