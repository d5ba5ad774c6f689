"""The methods that Flower's legacy server calls on a compressed strategy."""

import functools
from typing import Any

from flwr.common import Parameters
from flwr.server import ClientManager
from flwr.server.strategy import Strategy

from fedcomp import _log as log
from fedcomp._session.config import Config
from fedcomp._session.messages import Task
from fedcomp_server.callers import calling_strategies
from fedcomp_server.metrics import IN_TRAINING, ON_CLIENTS, ON_SERVER
from fedcomp_server.run import Run
from fedcomp_server.traits import held_strategies, traits_of

from .batch import LegacyBatch
from .transport import Failures, Orders


class LegacyMethods(Strategy):
    """Each calls the inner strategy, and packs what it returns or unpacks what it is given."""

    _inner: Any
    _config: Config
    _run: Run

    @functools.cached_property
    def _batches(self) -> dict[Task, LegacyBatch]:
        return {}

    def initialize_parameters(self, client_manager: ClientManager) -> Any:
        self._batches.clear()
        self._run.begin(traits_of(self._inner))
        log.info(f"compressing with {self._config}")
        return self._inner.initialize_parameters(client_manager=client_manager)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> Orders:
        self._refuse_outer_privacy()
        orders = self._inner.configure_fit(
            server_round=server_round, parameters=parameters, client_manager=client_manager
        )
        self._run.session.start_round()
        return self._pack(Task.TRAIN, orders)

    def aggregate_fit(self, server_round: int, results: Orders, failures: Failures) -> Any:
        shared = {id(result.parameters) for _, result in results}
        if len(shared) == 1 < len(results):  # Only secure aggregation gives all the same one.
            raise ValueError(
                "CompressedStrategy cannot see inside SecAgg+. Leave the strategy bare, and wrap "
                "the workflow in fedcomp.CompressedSecAgg"
            )
        unpacked = self._unpack(Task.TRAIN, server_round, results, failures)
        outcome = self._inner.aggregate_fit(server_round, *unpacked)
        self._run.metrics.note(IN_TRAINING, server_round, outcome[1])
        return outcome

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> Orders:
        orders = self._inner.configure_evaluate(
            server_round=server_round, parameters=parameters, client_manager=client_manager
        )
        if not orders:
            self._run.session.end_round()
        return self._pack(Task.EVALUATE, orders)

    def aggregate_evaluate(self, server_round: int, results: Orders, failures: Failures) -> Any:
        unpacked = self._unpack(Task.EVALUATE, server_round, results, failures)
        judged = self._inner.aggregate_evaluate(server_round, *unpacked)
        self._run.metrics.note_evaluation(ON_CLIENTS, server_round, judged)
        self._run.session.end_round()
        return judged

    def evaluate(self, server_round: int, parameters: Parameters) -> Any:
        judged = self._inner.evaluate(server_round, parameters=parameters)
        self._run.metrics.note_evaluation(ON_SERVER, server_round, judged)
        return judged

    def _pack(self, task: Task, orders: Orders) -> Orders:
        if unfinished := self._batches.pop(task, None):
            unfinished.abandon()
        self._batches[task] = LegacyBatch(self._run, task, orders)
        return self._batches[task].packed

    def _unpack(
        self, task: Task, server_round: int, results: Orders, failures: Failures
    ) -> tuple[Orders, Failures]:
        batch = self._batches.pop(task, None)
        return batch.finish(server_round, results, failures) if batch else (results, failures)

    def _refuse_outer_privacy(self) -> None:
        """A privacy wrapper around this strategy would read results while they are packed."""
        for caller in calling_strategies():
            name = None if caller is self else traits_of(caller).privacy_wrapper
            is_outside = name and not self._config.traits.privacy_wrapper
            if is_outside and any(layer is self for layer in held_strategies(caller)):
                raise ValueError(
                    f"{name} cannot clip replies that are still compressed. Make "
                    f"CompressedStrategy the outermost: CompressedStrategy({name}(strategy, ...))"
                )
