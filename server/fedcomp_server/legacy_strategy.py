"""The methods that Flower's legacy server calls on a compressed strategy."""

from logging import INFO
from typing import Any

from flwr.app import MessageType
from flwr.common import Parameters, log
from flwr.server import ClientManager
from flwr.server.strategy import Strategy

from fedcomp._sync.settings import Settings

from .ledger import Ledger
from .legacy import Failures, LegacyCourier, Orders
from .metrics import IN_TRAINING, ON_CLIENTS, ON_SERVER


class LegacyMethods(Strategy):
    """Each calls the inner strategy, and packs what it returns or unpacks what it is given."""

    _inner: Any
    _settings: Settings

    def _restart(self) -> None:
        self._ledger = Ledger(self._settings.ratio)
        self._courier = LegacyCourier(self._settings, self._ledger)

    def initialize_parameters(self, client_manager: ClientManager) -> Any:
        self._restart()
        log(INFO, "fedcomp: compressing with %s", self._settings)
        return self._inner.initialize_parameters(client_manager=client_manager)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> Orders:
        orders = self._inner.configure_fit(
            server_round=server_round, parameters=parameters, client_manager=client_manager
        )
        self._ledger.open_round()
        return self._courier.pack(MessageType.TRAIN, orders)

    def aggregate_fit(self, server_round: int, results: Orders, failures: Failures) -> Any:
        shared = {id(result.parameters) for _, result in results}
        if len(shared) == 1 < len(results):  # Only secure aggregation gives all the same one.
            raise ValueError(
                "CompressedStrategy cannot see inside SecAgg+. Leave the strategy bare, and wrap "
                "the workflow in fedcomp.CompressedSecAgg"
            )
        results, failures = self._courier.unpack(MessageType.TRAIN, server_round, results, failures)
        outcome = self._inner.aggregate_fit(server_round, results, failures)
        self._ledger.journal.metrics.note(IN_TRAINING, server_round, outcome[1])
        return outcome

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> Orders:
        orders = self._inner.configure_evaluate(
            server_round=server_round, parameters=parameters, client_manager=client_manager
        )
        if not self._ledger.traffic.rounds:
            self._ledger.open_round()
        if not orders:
            self._ledger.report()
        return self._courier.pack(MessageType.EVALUATE, orders)

    def aggregate_evaluate(self, server_round: int, results: Orders, failures: Failures) -> Any:
        outcome = self._courier.unpack(MessageType.EVALUATE, server_round, results, failures)
        self._ledger.report()
        judged = self._inner.aggregate_evaluate(server_round, *outcome)
        self._ledger.journal.metrics.note_evaluation(ON_CLIENTS, server_round, judged)
        return judged

    def evaluate(self, server_round: int, parameters: Parameters) -> Any:
        judged = self._inner.evaluate(server_round, parameters=parameters)
        self._ledger.journal.metrics.note_evaluation(ON_SERVER, server_round, judged)
        return judged
