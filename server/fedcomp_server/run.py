"""What every wrapper keeps of a run."""

from collections.abc import Mapping

from fedcomp._flower import records
from fedcomp._session.config import Config
from fedcomp._session.messages import Done
from fedcomp._session.server import ServerSession
from fedcomp._uplink.reply import LazyTensor

from .metrics import Metrics
from .readers import Readers


class Run:
    """The protocol's session, what has read the replies, and the user's metrics for the report."""

    def __init__(self, config: Config, planned_rounds: int | None = None) -> None:
        self._readers = Readers()
        self.session = ServerSession(config, planned_rounds, records.channel, self._readers.seen)
        self.ledger, self.metrics = self.session.ledger, Metrics()

    def tensors_of(self, reply: Done) -> dict[str, Mapping[str, LazyTensor]]:
        """Return a reply's records for the strategy, with a watch on those that are updates."""
        return {
            key: self._readers.watched(found, reply.updates[key]) if key in reply.updates else found
            for key, found in reply.records.items()
        }
