"""The one place that works out what a strategy needs of compression, for every wrapper."""

import itertools
import os
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import flwr
from flwr.server import strategy as legacy
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower

from fedcomp._control.traits import Aggregation, Clipping, StrategyTraits

STRATEGIES = flower.Strategy, legacy.Strategy
# The attribute in which a hook of ``fedcomp try``, which reads no replies, keeps Flower's method.
ORIGINAL = "fedcomp_original"

_SERVER_CLIPS = (
    "DifferentialPrivacyServerSideAdaptiveClipping",
    "DifferentialPrivacyServerSideFixedClipping",
)
_CLIENTS_CLIP = (
    "DifferentialPrivacyClientSideAdaptiveClipping",
    "DifferentialPrivacyClientSideFixedClipping",
    "DPFedAvgFixed",
)
# Unbiased noise cancels in a mean, but not in a median, a choice or a norm.
ROBUST = (*_SERVER_CLIPS, "Bulyan", "FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum", "QFedAvg")
# These take a mean, and may then go on from it.
_MEANS = "FedAvg", "FedAvgM", "FedOpt", "FedAdam", "FedYogi", "FedAdagrad", "FaultTolerantFedAvg"
_ADAPTIVE = "FedAdam", "FedYogi"
_TREES = "FedXgbBagging", "FedXgbCyclic"

# The methods that are handed the replies, and the functions to which Flower's hand them on.
_METHODS = "aggregate_train", "aggregate_fit", "_check_and_log_replies"
_FUNCTIONS = (
    "aggregate",
    "aggregate_arrayrecords",
    "aggregate_inplace",
    "parameters_to_ndarrays",
    "validate_message_reply_consistency",
)
_FLOWERS_FOLDER = os.path.dirname(flwr.__file__) + os.sep
# The search for strategies looks at this many objects, and this many items of each.
_MOST_OBJECTS, _MOST_ITEMS = 20_000, 1000


def traits_of(strategy: object, *, secure_sum: bool = False) -> StrategyTraits:
    """Privacy wrappers count wherever the strategy holds them. All else follows only what runs."""
    chain, held = wrapped(strategy), list(held_strategies(strategy))
    if not chain:
        return StrategyTraits(secure_sum=secure_sum)
    clipping, wrapper = Clipping.CLIENTS, _first(held, _CLIENTS_CLIP)
    if not wrapper:
        wrapper = _first(held, _SERVER_CLIPS)
        clipping = Clipping.SERVER if wrapper else Clipping.NOBODY
    inner, aggregation = chain[-1], _aggregation(chain)
    return StrategyTraits(
        Aggregation.MEAN if secure_sum else aggregation,
        clipping,
        type(wrapper).__name__ if wrapper else None,
        clients_add_noise=any(getattr(x, "server_side_noising", True) is False for x in held),
        has_momentum=bool(_first(held, (*_ADAPTIVE, "FedAvgM", "FedAdagrad"))),
        is_adaptive=bool(_first(held, _ADAPTIVE)),
        weight_key=str(getattr(inner, "weighted_by_key", StrategyTraits.weight_key)),
        takes_only_the_mean=takes_only_the_mean(strategy),
        equal_shapes=_is_flowers_own(inner, _METHODS) and not _first([inner], _TREES),
        secure_sum=secure_sum,
        noise_over_norm=_noise_over_norm(wrapper) if wrapper in chain else 0,
    )


def _noise_over_norm(wrapper: Any) -> float:
    return float(wrapper.noise_multiplier / wrapper.num_sampled_clients)


def wrapped(strategy: object) -> list[object]:
    """Return a strategy and those inside it, as Flower's own wrappers keep them."""
    chain: list[object] = []
    while isinstance(strategy, STRATEGIES) and not any(strategy is seen for seen in chain):
        chain.append(strategy)
        strategy = vars(strategy).get("strategy")
    return chain


