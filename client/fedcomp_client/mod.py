"""The client mod."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from flwr.app import Context, Message, RecordDict

from fedcomp._compressors.accord import Accord, Proposal
from fedcomp._compressors.base import from_spec
from fedcomp._compressors.job import Job
from fedcomp._sync import caps, typed
from fedcomp._sync.checkpoints import Checkpoint
from fedcomp._sync.download import Download, read_download, write_miss
from fedcomp._sync.proposals import Ask, write_proposal
from fedcomp._sync.upload import write_upload
from fedcomp._tensors import Tensor
from fedcomp._wire.envelope import fingerprint
from fedcomp._wire.fields import PayloadError

from . import held, records, state

CAP_KEY = "fedcomp-max-upload-bytes"

_Next: TypeAlias = Callable[[Message, Context], Message]


def compression_mod(message: Message, context: Context, call_next: _Next) -> Message:
    """Unpack the server's model for the app, and compress the app's reply.

    List it first: ``ClientApp(mods=[compression_mod, ...])``. It takes its settings from the
    server, and does nothing to a message that is not compressed. The node config can cap the
    bytes of each reply's arrays with ``fedcomp-max-upload-bytes``.
    """
    return _handle(message, context, call_next, Checkpoint())


def compression_mod_with(
    *, checkpoint: Callable[[Context], Mapping[str, Any]]
) -> Callable[[Message, Context, _Next], Message]:
    """Return :func:`compression_mod` for a client that already has the starting model.

    Parameters
    ----------
    checkpoint
        Returns arrays or tensors by name, such as a ``state_dict``. It is called only when a
        whole model would otherwise be downloaded. Tensors are matched by their values, so names
        may differ, and any that the server did not start from are ignored.
    """
    if not callable(checkpoint):
        raise TypeError("checkpoint must be a function from the Context to named arrays")

    def mod(message: Message, context: Context, call_next: _Next) -> Message:
        load = functools.partial(checkpoint, context)
        return _handle(message, context, call_next, Checkpoint(load))

    return mod


def _handle(
    message: Message, context: Context, call_next: _Next, checkpoint: Checkpoint
) -> Message:
    payloads = records.payloads(message.content) if message.has_content() else {}
    memories = {key: state.load(context, records.channel(key)) for key in payloads}
    try:
        downloads = {
            key: read_download(data, memories[key].version, checkpoint)
            for key, data in payloads.items()
        }
    except PayloadError as error:
        digests = {key: memory.digest for key, memory in memories.items()}
        try:
            miss = write_miss(digests, checkpoint, str(error))
        except Exception as failure:
            return records.refusal(
                message, f"this client's checkpoint could not be loaded: {failure!r}"
            )
        return Message(records.miss_content(miss, message.content), reply_to=message)
    try:  # Fail before training rather than after.
        cap = _cap(context, downloads)
        for download in downloads.values():
            from_spec(download.terms.uplink or "raw")
            _accord(download)
    except ValueError as error:
        return records.refusal(message, f"this client cannot use its settings: {error}")

    node_id = message.metadata.dst_node_id
    stage = next((d.terms.stage for d in downloads.values() if d.terms.stage), None)
    if stage and stage.resumes:
        if (content := held.recall(context, downloads)) is None:
            return records.refusal(message, "the update that this client was holding has been lost")
        reply = Message(content, reply_to=message)
    else:
        if downloads:
            models = {key: records.from_version(d.version) for key, d in downloads.items()}
            message.content = records.replaced(message.content, models)
        reply = call_next(message, context)
    if reply.has_error() or not (downloads or cap):
        return reply

    if stage and (stage.ask == Ask.UPLOAD or not stage.resumes):
        for key in downloads:
            held.release(context, key)
    if stage and stage.ask != Ask.UPLOAD and not stage.resumes:
        for _, sent, arrays in _answers(reply.content, downloads):
            held.keep(context, sent, downloads[sent].terms.nonce, arrays)

    def write(squeeze: float) -> tuple[tuple[RecordDict, dict[str, state.Memory]], int]:
        after = {key: _after(memories[key], download) for key, download in downloads.items()}
        content = _compress(reply.content, downloads, after, node_id, squeeze)
        size = sum(map(records.serialised_bytes, content.array_records.values())) if cap else 0
        return (content, after), size

    try:
        reply.content, memories = caps.fit(write, cap)
    except caps.CapError as error:
        return records.refusal(message, str(error))
    for key, memory in memories.items():
        state.save(context, records.channel(key), memory)
    return reply


def _cap(context: Context, downloads: Mapping[str, Download]) -> int | None:
    found = [download.terms.cap for download in downloads.values() if download.terms.cap]
    if own := typed.cap(CAP_KEY, context.node_config.get(CAP_KEY)):
        found.append(own)
    return min(found, default=None)


def _after(memory: state.Memory, download: Download) -> state.Memory:
    memory, terms = state.Memory(download.version, memory.residuals), download.terms
    return memory if terms.uplink is None else memory.branch(terms.received, terms.nonce)


def _accord(download: Download) -> Accord | None:
    return download.terms.stage.accord(download.version) if download.terms.stage else None


def _answers(
    content: RecordDict, downloads: Mapping[str, Download]
) -> Iterator[tuple[str, str, dict[str, Tensor]]]:
    """Yield each record to compress: its key, the key of the one it answers, and its arrays."""
    for key, record in content.array_records.items():
        sent = records.counterpart(key, downloads, content)
        is_wanted = sent is not None and downloads[sent].terms.uplink is not None
        if sent is not None and is_wanted and (arrays := records.to_arrays(record, live=True)):
            yield key, sent, arrays


def _compress(
    content: RecordDict,
    downloads: dict[str, Download],
    memories: dict[str, state.Memory],
    node_id: int,
    squeeze: float,
) -> RecordDict:
    packed = {}
    for key, sent, arrays in _answers(content, downloads):
        version, terms = downloads[sent].version, downloads[sent].terms
        residuals = memories[sent].residuals[terms.nonce]
        names = arrays.keys() | version.keys()
        for slot in [slot for slot in residuals if slot.partition("\0")[0] not in names]:
            del residuals[slot]
        seed = int.from_bytes(fingerprint(terms.nonce, node_id, key))
        job = Job.start(seed, residuals, arrays, squeeze=squeeze, accord=_accord(downloads[sent]))
        data = write_upload(arrays, version, from_spec(terms.uplink or "raw"), job)
        if job.accord and terms.stage and terms.stage.ask != Ask.UPLOAD:
            own = job.accord.own
            data = write_proposal(own if terms.stage.ask == Ask.MASKS else Proposal(own.norm))
        packed[key] = records.pack(data)
    return records.replaced(content, packed)
