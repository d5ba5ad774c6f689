"""The messages in which clients settle on one grid, before they upload."""

import enum
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedcomp._compressors.shared_norm import Proposal, SharedNorm
from fedcomp._compressors.summable.maxnorm import MOST_CLIENTS
from fedcomp._wire.envelope import Kind, seal, unseal
from fedcomp._wire.fields import PayloadError, expect, expect_int, expect_list
from fedcomp._wire.integers import add_into, write_dense

from .lattice import Version

_LARGEST_NORM = 2.0**120


class Ask(enum.IntEnum):
    """What a client should answer with."""

    UPLOAD = 0
    NORM = 1
    MASKS = 2


class Stage(NamedTuple):
    """One exchange of a round. If it ``resumes``, the client has trained and holds its reply."""

    ask: int
    resumes: bool
    round: int
    cohort: int
    agreed: bytes | None

    @classmethod
    def read(cls, field: object) -> "Stage":
        ask, resumes, turn, cohort, agreed = expect_list(field, 5, "the stage")
        return cls(
            expect_int(ask, 0, max(Ask), "what is asked"),
            expect(resumes, bool, "whether to resume"),
            expect_int(turn, 0, 2**52, "the round"),
            expect_int(cohort, 1, MOST_CLIENTS, "the cohort"),
            None if agreed is None else expect(agreed, bytes, "what was agreed"),
        )

    def shared_norm(self, base: Version) -> SharedNorm:
        agreed = None if self.agreed is None else read_proposal(self.agreed, base)
        return SharedNorm(self.round, self.cohort, agreed)


def write_proposal(proposal: Proposal) -> bytes:
    masks: Mapping[tuple[str, int], np.ndarray] = proposal.masks
    fields = [
        [*key, write_dense(mask.astype(np.int32))] for key, mask in masks.items() if mask.any()
    ]
    return seal(Kind.PROPOSAL, [float(proposal.norm), fields])


def read_proposal(data: bytes, base: Version) -> Proposal:
    norm, fields = unseal(data, Kind.PROPOSAL, 2)
    expect_int(len(expect(fields, list, "the masks")), 0, len(base), "the number of masks")
    masks = {}
    for field in fields:
        name, count, coded = expect_list(field, 3, "a mask")
        if expect(name, str, "a name") not in base:
            raise PayloadError(f"there is a mask for {name!r}, which was not sent")
        count = expect_int(
            count, 0, base[name].tensor_spec.size, f"the length of the mask of {name!r}"
        )
        try:
            masks[name, count] = add_into(np.zeros(count, np.uint8), coded)
        except ValueError as error:
            raise PayloadError(f"the mask of {name!r}: {error}") from error
    return Proposal(read_norm(norm), masks)


def read_norm(value: object) -> float:
    norm = expect(value, float, "the norm")
    if math.isnan(norm) or not 0 <= norm <= _LARGEST_NORM:
        raise PayloadError(f"the norm cannot be {norm}")
    return norm
