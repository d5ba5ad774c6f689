"""Serves Flower's own weighted mean from the sums that were taken as the replies arrived."""

import copy
import math
from collections.abc import Sequence
from typing import Any

from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from fedcomp._arrays.tensors import TensorSpec
from fedcomp._flower import records
from fedcomp._flower.lazy import LazyArray
from fedcomp._telemetry.ledger import Ledger
from fedcomp._uplink.mean import Summand
from fedcomp_kernels import parallel

from .traits import takes_only_the_mean


def weight_of(content: RecordDict, key: str) -> float | None:
    """Return what a reply counts for in a mean, under either API, if it says."""
    found = (
        record.get(key, record.get("num_examples")) for record in content.metric_records.values()
    )
    return next((weight for weight in found if isinstance(weight, int | float)), None)


def aggregate(
    strategy: Any, server_round: int, replies: Sequence[Message], ledger: Ledger
) -> tuple[ArrayRecord | None, MetricRecord | None]:
    """Run the strategy's ``aggregate_train``, which is left only the tensors that have no sum."""
    contents = [reply.content for reply in replies if not reply.has_error()]
    with ledger.timing():  # The app may have patched it since the replies were summed.
        means = _means(contents, strategy.weighted_by_key) if takes_only_the_mean(strategy) else {}
    if not means:
        return strategy.aggregate_train(server_round, replies)  # type: ignore[no-any-return]
    is_plain_mean = strategy.aggregate_train.__func__ is flower.FedAvg.aggregate_train
    stand_ins = [_with_means(reply, means, drops=is_plain_mean) for reply in replies]
    arrays, metrics = strategy.aggregate_train(server_round, stand_ins)
    if is_plain_mean and arrays is not None:
        (names,) = contents[0].array_records.values()
        others, arrays = arrays, ArrayRecord()
        for name in names:  # The constructor would build each Array again.
            arrays[name] = means[name] if name in means else others[name]
    return arrays, metrics


def _means(contents: Sequence[RecordDict], key: str) -> dict[str, Array]:
    """Return the mean of each tensor that was summed over exactly these replies."""
    found = [list(content.array_records.values()) for content in contents]
    if not found or any(len(each) != 1 for each in found):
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
    results = parallel.each_tensor(mean, {name: math.prod(x.shape) for name, x in first.items()})
    return {name: x for name, x in results.items() if x is not None}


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
