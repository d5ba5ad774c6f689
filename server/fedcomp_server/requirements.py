"""What Flower's built-in strategies require of compression."""

from collections.abc import Iterator
from dataclasses import replace

from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower

from fedcomp._sync.config import Clipping, Requirements


def _classes(*names: str) -> tuple[type, ...]:
    """Return the strategies with these names, from both of Flower's APIs."""
    return tuple(vars(api)[name] for api in (flower, legacy) for name in names if name in vars(api))


_SERVER_CLIPS = _classes(
    "DifferentialPrivacyServerSideAdaptiveClipping", "DifferentialPrivacyServerSideFixedClipping"
)
_CLIENTS_CLIP = _classes(
    "DifferentialPrivacyClientSideAdaptiveClipping",
    "DifferentialPrivacyClientSideFixedClipping",
    "DPFedAvgFixed",
)
# Sparse unbiased noise cancels in a mean, but not in a median, a choice or a norm.
_NOT_AVERAGING = _SERVER_CLIPS + _classes(
    "Bulyan", "FedAdagrad", "FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum", "QFedAvg"
)
# These rescale a mean, which the default's noise does not upset. Subclasses rarely change that.
_ADAPTIVE = _classes("FedAdam", "FedYogi")
_WITH_MOMENTUM = _ADAPTIVE + _classes("FedAvgM", "FedAdagrad")
_TREES = _classes("FedXgbBagging", "FedXgbCyclic")


def layers(strategy: object) -> Iterator[object]:
    """Yield a strategy and all that it wraps, under any attribute, from the outside in."""
    found = [strategy] if isinstance(strategy, flower.Strategy | legacy.Strategy) else []
    for layer in found:
        yield layer
        inner = (
            x for x in vars(layer).values() if isinstance(x, flower.Strategy | legacy.Strategy)
        )
        found += [x for x in inner if not any(x is seen for seen in found)]


def is_private(layer: object) -> bool:
    return isinstance(layer, _SERVER_CLIPS + _CLIENTS_CLIP)


def requirements_of(strategy: object) -> Requirements:
    found = list(layers(strategy))

    def first(classes: tuple[type, ...]) -> str | None:
        return next((type(layer).__name__ for layer in found if isinstance(layer, classes)), None)

    if wrapper := first(_CLIENTS_CLIP):
        clipping = Clipping.CLIENTS
    else:
        clipping = Clipping.SERVER if (wrapper := first(_SERVER_CLIPS)) else Clipping.NOBODY
    is_flowers = bool(found) and all(map(_has_flowers_aggregation, found))
    return Requirements(
        clipping,
        wrapper,
        first(_NOT_AVERAGING),
        known_aggregation=is_flowers or bool(first(_ADAPTIVE)),
        rescales=bool(first(_ADAPTIVE)),
        keeps_model=bool(first(_WITH_MOMENTUM)),
        equal_shapes=_needs_equal_shapes(strategy),
    )


def unstated_requirements(strategy: object) -> Requirements:
    """Return those requirements that a strategy's messages do not show."""
    found = requirements_of(strategy)
    if found.clipping is Clipping.SERVER:
        return replace(found, equal_shapes=False)
    return Requirements(
        not_averaging=found.not_averaging,
        known_aggregation=found.known_aggregation,
        rescales=found.rescales,
        keeps_model=found.keeps_model,
    )


def _needs_equal_shapes(strategy: object) -> bool:
    """Only Flower's own aggregation is known to fail on a reply of another shape."""
    while isinstance(inner := vars(strategy).get("strategy"), flower.Strategy | legacy.Strategy):
        strategy = inner  # This is where Flower's own wrappers keep what they wrap.
    return _has_flowers_aggregation(strategy) and not isinstance(strategy, _TREES)


def _has_flowers_aggregation(layer: object) -> bool:
    kind = type(layer)
    aggregate = getattr(kind, "aggregate_train", None) or getattr(kind, "aggregate_fit", None)
    return getattr(aggregate, "__module__", "").startswith("flwr.")