def held_strategies(strategy: object) -> Iterator[object]:
    """Yield it and every strategy in its attributes, in containers and in plain objects."""
    queue, seen = [strategy], {id(strategy)}
    for holder in itertools.islice(queue, _MOST_OBJECTS):
        if isinstance(holder, STRATEGIES):
            yield holder
        for item in itertools.islice(_items(holder), _MOST_ITEMS):
            if not isinstance(item, int | float | str | bytes) and id(item) not in seen:
                seen.add(id(item))
                queue.append(item)


def _items(holder: object) -> Iterator[object]:
    if isinstance(holder, dict):
        yield from list(itertools.islice(holder.values(), _MOST_ITEMS))
    elif isinstance(holder, list | tuple | set | frozenset | deque):
        yield from list(itertools.islice(holder, _MOST_ITEMS))
    elif isinstance(holder, types.MethodType):
        yield holder.__self__
    elif not isinstance(holder, type | types.ModuleType | Grid):
        yield from _items(getattr(holder, "__dict__", {}))


def _first(strategies: list[object], names: tuple[str, ...]) -> object | None:
    """Return the first that derives from one of Flower's classes of these names, in either API."""
    classes = tuple(
        vars(api)[name] for api in (flower, legacy) for name in names if name in vars(api)
    )
    return next((strategy for strategy in strategies if isinstance(strategy, classes)), None)


def _aggregation(chain: list[object]) -> Aggregation | None:
    """Return None wherever the user's code may see the replies, so that a round must show it."""
    if any(map(_calls_patched_functions, chain)):
        return Aggregation.OTHER
    is_flowers = all(_is_flowers_own(layer, (*_METHODS, "start")) for layer in chain)
    if _first(chain, ("FedAdagrad",)) or (is_flowers and _first(chain, ROBUST)):
        return Aggregation.ROBUST  # FedAdagrad's sum of squares never forgets noise.
    return Aggregation.MEAN if is_flowers and _owners(chain[-1]) <= set(_MEANS) else None


def takes_only_the_mean(strategy: object) -> bool:
    """The function that aggregates metrics is handed the replies too."""
    metrics_fn = getattr(strategy, "train_metrics_aggr_fn", None)
    return (
        isinstance(strategy, flower.FedAvg)
        and _is_flowers_own(strategy, (*_METHODS, "start"))
        and not _calls_patched_functions(strategy)
        and _owners(strategy) <= set(_MEANS)
        and _is_flowers(metrics_fn, "aggregate_metricrecords")
    )


def _definitions(layer: object, names: tuple[str, ...]) -> Iterator[tuple[type, str, Any]]:
    """Yield each definition of these methods along the class order, since super() reaches all."""
    for kind in type(layer).__mro__:
        for name in names:
            if name in vars(kind) and not getattr(vars(kind)[name], "__isabstractmethod__", False):
                yield kind, name, vars(kind)[name]


def _owners(layer: object) -> set[str]:
    return {kind.__name__ for kind, _, _ in _definitions(layer, _METHODS)}


def _is_flowers_own(layer: object, names: tuple[str, ...]) -> bool:
    found = _definitions(layer, names)
    is_set_on_it = not vars(layer).keys().isdisjoint(names)
    return not is_set_on_it and all(_is_flowers(f, f"{k.__name__}.{name}") for k, name, f in found)


def _calls_patched_functions(layer: object) -> bool:
    for kind, name, method in _definitions(layer, _METHODS):
        if _is_flowers(method, f"{kind.__name__}.{name}"):
            known: Mapping[str, Any] = method.__globals__
            if not all(_is_flowers(known[f], f) for f in _FUNCTIONS if f in known):
                return True
    return False


def _is_flowers(function: object, name: str) -> bool:
    """Go by its code, since a wrapper or a mock can copy everything else."""
    function = getattr(function, ORIGINAL, function)
    code = function.__code__ if isinstance(function, types.FunctionType) else None
    return bool(code and code.co_qualname == name and code.co_filename.startswith(_FLOWERS_FOLDER))
