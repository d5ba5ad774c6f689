"""How each tensor travelled in each round, and why."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fedcomp._arrays import backend, tensors
from fedcomp._arrays.sampling import stride_for
from fedcomp._compressors.base import Compressor
from fedcomp._control.plan import Reason, Treatment
from fedcomp._downlink.publication import Publication
from fedcomp._lattice.lattices import EXACT, Cells
from fedcomp._lattice.tensor import LatticeTensor
from fedcomp._uplink.reader import Field

_MOST_ROWS = 200_000
_GAP_SAMPLE = 2**10


@dataclass(slots=True)
class TensorRow:
    """One tensor in one round of training.

    Attributes
    ----------
    download, upload
        The reasons for the treatment of its download, and for the roughest that replies may get.
    gap
        The norm of the published tensor's error, over that of the server's tensor.
    response, undone_down
        As in its plan.
    reply, noise
        The roughest treatment that a reply had, and the largest noise, over its update's energy.
        Both are None if no reply changed it, and under privacy.
    """

    download: Reason
    upload: Reason
    gap: float
    response: float
    undone_down: float
    reply: Treatment | None = None
    noise: float | None = None

    @property
    def undone_up(self) -> float | None:
        """The undone share of that noise, if the clients' updates are unrelated."""
        return None if self.noise is None else self.response * self.noise


class Steps(NamedTuple):
    """A record's fixed uplink if it has one, and the step and name of its largest lossy tensor."""

    method: Compressor | None
    step: float | None
    largest: str | None


class RoundRows:
    """By round and record: the ``steps``, and the ``rows`` by tensor. Long runs keep some rows."""

    def __init__(self) -> None:
        self.steps: dict[int, dict[str, Steps]] = defaultdict(dict)
        self.rows: dict[int, dict[str, dict[str, TensorRow]]] = {}
        self._pace, self._count = 1, 0

    def note_plan(self, index: int, record: str, sent: Publication, *, is_trained: bool) -> None:
        """Training speaks for its round. Of several groups' models, the last one does."""
        if is_trained or record not in self.steps[index]:
            plans, uplink = sent.plan.tensors, sent.plan.conditions.uplink
            lossy = (n for n, t in plans.items() if Treatment.LOSSY in (t.download, t.upload))
            largest = max(lossy, key=lambda name: sent.exact[name].size, default=None)
            step = step_of(sent.version[largest]) if largest else None
            method = uplink if is_trained and isinstance(uplink, Compressor) else None
            self.steps[index][record] = Steps(method, step, largest)
        if is_trained:
            rows = {
                n: TensorRow(
                    t.download_reason, t.upload_reason, _gap(sent, n), t.response, t.undone
                )
                for n, t in sent.plan.tensors.items()
            }
            self._keep(index, record, rows)

    def note_reply(self, index: int, record: str, fields: Mapping[str, Field]) -> None:
        for name, row in self.rows.get(index, {}).get(record, {}).items():
            if name in fields and (treatment := fields[name].treatment) is not None:
                row.reply = max(treatment, row.reply or Treatment.EXACT)
                row.noise = max(fields[name].noise, row.noise or 0)

    def _keep(self, index: int, record: str, rows: dict[str, TensorRow]) -> None:
        """Keep the last two rounds, and evenly spaced earlier ones."""
        in_round = self.rows.setdefault(index, {})
        self._count += len(rows) - len(in_round.get(record, ()))
        in_round[record] = rows
        if (index - 2) % self._pace:
            self._drop(index - 2)
        if self._count > _MOST_ROWS and len(self.rows) > 3:
            self._pace *= 2
            for old in [i for i in self.rows if i % self._pace and i < index - 1]:
                self._drop(old)

    def _drop(self, index: int) -> None:
        self._count -= sum(map(len, self.rows.pop(index, {}).values()))


def step_of(held: LatticeTensor) -> float | None:
    return held.lattice.step if isinstance(held.lattice, Cells) else None


def _gap(sent: Publication, name: str) -> float:
    x, held = sent.exact[name], sent.version[name]
    is_exact = held.lattice == EXACT and tensors.identical(held.values(), x)
    if is_exact or not sent.plan.tensors[name].content:
        return 0
    stride = stride_for(x.shape, _GAP_SAMPLE)
    samples = x.reshape(-1)[::stride], held.strided(stride)
    return backend.cpu().relative_error(*map(tensors.widen, samples))
