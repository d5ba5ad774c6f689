"""The server's side of a run: its rounds, its channels, and the exchanges that it opens."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fedcomp._arrays.tensors import Array, TensorSpec, digest
from fedcomp._compressors.summable.maxnorm import max_norm_methods
from fedcomp._rate.controller import RatePlan
from fedcomp._rate.ratio import explain_miss
from fedcomp._rate.traffic import Traffic
from fedcomp._spec.options import matches
from fedcomp._wire.envelope import fingerprint
from fedcomp._wire.versions import FIRST_VERSION

from . import log
from .advice import advice
from .agreement import NormAgreement, NormHistory
from .broadcast import Broadcast
from .channel import Channel
from .config import Config, Requirements
from .diagnosis import Diagnosis
from .downlink.publication import Publication
from .exchange import Exchange
from .groups import Group
from .ledger import Ledger
from .lineage import Lineage
from .messages import Done, Failed, Instruction, Record, Task
from .nodes import Nodes
from .opaque import own_name
from .terms import uplink_terms
from .uplink.mean import RunningMean

# For a run that does not say when it ends.
_ROUNDS_TO_CHECK_RATIO = 30, 100, 1000
_ROUNDS_TO_ADVISE = 5, 30


class _Published(NamedTuple):
    lineage: Lineage
    publication: Publication
    plan: RatePlan


class ServerSession:
    """Turns the app's messages into exchanges, which :mod:`.loop` then drives.

    Parameters
    ----------
    planned_rounds
        The length of the run, if it is known.
    channel_of
        Gives the name under which a record's versions are kept, from its key.

    Attributes
    ----------
    adopts
        Whether the driver gives each aggregate to :meth:`adopt`. Without that, nothing is folded.
    """

    def __init__(
        self,
        config: Config,
        planned_rounds: int | None = None,
        channel_of: Callable[[str], str] = str,
    ) -> None:
        self.config, self.ledger = config, Ledger()
        self.diagnosis = Diagnosis(config)
        self._planned_rounds, self._channel_of = planned_rounds, channel_of
        self._channels: dict[str, Channel] = {}
        self._nodes, self._batches = Nodes(), 0
        self._unmatched = list(config.exact)  # The patterns that nothing sent so far has matched.
        # Whether this round has sent training messages, and whether an answer has come since.
        self._has_trained = self._is_answered = self._has_advised = self.adopts = False
        self._working = Task.QUERY  # What makes a round: queries, unless anything is trained.

    def require(self, requirements: Requirements) -> None:
        """Serve another strategy. Its records start afresh, with nothing measured before."""
        if requirements != self.config.requirements:
            self.config, self._channels = self.config.meeting(requirements), {}

    def start_round(self) -> None:
        """Begin a round. A driver need not call this: training again after an answer does."""
        self.ledger.log_round()
        rounds = self.ledger.traffic.rounds
        if not self._planned_rounds and len(rounds) in _ROUNDS_TO_CHECK_RATIO:
            self.check_ratio()
        if not self._planned_rounds and len(rounds) in _ROUNDS_TO_ADVISE:
            self.log_advice(is_early=len(rounds) == _ROUNDS_TO_ADVISE[0])
        rounds.append(Traffic())
        self._has_trained = False
        if len(rounds) == 2:
            self.check_exact()

    def note_format(self, node: int, reads: int) -> None:
        """Record the newest format that a node reads, if a driver has learnt it another way."""
        self._nodes.seen(node).reads = reads

    def note_answer(self) -> None:
        """Record that a reply or a timeout has come, after which training is a new round."""
        self._is_answered = True

    def open(self, instructions: Sequence[Instruction]) -> list[Exchange]:
        """Publish the models in a batch of messages, and return an exchange for each message."""
        if not instructions:
            return []
        tasks = {instruction.task for instruction in instructions}
        if Task.TRAIN in tasks:
            self._working = Task.TRAIN
        trains = self._working in tasks
        if not self.ledger.traffic.rounds or (trains and self._has_trained and self._is_answered):
            self.start_round()
        if trains:
            self._has_trained, self._is_answered = True, False
        self._batches += 1
        exchanges = []
        repeats: Counter[int] = Counter()
        with self.ledger.timing():
            broadcasts = self._broadcasts(instructions)
        for instruction, mine in zip(instructions, broadcasts, strict=True):
            repeats[instruction.node] += 1
            digests = [broadcast.publication.digest for broadcast in mine.values()]
            unique = fingerprint(self._batches, repeats[instruction.node], *digests)
            cap = self.config.max_upload_bytes if self._wants_upload(instruction) else None
            node, nonce = self._nodes.seen(instruction.node), int.from_bytes(unique[:4])
            exchanges.append(Exchange(instruction, mine, node, self.ledger, nonce, cap))
        return exchanges

    def adopt(self, model: Mapping[str, Array]) -> dict[str, Array]:
        """Return the tensors to put in place of those in a strategy's aggregate of a round.

        After a folded round, these are what clients will decode. Otherwise there are none.
        """
        with self.ledger.timing():
            return next((x.adopt(model) for x in self._lineages() if x.folding.is_open), {})

    @property
    def is_folding(self) -> bool:
        return any(lineage.folding.is_open for lineage in self._lineages())

    def refuse_misshapen(self, done: Mapping[Exchange, Done]) -> dict[Exchange, Failed]:
        """Refuse replies whose names or shapes are not the majority's, if the strategy needs that.

        Clients may all change the model together. In a tie, the shapes that were sent win.
        """
        instructions = [exchange.instruction for exchange in done]
        if not (done and self.config.requirements.equal_shapes):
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

    def take_stock(self) -> None:
        """Bring the diagnosis up to date, without waiting for the next batch."""
        for lineage in self._lineages():
            lineage.close_round({})

    def check_ratio(self) -> None:
        """Warn, with the reason, if a ratio was asked for and the run is not near it."""
        config, traffic = self.config, self.ledger.traffic
        if config.ratio and (why := explain_miss(config.ratio, traffic, config.uplink_required_by)):
            log.warn(why)

    def log_advice(self, *, is_early: bool = False) -> None:
        """Say once what keeps the run from saving much more, if one thing does."""
        if not self._has_advised and (found := advice(self.config, self.ledger, is_early=is_early)):
            self._has_advised = True
            log.info(found)

    def check_exact(self) -> None:
        """Warn once of patterns in ``exact`` that have matched nothing, which may be misspelt."""
        if self._unmatched and self._channels:
            log.warn(
                f"exact= has {', '.join(map(repr, self._unmatched))}, but no record or tensor of "
                "that name has been sent. The arrays in a list are named 0, 1 and so on"
            )
            self._unmatched = []

    def _wants_upload(self, instruction: Instruction) -> bool:
        is_off = self.config.preset == "off" or self.config.requirements.secure_sum
        return instruction.task is Task.TRAIN and not is_off

    def _lineages(self) -> list[Lineage]:
        return [lineage for channel in self._channels.values() for lineage in channel.lineages]

    def _check_folding(self, lineage: Lineage, instructions: Sequence[Instruction]) -> None:
        """Stop folding unless there is one model, and its clients can fold and follow it."""
        if not (last := lineage.publisher.last) or not lineage.folding.candidates:
            return
        nodes = [self._nodes.seen(x.node) for x in instructions if x.task is not Task.OTHER]
        is_older = any(not x.is_new and x.reads == FIRST_VERSION for x in nodes)
        is_private = any(instruction.clients_clip for instruction in instructions)
        is_older = is_older or any(False in x.has_mod.values() for x in nodes)
        if not self.adopts or is_older or is_private or len(self._lineages()) > 1:
            lineage.folding.stop()
        elif any(instruction.task is Task.TRAIN for instruction in instructions):
            ages = [last.versions_since(x.held.get((lineage.key, lineage.slot))) for x in nodes]
            lineage.folding.note_participation(sum(age in (0, 1) for age in ages) / len(ages))

    def _channel(self, key: str) -> Channel:
        if (name := self._channel_of(key)) not in self._channels:
            shared = self.config, self._planned_rounds, self.diagnosis, NormHistory()
            self._channels[name] = Channel(lambda slot: Lineage(name, slot, *shared))
        return self._channels[name]

    def _broadcasts(self, instructions: Sequence[Instruction]) -> list[dict[str, Broadcast]]:
        """Return each message's broadcasts by key. Messages on equal terms share theirs."""
        published = self._publish(instructions)
        agreements = self._agreements(instructions, published)
        config, journal, index = self.config, self.ledger.journal, self.ledger.round_index
        seed = (
            None
            if config.seed is None
            else int.from_bytes(fingerprint(str(config.seed), self._batches)[:4])
        )
        shared: dict[object, Broadcast] = {}

        def broadcast(asked: Instruction, key: str, found: _Published) -> Broadcast:
            lineage, publication, _ = found
            identity = key, publication, asked.task, asked.clients_clip, asked.clipping_norm
            if identity not in shared:
                terms = None
                if self._wants_upload(asked):
                    terms = uplink_terms(config, asked, *found, agreements.get(key), seed)
                if asked.task is Task.TRAIN:
                    lineage.note_training(index, publication)
                shared[identity] = Broadcast(
                    lineage,
                    publication,
                    journal,
                    index,
                    terms,
                    not config.is_lossless,
                    RunningMean(publication.exact),
                    config.exact if asked.task is Task.QUERY and config.may_round_values else None,
                )
                uplink = terms.uplink if terms else None
                if terms and terms.guide.dense:
                    uplink = found.plan.method_for_weights
                journal.note_steps(index, lineage.name, publication.version, uplink)
            return shared[identity]

        return [
            {
                key: broadcast(instruction, key, published[key, record])
                for key, record in instruction.records.items()
                if (key, record) in published and instruction.task is not Task.OTHER
            }
            for instruction in instructions
        ]

    def _publish(self, instructions: Sequence[Instruction]) -> dict[tuple[str, Record], _Published]:
        by_key: dict[str, dict[Record, list[Instruction]]] = defaultdict(lambda: defaultdict(list))
        for instruction in instructions if self.config.preset != "off" else ():
            for key, record in instruction.records.items():
                if record.arrays and instruction.task is not Task.OTHER:
                    by_key[key][record].append(instruction)
        published: dict[tuple[str, Record], _Published] = {}
        finished = self.ledger.traffic.rounds[:-1]
        for key, records in by_key.items():
            equal = _equal_models(list(records))
            served = [[x for record in alike for x in records[record]] for alike in equal]
            groups = [
                Group(alike[0].arrays or {}, [x.node for x in theirs])
                for alike, theirs in zip(equal, served, strict=True)
            ]
            self._note_matches([self._channel_of(key), *map(own_name, groups[0].model)])
            lineages = self._channel(key).lineages_for(groups)
            for alike, theirs, (model, _), lineage in zip(
                equal, served, groups, lineages, strict=True
            ):
                self._check_folding(lineage, instructions)
                plan = lineage.plan(model, sum(x.task is Task.TRAIN for x in theirs), finished)
                is_query = all(x.task is Task.QUERY for x in theirs)
                found = _Published(lineage, lineage.publish(model, plan, is_query=is_query), plan)
                published |= {(key, record): found for record in alike}
        return published

    def _note_matches(self, names: Sequence[str]) -> None:
        self._unmatched = [p for p in self._unmatched if not any(matches(n, p) for n in names)]

    def _agreements(
        self,
        instructions: Sequence[Instruction],
        published: Mapping[tuple[str, Record], _Published],
    ) -> dict[str, NormAgreement]:
        """A client trains once for all its records, so they go through the same stages."""
        index = self.ledger.round_index
        found = {key: x for (key, _), x in published.items() if max_norm_methods(x.plan.uplink)}
        uploaders = filter(self._wants_upload, instructions)
        cohort = sum(not instruction.records.keys().isdisjoint(found) for instruction in uploaders)
        earlier = {key: x.lineage.norms.before(index) for key, x in found.items()}
        known = earlier if all(earlier.values()) else {}
        return {
            k: NormAgreement(x.plan.uplink, index, cohort, known.get(k)) for k, x in found.items()
        }


def _equal_models(records: Sequence[Record]) -> list[list[Record]]:
    """Group records with equal arrays. The legacy API makes a new record for each client."""
    if len(records) == 1:
        return [list(records)]
    groups: dict[object, list[Record]] = defaultdict(list)
    for record in records:
        arrays = (record.arrays or {}).items()
        groups[tuple((name, TensorSpec.of(x), digest(x)) for name, x in arrays)].append(record)
    return list(groups.values())
