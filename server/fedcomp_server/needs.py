"""What Flower's built-in strategies need of the settings."""

from collections.abc import Iterator

from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower

from fedcomp._compressors.base import RAW, from_spec
from fedcomp._sync.settings import Settings


def _classes(*names: str) -> tuple[type, ...]:
    """Return the strategies with these names, from both of Flower's APIs."""
    return tuple(vars(api)[name] for api in (flower, legacy) for name in names if name in vars(api))


_SERVER_CLIPS = _classes(
    "DifferentialPrivacyServerSideAdaptiveClipping", "DifferentialPrivacyServerSideFixedClipping"
)
# Rounding after a client has clipped its update would break the bound that privacy rests on.
_CLIENTS_CLIP = _classes(
    "DifferentialPrivacyClientSideAdaptiveClipping",
    "DifferentialPrivacyClientSideFixedClipping",
    "DPFedAvgFixed",
)
# Sparse unbiased noise cancels in a mean, but not in a median, a choice or a norm.
_NOT_AVERAGING = _SERVER_CLIPS + _classes(
    "Bulyan", "FedAdagrad", "FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum", "QFedAvg"
)
_TREES = _classes("FedXgbBagging", "FedXgbCyclic")
_FINE_UPLINK = "entropy(bits=4, min_bytes=2048)"


def layers(strategy: object) -> Iterator[object]:
    """Flower's own wrappers keep what they wrap in ``strategy``."""
    while isinstance(strategy, flower.Strategy | legacy.Strategy):
        yield strategy
        strategy = vars(strategy).get("strategy")


def is_private(layer: object) -> bool:
    return isinstance(layer, _SERVER_CLIPS + _CLIENTS_CLIP)


def suit(settings: Settings, layer: object) -> None:
    """Change the settings to what a strategy needs, or refuse them."""
    name = type(layer).__name__
    # Only Flower's own code is known to fail on a reply of another shape.
    aggregate = getattr(type(layer), "aggregate_train", None) or getattr(
        type(layer), "aggregate_fit", None
    )
    is_flowers = getattr(aggregate, "__module__", "").startswith("flwr.")
    settings.needs_equal_shapes = is_flowers and not isinstance(layer, _TREES)
    if is_private(layer):
        settings.is_private = True
        if settings.ratio:
            raise ValueError(
                f"ratio would make the steps, which clients see, depend on the sizes of other "
                f"clients' uploads, and {name} does not protect those"
            )
    if isinstance(layer, _CLIENTS_CLIP):
        if settings.uplink not in (None, RAW):
            raise ValueError(
                f"uplink={settings.uplink} would lengthen updates after the clients have "
                f"clipped them, which voids the guarantee of {name}"
            )
        settings.uplink = RAW
    if isinstance(layer, _NOT_AVERAGING) and settings.preset != "lossless":
        settings.uplink = settings.uplink or from_spec(_FINE_UPLINK)
