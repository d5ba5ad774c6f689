"""Turns a tensor's movement and response into a step for the downlink and a noise for the uplink.

Each direction has N / E = min(undone share / s, the preset's limit), in the terms of ``_tuning``.
"""

import math

from msgspec.structs import replace

from fedcomp._compressors.base import Compressor
from fedcomp._compressors.parts.normal_rounding import noise_at
from fedcomp._tuning import CONTENT, CONTROL
from fedcomp._wire.steps import step_code, step_value

from .history import Move, TensorHistory
from .plan import Conditions, Noise, TensorPlan, Treatment


def with_noise(
    plan: TensorPlan, move: Move | None, response: float, clients: float, conditions: Conditions
) -> TensorPlan:
    """Add the noise of a lossy reply. Before its first ``move``, a tensor has earned none."""
    preset = conditions.preset
    if isinstance(conditions.uplink, Compressor):
        return plan
    if conditions.uplink or conditions.reply_noise:
        fixed = noise_at(conditions.uplink) if conditions.uplink else conditions.reply_noise or 0
        return replace(plan, noise=Noise(most=fixed), noise_in_move=fixed)
    share = CONTROL.adaptive_share if conditions.is_adaptive else 1
    if not move:
        trial = share * preset.trial_noise
        return replace(plan, noise=Noise(most=trial), noise_in_move=trial)
    earned = share * min(preset.uplink_undone / response, preset.uplink_noise)
    if not conditions.moves_by_the_mean:  # Then assume that the updates are unrelated.
        return replace(plan, noise=Noise(most=earned), noise_in_move=earned)
    # Where updates cancel, E is tiny, so noise may go by one update's energy instead. Such noise
    # never dies away, so it is only for a tensor that hardly responds.
    cancelling = CONTROL.cancelling_noise if response <= preset.uplink_undone else 0
    noise = Noise(
        math.sqrt(clients * earned * move.signal),
        least=clients * cancelling,
        most=min(clients * earned, preset.reply_noise),
    )
    return replace(plan, noise=noise, noise_in_move=earned)


def with_step(
    plan: TensorPlan,
    last: TensorPlan | None,
    history: TensorHistory,
    response: float,
    conditions: Conditions,
    privacy_noise: float,
) -> TensorPlan:
    """Add the step of a lossy download, or the largest of a fine one.

    ``privacy_noise`` is the energy that differential privacy adds to each value in a round.
    """
    preset, setting, content = conditions.preset, conditions.downlink, plan.content
    if not content or plan.download is Treatment.EXACT:
        return plan
    ideal, move = math.inf, history.move
    if move and setting is None:
        earned = min(preset.downlink_undone / response, preset.downlink_noise)
        ideal = math.sqrt(12 * earned * move.usual_signal)  # Rounding's error is step / √12.
    if plan.download is Treatment.FINE:
        return plan if conditions.is_query else replace(plan, step=ideal)
    if isinstance(setting, Compressor) or (conditions.has_checkpoint and not move):
        ideal = largest = CONTENT.harmless_step * content.magnitude
    elif not move:
        first = CONTROL.forced_step / 2 if conditions.is_short_of_bytes else preset.first_step
        ideal = largest = first * content.magnitude
    else:
        share = preset.largest_step * max(preset.soft_response / response, 1)
        largest = (CONTROL.forced_step if setting else min(share, 1)) * content.magnitude
        if history.began_at_zero:  # It is only the sum of its moves, and bears an error of one.
            largest = max(largest, math.sqrt(12 * move.usual_signal))
        # That noise builds up in the model, and a download's error does not.
        largest = max(largest, math.sqrt(12 * CONTROL.rounds_of_privacy_noise * privacy_noise))
        ideal = _step_for_bits(setting) * move.size if setting else ideal
    held = last.step if last and last.download is Treatment.LOSSY else None
    step = _settled(min(ideal, largest), held)
    if not move:
        return replace(plan, step=step)
    lag = min(CONTROL.lag_in_moves * math.sqrt(move.energy) / step, CONTROL.lag_in_steps)
    undone = plan.response * step**2 / 12 / move.usual_signal
    # A lag is a delay, and a delay makes momentum overshoot.
    return replace(plan, step=step, lag=lag * (not conditions.has_momentum), undone=undone)


def _settled(ideal: float, held: float | None) -> float:
    """Keep the step that clients hold if it is near, or else scale it by a power of two.

    The new cells then nest with the old, so a coarser step costs nothing to change to.
    """
    if held:
        is_near = 1 / CONTROL.step_slack < ideal / held < CONTROL.step_slack
        ideal = held if is_near else held * 2.0 ** round(math.log2(ideal / held))
    return step_value(step_code(min(max(ideal, 2.0**-125), 2.0**120)))


def _step_for_bits(bits: float) -> float:
    """Return the step, over a move's mean magnitude, at which the move takes about so many bits.

    Values that move m steps on average have an entropy near log2(1 + 2em) bits.
    """
    return 2 * math.e / math.expm1(bits * math.log(2))
