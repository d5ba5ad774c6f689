"""The strategy wrapper."""

import inspect
import os
from collections.abc import Iterable, Sequence
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.server import strategy as legacy
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower

from fedcomp import _log as log
from fedcomp._compressors.base import Compressor
from fedcomp._flower import records
from fedcomp._flower.supervision import supervisor
from fedcomp._session.config import Config
from fedcomp._session.messages import Task
from fedcomp._telemetry.live import OnRound
from fedcomp._traffic import RunTraffic

from . import averaging
from .grid import CompressedGrid
from .legacy.strategy import LegacyMethods
from .run import Run
from .traits import traits_of, wrapped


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
        ``"balanced"``, ``"max"``, ``"lossless"``, or ``"off"``, which only counts the bytes.
    uplink, downlink
        A compressor or spec to use for that direction in place of the preset's.
    ratio
        Aim for this many times fewer bytes in total, whatever it does to accuracy, in place of a
        preset. A warning gives the reason if it is missed by more than 10%.
    max_upload_bytes
        A hard cap on the arrays of each training reply. A client that cannot meet it sends an
        error reply.
    exact
        Glob patterns for tensors or records that travel exactly both ways, as a list or as one
        string with commas.
    seed
        Makes the rounding repeatable, whatever ids the nodes have.
    compress_queries
        Whether the arrays in queries and their replies are compressed too, at an error of about 1%.
    aggregation
        For a strategy that reads the replies' arrays itself. ``"mean"`` promises that it uses them
        only through their weighted mean, so that they can bear noise. ``"changes"`` promises the
        same of replies that are changes or gradients rather than weights.
    state_dir
        A folder in which the server keeps what it needs to go on after a restart, without a whole
        download. You save the model itself, as you would without fedcomp.
    on_round
        Called after each round with its number and a flat dict of figures. An error in it is
        logged, and the run goes on.

    Attributes
    ----------
    traffic
        The bytes of every ``start`` so far, as :attr:`CompressedGrid.traffic` gives them.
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
        exact: Sequence[str] | str | None = None,
        seed: int | str | None = None,
        compress_queries: bool | str = False,
        aggregation: str | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        on_round: OnRound | None = None,
    ) -> None:
        if not isinstance(inner, flower.Strategy | legacy.Strategy):
            raise TypeError(
                "CompressedStrategy wraps an instance of a strategy from flwr.serverapp.strategy "
                f"or flwr.server.strategy, not {type(inner).__module__}.{type(inner).__name__}"
            )
        if any(
            isinstance(layer, CompressedStrategy)
            for layer in (*wrapped(inner), *vars(inner).values())
        ):
            raise ValueError("this strategy is already compressed")
        options = supervisor().options(
            "CompressedStrategy",
            preset=preset,
            uplink=uplink,
            downlink=downlink,
            ratio=ratio,
            max_upload_bytes=max_upload_bytes,
            exact=exact,
            seed=seed,
            compress_queries=compress_queries,
            aggregation=aggregation,
            state_dir=state_dir,
            on_round=on_round,
        )
        self._config = Config.build(traits_of(inner), **options)
        self._inner = cast(flower.Strategy, inner)
        self._warned = False
        self._run = Run(self._config)

    @property
    def traffic(self) -> RunTraffic:
        return self._run.ledger.traffic

    def start(self, grid: Grid, *args: Any, **kwargs: Any) -> flower.Result:
        """Run the inner strategy's ``start``, which takes the same arguments.

        Another call goes on where this one ends.
        """
        call = inspect.signature(self._inner.start).bind(grid, *args, **kwargs)
        call.apply_defaults()
        self._run.begin(traits_of(self._inner), call.arguments.get("num_rounds"))
        log.info(f"compressing with {self._config}")
        # Flower's own loop can run on this wrapper, which then serves the mean from its sums.
        is_summed = self._run.session.config.traits.takes_only_the_mean
        start = super().start if is_summed else self._inner.start
        try:
            result = start(_StrategyGrid(grid, self._run), *args, **kwargs)
        finally:
            self._run.session.end_round()
        self._run.metrics.follow(result)
        self._run.finish(getattr(result, "arrays", None))
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not isinstance(grid, CompressedGrid) and not self._warned:
            self._warned = True
            log.warn(
                "nothing is being compressed, because CompressedStrategy.start was not "
                "called. Make it the outermost strategy, or send through a CompressedGrid.",
            )
        return self._inner.configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        return averaging.aggregate(self._inner, server_round, replies, self._run.ledger)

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

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_batches"}

    def start(self, grid: Grid, *args: Any, **kwargs: Any) -> flower.Result:
        raise TypeError("a legacy strategy has no start: pass it to ServerAppComponents")


class _StrategyGrid(CompressedGrid):
    """Logs once a round. Flower's strategies always send a batch for evaluation, even an empty
    one, after the batch for training, so the line waits for that. The user's callback waits until
    the next round begins, so that it comes after ``evaluate_fn``.
    """

    def __init__(self, grid: Grid, run: Run) -> None:
        self._training = False
        self._attach(grid, run, sends_whole_rounds=True)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        messages = list(messages)
        self._training = Task.TRAIN in map(records.task_of, messages)
        return super().send_and_receive(messages, timeout=timeout)

    def _log_round(self) -> None:
        if not self._training:
            self._run.ledger.log_round()
