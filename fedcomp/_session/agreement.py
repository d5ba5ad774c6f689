"""Brings the clients of a batch onto one grid, for the uplinks that share a norm."""

import msgspec

from fedcomp._compressors.base import Compressor
from fedcomp._compressors.shared_norm import Proposal
from fedcomp._compressors.summable.maxnorm import max_norm_methods

from .proposals import Ask, Stage, write_proposal


class NormHistory:
    """The largest norm that an upload needed, before any clipping, in each of the latest rounds."""

    def __init__(self) -> None:
        self._norms: dict[int, float] = {}

    def note(self, round_index: int, norm: float) -> None:
        self._norms[round_index] = max(norm, self._norms.get(round_index, 0))
        for old in sorted(self._norms)[:-2]:
            del self._norms[old]

    def before(self, round_index: int) -> float:
        """Return the norm of the latest earlier round, or 0 if there is none."""
        return self._norms.get(max((i for i in self._norms if i < round_index), default=-1), 0)


class NormAgreement:
    """Pools the proposals for one record in one batch, and gives each exchange its stages."""

    def __init__(
        self, uplink: Compressor, round_index: int, cohort: int, norms: NormHistory, all_known: bool
    ) -> None:
        """An earlier round's norm serves only if those of the batch's records are ``all_known``."""
        self._norms, earlier = norms, all_known and norms.before(round_index)
        methods = max_norm_methods(uplink)
        self._has_masks = any(not isinstance(method.bits, int) for method in methods)
        self._pooled = Proposal()
        self._written: bytes | None = None
        unknown = [method for method in methods if method.norm is None]
        agreed = None
        if unknown and earlier and all(method.agreement == "earlier" for method in unknown):
            agreed = write_proposal(Proposal(earlier))
        if unknown and not agreed:
            ask = Ask.NORM
        else:
            is_exact = any(method.agreement == "exact" for method in methods)
            ask = Ask.MASKS if is_exact and self._has_masks else Ask.UPLOAD
        self.first_stage = Stage(ask, False, round_index, cohort, agreed)

    def note_needed(self, norm: float) -> None:
        """Record the norm that an upload needed, for a later round."""
        self._norms.note(self.first_stage.round, norm)

    def propose(self, proposal: Proposal) -> None:
        self._pooled.widen(proposal)
        self._written = None

    def stage_after(self, stage: Stage) -> Stage:
        """Return what to ask next of a client that has answered, given all proposals so far."""
        self._written = self._written or write_proposal(self._pooled)
        ask = Ask.MASKS if stage.ask == Ask.NORM and self._has_masks else Ask.UPLOAD
        return msgspec.structs.replace(stage, ask=ask, resumes=True, agreed=self._written)
