"""Builds each attempt at an errand, from what its node is thought to hold."""

import copy

from flwr.app import ArrayRecord, Message, RecordDict

from fedcomp._compressors.base import RAW
from fedcomp._compressors.entropy import Entropy
from fedcomp._sync.download import QUESTION, Holding, Terms, write_download
from fedcomp._sync.settings import Settings
from fedcomp._wire.fields import PayloadError
from fedcomp_client import records
from fedcomp_client.records import channel, serialised_bytes

from .errands import Errand, Planner
from .ledger import Ledger
from .nodes import Nodes

# A difference from what we think is held, one from what is really held, then the whole model.
_MOST_MISSES = 2


class Packer:
    def __init__(self, settings: Settings, ledger: Ledger, planner: Planner, nodes: Nodes) -> None:
        self._settings, self._ledger, self._planner, self._nodes = settings, ledger, planner, nodes

    def pack(self, errand: Errand) -> Message:
        """Return the next message to send for an errand."""
        original = errand.original
        if self._nodes.seen(errand.node).has_mod is False and not self.is_capped(errand):
            errand.models = {}
        errand.is_asking = bool(errand.failure) or self._may_have_checkpoint(errand)
        outgoing = {
            key: self._download(errand, key) if key in errand.models else record
            for key, record in original.content.array_records.items()
            if not errand.reply_keys or key in errand.reply_keys
        }
        sent = sum(map(serialised_bytes, outgoing.values()))
        self._ledger.add(errand.round_index, errand.node, bytes_down=sent)
        is_resumed = bool(errand.reply_keys)
        content = (
            RecordDict(dict(outgoing))
            if is_resumed
            else records.replaced(original.content, outgoing)
        )
        errand.attempts += 1
        if errand.attempts == 1:
            # The copy shares its metadata, so the caller sees the id that Flower assigns.
            message = copy.copy(original)
            message.content = content
            return message
        meta = original.metadata
        return Message(
            content, errand.node, meta.message_type, ttl=meta.ttl, group_id=meta.group_id
        )

    def is_capped(self, errand: Errand) -> bool:
        return bool(self._settings.max_upload_bytes and errand.uplinks)

    def _may_have_checkpoint(self, errand: Errand) -> bool:
        """Whether to find out first if a new node has the model that the run started from."""
        held = self._nodes.seen(errand.node).held
        return not errand.attempts and any(
            model.origin and channel(key) not in held for key, model in errand.models.items()
        )

    def _download(self, errand: Errand, key: str) -> ArrayRecord:
        if errand.is_asking:
            return records.pack(QUESTION)
        model, held = errand.models[key], self._nodes.seen(errand.node).held.get(channel(key))
        terms = Terms(None, errand.nonce)
        if uplink := errand.uplinks.get(key):
            is_stateless = uplink == RAW or isinstance(uplink, Entropy)
            received = None if is_stateless else errand.received[key]
            cap, stage = self._settings.max_upload_bytes, errand.stages.get(key)
            terms = Terms(str(uplink), errand.nonce, cap, received, stage)
        request = model, Holding(held, errand.checkpoint), terms
        if request not in errand.downloads:
            data, costs = write_download(*request)
            errand.downloads[request] = records.pack(data), costs
        record, costs = errand.downloads[request]
        self._ledger.journal.note_costs(channel(key), "bytes_down", costs)
        values = max(sum(x.size for x in model.exact.values()), 1)
        bits = 8 * serialised_bytes(record) / values
        self._planner.channel(key).steering.note_download(bits, model.versions_since(held))
        return record

    def mend(self, errand: Errand, holdings: dict[str, Holding], reason: str) -> None:
        """Take a node's word for what it holds, so that the next attempt builds on that."""
        errand.misses += not errand.is_asking
        if errand.misses > _MOST_MISSES:
            raise PayloadError(f"it could not read the model: {reason!r}")
        if errand.reply_keys:
            raise PayloadError(f"it lost its state while it was holding its update: {reason!r}")
        if not errand.is_asking:
            self._ledger.journal.note_event(errand.round_index, errand.node, "sent again", reason)
        errand.checkpoint = frozenset()
        for key, model in errand.models.items():
            holding = holdings.get(key, Holding()) if errand.misses < _MOST_MISSES else Holding()
            self._nodes.seen(errand.node).held[channel(key)] = holding.digest
            shared = holding.checkpoint & {recall.name for recall in model.origin.values()}
            errand.checkpoint |= shared
            self._planner.channel(key).note_checkpoint(found=bool(shared))
