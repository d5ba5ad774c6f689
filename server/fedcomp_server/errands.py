"""Publishes the models in a batch of messages, and sets the terms of each exchange."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from flwr.app import ArrayRecord, Message, MessageType, RecordDict

from fedcomp._compressors.accord import Proposal
from fedcomp._compressors.base import RAW, Compressor
from fedcomp._sync.proposals import Stage
from fedcomp._sync.publisher import Publication, same_model
from fedcomp._sync.settings import Channel, Settings
from fedcomp._tensors import Array
from fedcomp._wire.envelope import fingerprint
from fedcomp_client import records

from . import privacy
from .ledger import Ledger

# Each download, and the bytes of each of its tensors.
Downloads: TypeAlias = dict[tuple[object, ...], tuple[ArrayRecord, dict[str, int]]]


@dataclass
class Errand:
    """One of the user's messages, from when it is packed until its reply is handed over."""

    original: Message
    models: dict[str, Publication]
    uplinks: Mapping[str, Compressor]
    nonce: int
    round_index: int
    # Shared by the errands of a batch, so that each distinct download is encoded once.
    downloads: Downloads = field(repr=False)
    # For each record, the node's last upload that counted before this one.
    received: dict[str, int | None] = field(default_factory=dict)
    attempts: int = 0
    misses: int = 0
    is_asking: bool = False
    checkpoint: frozenset[bytes] = frozenset()
    # An error from a node that may lack the mod, kept while the node is asked.
    failure: Message | None = None
    # For an uplink whose clients agree on a grid. The proposals are those of the whole batch.
    stages: dict[str, Stage] = field(default_factory=dict)
    pooled: dict[str, Proposal] = field(default_factory=dict, repr=False)
    # The app's own reply, and its key for each record that the client is still holding.
    first_reply: RecordDict | None = None
    reply_keys: dict[str, str] = field(default_factory=dict)
    is_parked: bool = False  # It has answered, and waits for the rest of its batch.

    @property
    def node(self) -> int:
        return self.original.metadata.dst_node_id


def category(message: Message) -> str:
    return message.metadata.message_type.partition(".")[0]


class Planner:
    """Keeps a channel for each ArrayRecord that the user sends."""

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self._settings, self._ledger = settings, ledger
        self._channels: dict[str, Channel] = {}
        self._batches = 0

    def channel(self, key: str) -> Channel:
        if (name := records.channel(key)) not in self._channels:
            self._channels[name] = self._settings.channel()
        return self._channels[name]

    def plan(self, messages: Sequence[Message]) -> list[Errand]:
        self._batches += 1
        published, uplinks = self._publish(messages)
        downloads: Downloads = {}
        errands, index = [], len(self._ledger.traffic.rounds) - 1
        repeats: Counter[int] = Counter()
        for message in messages:
            sent, kind = message.content.array_records, category(message)
            node = message.metadata.dst_node_id
            plain = sum(map(records.float32_bytes, sent.values()))
            self._ledger.add(index, node, float32_down=plain)
            mine = {
                key: published[key, id(record)]
                for key, record in sent.items()
                if kind != MessageType.QUERY and (key, id(record)) in published
            }
            repeats[node] += 1
            unique = self._batches, repeats[node]
            nonce = int.from_bytes(fingerprint(*unique, *(p.digest for p in mine.values()))[:4])
            chosen = (
                uplinks if kind == MessageType.TRAIN and self._settings.asks_for_uploads else {}
            )
            if privacy.clients_clip(message.content) and not self._settings.uplink:
                chosen = dict.fromkeys(chosen, RAW)  # Rounding would lengthen a clipped update.
            errands.append(Errand(message, mine, chosen, nonce, index, downloads))
        self._note_steps(errands)
        return errands

    def _note_steps(self, errands: Sequence[Errand]) -> None:
        distinct = {
            (key, id(model), bool(errand.uplinks)): errand
            for errand in errands
            for key, model in errand.models.items()
        }
        for (key, *_), errand in distinct.items():
            version, uplink = errand.models[key].version, errand.uplinks.get(key)
            self._ledger.journal.note_steps(
                errand.round_index, records.channel(key), version, uplink
            )

    def _publish(
        self, messages: Sequence[Message]
    ) -> tuple[dict[tuple[str, int], Publication], dict[str, Compressor]]:
        """Return what each record is published as, by key and identity, and each key's uplink."""
        by_key: dict[str, dict[int, ArrayRecord]] = {}
        for message in messages:
            if category(message) in (MessageType.TRAIN, MessageType.EVALUATE):
                for key, record in message.content.array_records.items():
                    by_key.setdefault(key, {})[id(record)] = record
        cohort = sum(category(message) == MessageType.TRAIN for message in messages)
        published: dict[tuple[str, int], Publication] = {}
        uplinks, budget = {}, self._ledger.budget
        for key, sent in by_key.items():
            channel, models = self.channel(key), _distinct(sent)
            channel.advance(cohort)
            aim = self._settings.aim(channel.steering, budget)
            uplinks[key] = self._settings.uplink_for(channel.steering, budget)
            for arrays, identities in models:
                publication = channel.publisher.publish(arrays, aim, rivalled=len(models) > 1)
                published |= {(key, identity): publication for identity in identities}
        return published, uplinks


def _distinct(sent: Mapping[int, ArrayRecord]) -> list[tuple[dict[str, Array], list[int]]]:
    """Group equal models. The legacy API makes a new record for each client."""
    models: list[tuple[dict[str, Array], list[int]]] = []
    for identity, record in sent.items():
        if (arrays := records.to_arrays(record)) is None:
            continue
        if models and same_model(arrays, models[-1][0]):
            models[-1][1].append(identity)
        else:
            models.append((arrays, [identity]))
    return models
