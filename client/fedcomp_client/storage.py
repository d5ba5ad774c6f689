"""Keeps a client's state in Flower's ``context.state``, or in files that are named there."""

from collections.abc import Sequence

from flwr.app import ConfigRecord, Context

from fedcomp._sync import log
from fedcomp._sync.client_state import ClientState, Shelf
from fedcomp._sync.state_container import Buffer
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


def state_of(context: Context) -> ClientState:
    return ClientState(ContextStorage(context), context.run_id)


class ContextStorage:
    """A shelf is a ConfigRecord, whose values are the bytes or the token of their file."""

    def __init__(self, context: Context) -> None:
        self._state = context.state
        self._migrate()

    def read(self, shelf: Shelf, name: str) -> Buffer | None:
        if (stored := self._record(shelf).get(name)) is None:
            return None
        return spill.read(str(stored)) if spill.is_token(stored) else expect(stored, bytes, "it")

    def write(self, shelf: Shelf, name: str, pieces: Sequence[Buffer]) -> None:
        record = self._state.setdefault(_RECORDS[shelf], ConfigRecord())
        if not isinstance(record, ConfigRecord):
            log.warn(f"no state is kept, since the app uses context.state[{_RECORDS[shelf]!r}]")
            return
        before = record.pop(name, None)
        token = str(before) if spill.is_token(before) else None
        stored = (value for each in Shelf for value in self._record(each).values())
        size = sum(map(len, pieces)) + sum(len(x) for x in stored if isinstance(x, bytes))
        if size <= _MOST_IN_CONTEXT:
            record[name] = b"".join(pieces)
        else:
            try:
                record[name] = spill.write(pieces, token)
                return
            except (OSError, RuntimeError) as error:  # The second is for a user without a home.
                log.warn(
                    f"the state could not be saved, so the next download will be whole ({error}). "
                    "Set FEDCOMP_STATE_DIR to a folder that can be written."
                )
        if token:
            spill.remove(token)

    def remove(self, shelf: Shelf, name: str) -> None:
        record = self._record(shelf)
        if name in record:
            if spill.is_token(stored := record.pop(name)):
                spill.remove(str(stored))
            if not record:
                del self._state[_RECORDS[shelf]]

    def _record(self, shelf: Shelf) -> ConfigRecord:
        record = self._state.get(_RECORDS[shelf])
        return record if isinstance(record, ConfigRecord) else ConfigRecord()

    def _migrate(self) -> None:
        """The first release kept every shelf in one record, under keys with marks in them."""
        models = self._record(Shelf.MODELS)
        for key in list(models):
            channel, is_pending, nonce = key.partition("\0held ")
            if is_pending or key == "\0carried":
                shelf, name = (
                    (Shelf.PENDING_REPLIES, channel) if is_pending else (Shelf.SECAGG, "parameters")
                )
                self._state[_RECORDS[shelf]] = ConfigRecord(
                    {**self._record(shelf), name: models.pop(key)}
                )
            if is_pending:
                self.write(Shelf.PENDING_NONCES, channel, [nonce.encode()])
