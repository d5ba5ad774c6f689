"""The server's side of one message, from its first attempt to a reply or an error."""

import enum
import math
from collections.abc import Callable, Mapping
from functools import partial

from fedcomp import _log as log
from fedcomp._arrays.tensors import Array
from fedcomp._downlink.publication import Inventory
from fedcomp._formatting import printable
from fedcomp._telemetry.ledger import FRAMING, Ledger, Spent
from fedcomp._uplink.reply import LazyTensor
from fedcomp._uplink.terms import Terms
from fedcomp._wire.envelope import Kind, VersionError, unseal
from fedcomp._wire.fields import PayloadError
from fedcomp._wire.labels import is_opaque

from .answers import named_updates, open_answers, read_other_record
from .broadcast import Broadcast
from .messages import (
    Attempt,
    Done,
    ErrorReply,
    Failed,
    Instruction,
    Outcome,
    Pending,
    Record,
    Reply,
    Task,
    counterpart,
)
from .nodes import Node
from .proposals import Ask, read_proposal
from .wire import Miss, Request

# A difference from what we think is held, one from what is really held, then the whole model.
_MOST_MISSES = 2
_LOSSES_TO_WARN = 2
_LONGEST_REASON = 1000


class Phase(enum.Enum):
    """What the client is being asked."""

    INVENTORY = enum.auto()  # What it holds, before a large first download.
    WORK = enum.auto()  # To run the app on the model.
    PROBE = enum.auto()  # It has failed, and is asked a question that only the mod can answer.
    WAITING = enum.auto()  # Nothing: it has proposed a norm, and holds its update.
    RESUMED = enum.auto()  # To go on with that update, under what was agreed.
    FINISHED = enum.auto()


