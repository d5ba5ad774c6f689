"""FedAvg with a falling learning rate and a budget of bytes, as FlowerTune's apps have."""

import logging
import math
from collections.abc import Iterable

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from fedcomp import CompressedGrid


class BudgetedFedAvg(FedAvg):
    """Its counter reads the bytes that really moved.

    A strategy sees only ordinary arrays, so adding up their sizes would count what plain Flower
    sends. The Grid that it is given under ``CompressedStrategy`` has the real ``traffic``.
    """

    def __init__(self, per_round: int, rounds: range, rate: float, megabytes: float) -> None:
        """``rounds`` are those that are left, counted from 0."""
        super().__init__(fraction_train=1e-9, min_train_nodes=per_round, fraction_evaluate=0)
        self._rounds, self._rate, self._megabytes = rounds, rate, megabytes

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if isinstance(grid, CompressedGrid):
            used = (grid.traffic.bytes_up + grid.traffic.bytes_down) / 1e6
            logging.getLogger("flwr").info("%.1f MB of %g are used", used, self._megabytes)
            if used > self._megabytes:
                raise RuntimeError(f"the budget of {self._megabytes:g} MB is spent")
        progress = self._rounds[server_round - 1] / self._rounds.stop
        config["rate"] = self._rate * (0.1 + 0.45 * (1 + math.cos(math.pi * progress)))
        return super().configure_train(server_round, arrays, config, grid)
