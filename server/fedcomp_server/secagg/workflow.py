"""The wrapper for a workflow that aggregates with SecAgg+."""

import copy
import os
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from flwr.app import ConfigRecord, Context, RecordDict
from flwr.common import Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ClientManager, LegacyContext
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid

from fedcomp import _log as log
from fedcomp._compressors.base import RAW, Compressor
from fedcomp._control.traits import Clipping, StrategyTraits
from fedcomp._flower import records
from fedcomp._flower.supervision import supervisor
from fedcomp._secagg.layouts import Cohort, Layouts
from fedcomp._secagg.plan import MODULUS_BITS, limb_bits, summable
from fedcomp._session.config import Config
from fedcomp._telemetry.live import OnRound
from fedcomp._traffic import RunTraffic
from fedcomp._wire.labels import own_values
from fedcomp_server import privacy
from fedcomp_server.legacy.parameters import to_record
from fedcomp_server.legacy.transport import Failures, Orders
from fedcomp_server.run import Run
from fedcomp_server.strategy import CompressedStrategy
from fedcomp_server.traits import held_strategies, traits_of

from .grid import SecureGrid


class CompressedSecAgg:
    """Runs a SecAgg+ workflow with small masked uploads and compressed downloads.

    Flower's own code does all the masking. Clients need :func:`compression_mod`, and
    :func:`secure_mod` in place of ``secaggplus_mod``. The strategy is not wrapped, but it may
    have one of Flower's wrappers for client-side clipping.

    Parameters
    ----------
    workflow
        ``DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(...))``.
    preset
        ``"balanced"``, ``"max"``, or ``"off"``, which only counts the bytes.
    uplink
        A max-norm method with one scale, in place of the preset's. Others cannot be summed.
    downlink
        Any compressor or spec, in place of the preset's.
    exact, seed, state_dir, on_round
        As for :class:`CompressedStrategy`, but an exact tensor is summed to 2^-34. The seed has no
        part in the masks.

    Attributes
    ----------
    traffic
        The bytes so far, as :attr:`CompressedGrid.traffic` gives them. They include
        SecAgg+'s keys and shares.
    """

    def __init__(
        self,
        workflow: DefaultWorkflow,
        *,
        preset: str = "balanced",
        uplink: Compressor | str | None = None,
        downlink: Compressor | str | None = None,
        exact: Sequence[str] | str | None = None,
        seed: int | str | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        on_round: OnRound | None = None,
    ) -> None:
        if not isinstance(getattr(workflow, "fit_workflow", None), SecAggPlusWorkflow):
            raise TypeError(
                "CompressedSecAgg wraps DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(...)) as "
                f"a whole, and this {type(workflow).__name__} has no such fit_workflow"
            )
        self._workflow = workflow
        options = supervisor().options(
            "CompressedSecAgg",
            preset=preset,
            uplink=uplink,
            downlink=downlink,
            exact=exact,
            seed=seed,
            state_dir=state_dir,
            on_round=on_round,
        )
        self._config = Config.build(StrategyTraits(secure_sum=True), **options)
        if self._config.preset == "lossless" or self._config.uplink == RAW:
            raise ValueError(
                "SecAgg+ always rounds, so its uplink cannot be exact. To compress only the "
                "downlink, give your workflow a CompressedGrid"
            )
        try:
            if self._config.uplink:
                summable(self._config.uplink)
        except ValueError as error:
            raise ValueError(f"uplink: {error}") from error
        self._run = Run(self._config)

    @property
    def traffic(self) -> RunTraffic:
        return self._run.ledger.traffic

    def __call__(self, grid: Grid, context: Context) -> None:
        """Run the workflow, with a ``LegacyContext``."""
        strategy = getattr(context, "strategy", None)
        traits = traits_of(strategy, secure_sum=True)
        if any(isinstance(layer, CompressedStrategy) for layer in held_strategies(strategy)):
            raise ValueError("CompressedSecAgg does the compressing: leave the strategy bare")
        if traits.privacy_wrapper and self._config.preset != "off":
            _refuse_unless_bounded(traits, self._config)
        self._run.begin(traits)
        self._run.metrics.follow(cast(LegacyContext, context).history)
        workflow = copy.copy(self._workflow)
        stock = cast(SecAggPlusWorkflow, workflow.fit_workflow)
        done = self._run.ledger.rounds_before
        layouts = Layouts(self._config.seed, stock.clipping_range, stock.max_weight, done)
        proxy = SecureGrid(grid, self._run, layouts)
        if self._config.preset != "off":
            workflow.fit_workflow = _Fit(stock, proxy, clips=bool(traits.privacy_wrapper))
        log.info(f"compressing SecAgg+ with {self._config}")
        try:
            workflow(proxy, context)
        finally:
            self._run.session.end_round()
        self._run.finish()


