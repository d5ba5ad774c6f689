"""Keeps a client's state in Flower's ``context.state``, or in files that are named there."""

from collections.abc import Sequence

from flwr.app import ConfigRecord, Context

from fedcomp import _log as log
from fedcomp._flower.records import PARTITION_KEY
from fedcomp._session.client_state import ClientState, Label, Section
from fedcomp._session.state_container import Buffer
from fedcomp._wire.envelope import fingerprint
from fedcomp._wire.fields import expect

from . import spill
from .spill import Token

_RECORDS = {
    Section.MODELS: "fedcomp",
    Section.RESIDUALS: "fedcomp.residuals",
    Section.PENDING_REPLIES: "fedcomp.pending",
    Section.PENDING_NONCES: "fedcomp.pending-nonces",
    Section.SECAGG: "fedcomp.secagg",
}
# Flower copies a context many times for each message, so beyond this many bytes a file is quicker.
_MOST_IN_CONTEXT = 2**20
# Once this many files have gone missing, the disk does not follow the node, so more is kept there.
# A SuperNode has seconds to save a context, and drops all of it, the user's part too, if it fails.
_LOST_KEY, _LOST_TOO_OFTEN, _MOST_WITHOUT_A_DISK = "fedcomp.lost-files", 2, 2**25


def state_of(context: Context) -> ClientState:
    return ClientState(ContextStorage(context), context.run_id)


def files_of(context: Context) -> set[Token]:
    """Return the tokens of a node's files, but for those that are kept for a later run."""
    sections = (
        context.state.config_records.get(name, ConfigRecord()) for name in _RECORDS.values()
    )
    tokens = (Token.parse(value) for section in sections for value in section.values())
    return {token for token in tokens if token and not token.outlives_its_run}


class ContextStorage:
    """A section is a ConfigRecord, whose values are the bytes or the token of their file."""

    def __init__(self, context: Context) -> None:
        self._state, self._node = context.state, context.node_id
        self._partition = context.node_config.get(PARTITION_KEY)

    def read(self, section: Section, name: str) -> Buffer | None:
        if (stored := self._record(section).get(name)) is None:
            return None
        if not (token := Token.parse(stored)):
            return expect(stored, bytes, "it")
        try:
            return spill.read(token)
        except FileNotFoundError:
            self._state[_LOST_KEY] = ConfigRecord({"count": self._lost_files + 1})
            self.remove(section, name)
            log.warn(
                f"this node's state is gone from {spill.folder()}, so the model will be downloaded "
                "whole. If the node moves between machines, set FEDCOMP_STATE_DIR to a folder that "
                "they share. If many nodes share this one, raise FEDCOMP_STATE_MAX_BYTES"
            )
            return None

    def find(self, resume_key: bytes, digests: Sequence[bytes]) -> Buffer | None:
        files = spill.find(self._scope(resume_key))
        token = next((files[digest.hex()] for digest in digests if digest.hex() in files), None)
        return spill.read(token) if token else None

    def write(
        self, section: Section, name: str, pieces: Sequence[Buffer], label: Label | None = None
    ) -> None:
        record = self._state.setdefault(_RECORDS[section], ConfigRecord())
        if not isinstance(record, ConfigRecord):
            log.warn(f"no state is kept, since the app uses context.state[{_RECORDS[section]!r}]")
            return
        before, token = Token.parse(record.pop(name, None)), self._token(name, label)
        stored = (value for each in Section for value in self._record(each).values())
        size = sum(map(len, pieces)) + sum(len(x) for x in stored if isinstance(x, bytes))
        has_disk = self._lost_files < _LOST_TOO_OFTEN
        if size <= (_MOST_IN_CONTEXT if has_disk else _MOST_WITHOUT_A_DISK):
            record[name] = b"".join(pieces)
        if before and before[:2] != token[:2]:
            spill.remove(before)
        if name not in record or token.outlives_its_run:
            try:
                spill.write(pieces, token)
                record.setdefault(name, str(token))
            except (OSError, RuntimeError, ValueError) as error:  # No room, no home, or a bad cap.
                fits = size <= _MOST_WITHOUT_A_DISK
                if fits:
                    record.setdefault(name, b"".join(pieces))
                if not fits or token.outlives_its_run:
                    log.warn(
                        f"the state could not be saved, which may cost a whole download ({error}). "
                        "Set FEDCOMP_STATE_DIR to a folder that can be written."
                    )

    def remove(self, section: Section, name: str) -> None:
        record = self._record(section)
        if name in record:
            if token := Token.parse(record.pop(name)):
                spill.remove(token)
            if not record:
                del self._state[_RECORDS[section]]

    def _token(self, name: str, label: Label | None) -> Token:
        """With a resume key, a node is one holder in every run, so its last model gives way."""
        token = Token.new()._replace(content=label.digest.hex()) if label else Token.new()
        if not (label and label.resume_key):
            return token
        holder = fingerprint(name, self._node if self._partition is None else None)
        return token._replace(scope=self._scope(label.resume_key), holder=holder.hex())

    def _scope(self, resume_key: bytes) -> str:
        """Simulated nodes share a disk, and must not find each other's models."""
        return fingerprint(resume_key, self._partition).hex()

    @property
    def _lost_files(self) -> int:
        count = self._state.config_records.get(_LOST_KEY, ConfigRecord()).get("count")
        return count if isinstance(count, int) else 0

    def _record(self, section: Section) -> ConfigRecord:
        record = self._state.get(_RECORDS[section])
        return record if isinstance(record, ConfigRecord) else ConfigRecord()
