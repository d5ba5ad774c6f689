"""Counts the bytes that a run moves."""

from dataclasses import dataclass, field


@dataclass
class Traffic:
    """Serialised bytes of array payloads, against the same arrays as float32.

    fedcomp's headers, first downloads and repeated sends all count. Flower's own framing, configs
    and metrics do not, on either side of the ratio.
    """

    bytes_up: int = 0
    bytes_down: int = 0
    float32_up: int = 0
    float32_down: int = 0

    @property
    def ratio(self) -> float:
        """The total ratio, over both directions. It is 1 before anything has moved."""
        moved = self.bytes_up + self.bytes_down
        return (self.float32_up + self.float32_down) / moved if moved else 1.0


@dataclass
class RunTraffic(Traffic):
    """The totals of a run. ``rounds[i]`` is round i + 1: its training and the evaluation after."""

    rounds: list[Traffic] = field(default_factory=list, repr=False)
