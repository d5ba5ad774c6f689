"""The server's side of a run: its rounds, its channels, and the exchanges that it opens."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from fedcomp._compressors.base import RAW, Compressor
from fedcomp._compressors.summable.maxnorm import max_norm_methods
from fedcomp._rate.ratio import explain_miss
from fedcomp._rate.traffic import Traffic
from fedcomp._wire.envelope import fingerprint

from . import log
from .agreement import NormAgreement
from .broadcast import Broadcast
from .channel import Channel
from .config import Clipping, Config
from .downlink.publisher import Publication, same_model
from .exchange import Exchange
from .ledger import Ledger
from .messages import Done, Failed, Instruction, Record, Task
from .nodes import Nodes

# For a run that does not say when it ends.
_ROUNDS_TO_CHECK_RATIO = 30, 100, 1000


class ServerSession:
    """Turns the app's messages into exchanges, which :mod:`.loop` then drives.

    Parameters
    ----------
    planned_rounds
        The length of the run, if it is known.
    channel_of
        Gives the name under which a record's versions are kept, from its key.
    """

    def __init__(
        self,
        config: Config,
        planned_rounds: int | None = None,
        channel_of: Callable[[str], str] = str,
    ) -> None:
        self.config, self.ledger = config, Ledger()
        self._planned_rounds, self._channel_of = planned_rounds, channel_of
        self._channels: dict[str, Channel] = {}
        self._nodes, self._batches = Nodes(), 0
        # Whether this round has sent training messages, and whether an answer has come since.
        self._has_trained = self._is_answered = False

    def start_round(self) -> None:
        """Begin a round. A driver need not call this: training again after an answer does."""
        self.ledger.log_round()
        rounds = self.ledger.traffic.rounds
        if not self._planned_rounds and len(rounds) in _ROUNDS_TO_CHECK_RATIO:
            self.check_ratio()
        rounds.append(Traffic())
        self._has_trained = False

    def note_answer(self) -> None:
        """Record that a reply or a timeout has come, after which training is a new round."""
        self._is_answered = True

    def open(self, instructions: Sequence[Instruction]) -> list[Exchange]:
        """Publish the models in a batch of messages, and return an exchange for each message."""
        if not instructions:
            return []
        trains = any(instruction.task is Task.TRAIN for instruction in instructions)
        if not self.ledger.traffic.rounds or (trains and self._has_trained and self._is_answered):
            self.start_round()
        if trains:
            self._has_trained, self._is_answered = True, False
        self._batches += 1
        exchanges = []
        repeats: Counter[int] = Counter()
        for instruction, mine in zip(instructions, self._broadcasts(instructions), strict=True):
            repeats[instruction.node] += 1
            digests = [broadcast.publication.digest for broadcast in mine.values()]
            unique = fingerprint(self._batches, repeats[instruction.node], *digests)
            cap = self.config.max_upload_bytes if self._wants_upload(instruction) else None
            node, nonce = self._nodes.seen(instruction.node), int.from_bytes(unique[:4])
            exchanges.append(Exchange(instruction, mine, node, self.ledger, nonce, cap))
        return exchanges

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

    def check_ratio(self) -> None:
        """Warn, with the reason, if a ratio was asked for and the run is not near it."""
        config, traffic = self.config, self.ledger.traffic
        if config.ratio and (why := explain_miss(config.ratio, traffic, config.uplink_required_by)):
            log.warn(why)

    def _wants_upload(self, instruction: Instruction) -> bool:
        return instruction.task is Task.TRAIN and not self.config.requirements.secure_sum

    def _channel(self, key: str) -> Channel:
        if (name := self._channel_of(key)) not in self._channels:
            self._channels[name] = Channel(name, self.config, self._planned_rounds)
        return self._channels[name]

    def _broadcasts(self, instructions: Sequence[Instruction]) -> list[dict[str, Broadcast]]:
        """Return each message's broadcasts by key. Messages on equal terms share theirs."""
        published, uplinks = self._publish(instructions)
        agreements = self._agreements(instructions, uplinks)
        config, journal, index = self.config, self.ledger.journal, self.ledger.round_index
        # Without a privacy wrapper, a strategy's clipping norm is its own and may mean anything.
        bounds = config.requirements.clipping is not Clipping.NOBODY and not config.is_lossless
        shared: dict[object, Broadcast] = {}

        def broadcast(instruction: Instruction, key: str, publication: Publication) -> Broadcast:
            uplink = uplinks[key] if self._wants_upload(instruction) else None
            if uplink and instruction.clients_clip and not config.uplink:
                uplink = RAW  # Rounding would lengthen a clipped update.
            terms = (
                uplink,
                agreements.get(key) if uplink else None,
                instruction.clipping_norm if bounds else None,
                bool(config.requirements.privacy_wrapper) or instruction.clients_clip,
            )
            if (identity := (key, publication, terms)) not in shared:
                channel = self._channel(key)
                shared[identity] = Broadcast(channel, publication, journal, index, *terms)
                journal.note_steps(index, channel.name, publication.version, uplink)
            return shared[identity]

        return [
            {
                key: broadcast(instruction, key, published[key, record])
                for key, record in instruction.records.items()
                if (key, record) in published and instruction.task is not Task.OTHER
            }
            for instruction in instructions
        ]

    def _publish(
        self, instructions: Sequence[Instruction]
    ) -> tuple[dict[tuple[str, Record], Publication], dict[str, Compressor]]:
        """Return what each record is published as, and the uplink that is planned for each key."""
        by_key: dict[str, dict[Record, None]] = defaultdict(dict)
        for instruction in instructions:
            for key, record in instruction.records.items():
                if record.arrays and instruction.task is not Task.OTHER:
                    by_key[key][record] = None
        cohort = sum(instruction.task is Task.TRAIN for instruction in instructions)
        published: dict[tuple[str, Record], Publication] = {}
        uplinks = {}
        for key, records in by_key.items():
            channel, groups = self._channel(key), _equal_models(list(records))
            plan = channel.plan(cohort, self.ledger.traffic.rounds[:-1])
            uplinks[key] = plan.uplink
            for group in groups:
                publication = channel.publisher.publish(
                    group[0].arrays or {}, plan.downlink, per_client_models=len(groups) > 1
                )
                published |= {(key, record): publication for record in group}
        return published, uplinks

    def _agreements(
        self, instructions: Sequence[Instruction], uplinks: Mapping[str, Compressor]
    ) -> dict[str, NormAgreement]:
        """A client trains once for all its records, so they go through the same stages."""
        keys, index = [k for k in uplinks if max_norm_methods(uplinks[k])], self.ledger.round_index
        cohort = sum(
            self._wants_upload(i) and not i.records.keys().isdisjoint(keys) for i in instructions
        )
        earlier = {key: self._channel(key).norms.before(index) for key in keys}
        known = earlier if all(earlier.values()) else {}
        return {key: NormAgreement(uplinks[key], index, cohort, known.get(key)) for key in keys}


def _equal_models(records: Sequence[Record]) -> list[list[Record]]:
    """Group neighbours with equal arrays. The legacy API makes a new record for each client."""
    groups: list[list[Record]] = []
    for record in records:
        if groups and same_model(record.arrays or {}, groups[-1][0].arrays or {}):
            groups[-1].append(record)
        else:
            groups.append([record])
    return groups