def _refuse_unless_bounded(traits: StrategyTraits, config: Config) -> None:
    wrapper = traits.privacy_wrapper
    if traits.clipping is Clipping.SERVER:
        raise ValueError(
            f"{wrapper} cannot clip updates that SecAgg+ hides. Use Flower's client-side clipping"
        )
    if traits.clients_add_noise:
        raise ValueError(
            f"under {wrapper}, clients add noise after they clip, so rounding cannot be kept "
            "within the norm. To compress only the downlink, use a CompressedGrid"
        )
    if config.uplink:
        raise ValueError(
            f"uplink={config.uplink} would lengthen clipped updates, which voids the guarantee of "
            f"{wrapper}. Leave the uplink to the preset"
        )


class _Fit:
    """A fit workflow that runs Flower's, and stands in for the strategy while it does."""

    def __init__(self, stock: SecAggPlusWorkflow, grid: SecureGrid, *, clips: bool) -> None:
        self._flower, self._grid, self._clips = copy.copy(stock), grid, clips

    def __call__(self, grid: Grid, context: Context) -> None:
        inner = cast(LegacyContext, copy.copy(context))
        self._strategy, inner.strategy = inner.strategy, cast(Any, self)
        self._flower(grid, inner)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> Orders:
        orders = self._strategy.configure_fit(server_round, parameters, client_manager)
        if not orders:
            return orders
        model = records.to_arrays(to_record(orders[0][1].parameters))
        if model is None or any(ins.parameters != orders[0][1].parameters for _, ins in orders):
            raise ValueError("CompressedSecAgg needs one model of numeric arrays for all clients")
        configs = (RecordDict({"config": ConfigRecord({**ins.config})}) for _, ins in orders)
        norms = set(map(privacy.clipping_norm, configs)) if self._clips else {None}
        if self._clips and (len(norms) > 1 or None in norms):
            raise ValueError("CompressedSecAgg needs one clipping norm in every client's config")
        self._grid.cohort = Cohort(len(orders), (), norms.pop())
        # With a step and a largest weight of 1, Flower's quantiser passes integers unchanged.
        self._flower.quantization_range = 1 << limb_bits(len(orders))
        self._flower.clipping_range = self._flower.quantization_range / 2
        self._flower.max_weight, self._flower.modulus_range = 1.0, 1 << MODULUS_BITS
        return orders

    def aggregate_fit(self, server_round: int, results: Orders, failures: Failures) -> Any:
        """Each result holds Flower's mean of the integers, and must get the mean model."""
        means = parameters_to_ndarrays(results[0][1].parameters)
        sums = [np.rint(len(results) * mean).astype(np.int64) for mean in means]
        model = self._grid.mean_of(sums, {proxy.node_id: x.num_examples for proxy, x in results})
        parameters = ndarrays_to_parameters([own_values(*item) for item in model.items()])
        for _, result in results:
            result.parameters = parameters
        return self._strategy.aggregate_fit(server_round, results, failures)
