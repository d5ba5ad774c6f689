"""Serves Flower's own weighted mean from the sums that were taken as the replies arrived."""

import copy
from collections.abc import Sequence
from typing import Any

from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from fedcomp._arrays.tensors import TensorSpec
from fedcomp._flower import records
from fedcomp._flower.lazy import LazyArray
from fedcomp._sync.ledger import Ledger
from fedcomp._sync.uplink.mean import Summand
from fedcomp_kernels import parallel

# These read their replies only to take the mean, and then go on from that.
_FROM_A_MEAN = flower.FedAvgM, flower.FedAdam, flower.FedYogi, flower.FedAdagrad


def weight_key(strategy: flower.Strategy) -> str | None:
    """Return the metric that weights replies, if the strategy reads nothing but their mean."""
    aggregate = getattr(strategy.aggregate_train, "__func__", None)
    is_mean = any(aggregate is kind.aggregate_train for kind in (flower.FedAvg, *_FROM_A_MEAN))
    return getattr(strategy, "weighted_by_key", None) if is_mean else None


def weight_of(content: RecordDict, key: str | None) -> float | None:
    weight = next(iter(content.metric_records.values()), MetricRecord()).get(key or "")
    return weight if key and isinstance(weight, int | float) else None


def aggregate(
    strategy: Any, server_round: int, replies: Sequence[Message], ledger: Ledger
) -> tuple[ArrayRecord | None, MetricRecord | None]:
    """Run the strategy's ``aggregate_train``, which is left only the tensors that have no sum."""
    contents = [reply.content for reply in replies if not reply.has_error()]
    with ledger.timing():
        means = _means(contents, weight_key(strategy))
    if not means:
        return strategy.aggregate_train(server_round, replies)  # type: ignore[no-any-return]
    is_plain_mean = strategy.aggregate_train.__func__ is flower.FedAvg.aggregate_train
    stand_ins = [_with_means(reply, means, drops=is_plain_mean) for reply in replies]
    # This may be the user's function, so it sees the real replies.
    metrics_fn = strategy.train_metrics_aggr_fn
    strategy.train_metrics_aggr_fn = lambda _, key: metrics_fn(contents, key)
    try:
        arrays, metrics = strategy.aggregate_train(server_round, stand_ins)
    finally:
        strategy.train_metrics_aggr_fn = metrics_fn
    if is_plain_mean and arrays is not None:
        (names,) = contents[0].array_records.values()
        arrays = ArrayRecord({n: means[n] if n in means else arrays[n] for n in names})
    return arrays, metrics


def _means(contents: Sequence[RecordDict], key: str | None) -> dict[str, Array]:
    """Return the mean of each tensor that was summed over exactly these replies."""
    found = [list(content.array_records.values()) for content in contents]
    if not key or not found or any(len(each) != 1 for each in found):
        return {}
    weights = [weight_of(content, key) for content in contents]

    def mean(name: str) -> Array | None:
        sources = [getattr(record.get(name), "source", None) for (record,) in found]
        summands = [source for source in sources if isinstance(source, Summand)]
        if len(set(summands)) < len(found):
            return None
        x = summands[0].mean.take(name, dict(zip(summands, weights, strict=True)))
        return None if x is None else records.to_array(x)

    (first,) = found[0]
    results = parallel.each(mean, first, records.serialised_bytes(first) // 4)
    return {name: x for name, x in zip(first, results, strict=True) if x is not None}


def _with_means(reply: Message, means: dict[str, Array], *, drops: bool) -> Message:
    """Return a copy in which the tensors that have means are left out, or are those means."""
    if reply.has_error():
        return reply
    ((key, record),) = reply.content.array_records.items()
    kept = ArrayRecord()
    for name, array in record.items():
        if name not in means:
            kept[name] = array
        elif not drops:  # Flower only reads it, so it needs no copy.
            x = records.read(means[name])
            kept[name] = LazyArray(TensorSpec.of(x), x.view)
    stand_in = copy.copy(reply)
    stand_in.content = records.replaced(reply.content, {key: kept})
    return stand_in
