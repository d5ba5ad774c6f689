"""Sets the terms on which clients upload, from a rate plan and the run's config."""

import math
from dataclasses import replace

from fedcomp._compressors.base import RAW
from fedcomp._compressors.entropy import Entropy
from fedcomp._compressors.parts.normal_rounding import noise_at
from fedcomp._compressors.summable.maxnorm import shares_between_clients
from fedcomp._rate.controller import RatePlan, uplink_at

from . import tensor_roles
from .agreement import NormAgreement
from .broadcast import UplinkTerms
from .config import Clipping, Config, refusal_of_shared_norm
from .downlink.publication import Publication
from .lineage import Lineage
from .messages import Instruction
from .tensor_roles import Role
from .uplink.first_format import first_format_uplink
from .uplink.guide import Protection, UplinkGuide

# Scaling a clipped update back takes off 2% of its signal at the first rate, and 6% at the second.
_CLIPPED_BITS = {"balanced": 2.75, "max": 2}
_CLIPPED_SPARSE_BITS = 3
# The noise of a reply that looks like a delta, before the strategy has shown it to be one.
_UNCONFIRMED_NOISE = 1 / 8


def uplink_terms(
    config: Config,
    instruction: Instruction,
    lineage: Lineage,
    sent: Publication,
    plan: RatePlan,
    agreement: NormAgreement | None,
    seed: int | None,
) -> UplinkTerms:
    # Without a privacy wrapper, a strategy's clipping norm is its own and may mean anything.
    is_clipped = config.requirements.clipping is not Clipping.NOBODY
    norm = instruction.clipping_norm if is_clipped and not config.is_lossless else None
    if instruction.clients_clip:
        plan = _clipped_plan(config, plan, is_bounded=bool(norm) and len(instruction.records) == 1)
    uplink, protection = plan.uplink, config.protection
    is_private = bool(config.requirements.privacy_wrapper) or instruction.clients_clip
    if instruction.clients_clip and is_clipped and shares_between_clients(uplink):
        raise refusal_of_shared_norm(uplink, "clipping on the clients")
    exact = config.exact_names(lineage.key, sent.exact)
    older = chosen = config.with_exact(lineage.key, uplink)
    guide = UplinkGuide(seed=seed)
    if isinstance(uplink, Entropy) and chosen != RAW:
        is_full = protection is Protection.FULL
        limits = plan.noise_limits if is_full else {}
        roles = {
            name: role
            for name, role in sent.roles.items()
            if role in (Role.MIXED, Role.UNEVEN)
            and not tensor_roles.is_short(sent.exact[name].shape)
        }
        fold = lineage.folding.begin(plan.folds, sent, seed)
        guide = UplinkGuide(
            protection, limits, plan.spread_limit, roles, seed, plan.noise, fold, sent.with_zeros
        )
        if is_full and not is_private and not config.requirements.known_aggregation:
            guide = _with_deltas(guide, lineage, sent)
        if is_full and not config.max_upload_bytes:
            is_tiny = sum(x.nbytes for x in sent.exact.values()) <= tensor_roles.TINY_RECORD_BYTES
            older = RAW if is_tiny else first_format_uplink(uplink, lineage.latest, limits, exact)
    if lineage.has_other_records and config.may_round_values and not is_private:
        guide = replace(guide, exact_values=config.exact)
    return UplinkTerms(chosen, older, guide, agreement, norm, is_private)


def _clipped_plan(config: Config, plan: RatePlan, *, is_bounded: bool) -> RatePlan:
    """Rounding lengthens a clipped update, which is safe only if the server can scale it back."""
    if not config.uplink and config.preset != "lossless":
        noise = noise_at(_CLIPPED_BITS[config.preset])
        lossy = replace(plan, uplink=uplink_at(_CLIPPED_SPARSE_BITS), noise=noise)
        return lossy if is_bounded else replace(plan, uplink=RAW)
    if config.requirements.clipping is Clipping.CLIENTS and plan.uplink != RAW and not is_bounded:
        raise ValueError(
            f"uplink={plan.uplink} would lengthen updates after the clients have clipped them, and "
            "the server cannot scale back a reply that has noise added or has several records. "
            f"That voids the guarantee of {config.requirements.privacy_wrapper}"
        )
    return plan


def _with_deltas(guide: UplinkGuide, lineage: Lineage, sent: Publication) -> UplinkGuide:
    """Before the first replies, a network's may be deltas. After them, only those that were."""
    if not lineage.latest:
        weights = {name for name, role in sent.roles.items() if role.is_weight}
        is_network = len(weights) > 1 and not lineage.is_one_shot
        return replace(guide, deltas=weights if is_network else (), delta_noise=_UNCONFIRMED_NOISE)
    limits, deltas = dict(guide.noise_limits), set()
    for name in lineage.sampler.deltas.gains.keys() & sent.roles.keys():
        if sent.roles[name].is_weight or tensor_roles.is_short(sent.exact[name].shape):
            deltas.add(name)
            stats = lineage.latest[name][1]  # A client cannot know how far its delta will go.
            by_spread = guide.spread_limit * stats.spread / (stats.energy or 1)
            if stats.is_weight and by_spread < 4 * guide.dense:
                limits[name] = min(limits.get(name, math.inf), by_spread)
    return replace(guide, deltas=deltas, noise_limits=limits)
