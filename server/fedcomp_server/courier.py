"""Sees each errand through, to a reply that the strategy can use or to an error."""

from collections.abc import Sequence
from logging import WARNING

from flwr.app import ArrayRecord, Error, Message
from flwr.common import log
from flwr.common.constant import ErrorCode

from fedcomp._sync.download import read_miss
from fedcomp._sync.proposals import Ask, read_proposal
from fedcomp._sync.settings import Settings
from fedcomp._sync.upload import Upload
from fedcomp._wire.fields import PayloadError
from fedcomp._words import printable
from fedcomp_client import records
from fedcomp_client.records import channel, float32_bytes, serialised_bytes

from . import privacy
from .broker import Broker
from .errands import Errand, Planner
from .ledger import Ledger
from .nodes import Nodes
from .packer import Packer
from .replies import checked_record, misshapen

# What an app or another mod may answer when it is handed a packed model.
_APP_ERRORS = (
    ErrorCode.UNKNOWN,
    ErrorCode.CLIENT_APP_RAISED_EXCEPTION,
    ErrorCode.MOD_FAILED_PRECONDITION,
)
_LONGEST_REASON = 1000


class Courier:
    """Reads each reply, and says when an errand must go out again within its exchange."""

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self._settings, self._ledger = settings, ledger
        self._planner, self._nodes = Planner(settings, ledger), Nodes()
        self.packer = Packer(settings, ledger, self._planner, self._nodes)
        self.broker, self._has_warned = Broker(), False

    def prepare(self, messages: Sequence[Message]) -> list[Errand]:
        errands = self._planner.plan(messages)
        self.broker.open(errands)
        for errand in errands:
            # An upload counts from now, so that one sent meanwhile builds on it.
            received = self._nodes.seen(errand.node).received
            for key in errand.models if errand.uplinks else ():
                errand.received[key] = received.get(channel(key))
                received[channel(key)] = errand.nonce
        return errands

    def unpack(self, errand: Errand, reply: Message) -> Message | None:
        """Return the reply as the strategy should see it, or None if the errand is not done.

        It must then be resent, at once unless it is parked.
        """
        if reply.has_error():
            return self._failed(errand, reply)
        node, arrays = self._nodes.seen(errand.node), reply.content.array_records
        arrived = sum(map(serialised_bytes, arrays.values()))
        self._ledger.add(errand.round_index, errand.node, bytes_up=arrived)
        miss, payloads = records.miss_in(reply.content), records.payloads(reply.content)
        if miss or payloads:
            node.has_mod = True
        elif errand.is_asking or (not node.has_mod and _is_unpacked(errand, reply)):
            return self._lacks_mod(errand)
        if errand.failure:
            return self._failed(errand, errand.failure)
        try:
            if miss:
                self.packer.mend(errand, *read_miss(miss))
                return None
            node.held.update({channel(key): model.digest for key, model in errand.models.items()})
            answers = {self._sent_key(errand, key, reply): key for key in payloads}
            if errand.reply_keys and answers.keys() != errand.reply_keys.keys():
                raise PayloadError("it lacks the update that the client was holding")
            if any(errand.stages[key].ask != Ask.UPLOAD for key in answers if errand.stages):
                self._park(errand, reply, answers)
                return None
            opened = {
                errand.reply_keys.get(sent, key): self._open(errand, sent, payloads[key])
                for sent, key in answers.items()
            }
        except PayloadError as error:
            return self.refuse(errand, f"the reply of node {errand.node} was dropped: {error}")
        content = records.replaced(errand.first_reply or reply.content, opened)
        unpacked = sum(map(float32_bytes, content.array_records.values()))
        self._ledger.add(errand.round_index, errand.node, float32_up=unpacked)
        if errand.attempts > 1:
            return Message(content, reply_to=errand.original)
        reply.content = content  # In place, so that each payload is freed once it is parsed.
        return reply

    def vet(self, done: Sequence[tuple[Errand, Message]]) -> list[Message]:
        """Return an exchange's replies, with errors for those that the strategy would fail on."""
        if not self._settings.needs_equal_shapes or not all(errand.uplinks for errand, _ in done):
            return [reply for _, reply in done]
        odd = misshapen([(errand.original, reply) for errand, reply in done])
        reason = "was dropped: its tensors' names or shapes differ from those of the other replies"
        return [
            self.refuse(errand, f"the reply of node {errand.node} {reason}") if is_odd else reply
            for (errand, reply), is_odd in zip(done, odd, strict=True)
        ]

    def abandon(self, errand: Errand, event: str = "no reply", detail: str = "") -> None:
        """Note that the strategy will never see this errand's upload."""
        self._note(errand, event, detail)
        received = self._nodes.seen(errand.node).received
        for key, before in errand.received.items():
            if received.get(channel(key)) == errand.nonce:
                received[channel(key)] = before

    def refuse(self, errand: Errand, reason: str) -> Message:
        """Give an errand up, and return its error reply. The reason may quote a client."""
        self.abandon(errand, "dropped", reason)
        text = printable(reason[:_LONGEST_REASON])
        log(WARNING, "fedcomp: %s", text)
        return records.refusal(errand.original, text)

    def stray(self, reply: Message) -> Message:
        """Return a reply that nobody was waiting for, or an error if it cannot be unpacked."""
        if reply.has_error() or not (
            records.payloads(reply.content) or records.miss_in(reply.content)
        ):
            return reply
        reason = "fedcomp: the reply came after its timeout, and the model it builds on is gone"
        return Message(error=Error(ErrorCode.MESSAGE_UNAVAILABLE, reason), metadata=reply.metadata)  # type: ignore[call-overload,no-any-return]

    def is_unproven(self, errand: Errand) -> bool:
        """Whether a failure could be due to a node's not having the mod."""
        return bool(errand.models) and not self._nodes.seen(errand.node).has_mod

    def _note(self, errand: Errand, event: str, detail: str) -> None:
        self._ledger.journal.note_event(errand.round_index, errand.node, event, detail)

    def _failed(self, errand: Errand, reply: Message) -> Message | None:
        reason, node = reply.error.reason or "", self._nodes.seen(errand.node)
        is_from_app = reply.error.code in _APP_ERRORS and "fedcomp: " not in reason
        if is_from_app and self.is_unproven(errand):
            if errand.is_asking or records.STYPE in reason:
                return self._lacks_mod(errand)
            errand.failure = reply  # Only the mod can answer a question.
            return None
        if node.has_mod is False:  # It fails without compression too, so that proved nothing.
            node.has_mod = None
        self.abandon(errand, "error reply", reason)
        return reply if errand.attempts == 1 else Message(reply.error, reply_to=errand.original)

    def _lacks_mod(self, errand: Errand) -> Message | None:
        self._nodes.seen(errand.node).has_mod, errand.failure = False, None
        self._note(errand, "uncompressed", "it lacks the mod, or has another mod before it")
        if not self._has_warned:
            self._has_warned = True
            log(
                WARNING,
                "fedcomp: node %d lacks the mod or has another mod before it, so it is served "
                "uncompressed. List it first: ClientApp(mods=[fedcomp.compression_mod, ...])",
                errand.node,
            )
        if self.packer.is_capped(errand):
            return self.refuse(errand, f"node {errand.node} lacks the mod, so it has no cap")
        return None

    def _sent_key(self, errand: Errand, reply_key: str, reply: Message) -> str:
        key = records.counterpart(reply_key, errand.reply_keys or errand.models, reply.content)
        if key is None or not errand.uplinks:
            raise PayloadError("it holds an update that was not asked for")
        return key

    def _park(self, errand: Errand, reply: Message, answers: dict[str, str]) -> None:
        payloads = records.payloads(reply.content)
        proposals = {
            sent: read_proposal(payloads[key], errand.models[sent].version)
            for sent, key in answers.items()
        }
        for sent, proposal in proposals.items():
            errand.pooled[sent].widen(proposal)
        if not errand.reply_keys:
            errand.first_reply, errand.reply_keys = reply.content, answers
        errand.is_parked = True

    def _open(self, errand: Errand, key: str, data: bytes) -> ArrayRecord:
        sent, ours, asked = errand.models[key], self._planner.channel(key), errand.original.content
        upload = Upload(data, sent.exact, sent.version, errand.uplinks[key])
        self._ledger.journal.note_costs(channel(key), "bytes_up", upload.costs)
        # Clients see the steps, so under privacy those must follow only the noised models.
        is_private = self._settings.is_private or privacy.clients_clip(asked)
        is_bounded = self._settings.enforces_norm and not self._settings.is_lossless
        norm = privacy.clipping_norm(asked) if is_bounded else None
        gauge = None if is_private else ours.steering.gauge
        record = checked_record(upload, sent, errand.node, gauge, norm)
        ours.publisher.note_integers({n: f for n, f in upload.layout.items() if n in sent.exact})
        if upload.norm is not None:
            self.broker.note_norm(key, errand.round_index, upload.norm)
        return record


def _is_unpacked(errand: Errand, reply: Message) -> bool:
    """Whether a reply has arrays that the mod would have packed."""
    return bool(errand.uplinks) and any(
        records.counterpart(key, errand.models, reply.content) and records.to_arrays(record)
        for key, record in reply.content.array_records.items()
    )