class Exchange:
    """A state machine. Send :meth:`next_attempt`, and give the answer to :meth:`step`."""

    def __init__(
        self, instruction: Instruction, node: Node, ledger: Ledger, cap: int | None
    ) -> None:
        self.instruction, self.round_index, self.attempts = instruction, ledger.round_index, 0
        self._node, self._ledger, self._cap = node, ledger, cap
        self._counted: list[Record] = []  # The reply, as it would have come without fedcomp.
        sent = instruction.records.values()
        self._add(
            float32_down=sum(r.float32_bytes for r in sent), plain_down=sum(r.nbytes for r in sent)
        )

    def begin(self, broadcasts: Mapping[str, Broadcast], nonce: int) -> None:
        """Start with these models, or start again."""
        self.broadcasts, self._nonce, self._misses = broadcasts, nonce, 0
        self._stages = {k: b.agreement.first_stage for k, b in broadcasts.items() if b.agreement}
        self._error: ErrorReply | None = None  # The one that is being probed.
        # The app's own reply, and its key for each sent record whose update the client holds.
        self._first_reply: Reply | None = None
        self._held_keys: dict[str, str] = {}
        self._is_alone = False  # Whether it has dropped out of an agreement.
        # The upload counts from now, so that one that is asked for meanwhile builds on it.
        names = [b.model.name for b in broadcasts.values() if b.terms]
        self._received = {name: self._node.received.get(name) for name in names}
        self._node.received.update(dict.fromkeys(names, nonce))
        unknown = (b for b in broadcasts.values() if _place(b) not in self._node.held)
        self.phase = Phase.INVENTORY if any(b.is_worth_asking for b in unknown) else Phase.WORK
        self._count_as_plain([])

    @property
    def may_lack_mod(self) -> bool:
        """Whether a failure could be due to the node's not having the mod."""
        return bool(self.broadcasts) and not self._has_mod

    def next_attempt(self) -> Attempt:
        if self._has_mod is False and not self._cap:
            self.broadcasts, self.phase = {}, Phase.WORK
        self.attempts += 1
        resumes = self.phase is Phase.RESUMED
        payloads = {key: self._download(key) for key in self._held_keys or self.broadcasts}
        others = [] if resumes else self.instruction.records.keys() - payloads.keys()
        plain = sum(self.instruction.records[key].nbytes for key in others)
        self._add(bytes_down=plain + sum(map(len, payloads.values())))
        self._spend_unpacked(plain)
        self._ledger.spent[Spent.FRAMING] += FRAMING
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
            miss = unseal(reply.miss, Kind.MISS, Miss) if reply.miss else None
            if self._error:
                return self._on_error(self._error)
            return self._on_miss(miss) if miss else self._on_reply(reply)
        except (PayloadError, MemoryError) as error:
            if isinstance(error, VersionError) and reply.miss and self.broadcasts:
                return self._lacks_mod(f"runs another release of fedcomp ({error})")
            cause = error if isinstance(error, PayloadError) else "the server ran out of memory"
            return self.refuse(f"the reply of node {self.instruction.node} was dropped: {cause}")

    def resume(self) -> None:
        """Move a waiting exchange on, under the proposals that have come in."""
        for key in self._held_keys:
            agreement = self.broadcasts[key].agreement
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

    def _terms(self, key: str) -> Terms | None:
        """A client that has dropped out of an agreement uploads exactly."""
        terms = self.broadcasts[key].terms
        return Terms(bytes(len(terms.treatments))) if terms and self._is_alone else terms

    def _download(self, key: str) -> bytes:
        if self._is_asking:
            return self.broadcasts[key].question()
        broadcast, terms = self.broadcasts[key], self._terms(key)
        request = Request(
            self._nonce,
            terms,
            self._cap,
            self._received[broadcast.model.name] if terms and terms.method else None,
            self._stages.get(key),
            broadcast.seed,
            broadcast.rounded_values,
        )
        inventory = Inventory(self._node.held.get(_place(broadcast)), self._node.checkpoint)
        return broadcast.download(inventory, request)

    def _on_error(self, error: ErrorReply) -> Outcome:
        if error.from_app and self.may_lack_mod:
            if self._is_asking or error.read_payload:
                return self._lacks_mod()
            self.phase, self._error = Phase.PROBE, error
            return Pending.RESEND
        if self._has_mod is False:  # It fails without compression too, so nothing is proved.
            self._has_mod = None
        self.abandon("error reply", error.reason)
        return Failed(error.reason, error)

    def _lacks_mod(self, cause: str | None = None) -> Outcome:
        self._has_mod, self._error, node = False, None, self.instruction.node
        remedy = (
            ""
            if cause
            else (
                ". List it first, for the whole app: ClientApp(mods=[fedcomp.compression_mod, ...])"
            )
        )
        cause = cause or "lacks the mod or has another mod before it"
        self._note("uncompressed", f"it {cause}")
        if self._ledger.is_first(f"uncompressed{remedy}"):
            handler = self.instruction.handler
            log.warn(
                f"node {node} {cause}, so its {handler!r} messages are served uncompressed{remedy}"
            )
        if self._cap:
            return self.refuse(f"node {node} {cause}, so it has no cap")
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
        elif any(broadcast.publication.origin for broadcast in self.broadcasts.values()):
            self._ledger.checkpoints[miss.checkpoint != []] += 1
        is_trusted = self._misses < _MOST_MISSES
        held, hashes = (dict(miss.held), set(miss.checkpoint or ())) if is_trusted else ({}, set())
        self.phase, self._node.checkpoint = Phase.WORK, frozenset()
        for key, broadcast in self.broadcasts.items():
            self._node.held[_place(broadcast)] = held.get(key)
            shared = hashes & {tensor.name for tensor in broadcast.publication.origin.values()}
            self._node.checkpoint |= shared
            if miss.checkpoint is not None:
                broadcast.note_checkpoint(found=bool(shared))
        return Pending.RESEND

    def _start_over(self, miss: Miss) -> None:
        """Have a client that lost its update train again, and upload at once and so exactly."""
        if self._cap:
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
            self._node.held[_place(broadcast)] = broadcast.publication.digest
        sent = {key: self.broadcasts[key] for key in self._held_keys or self.broadcasts}
        named = named_updates(reply, sent)
        if self._held_keys and (named.keys() != sent.keys() or len(reply.payloads) > len(sent)):
            raise PayloadError("it lacks the update that the client was holding")
        if any(key in self._stages and self._stages[key].ask != Ask.UPLOAD for key in named):
            return self._on_proposals(reply, named)
        return self._on_upload(reply, sent)

    def _on_upload(self, reply: Reply, sent: Mapping[str, Broadcast]) -> Done:
        first, node = self._first_reply or reply, self.instruction.node
        updates, bodies = open_answers(reply, sent)
        others = bodies.keys() - updates.values()
        unpacked = {key: read_other_record(bodies[key], sent) for key in sorted(others)}
        alike = (reply.payloads[key] for key in others if bodies[key].base)
        self._ledger.spent[Spent.OTHER_RECORDS] += sum(map(len, alike))
        answered, is_unchanged = {}, bool(updates)
        for key, replied in updates.items():
            upload = sent[key].open_update(bodies[replied], self._terms(key))
            is_unchanged &= upload.is_unchanged
            found = sent[key].read_update(bodies[replied], upload, node, first.weight)
            unpacked[self._held_keys.get(key, replied)] = found
            answered[self._held_keys.get(key, replied)] = sent[key].publication
        weight = first.weight if first.weight is not None and 0 <= first.weight < math.inf else 1
        for key, broadcast in (
            self.broadcasts.items() if self.instruction.task is Task.TRAIN else ()
        ):
            has_update = key in updates or broadcast.is_summed
            broadcast.model.note_reply(broadcast.publication, node, weight, has_update=has_update)
        layouts = (
            {name: x.tensor_spec for name, x in found.items()} for found in unpacked.values()
        )
        self._count_as_plain([*map(Record.of_layout, layouts), *first.records.values()])
        self.phase = Phase.FINISHED
        shapes = frozenset(item for record in self._counted for item in record.shapes.items())
        timed = {key: self._timed(found) for key, found in unpacked.items()}
        return Done(timed, shapes, first.source, answered, is_unchanged)

    def _timed(self, found: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        def timed(decode: Callable[[], Array]) -> Array:
            with ledger.timing():
                return decode()

        ledger = self._ledger  # The tensors must not keep the whole exchange alive.
        return {n: x._replace(decode=partial(timed, x.decode)) for n, x in found.items()}

    def _on_proposals(self, reply: Reply, answers: dict[str, str]) -> Outcome:
        # All are read before any is pooled, so that a damaged reply leaves no trace.
        proposals = {
            sent: read_proposal(reply.payloads[key], self.broadcasts[sent].publication.version)
            for sent, key in answers.items()
        }
        for sent, proposal in proposals.items():
            agreement = self.broadcasts[sent].agreement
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

    def _count_as_plain(self, received: list[Record]) -> None:
        """Plain Flower gets one reply, so these take the place of any that were counted before."""
        for sign, records in (-1, self._counted), (1, received):
            self._add(
                float32_up=sign * sum(record.float32_bytes for record in records),
                plain_up=sign * sum(record.nbytes for record in records),
            )
        self._counted = received

    def _spend_unpacked(self, amount: int) -> None:
        if self.instruction.task is not Task.OTHER:
            lacks_mod = self._has_mod is False
            self._ledger.spent[Spent.WITHOUT_MOD if lacks_mod else Spent.UNINVITED] += amount
        elif self.instruction.handler.startswith("query"):
            self._ledger.spent[Spent.QUERIES] += amount

    def _add(self, **amounts: int) -> None:
        self._ledger.add(self.round_index, self.instruction.node, **amounts)

    def _note(self, event: str, detail: str) -> None:
        self._ledger.note_event(self.round_index, self.instruction.node, event, detail)


def _place(broadcast: Broadcast) -> tuple[str, int]:
    """Return where a node keeps a model."""
    return broadcast.model.key, broadcast.model.slot
