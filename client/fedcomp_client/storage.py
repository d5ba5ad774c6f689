"""Keeps a client's state in Flower's ``context.state``, or in files that are named there."""

from collections.abc import Sequence

from flwr.app import ConfigRecord, Context

from fedcomp import _log as log
from fedcomp._session.client_state import ClientState, Shelf
from fedcomp._session.state_container import Buffer
from fedcomp._wire.fields import expect

from . import spill

_RECORDS = {
    Shelf.MODELS: "fedcomp",
    Shelf.PENDING_REPLIES: "fedcomp.pending",
    Shelf.PENDING_NONCES: "fedcomp.pending-nonces",
    Shelf.SECAGG: "fedcomp.secagg",
}
# A SuperNode has seconds to save a context, and drops all of it, the user's part too, if it fails.
_MOST_IN_CONTEXT = 2**23
# Once this many files have gone missing, the disk does not follow the node, so more is kept there.
_LOST_KEY, _LOST_TOO_OFTEN, _MOST_WITHOUT_A_DISK = "fedcomp.lost-files", 2, 2**25


def state_of(context: Context) -> ClientState:
    return ClientState(ContextStorage(context), context.run_id)


def files_of(context: Context) -> set[str]:
    """Return the tokens of a node's files."""
    shelves = (context.state.config_records.get(name, ConfigRecord()) for name in _RECORDS.values())
    return {str(x) for shelf in shelves for x in shelf.values() if spill.is_token(x)}


class ContextStorage:
    """A shelf is a ConfigRecord, whose values are the bytes or the token of their file."""

    def __init__(self, context: Context) -> None:
        self._state = context.state

    def read(self, shelf: Shelf, name: str) -> Buffer | None:
        if (stored := self._record(shelf).get(name)) is None:
            return None
        if not spill.is_token(stored):
            return expect(stored, bytes, "it")
        try:
            return spill.read(str(stored))
        except FileNotFoundError:
            self._state[_LOST_KEY] = ConfigRecord({"count": self._lost_files + 1})
            self.remove(shelf, name)
            log.warn(
                f"this node's state is gone from {spill.folder()}, so the model will be downloaded "
                "whole. If the node moves between machines, set FEDCOMP_STATE_DIR to a folder that "
                "they share. If many nodes share this one, raise FEDCOMP_STATE_MAX_BYTES"
            )
            return None

    def write(self, shelf: Shelf, name: str, pieces: Sequence[Buffer]) -> None:
        record = self._state.setdefault(_RECORDS[shelf], ConfigRecord())
        if not isinstance(record, ConfigRecord):
            log.warn(f"no state is kept, since the app uses context.state[{_RECORDS[shelf]!r}]")
            return
        before = record.pop(name, None)
        token = str(before) if spill.is_token(before) else None
        stored = (value for each in Shelf for value in self._record(each).values())
        size = sum(map(len, pieces)) + sum(len(x) for x in stored if isinstance(x, bytes))
        has_disk = self._lost_files < _LOST_TOO_OFTEN
        if size <= (_MOST_IN_CONTEXT if has_disk else _MOST_WITHOUT_A_DISK):
            record[name] = b"".join(pieces)
        else:
            try:
                # Another machine may have an old file, which only a model's digest would expose.
                record[name] = spill.write(pieces, token if shelf is Shelf.MODELS else None)
            except (OSError, RuntimeError, ValueError) as error:  # No room, no home, or a bad cap.
                log.warn(
                    f"the state could not be saved, so the next download will be whole ({error}). "
                    "Set FEDCOMP_STATE_DIR to a folder that can be written."
                )
        if token and record.get(name) != token:
            spill.remove(token)

    def remove(self, shelf: Shelf, name: str) -> None:
        record = self._record(shelf)
        if name in record:
            if spill.is_token(stored := record.pop(name)):
                spill.remove(str(stored))
            if not record:
                del self._state[_RECORDS[shelf]]

    @property
    def _lost_files(self) -> int:
        count = self._state.config_records.get(_LOST_KEY, ConfigRecord()).get("count")
        return count if isinstance(count, int) else 0

    def _record(self, shelf: Shelf) -> ConfigRecord:
        record = self._state.get(_RECORDS[shelf])
        return record if isinstance(record, ConfigRecord) else ConfigRecord()
