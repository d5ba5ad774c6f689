"""What every wrapper keeps of a run."""

from collections.abc import Mapping
from typing import Any

from flwr.app import ArrayRecord

from fedcomp._control.traits import StrategyTraits
from fedcomp._flower import records
from fedcomp._flower.supervision import supervisor
from fedcomp._session.config import Config
from fedcomp._session.messages import Done
from fedcomp._session.server import ServerSession
from fedcomp._telemetry.ledger import Ledger
from fedcomp._uplink.reply import LazyTensor

from .metrics import Metrics
from .readers import Readers


class Run:
    """The protocol's session, what has read the replies, and the user's metrics for the report.

    A pickled one keeps its settings and its totals. Its models are in ``state_dir``, or are lost.
    """

    def __init__(self, config: Config, ledger: Ledger | None = None) -> None:
        self._readers, self.ledger = Readers(), ledger or Ledger()
        self.session = ServerSession(config, self.ledger, records.channel, self._readers.seen)
        self.metrics = Metrics(self.ledger)
        self._result: ArrayRecord | None = None
        supervisor().note_run(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self.session.config, self.ledger)

    def begin(self, traits: StrategyTraits, rounds: int | None = None) -> None:
        """Start, or go on from the last start, whether that was here or in another process."""
        self.metrics.follow(None)
        self._conclude()
        self.session.begin(traits, rounds)

    def finish(self, result: object = None) -> None:
        """``result`` is the model that the last round led to, if that is known."""
        self._result = result if isinstance(result, ArrayRecord) else None
        self.metrics.refresh()
        if self.session.config.state_dir:
            self._conclude()
        self.session.finish()

    def tensors_of(self, reply: Done) -> dict[str, Mapping[str, LazyTensor]]:
        """Return a reply's records for the strategy, with a watch on those that are updates."""
        return {
            key: self._readers.watched(found, reply.updates[key]) if key in reply.updates else found
            for key, found in reply.records.items()
        }

    def _conclude(self) -> None:
        """Looking at the last model takes about a round's work, so it waits until it is needed."""
        result, self._result = self._result, None
        if result and (model := records.to_arrays(result, opaque=True)):
            self.session.conclude(model)
