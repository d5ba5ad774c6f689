"""Sets the terms on which clients upload, from a rate plan and the run's config."""

from fedcomp._compressors.base import RAW
from fedcomp._compressors.entropy import Entropy
from fedcomp._compressors.summable.maxnorm import shares_between_clients
from fedcomp._rate.controller import RatePlan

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


def uplink_terms(
    config: Config,
    instruction: Instruction,
    lineage: Lineage,
    sent: Publication,
    plan: RatePlan,
    agreement: NormAgreement | None,
    seed: int | None,
) -> UplinkTerms:
    uplink, protection = plan.uplink, config.protection
    if instruction.clients_clip and not config.uplink:
        uplink = RAW  # Rounding would lengthen a clipped update.
    # Without a privacy wrapper, a strategy's clipping norm is its own and may mean anything.
    is_clipped = config.requirements.clipping is not Clipping.NOBODY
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
        if is_full and not config.max_upload_bytes:
            is_tiny = sum(x.nbytes for x in sent.exact.values()) <= tensor_roles.TINY_RECORD_BYTES
            older = RAW if is_tiny else first_format_uplink(uplink, lineage.latest, limits, exact)
    return UplinkTerms(
        chosen,
        older,
        guide,
        agreement,
        instruction.clipping_norm if is_clipped and not config.is_lossless else None,
        bool(config.requirements.privacy_wrapper) or instruction.clients_clip,
    )
