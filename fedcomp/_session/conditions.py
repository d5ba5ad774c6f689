"""Turns the config, the strategy's traits and a batch of messages into conditions and terms."""

from collections.abc import Sequence

from fedcomp._compressors.base import RAW, Compressor
from fedcomp._control.plan import Conditions, RoundPlan, Setting
from fedcomp._control.ratio import RatioBudget
from fedcomp._control.traits import Aggregation, Clipping
from fedcomp._tuning import BALANCED, CONTROL, PRESETS
from fedcomp._uplink.terms import Terms, write_tensor_terms

from .config import Config, refuse_unbounded_uplink
from .messages import Instruction, Task


def conditions_for(
    config: Config,
    aggregation: Aggregation,
    budget: RatioBudget | None,
    instructions: Sequence[Instruction],
) -> Conditions:
    """Return those for a model that goes into these messages, but for its own tensors and past."""
    traits, preset = config.traits, PRESETS.get(config.preset, BALANCED)
    training = [x for x in instructions if x.task is Task.TRAIN]
    uplink: Setting = config.fixed_uplink
    is_robust = aggregation is Aggregation.ROBUST or traits.clipping is Clipping.SERVER
    noise = CONTROL.robust_noise if is_robust else None
    if traits.clipping is Clipping.CLIENTS:
        noise = noise or preset.clipped_noise
        if traits.clients_add_noise or any(
            x.clipping_norm and len(x.records) > 1 for x in training
        ):
            refuse_unbounded_uplink(config)
            uplink = RAW
    if budget and not (uplink or noise):
        uplink = budget.uplink_bits
    is_plain_mean = not (
        traits.has_momentum or traits.secure_sum or config.aggregation == "changes"
    )
    return Conditions(
        preset,
        aggregation,
        uplink,
        config.fixed_downlink or (budget.downlink_bits if budget else None),
        moves_by_the_mean=is_plain_mean,
        has_momentum=traits.has_momentum,
        is_adaptive=traits.is_adaptive,
        reply_noise=noise,
        is_trained=bool(training),
        is_query=all(x.task is Task.QUERY for x in instructions),
        is_private=bool(traits.privacy_wrapper),
        noise_over_norm=0 if traits.has_momentum else traits.noise_over_norm,
        is_short_of_bytes=bool(budget and budget.is_tight),
    )


def terms_for(config: Config, plan: RoundPlan, clipping_norm: float | None) -> Terms:
    """Without a privacy wrapper, a config's ``clipping_norm`` may mean anything."""
    conditions = plan.conditions
    method = conditions.uplink if isinstance(conditions.uplink, Compressor) else None
    is_unexplained = clipping_norm and config.traits.clipping is not Clipping.CLIENTS
    return Terms(
        *write_tensor_terms(plan, with_noises=not method),
        method=str(method) if method else None,
        is_averaged=conditions.aggregation is Aggregation.MEAN,
        are_changes=config.aggregation == "changes",
        is_forced=conditions.uplink is not None,
        clipping=(clipping_norm, conditions.preset.clipped_noise)
        if clipping_norm and is_unexplained and method != RAW
        else None,
    )
