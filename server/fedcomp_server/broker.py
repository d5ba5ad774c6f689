"""Brings the clients of a round onto one grid, for the methods that share a norm."""

from collections import defaultdict
from collections.abc import Sequence

from fedcomp._compressors.accord import Proposal
from fedcomp._compressors.maxnorm import MaxNorm
from fedcomp._sync.proposals import Ask, Stage, write_proposal
from fedcomp_client.records import channel

from .errands import Errand


class Broker:
    """Sets each errand's stage, and remembers the largest norm of the latest rounds."""

    def __init__(self) -> None:
        self._norms: dict[str, dict[int, float]] = defaultdict(dict)

    def open(self, errands: Sequence[Errand]) -> None:
        """Set the first stage of a batch, whose errands then add to the same proposals."""
        errands = [errand for errand in errands if errand.models and _parts(errand)]
        pooled: dict[str, Proposal] = defaultdict(Proposal)
        for errand in errands:
            earlier = {key: self._earlier(key, errand.round_index) for key in errand.models}
            unknown = [part for part in _parts(errand) if part.norm is None]
            recalls = all(part.agreement == "earlier" for part in unknown) and all(earlier.values())
            if unknown and not recalls:
                ask = Ask.NORM
            else:
                is_exact = any(part.agreement == "exact" for part in _parts(errand))
                ask = Ask.MASKS if is_exact and _has_masks(errand) else Ask.UPLOAD
            errand.pooled = pooled
            for key, norm in earlier.items():
                agreed = write_proposal(Proposal(norm)) if unknown and recalls else None
                errand.stages[key] = Stage(ask, False, errand.round_index, len(errands), agreed)

    def settle(self, errands: Sequence[Errand]) -> None:
        """Move errands that have answered on to their next stage."""
        written: dict[int, bytes] = {}
        for errand in errands:
            errand.is_parked = False
            for key in errand.reply_keys:
                stage, pooled = errand.stages[key], errand.pooled[key]
                if id(pooled) not in written:
                    written[id(pooled)] = write_proposal(pooled)
                ask = Ask.MASKS if stage.ask == Ask.NORM and _has_masks(errand) else Ask.UPLOAD
                errand.stages[key] = stage._replace(
                    ask=ask, resumes=True, agreed=written[id(pooled)]
                )

    def note_norm(self, key: str, round_index: int, norm: float) -> None:
        """Record the norm that an upload needed, before any clipping."""
        norms = self._norms[channel(key)]
        norms[round_index] = max(norm, norms.get(round_index, 0))
        for old in sorted(norms)[:-2]:
            del norms[old]

    def _earlier(self, key: str, round_index: int) -> float:
        norms = self._norms[channel(key)]
        return norms.get(max((index for index in norms if index < round_index), default=-1), 0)


def _parts(errand: Errand) -> list[MaxNorm]:
    found = (part for uplink in errand.uplinks.values() for part in uplink._shared_parts())
    return [part for part in found if isinstance(part, MaxNorm)]


def _has_masks(errand: Errand) -> bool:
    return any(not isinstance(part.bits, int) for part in _parts(errand))
