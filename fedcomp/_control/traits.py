"""What compression must know of the strategy. ``fedcomp_server.traits`` works it out."""

import enum
from dataclasses import dataclass


class Aggregation(enum.IntEnum):
    """What reads the replies' arrays. Each bears less noise than the one before."""

    MEAN = 0  # Only a weighted mean, in which noise cancels.
    ROBUST = 1  # One of Flower's medians, choices or norms, which are tested at 4 bits a value.
    OTHER = 2


class Clipping(enum.Enum):
    """Who clips updates for one of Flower's privacy wrappers."""

    NOBODY = enum.auto()
    SERVER = enum.auto()
    CLIENTS = enum.auto()


@dataclass(frozen=True)
class StrategyTraits:
    """The default is for a strategy of which nothing is known.

    Attributes
    ----------
    aggregation
        None unless the code on the way is all Flower's own. A round must then show it.
    privacy_wrapper
        The name of the class that does the ``clipping``, for errors.
    noise_over_norm
        The standard deviation of the noise that it adds to each value, over its clipping norm.
    clients_add_noise
        Whether they do so after clipping, so that their updates are not within the norm.
    has_momentum, is_adaptive
        Whether the model's move is more than this round's mean, and whether that is divided by
        its running size, as under FedAdam.
    weight_key
        The metric that weights a reply.
    takes_only_the_mean
        Whether the replies' mean can stand in for them, so that they can be summed on arrival.
    equal_shapes
        Whether a reply of another shape than the rest would end the run.
    secure_sum
        Whether updates travel through secure aggregation, and so not as uploads.
    """

    aggregation: Aggregation | None = None
    clipping: Clipping = Clipping.NOBODY
    privacy_wrapper: str | None = None
    clients_add_noise: bool = False
    has_momentum: bool = False
    is_adaptive: bool = False
    weight_key: str = "num-examples"
    takes_only_the_mean: bool = False
    equal_shapes: bool = False
    secure_sum: bool = False
    noise_over_norm: float = 0
