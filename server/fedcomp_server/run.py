"""What every wrapper keeps of a run."""

from fedcomp._flower import records
from fedcomp._sync.config import Config
from fedcomp._sync.server import ServerSession

from .metrics import Metrics


class Run:
    """The protocol's session, and the user's metrics for the report."""

    def __init__(self, config: Config, planned_rounds: int | None = None) -> None:
        self.session = ServerSession(config, planned_rounds, records.channel)
        self.ledger, self.metrics = self.session.ledger, Metrics()
