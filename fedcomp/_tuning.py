"""Every threshold behind what is rounded, and how far. ``docs/architecture.md`` has the rules.

An *energy* is a mean square. In one round, for one tensor:

- E is the energy of the model's move, without any noise of ours;
- N is the energy of the noise or rounding error that we add;
- s, the *response*, is the share of a rounding error that shows in the model's next move;
- sN / E, the *undone share*, is the part of a round's work that goes into undoing noise.

The presets were chosen on the workloads of ``docs/benchmarks.md``. For the evidence behind any one
threshold, find the test that ``@guards`` it: that test fails without it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    """How much noise a tensor may earn."""

    # The undone share of the uplink's noise, and of the downlink's error.
    uplink_undone: float
    downlink_undone: float
    # N / E for the uplink, and for the downlink, however small the response is.
    uplink_noise: float
    downlink_noise: float
    # The noise of one reply over its own energy. It ends the feedback between noise and movement
    # where a strategy magnifies the mean.
    reply_noise: float
    # That noise in the first reply, before the response is known.
    trial_noise: float
    # That noise under clipping on the clients. Scaling a noisy update back to the norm shrinks it.
    clipped_noise: float
    # A weight's step over its mean magnitude: in the first download, and at most. A coarser one
    # slows a fine-tune more than its undone share shows.
    first_step: float
    largest_step: float
    # Below this response the largest step grows as 1 / s, until it is the mean magnitude.
    soft_response: float
    # A tensor of up to this many values is exact.
    tiny_values: int
    # Under secure aggregation, the bits of a magnitude on the shared grid.
    summed_bits: int


BALANCED = Preset(
    uplink_undone=0.003,
    downlink_undone=0.016,
    uplink_noise=3,
    downlink_noise=48,
    reply_noise=4,
    trial_noise=1 / 16,
    clipped_noise=0.033,
    first_step=1 / 8,
    largest_step=0.25,
    soft_response=0.0004,
    tiny_values=256,
    summed_bits=3,
)
MAX = Preset(
    uplink_undone=0.01,
    downlink_undone=0.064,
    uplink_noise=10,
    downlink_noise=400,
    reply_noise=14,
    trial_noise=1,
    clipped_noise=0.1,
    first_step=0.25,
    largest_step=0.3,
    soft_response=0.002,
    tiny_values=32,
    summed_bits=2,
)
PRESETS = {"balanced": BALANCED, "max": MAX}


@dataclass(frozen=True)
class Fine:
    """The error of a fine value is under 2 to the power of minus these bits, over its size."""

    bits: int = 10
    bits_beside_weights: int = 6


@dataclass(frozen=True)
class ContentLimits:
    """What makes a tensor a weight."""

    # Bytes. Flower's own framing of a message is about as large, so a smaller record is exact.
    tiny_record: int = 4096
    # Values. With fewer, a sketch is biased and the response cannot be measured.
    smallest_weight: int = 1024
    # A row or column of this many values has one sign by chance once in 30,000 times.
    shortest_line: int = 16
    # The share of such lines that may have one sign. Trained embeddings have a few.
    one_signed_lines: float = 1 / 32
    # The factor by which a line, or the median entry, may lie below the root mean square.
    unevenness: float = 8
    # Far smaller values are noticed if they are this share of a tensor, as beside a mask's -1e9.
    small_share: float = 1 / 32
    # A nudge's energy is under this share of the variance of the tensor that it leads to.
    nudge: float = 1 / 2
    # A step, over a weight's mean magnitude, that a trained model bears: about 8 bits a value.
    harmless_step: float = 1 / 64


@dataclass(frozen=True)
class ControlLimits:
    """How the controller weighs what it measures."""

    # A response above this is no training: the app solves, or sums what it is sent.
    solved_response: float = 0.25
    # N / E below which no response counts as that. A trace of bias in the rounding would do.
    telling_error: float = 2**-10
    # Rounds for which such a tensor is exact at first. They double each time that it happens.
    exact_rounds: int = 4
    # Rounds for which a tensor that once moved must stand still to be frozen. Apps that train
    # their layers in turns would otherwise pay for an exact download each time.
    rounds_to_freeze: int = 4
    # Standard errors by which two estimates of the response must differ for that to count.
    significance: float = 3
    # The weight of earlier rounds in the response, and in the movement.
    response_memory: float = 0.9
    movement_memory: float = 0.7
    # Where updates cancel, the noise of their mean may be this share of one update's energy.
    cancelling_noise: float = 0.2
    # The share of its usual noise that an adaptive optimiser gets. It takes noise for curvature.
    adaptive_share: float = 0.3
    # The noise of a reply, over its energy, for a median, a choice or a norm: 4 bits a value.
    robust_noise: float = 0.0056
    # The largest step, over a weight's mean magnitude, under a fixed rate: about 1.5 bits a value.
    forced_step: float = 2
    # A download's error may always be as large as the privacy noise of this many rounds.
    rounds_of_privacy_noise: float = 4
    # The factor by which a step must be off before it changes. Halving one costs a bit a value.
    step_slack: float = 1.7
    # A published value stays until it is this many moves past its cell, or this many steps.
    lag_in_moves: float = 1 / 2
    lag_in_steps: float = 1 / 8


@dataclass(frozen=True)
class ReplyLimits:
    """Bounds that a client or the server puts on one reply."""

    # Its noise over the variance of the tensor. More would be cut off at the tensor's range.
    noise_over_variance: float = 1 / 4
    # Below this noise over its energy, a reply is exact. That is 15 bits a value, and the sketch's
    # float32 arithmetic would not go far beyond it.
    least_noise: float = 2**-30
    # The share of a first reply's energy that may be the undoing of the first download's error.
    undoing: float = 1 / 2


@dataclass(frozen=True)
class MatchLimits:
    """When a model continues another. A distance is the mean relative one between entries."""

    # Nearer models are one, such as a model that wavers at its optimum.
    same: float = 2**-8
    # A model this far from every other, under a new action or in one batch, is a new one.
    far: float = 1 / 3
    # A model has come back if it is this many times nearer to an earlier one than to any latest.
    nearer: float = 4


@dataclass(frozen=True)
class SecAggLimits:
    """How the grid of a secure sum follows the earlier sums."""

    # The grid's end over the mean of the clients' last largest changes.
    headroom: float = 2
    # The share of the largest weight so far that is still allowed for a round later.
    weight_memory: float = 0.98
    # The noise, over an update's energy, that a grid of 8 bits keeps within.
    noise_of_8_bits: float = 0.05
    # The range of a mixed total, in its expected standard deviations. A third of it can be used.
    reach: float = 12
    # The noise of rounding a mixed vector, over its energy. The rest of the noise goes to folding.
    rounding_share: float = 0.1
    # A weight is not mixed if more than this share stands still, in rows and columns that move.
    still_share: float = 1 / 8


FINE, CONTENT, CONTROL = Fine(), ContentLimits(), ControlLimits()
REPLY, MATCH, SECAGG = ReplyLimits(), MatchLimits(), SecAggLimits()
