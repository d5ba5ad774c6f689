"""What every wrapper keeps of a run."""

from flwr.app import Array, ArrayRecord
from flwr.common import Parameters

from fedcomp._flower import records
from fedcomp._sync.config import Config
from fedcomp._sync.server import ServerSession

from .legacy.parameters import to_record
from .metrics import Metrics


class Run:
    """The protocol's session, and the user's metrics for the report."""

    def __init__(self, config: Config, planned_rounds: int | None = None) -> None:
        self.session = ServerSession(config, planned_rounds, records.channel)
        self.ledger, self.metrics = self.session.ledger, Metrics()

    def adopted(self, aggregate: ArrayRecord) -> ArrayRecord:
        """Return a strategy's new model, or after a folded round, what clients will decode."""
        model = records.to_arrays(aggregate) if self.session.is_folding else None
        if not model or not (adopted := self.session.adopt(model)):
            return aggregate
        return ArrayRecord(
            {n: Array(adopted[n]) if n in adopted else x for n, x in aggregate.items()}
        )

    def adopted_parameters(self, aggregate: Parameters) -> Parameters:
        """As :meth:`adopted`, for the legacy API."""
        if not self.session.is_folding:
            return aggregate
        arrays = self.adopted(to_record(aggregate)).values()
        return Parameters([array.data for array in arrays], aggregate.tensor_type)
