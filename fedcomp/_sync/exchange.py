"""The server's side of one message, from its first attempt to a reply or an error."""

import enum
from collections.abc import Mapping

from fedcomp._compressors.base import RAW, Compressor
from fedcomp._formatting import printable
from fedcomp._wire.fields import PayloadError
from fedcomp._wire.versions import FIRST_VERSION, version_for

from . import log
from .agreement import NormAgreement
from .answers import sort_payloads
from .broadcast import Broadcast
from .downlink.message import QUESTION, ClientInventory, Miss, UploadRequest, read_miss
from .journal import Spent
from .ledger import Ledger
from .messages import (
    Attempt,
    Done,
    ErrorReply,
    Failed,
    Instruction,
    LazyTensor,
    Outcome,
    Pending,
    Record,
    Reply,
    Task,
    counterpart,
)
from .nodes import Node
from .opaque import is_opaque
from .proposals import Ask, read_proposal
from .uplink.reply import checked_values

# A difference from what we think is held, one from what is really held, then the whole model.
_MOST_MISSES = 2
_LOSSES_TO_WARN = 2
_LONGEST_REASON = 1000
# Asking a new node which formats it reads takes an exchange, which pays from this many bytes.
_WORTH_ASKING = 2**15
# About what Flower adds to a message and its reply, before any HTTP.
_FRAMING = 1400


class Phase(enum.Enum):
    """What the client is being asked."""

    INVENTORY = enum.auto()  # What it holds and reads, before a large first download.
    WORK = enum.auto()  # To run the app on the model.
    PROBE = enum.auto()  # It has failed, and is asked a question that only the mod can answer.
    WAITING = enum.auto()  # Nothing: it has proposed a norm, and holds its update.
    RESUMED = enum.auto()  # To go on with that update, under what was agreed.
    FINISHED = enum.auto()


