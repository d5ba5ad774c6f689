"""The messages in which clients settle on one grid, before they upload."""

import enum
from typing import Annotated, Any

import msgspec
import numpy as np

from fedcomp._compressors.shared_norm import Proposal, SharedNorm
from fedcomp._compressors.summable.maxnorm import MOST_CLIENTS
from fedcomp._lattice.tensor import Version
from fedcomp._wire.envelope import Kind, seal, unseal
from fedcomp._wire.fields import Norm, PayloadError, expect_int, reading
from fedcomp._wire.integers import add_into, write_dense


class Ask(enum.IntEnum):
    """What a client should answer with."""

    UPLOAD = 0
    NORM = 1
    MASKS = 2


class Stage(msgspec.Struct, array_like=True, frozen=True):
    """One exchange of a round. If it ``resumes``, the client has trained and holds its reply."""

    ask: Ask
    resumes: bool
    round: Annotated[int, msgspec.Meta(ge=0, le=2**52)]
    cohort: Annotated[int, msgspec.Meta(ge=1, le=MOST_CLIENTS)]
    agreed: bytes | None

    def shared_norm(self, base: Version) -> SharedNorm:
        agreed = None if self.agreed is None else read_proposal(self.agreed, base)
        return SharedNorm(self.round, self.cohort, agreed)


class ProposalBody(msgspec.Struct, array_like=True):
    """A norm, and for each mask its tensor's name, its length and its coded integers."""

    norm: Norm
    masks: list[tuple[str, int, Any]]


def write_proposal(proposal: Proposal) -> bytes:
    masks = [
        (name, count, write_dense(mask.astype(np.int32)))
        for (name, count), mask in proposal.masks.items()
        if mask.any()
    ]
    return seal(Kind.PROPOSAL, ProposalBody(float(proposal.norm), masks))


def read_proposal(data: bytes, base: Version) -> Proposal:
    body, masks = unseal(data, Kind.PROPOSAL, ProposalBody), {}
    expect_int(len(body.masks), 0, len(base), "the number of masks")
    for name, count, coded in body.masks:
        with reading(f"the mask of {name!r}"):
            if name not in base:
                raise PayloadError("no such tensor was sent")
            expect_int(count, 0, base[name].tensor_spec.size, "its length")
            masks[name, count] = add_into(np.zeros(count, np.uint8), coded)
    return Proposal(body.norm, masks)
