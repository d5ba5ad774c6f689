"""A client's side of one message: the models in it, and the reply to it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fedcomp._arrays.tensors import Model, TensorSpec
from fedcomp._compressors.base import from_spec
from fedcomp._compressors.context import EncodeContext, Slot
from fedcomp._compressors.shared_norm import Proposal, SharedNorm
from fedcomp._spec.options import matches
from fedcomp._wire.envelope import TooLargeError
from fedcomp._wire.fields import PayloadError
from fedcomp._wire.versions import FIRST_VERSION, version_for

from . import pairing, pending_reply
from .client_state import ClientState, Memory, Shelf
from .downlink.checkpoints import Checkpoint
from .downlink.message import Download, read_download, write_miss
from .lattice import Version
from .messages import counterpart
from .proposals import Ask, Stage, write_proposal
from .seeds import rounding_seed
from .tensor_roles import TINY_RECORD_BYTES
from .uplink import caps
from .uplink.guide import Protection
from .uplink.other_records import write_record
from .uplink.writer import write_upload


class Refusal(Exception):
    """The client cannot answer, and says why in an error reply."""


class Missed(NamedTuple):
    """A download could not be applied. Answer with this payload, and do not run the app."""

    payload: bytes


class Received(NamedTuple):
    """The models for the app, by key."""

    models: Mapping[str, Version]


class Resumed(NamedTuple):
    """The app has run already. These are the records of its reply, by the key that they answer."""

    reply: Mapping[str, Version]


class ClientSession:
    """Call :meth:`receive`, run the app if it says so, and call :meth:`reply`.

    A deployed client is a new process for every message, so all that lasts is in ``state``.
    ``channel_of`` gives the name under which a record's versions are kept, from its key.
    ``partition`` tells this client from the others in every run, as its ``node`` id does in one.
    """

    def __init__(
        self,
        state: ClientState,
        node: int,
        checkpoint: Checkpoint | None = None,
        channel_of: Callable[[str], str] = str,
        partition: object = None,
    ) -> None:
        self._state, self._node, self._channel_of = state, node, channel_of
        self._checkpoint = checkpoint or Checkpoint()
        self._partition = partition
        self._names: dict[str, str] = {}  # Where each record's state is stored.
        self._memories: dict[str, Memory] = {}
        self._downloads: dict[str, Download] = {}

    def receive(self, payloads: Mapping[str, bytes]) -> Missed | Received | Resumed:
        try:
            self._downloads = {
                key: read_download(data, partial(self._load, key), self._checkpoint)
                for key, data in payloads.items()
            }
        except PayloadError as error:
            return self._missed(payloads, str(error))
        try:  # Fail before training rather than after.
            for download in self._downloads.values():
                from_spec(download.request.uplink or "raw")
                _shared_norm(download)
        except ValueError as error:
            raise Refusal(f"this client cannot use its settings: {error}") from error
        if not (self._stage and self._stage.resumes):
            return Received({key: download.version for key, download in self._downloads.items()})
        held = {
            key: pending_reply.recall(self._state, self._channel_of(key), download.request.nonce)
            for key, download in self._downloads.items()
        }
        if not all(held.values()):
            return self._missed(payloads, "the update that this client was holding has been lost")
        return Resumed(held)

    @property
    def takes_any_array(self) -> bool:
        """Whether the server reads opaque arrays, and records that answer nothing."""
        return any(d.server_reads > FIRST_VERSION for d in self._downloads.values())

    def wanted(self, replied: Collection[str], *, trains: bool) -> list[str]:
        """Return those of a reply's keys that should be compressed."""
        wants_updates = any(d.request.uplink is not None for d in self._downloads.values())
        if self.takes_any_array and not self._stage and wants_updates == trains:
            return list(replied)
        return list(self._named_answers(replied))

    def reply(
        self, records: Mapping[str, Model], others: Mapping[str, int], cap: int | None = None
    ) -> dict[str, bytes]:
        """Return a payload for each record, and save the state that goes with them.

        Parameters
        ----------
        records
            Those that are :meth:`wanted`, by key.
        others
            The size of each of the reply's other records.
        cap
            The node's own limit on the bytes of all of them.
        """
        answers = self._named_answers([*records, *others])
        ready = self._pair_by_content(records, answers)
        if self._stage:
            self._keep_or_release(self._stage, {answers[key]: records[key] for key in records})
        elif answers:  # An agreement may have been given up.
            for key in self._downloads:
                pending_reply.release(self._state, self._channel_of(key))

        def write(squeeze: float | None) -> tuple[tuple[dict[str, bytes], dict[str, Memory]], int]:
            after = {key: self._memory_after(key) for key in self._downloads}
            payloads = ready | {
                key: self._compress(key, arrays, answers[key], after[answers[key]], squeeze)
                for key, arrays in records.items()
                if key not in ready
            }
            return (payloads, after), sum(map(len, payloads.values())) + sum(others.values())

        limits = [cap, *(download.request.cap for download in self._downloads.values())]
        try:
            payloads, memories = caps.fit(write, min(filter(None, limits), default=None))
        except (caps.CapError, TooLargeError) as error:
            raise Refusal(str(error)) from error
        for key, memory in memories.items():
            before = self._memories[key]
            has_residuals = any(x for m in (memory, before) for x in m.residuals.values())
            if has_residuals or memory.digest != before.digest:
                self._state.save(Shelf.MODELS, self._names[key], memory)
        return payloads

    def _missed(self, keys: Collection[str], reason: str) -> Missed:
        for key in set(keys) - self._memories.keys():
            self._load(key, 0)
        digests = {key: self._memories[key].digest for key in keys}
        return Missed(write_miss(digests, self._checkpoint, reason))

    def _named_answers(self, replied: Collection[str]) -> dict[str, str]:
        """Map each of a reply's keys that names an update to the key that it answers."""
        pairs = ((key, counterpart(key, self._downloads, replied)) for key in replied)
        return {
            key: sent
            for key, sent in pairs
            if sent is not None and self._downloads[sent].request.uplink is not None
        }

    def _pair_by_content(
        self, records: Mapping[str, Model], answers: dict[str, str]
    ) -> dict[str, bytes]:
        """Add to the ``answers`` any update under another name. Return the rest as payloads."""
        models = {key: self._downloads[key].version for key in sorted(self._downloads)}
        bases: dict[str, Version] = {}
        for key in sorted(records.keys() - answers.keys()):
            alike = [sent for sent in models if pairing.resembles(records[key], models[sent])]
            taken = [answers[name] for name in records if name in answers]
            if free := [k for k in alike if self._downloads[k].request.uplink and k not in taken]:
                answers[key] = free[0]
            else:
                bases[key] = models[alike[0]] if alike else {}
        payloads = {}
        for key, base in bases.items():
            rounded = [] if base else self._to_round(key, records, answers)
            payloads[key] = write_record(records[key], base, rounded)
        return payloads

    def _to_round(
        self, key: str, records: Mapping[str, Model], answers: Mapping[str, str]
    ) -> list[str]:
        """Return the tensors to round in a record that has no counterpart.

        A training reply in which nothing was trained holds statistics, which stay exact.
        """
        downloads, record = self._downloads, records[key]
        allowed = (d.guide.exact_values for d in downloads.values())
        patterns = next((found for found in allowed if found is not None), None)
        if patterns is None or any(matches(key, pattern) for pattern in patterns):
            return []
        updates = ((records[k], downloads[s].version) for k, s in answers.items() if k in records)
        trains = any(d.request.uplink for d in downloads.values())
        if trains and not any(pairing.is_trained(*pair) for pair in updates):
            return []
        is_tiny = sum(TensorSpec.of(x).nbytes for x in record.values()) <= TINY_RECORD_BYTES
        if is_tiny or not pairing.may_be_rounded(record, [d.version for d in downloads.values()]):
            return []
        return [name for name in record if not any(matches(name, p) for p in patterns)]

    def _load(self, key: str, slot: int) -> Version:
        self._names[key] = self._channel_of(key) + (f" (model {slot + 1})" if slot else "")
        self._memories[key] = self._state.load(Shelf.MODELS, self._names[key])
        return self._memories[key].version

    @property
    def _stage(self) -> Stage | None:
        return next(filter(None, (d.request.stage for d in self._downloads.values())), None)

    def _keep_or_release(self, stage: Stage, answers: Mapping[str, Model]) -> None:
        for key, download in self._downloads.items():
            channel = self._channel_of(key)
            if stage.ask == Ask.UPLOAD or key not in answers:
                pending_reply.release(self._state, channel)
            elif not stage.resumes:
                pending_reply.keep(self._state, channel, download.request.nonce, answers[key])

    def _memory_after(self, key: str) -> Memory:
        download = self._downloads[key]
        memory, request = Memory(download.version, self._memories[key].residuals), download.request
        return memory if request.uplink is None else memory.branch(request.received, request.nonce)

    def _compress(
        self, key: str, arrays: Model, sent: str, memory: Memory, squeeze: float | None
    ) -> bytes:
        """``squeeze`` is the share of its rate that a reply may take, if it exceeded a cap."""
        download = self._downloads[sent]
        request, shared = download.request, _shared_norm(download)
        residuals, names = memory.residuals[request.nonce], arrays.keys() | download.version.keys()
        for slot in [slot for slot in residuals if slot.tensor not in names]:
            del residuals[slot]
        guide = download.guide
        if squeeze is not None:
            guide = replace(guide, protection=min(guide.protection, Protection.CONSTRAINTS))
        seed = rounding_seed(guide.seed, request.nonce, key, self._node, self._partition, arrays)
        context = EncodeContext.start(
            seed, residuals, arrays, squeeze=squeeze or 1, shared_norm=shared, make_key=Slot
        )
        uplink = from_spec(request.uplink or "raw")
        data = write_upload(
            arrays, download.version, uplink, guide, context, version_for(download.server_reads)
        )
        if shared and request.stage and request.stage.ask != Ask.UPLOAD:
            with_masks = request.stage.ask == Ask.MASKS
            return write_proposal(shared.own if with_masks else Proposal(shared.own.norm))
        return data


def _shared_norm(download: Download) -> SharedNorm | None:
    stage = download.request.stage
    return stage.shared_norm(download.version) if stage else None
