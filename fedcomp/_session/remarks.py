"""When the server says something of a run in the log. Each thing is said once."""

from collections.abc import Iterable, Sequence

from fedcomp import _log as log
from fedcomp._control.ratio import explain_miss
from fedcomp._control.traits import Aggregation
from fedcomp._spec.options import matches
from fedcomp._telemetry import advice
from fedcomp._telemetry.ledger import Ledger
from fedcomp._wire.labels import own_name

from .config import Config

# For a run that does not say when it ends.
_ROUNDS_TO_CHECK_RATIO = 30, 100, 1000
_ROUNDS_TO_ADVISE = 5, 30


class Remarks:
    """``warning`` is the one about harmful noise, if there has been any."""

    def __init__(self, ledger: Ledger, exact: Sequence[str]) -> None:
        self._ledger, self.is_open_ended = ledger, True
        self._unmatched = list(exact)  # The patterns that nothing sent so far has matched.
        self.warning: str | None = None

    def note_names(self, record: str, tensors: Iterable[str]) -> None:
        names = [record, *map(own_name, tensors)] if self._unmatched else []
        self._unmatched = [p for p in self._unmatched if not any(matches(n, p) for n in names)]

    def after_round(self, config: Config, aggregation: Aggregation) -> None:
        rounds = len(self._ledger.traffic.rounds)
        self._check_rounds(config, aggregation)
        if self.is_open_ended and rounds in _ROUNDS_TO_CHECK_RATIO:
            self._check_ratio(config, aggregation)
        if self.is_open_ended and rounds in _ROUNDS_TO_ADVISE:
            self._advise(config, aggregation, is_early=rounds == _ROUNDS_TO_ADVISE[0])

    def after_run(self, config: Config, aggregation: Aggregation) -> None:
        self._check_rounds(config, aggregation)
        self._check_ratio(config, aggregation)
        self._advise(config, aggregation, is_early=False)

    def advice(
        self, config: Config, aggregation: Aggregation, *, is_early: bool = False
    ) -> str | None:
        """Return what keeps the run from saving much more, if one thing does."""
        if config.preset == "off":
            return None
        undeclared = aggregation is Aggregation.OTHER and advice.undeclared(self._ledger)
        has_lattices = not (config.downlink or config.preset == "lossless")
        return undeclared or advice.largest_cause(
            self._ledger, is_early=is_early, has_lattices=has_lattices, has_exact=bool(config.exact)
        )

    def _check_rounds(self, config: Config, aggregation: Aggregation) -> None:
        if self._unmatched and self._ledger.has_published:
            log.warn(
                f"exact= has {', '.join(map(repr, self._unmatched))}, but no record or tensor of "
                "that name has been sent. The arrays in a list are named 0, 1 and so on"
            )
            self._unmatched = []
        if aggregation is Aggregation.OTHER and advice.undeclared(self._ledger):
            self._advise(config, aggregation, is_early=True)
        if not self.warning and (found := advice.harm(self._ledger, config.forcing_options)):
            self.warning = found
            log.warn(found)

    def _check_ratio(self, config: Config, aggregation: Aggregation) -> None:
        is_robust = aggregation is Aggregation.ROBUST and not config.uplink
        traffic = self._ledger.traffic
        if config.ratio and (why := explain_miss(config.ratio, traffic, is_robust=is_robust)):
            log.warn(why)

    def _advise(self, config: Config, aggregation: Aggregation, *, is_early: bool) -> None:
        found = self.advice(config, aggregation, is_early=is_early)
        if found and self._ledger.is_first("advice"):
            log.info(found)
