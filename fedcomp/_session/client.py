"""A client's side of one message: the models in it, and the reply to it."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from fedcomp import _log as log
from fedcomp._arrays.tensors import Model
from fedcomp._compressors.base import from_spec
from fedcomp._compressors.context import EncodeContext, Slot
from fedcomp._compressors.shared_norm import Proposal, SharedNorm
from fedcomp._downlink.checkpoints import Checkpoint
from fedcomp._downlink.device import Device
from fedcomp._downlink.message import apply_delta
from fedcomp._lattice.tensor import Version
from fedcomp._spec.options import matches
from fedcomp._uplink import caps
from fedcomp._uplink.writer import write_other_record, write_upload
from fedcomp._wire.envelope import Kind, TooLargeError, VersionError, is_of_kind, seal, unseal
from fedcomp._wire.fields import PayloadError
from fedcomp._wire.labels import own_name

from . import pairing, pending_reply
from .client_state import ClientState, Memory, Section
from .messages import counterpart
from .proposals import Ask, Stage, write_proposal
from .seeds import rounding_seed
from .wire import Download, Miss, Question, Request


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
    Downloads are applied on any ``device``.
    """

    def __init__(
        self,
        state: ClientState,
        node: int,
        checkpoint: Checkpoint | None = None,
        channel_of: Callable[[str], str] = str,
        partition: object = None,
        device: Device | None = None,
    ) -> None:
        self._state, self._node, self._channel_of = state, node, channel_of
        self._checkpoint = checkpoint or Checkpoint()
        self._partition, self._device = partition, device
        # Each by the record's key: where its state is stored, that state, and what was received.
        self._names: dict[str, str] = {}
        self._memories: dict[str, Memory] = {}
        self._models: dict[str, Version] = {}
        self._requests: dict[str, Request] = {}
        self._resume_keys: dict[str, bytes | None] = {}

    def receive(self, payloads: Mapping[str, bytes]) -> Missed | Received | Resumed:
        try:
            if any(is_of_kind(data, Kind.QUESTION) for data in payloads.values()):
                return self._say_what_is_held(payloads)
            for key, data in payloads.items():
                self._apply(key, data)
        except VersionError as error:
            raise Refusal(f"the server runs another release: {error}") from error
        except PayloadError as error:
            return self._missed(payloads, str(error))
        try:  # Fail before training rather than after.
            for key, request in self._requests.items():
                from_spec((request.terms and request.terms.method) or "raw")
                self._shared_norm(key)
        except ValueError as error:
            raise Refusal(f"this client cannot use its settings: {error}") from error
        if not (self._stage and self._stage.resumes):
            return Received(self._models)
        held = {
            key: pending_reply.recall(self._state, self._channel_of(key), request.nonce)
            for key, request in self._requests.items()
        }
        if not all(held.values()):
            return self._missed(payloads, "the update that this client was holding has been lost")
        return Resumed(held)

    def wanted(self, replied: Collection[str], *, trains: bool) -> list[str]:
        """Return those of a reply's keys that should be compressed."""
        wants_updates = any(request.terms for request in self._requests.values())
        if self._requests and not self._stage and wants_updates == trains:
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
            for key in self._requests:
                pending_reply.release(self._state, self._channel_of(key))

        def write(squeeze: float | None) -> tuple[tuple[dict[str, bytes], dict[str, Memory]], int]:
            after = {key: self._memory_after(key) for key in self._requests}
            payloads = ready | {
                key: self._compress(key, arrays, answers[key], after[answers[key]], squeeze)
                for key, arrays in records.items()
                if key not in ready
            }
            return (payloads, after), sum(map(len, payloads.values())) + sum(others.values())

        limits = [cap, *(request.cap for request in self._requests.values())]
        try:
            payloads, memories = caps.fit(write, min(filter(None, limits), default=None))
        except (caps.CapError, TooLargeError) as error:
            raise Refusal(str(error)) from error
        for key, memory in memories.items():
            before = self._memories[key]
            if memory.digest != before.digest:
                self._state.save_model(self._names[key], memory.version, self._resume_keys[key])
            if any(x for m in (memory, before) for x in m.residuals.values()):
                self._state.save(Section.RESIDUALS, self._names[key], Memory({}, memory.residuals))
        return payloads

    def _apply(self, key: str, data: bytes) -> None:
        download = unseal(data, Kind.DOWNLOAD, Download)
        held = self._load(key, download.slot)
        if (base := download.model.base) and base != self._memories[key].digest:
            held = self._state.find(download.resume_key, [base])
        self._models[key] = apply_delta(download.model, held, self._checkpoint, device=self._device)
        self._requests[key], self._resume_keys[key] = download.request, download.resume_key
        if terms := download.request.terms:
            terms.checked_noises(len(self._models[key]))

    def _load(self, key: str, slot: int) -> Version:
        self._names[key] = self._channel_of(key) + (f" (model {slot + 1})" if slot else "")
        version = self._state.load(Section.MODELS, self._names[key]).version
        residuals = self._state.load(Section.RESIDUALS, self._names[key]).residuals
        self._memories[key] = Memory(version, residuals)
        return version

    def _say_what_is_held(self, payloads: Mapping[str, bytes]) -> Missed:
        """Of earlier runs' models, it says only one that the server has named."""
        reason, has_all = "the server asked what is held here", True
        for key, data in payloads.items():
            question = unseal(data, Kind.QUESTION, Question)
            self._load(key, question.slot)
            if self._memories[key].digest not in question.versions:
                found = self._state.find(question.resume_key, question.versions)
                self._memories[key] = Memory(found or self._memories[key].version)
                has_all &= bool(found)
        return self._missed(payloads, reason, with_checkpoint=not has_all)

    def _missed(
        self, keys: Collection[str], reason: str, *, with_checkpoint: bool = True
    ) -> Missed:
        """Tell the server which version of each record is held, so that it can send again."""
        for key in set(keys) - self._memories.keys():
            self._load(key, 0)
        miss = Miss([(key, self._memories[key].digest) for key in keys], [], reason)
        try:
            miss.checkpoint = list(self._checkpoint.tensors) if with_checkpoint else None
        except Exception as error:  # It is the user's function that loads it.
            miss.refusal = f"this client's checkpoint could not be loaded: {error!r}"
            log.warn(miss.refusal)
        return Missed(seal(Kind.MISS, miss))

    def _named_answers(self, replied: Collection[str]) -> dict[str, str]:
        """Map each of a reply's keys that names an update to the key that it answers."""
        pairs = ((key, counterpart(key, self._requests, replied)) for key in replied)
        return {key: sent for key, sent in pairs if sent is not None and self._requests[sent].terms}

    def _pair_by_content(
        self, records: Mapping[str, Model], answers: dict[str, str]
    ) -> dict[str, bytes]:
        """Add to the ``answers`` any update under another name. Return the rest as payloads."""
        bases: dict[str, Version] = {}
        for key in sorted(records.keys() - answers.keys()):
            alike = [
                k for k in sorted(self._models) if pairing.resembles(records[key], self._models[k])
            ]
            taken = [answers[name] for name in records if name in answers]
            if free := [k for k in alike if self._requests[k].terms and k not in taken]:
                answers[key] = free[0]
            else:
                bases[key] = self._models[alike[0]] if alike else {}
        return {
            key: write_other_record(
                records[key], base, {} if base else self._fine_bits(key, records, answers)
            )
            for key, base in bases.items()
        }

    def _fine_bits(
        self, key: str, records: Mapping[str, Model], answers: Mapping[str, str]
    ) -> dict[str, int]:
        """Return the bits of each tensor that may be fine, in a record without a counterpart.

        A training reply in which no weight was trained holds statistics, which stay exact.
        """
        allowed = [request.rounded_values for request in self._requests.values()]
        if not (allowed and all(allowed) and allowed[0]):
            return {}
        (bits, patterns), terms = allowed[0], {k: r.terms for k, r in self._requests.items()}
        trains_weights = any(
            pairing.trains_weights(records[name], self._models[sent], found)
            for name, sent in answers.items()
            if name in records and (found := terms[sent])
        )
        if any(terms.values()) and not trains_weights:
            return {}
        if not pairing.may_be_rounded(records[key], list(self._models.values())):
            return {}
        named = ((name, (key, own_name(name))) for name in records[key])
        return {
            n: bits for n, both in named if not any(matches(x, p) for x in both for p in patterns)
        }

    @property
    def _stage(self) -> Stage | None:
        return next(filter(None, (request.stage for request in self._requests.values())), None)

    def _shared_norm(self, key: str) -> SharedNorm | None:
        stage = self._requests[key].stage
        return stage.shared_norm(self._models[key]) if stage else None

    def _keep_or_release(self, stage: Stage, answers: Mapping[str, Model]) -> None:
        for key, request in self._requests.items():
            channel = self._channel_of(key)
            if stage.ask == Ask.UPLOAD or key not in answers:
                pending_reply.release(self._state, channel)
            elif not stage.resumes:
                pending_reply.keep(self._state, channel, request.nonce, answers[key])

    def _memory_after(self, key: str) -> Memory:
        memory, request = (
            Memory(self._models[key], self._memories[key].residuals),
            self._requests[key],
        )
        return memory.branch(request.received, request.nonce) if request.terms else memory

    def _compress(
        self, key: str, arrays: Model, sent: str, memory: Memory, squeeze: float | None
    ) -> bytes:
        """``squeeze`` is the share of its rate that a reply may take, if it exceeded a cap."""
        request, model, shared = self._requests[sent], self._models[sent], self._shared_norm(sent)
        assert request.terms
        residuals, names = memory.residuals[request.nonce], arrays.keys() | model.keys()
        for slot in [slot for slot in residuals if slot.tensor not in names]:
            del residuals[slot]
        seed = rounding_seed(request.seed, request.nonce, key, self._node, self._partition, arrays)
        context = EncodeContext.start(
            seed, residuals, arrays, squeeze=squeeze or 1, shared_norm=shared, make_key=Slot
        )
        is_capped, partition = squeeze is not None, self._partition
        data = write_upload(
            arrays, model, request.terms, context, is_capped=is_capped, partition=partition
        )
        if shared and request.stage and request.stage.ask != Ask.UPLOAD:
            with_masks = request.stage.ask == Ask.MASKS
            return write_proposal(shared.own if with_masks else Proposal(shared.own.norm))
        return data
