"""The strategy wrapper."""

import inspect
from collections.abc import Iterable
from logging import INFO, WARNING
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.common import log
from flwr.server import strategy as legacy
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower

from fedcomp._compressors.base import Compressor
from fedcomp._sync.settings import Settings
from fedcomp._sync.traffic import RunTraffic

from . import needs
from .errands import category
from .grid import CompressedGrid
from .ledger import Ledger
from .legacy_strategy import LegacyMethods


class CompressedStrategy(flower.Strategy):
    """Runs a Flower strategy with its traffic compressed in both directions.

    The inner strategy sees ordinary arrays and keeps the exact model. Make this the outermost
    wrapper, and give the clients :func:`compression_mod`.

    Parameters
    ----------
    inner
        A strategy from ``flwr.serverapp.strategy`` or ``flwr.server.strategy``, or your own of
        either kind. Its attributes pass through.
    preset
        ``"lossless"``, ``"balanced"`` or ``"max"``.
    uplink, downlink
        A compressor or spec to use for that direction in place of the preset's.
    ratio
        Aim for this many times fewer bytes in total, whatever it does to accuracy, in place of a
        preset. A warning gives the reason if it is missed by more than 10%.
    max_upload_bytes
        A hard cap on the arrays of each training reply. A client that cannot meet it sends an
        error reply.

    Attributes
    ----------
    traffic
        The bytes of the latest run, as :attr:`CompressedGrid.traffic` gives them.
    """

    def __new__(cls, inner: object = None, *others: Any, **options: Any) -> Any:
        is_legacy = cls is CompressedStrategy and isinstance(inner, legacy.Strategy)
        return super().__new__(_LegacyStrategy if is_legacy else cls)

    def __init__(
        self,
        inner: flower.Strategy | legacy.Strategy,
        *,
        preset: str = "balanced",
        uplink: Compressor | str | None = None,
        downlink: Compressor | str | None = None,
        ratio: float | str | None = None,
        max_upload_bytes: int | str | None = None,
    ) -> None:
        if not isinstance(inner, flower.Strategy | legacy.Strategy):
            raise TypeError(
                "CompressedStrategy wraps an instance of a strategy from flwr.serverapp.strategy "
                f"or flwr.server.strategy, not {type(inner).__module__}.{type(inner).__name__}"
            )
        self._settings = Settings(preset, uplink, downlink, ratio, max_upload_bytes)
        for layer in needs.layers(inner):
            if isinstance(layer, CompressedStrategy):
                raise ValueError("this strategy is already compressed")
            needs.suit(self._settings, layer)
        # Without a privacy wrapper, that config key is the app's own and may mean anything.
        self._settings.enforces_norm = self._settings.is_private
        self._inner = cast(flower.Strategy, inner)
        self._warned = False
        self._begin(None)

    @property
    def traffic(self) -> RunTraffic:
        return self._ledger.traffic

    def _begin(self, rounds: int | None) -> None:
        self._ledger = Ledger(self._settings.ratio, rounds)

    def start(self, grid: Grid, *args: Any, **kwargs: Any) -> flower.Result:
        """Run the inner strategy's ``start``, which takes the same arguments."""
        call = inspect.signature(self._inner.start).bind(grid, *args, **kwargs)
        call.apply_defaults()
        self._begin(call.arguments.get("num_rounds"))
        proxy = _StrategyGrid(grid, self._settings, self._ledger)
        log(INFO, "fedcomp: compressing with %s", self._settings)
        try:
            result = self._inner.start(proxy, *args, **kwargs)
        finally:
            self._ledger.report()
        self._ledger.check_ratio()
        self._ledger.journal.metrics.note_result(result)
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not isinstance(grid, CompressedGrid) and not self._warned:
            self._warned = True
            log(
                WARNING,
                "fedcomp: nothing is being compressed, because CompressedStrategy.start was not "
                "called. Make it the outermost strategy, or send through a CompressedGrid.",
            )
        return self._inner.configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return self._inner.aggregate_train(server_round, replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self._inner.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self._inner.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        self._inner.summary()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_inner = not name.startswith("_") and name in getattr(
            vars(self).get("_inner"), "__dict__", ()
        )
        if is_inner:
            setattr(self._inner, name, value)
        else:
            super().__setattr__(name, value)


class _LegacyStrategy(LegacyMethods, CompressedStrategy):  # type: ignore[misc]
    """What CompressedStrategy gives for a strategy from ``flwr.server.strategy``."""

    def _begin(self, rounds: int | None) -> None:
        self._restart()

    def start(self, grid: Grid, *args: Any, **kwargs: Any) -> flower.Result:
        raise TypeError("a legacy strategy has no start: pass it to ServerAppComponents")


class _StrategyGrid(CompressedGrid):
    """A strategy always evaluates after it trains, if only with no messages, so one line does."""

    def __init__(self, grid: Grid, settings: Settings, ledger: Ledger) -> None:
        self._training = False
        self._attach(grid, settings, ledger)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        messages = list(messages)
        self._training = any(category(message) == MessageType.TRAIN for message in messages)
        return super().send_and_receive(messages, timeout=timeout)

    def _end_exchange(self) -> None:
        self._round_is_over = True
        if not self._training:
            self._ledger.report()