class Exchange:
    """A state machine. Send :meth:`next_attempt`, and give the answer to :meth:`step`."""

    def __init__(
        self,
        instruction: Instruction,
        broadcasts: Mapping[str, Broadcast],
        node: Node,
        ledger: Ledger,
        nonce: int,
        cap: int | None,
    ) -> None:
        self.instruction, self.broadcasts = instruction, broadcasts
        self.round_index, self.attempts = ledger.round_index, 0
        self._node, self._ledger, self._nonce, self._cap = node, ledger, nonce, cap
        self._stages = {k: a.first_stage for k in broadcasts if (a := self._agreement(k))}
        self._misses, self._format_version = 0, version_for(node.reads)
        self._asked: dict[str, Compressor] = {}  # The uplink that each download's body named.
        self._error: ErrorReply | None = None  # The one that is being probed.
        # The app's own reply, and its key for each sent record whose update the client holds.
        self._first_reply: Reply | None = None
        self._held_keys: dict[str, str] = {}
        self._is_alone = False  # Whether it has dropped out of an agreement.
        # The upload counts from now, so that one that is asked for meanwhile builds on it.
        names = [b.lineage.name for b in broadcasts.values() if b.terms]
        self._received = {name: node.received.get(name) for name in names}
        node.received.update(dict.fromkeys(names, nonce))
        is_worth_asking = any(map(self._is_worth_asking, broadcasts.values()))
        self.phase = Phase.INVENTORY if is_worth_asking else Phase.WORK
        sent = instruction.records.values()
        self._add(
            float32_down=sum(r.float32_bytes for r in sent), plain_down=sum(r.nbytes for r in sent)
        )

    @property
    def may_lack_mod(self) -> bool:
        """Whether a failure could be due to the node's not having the mod."""
        return bool(self.broadcasts) and not self._has_mod

    def next_attempt(self) -> Attempt:
        if self._has_mod is False and not self._cap:
            self.broadcasts, self.phase = {}, Phase.WORK
        self.attempts += 1
        self._format_version = version_for(self._node.reads)
        if self._format_version == FIRST_VERSION and not self._is_asking:
            self.broadcasts = {
                key: b for key, b in self.broadcasts.items() if not b.publication.has_opaque
            }
        resumes = self.phase is Phase.RESUMED
        payloads = {key: self._download(key) for key in self._held_keys or self.broadcasts}
        others = [] if resumes else self.instruction.records.keys() - payloads.keys()
        plain = sum(self.instruction.records[key].nbytes for key in others)
        self._add(bytes_down=plain + sum(map(len, payloads.values())))
        self._spend_unpacked(plain)
        self._spend(Spent.FRAMING, _FRAMING)
        return Attempt(payloads, resumes)

    def step(self, reply: Reply | ErrorReply) -> Outcome:
        if isinstance(reply, ErrorReply):
            return self._on_error(reply)
        packed = sum(map(len, reply.payloads.values())) + len(reply.miss or b"")
        plain = sum(record.nbytes for record in reply.records.values())
        self._add(bytes_up=packed + plain)
        self._spend_unpacked(plain)
        if reply.miss or reply.payloads:
            self._has_mod = True
        elif self._is_asking or (not self._has_mod and self._should_be_packed(reply)):
            return self._lacks_mod()
        try:
            if miss := reply.miss and read_miss(reply.miss):
                self._node.reads = miss.reads
            if self._error:
                return self._on_error(self._error)
            return self._on_miss(miss) if miss else self._on_reply(reply)
        except PayloadError as error:
            return self.refuse(f"the reply of node {self.instruction.node} was dropped: {error}")

    def resume(self) -> None:
        """Move a waiting exchange on, under the proposals that have come in."""
        for key in self._held_keys:
            agreement = self._agreement(key)
            assert agreement
            self._stages[key] = agreement.stage_after(self._stages[key])
        self.phase = Phase.RESUMED

    def abandon(self, event: str = "no reply", detail: str = "") -> None:
        """End it, noting that the strategy will never see this upload."""
        self.phase = Phase.FINISHED
        self._note(event, detail)
        for name, before in self._received.items():
            if self._node.received.get(name) == self._nonce:
                self._node.received[name] = before

    def refuse(self, reason: str) -> Failed:
        """End it with an error of the server's own. The reason may quote a client."""
        self.abandon("dropped", reason)
        log.warn(text := printable(reason[:_LONGEST_REASON]))
        return Failed(text)

    @property
    def _has_mod(self) -> bool | None:
        """An app may list the mod for some of its functions only."""
        return self._node.has_mod.get(self.instruction.handler)

    @_has_mod.setter
    def _has_mod(self, value: bool | None) -> None:
        self._node.has_mod[self.instruction.handler] = value

    @property
    def _is_asking(self) -> bool:
        return self.phase in (Phase.INVENTORY, Phase.PROBE)

    @property
    def _asked_for_more(self) -> bool:
        """Whether the node was asked for a larger upload than a newer one would have been."""
        terms = {key: b.terms for key, b in self.broadcasts.items() if b.terms}
        return any(self._asked.get(key, t.uplink) != t.uplink for key, t in terms.items())

    def _agreement(self, key: str) -> NormAgreement | None:
        terms = self.broadcasts[key].terms
        return terms.agreement if terms else None

    def _place(self, broadcast: Broadcast) -> tuple[str, int]:
        """Return where the node keeps a model. In the first format, a record has one slot."""
        lineage = broadcast.lineage
        return lineage.key, 0 if self._format_version == FIRST_VERSION else lineage.slot

    def _is_worth_asking(self, broadcast: Broadcast) -> bool:
        sent = broadcast.publication
        needs_newer = sent.has_opaque or sent.first_format_surplus > _WORTH_ASKING
        if self._node.is_new and needs_newer:
            return True
        return bool(sent.origin) and self._place(broadcast) not in self._node.held

    def _download(self, key: str) -> bytes:
        if self._is_asking:
            return QUESTION
        broadcast, request = self.broadcasts[key], UploadRequest(None, self._nonce)
        if terms := broadcast.terms:
            is_older = self._format_version == FIRST_VERSION and self._node.takes_exact
            self._asked[key] = terms.first_format_uplink if is_older else terms.uplink
            self._asked[key] = RAW if self._is_alone else self._asked[key]
            received = None if terms.uplink.is_stateless else self._received[broadcast.lineage.name]
            stage = self._stages.get(key)
            request = UploadRequest(str(self._asked[key]), self._nonce, self._cap, received, stage)
        place = self._place(broadcast)
        inventory = ClientInventory(self._node.held.get(place), self._node.checkpoint)
        return broadcast.download(inventory, request, self._format_version, place[1])

    def _on_error(self, error: ErrorReply) -> Outcome:
        if error.from_app and self.may_lack_mod:
            if self._is_asking or error.read_payload:
                return self._lacks_mod()
            self.phase, self._error = Phase.PROBE, error
            return Pending.RESEND
        if error.from_mod and self._node.reads == FIRST_VERSION and self._asked_for_more:
            self._node.takes_exact, self.phase, self._error = False, Phase.WORK, None
            log.warn(
                f"node {self.instruction.node} runs an older fedcomp, and refused an exact upload. "
                "It will round its tensors whatever their roles: upgrade it"
            )
            return Pending.RESEND
        if self._has_mod is False:  # It fails without compression too, so nothing is proved.
            self._has_mod = None
        self.abandon("error reply", error.reason)
        return Failed(error.reason, error)

    def _lacks_mod(self) -> Outcome:
        self._has_mod, self._error, node = False, None, self.instruction.node
        self._note("uncompressed", "it lacks the mod, or has another mod before it")
        if self._ledger.is_first("no mod"):
            log.warn(
                f"node {node} lacks the mod or has another mod before it, so its "
                f"{self.instruction.handler!r} messages are served uncompressed. List it first, "
                "for the whole app: ClientApp(mods=[fedcomp.compression_mod, ...])"
            )
        if self._cap:
            return self.refuse(f"node {node} lacks the mod, so it has no cap")
        return Pending.RESEND

    def _on_miss(self, miss: Miss) -> Outcome:
        """Take the node's word for what it holds, so that the next attempt builds on that."""
        if miss.refusal:
            raise PayloadError(miss.refusal)
        if self.phase is Phase.RESUMED:
            self._start_over(miss)
        if self.phase is Phase.WORK:
            self._misses += 1
            if self._misses > _MOST_MISSES:
                raise PayloadError(f"it could not read the model: {miss.reason!r}")
            self._note("sent again", miss.reason)
            self._note_loss()
        self.phase, self._node.checkpoint = Phase.WORK, frozenset()
        self._format_version = version_for(miss.reads)
        trusted = miss.inventories if self._misses < _MOST_MISSES else {}
        for key, broadcast in self.broadcasts.items():
            inventory = trusted.get(key, ClientInventory())
            self._node.held[self._place(broadcast)] = inventory.digest
            shared = inventory.checkpoint & {t.name for t in broadcast.publication.origin.values()}
            self._node.checkpoint |= shared
            broadcast.lineage.note_checkpoint(found=bool(shared))
        return Pending.RESEND

    def _start_over(self, miss: Miss) -> None:
        """Have a client that lost its update train again, and upload at once and so exactly."""
        if miss.reads == FIRST_VERSION or self._cap:
            raise PayloadError(f"it lost its state while holding its update: {miss.reason!r}")
        self.phase, self._stages, self._held_keys, self._first_reply = Phase.WORK, {}, {}, None
        self._is_alone = True

    def _note_loss(self) -> None:
        self._node.losses_in_a_row += self._misses == 1
        if self._node.losses_in_a_row >= _LOSSES_TO_WARN and self._ledger.is_first("lost state"):
            log.warn(
                f"node {self.instruction.node} keeps losing its state, and needs whole downloads. "
                "If its disk does not follow it from message to message, set FEDCOMP_STATE_DIR on "
                "the clients to a folder that does"
            )

    def _on_reply(self, reply: Reply) -> Outcome:
        if self.broadcasts and not self._misses and not self._held_keys:
            self._node.losses_in_a_row = 0
        for broadcast in self.broadcasts.values():
            self._node.held[self._place(broadcast)] = broadcast.publication.view(
                self._format_version
            ).digest
        sent_keys = self._held_keys or self.broadcasts
        answers, others = sort_payloads(
            reply, {k: self.broadcasts[k] for k in sent_keys}, self._format_version
        )
        if self._held_keys and (others or answers.keys() != self._held_keys.keys()):
            raise PayloadError("it lacks the update that the client was holding")
        if any(key in self._stages and self._stages[key].ask != Ask.UPLOAD for key in answers):
            return self._on_proposals(reply, answers)
        first, node, version = (
            self._first_reply or reply,
            self.instruction.node,
            self._format_version,
        )
        unpacked: dict[str, dict[str, LazyTensor]] = {}
        for key, echoed in others.items():
            data = reply.payloads[key]
            read = echoed.read_echo(data, node, version) if echoed else checked_values(data)
            unpacked[key], self._node.reads = read, max(self._node.reads, FIRST_VERSION + 1)
        for sent, key in answers.items():
            broadcast = self.broadcasts[sent]
            unpacked[self._held_keys.get(sent, key)], self._node.reads = broadcast.read_upload(
                reply.payloads[key], node, version, self._asked[sent], first.weight
            )
            broadcast.lineage.has_other_records |= bool(others)
        if answers and version == FIRST_VERSION == self._node.reads:
            self._spend(Spent.OLDER_CLIENTS, sum(map(len, reply.payloads.values())))
        self._spend(Spent.OTHER_RECORDS, sum(len(reply.payloads[key]) for key in others))
        for tensors in unpacked.values():
            for name, x in tensors.items():
                tensors[name] = x._replace(decode=self._ledger.timing()(x.decode))
        received = [
            *(
                Record.of_layout({n: x.tensor_spec for n, x in r.items()})
                for r in unpacked.values()
            ),
            *first.records.values(),
        ]
        self._add(
            float32_up=sum(record.float32_bytes for record in received),
            plain_up=sum(record.nbytes for record in received),
        )
        self.phase = Phase.FINISHED
        shapes = frozenset(item for record in received for item in record.shapes.items())
        return Done(unpacked, shapes, first.source)

    def _on_proposals(self, reply: Reply, answers: dict[str, str]) -> Outcome:
        # All are read before any is pooled, so that a damaged reply leaves no trace.
        proposals = [
            (self._agreement(sent), read_proposal(reply.payloads[key], version))
            for sent, key in answers.items()
            for version in [self.broadcasts[sent].publication.version]
        ]
        for agreement, proposal in proposals:
            assert agreement
            agreement.propose(proposal)
        if not self._held_keys:
            self._first_reply, self._held_keys = reply, answers
        self.phase = Phase.WAITING
        return Pending.WAITING

    def _should_be_packed(self, reply: Reply) -> bool:
        wanted = [key for key, broadcast in self.broadcasts.items() if broadcast.terms]
        return any(
            record.arrays
            and not any(map(is_opaque, record.arrays))
            and counterpart(key, wanted, reply.records)
            for key, record in reply.records.items()
        )

    def _spend(self, cause: Spent, amount: int) -> None:
        self._ledger.journal.spent[cause] += amount

    def _spend_unpacked(self, amount: int) -> None:
        if self.instruction.task is Task.OTHER:
            self._spend(Spent.QUERIES, amount * self.instruction.handler.startswith("query"))
        else:
            lacks_mod = self._has_mod is False
            self._spend(Spent.WITHOUT_MOD if lacks_mod else Spent.OLDER_CLIENTS, amount)

    def _add(self, **amounts: int) -> None:
        self._ledger.add(self.round_index, self.instruction.node, **amounts)

    def _note(self, event: str, detail: str) -> None:
        self._ledger.journal.note_event(self.round_index, self.instruction.node, event, detail)
