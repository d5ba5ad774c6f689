"""Counts the bytes that a run moves."""

from dataclasses import dataclass, field


@dataclass
class Traffic:
    """Serialised bytes of array payloads, against two baselines.

    ``plain_up`` and ``plain_down`` are what Flower alone would have sent, in the arrays' own
    dtypes. ``float32_up`` and ``float32_down`` count every value as four bytes.

    fedcomp's headers, first downloads and repeated sends all count. Flower's own framing, configs
    and metrics do not, on either side of the ratio.
    """

    bytes_up: int = 0
    bytes_down: int = 0
    float32_up: int = 0
    float32_down: int = 0
    plain_up: int = 0
    plain_down: int = 0

    @property
    def saving(self) -> float:
        """How many times fewer bytes moved than without fedcomp. It is 1 before any have."""
        moved = self.bytes_up + self.bytes_down
        return (self.plain_up + self.plain_down) / moved if moved else 1.0

    @property
    def ratio(self) -> float:
        """The total ratio against float32. It is 1 before anything has moved."""
        moved = self.bytes_up + self.bytes_down
        return (self.float32_up + self.float32_down) / moved if moved else 1.0


@dataclass
class RunTraffic(Traffic):
    """The totals of a run. ``rounds[i]`` is round i + 1: its training and the evaluation after."""

    rounds: list[Traffic] = field(default_factory=list, repr=False)

    def append(self, finished: Traffic) -> None:
        """Add a whole round."""
        self.rounds.append(finished)
        for name, amount in vars(finished).items():
            setattr(self, name, getattr(self, name) + amount)
