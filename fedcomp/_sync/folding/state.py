"""Which tensors of one model are being folded both ways, from round to round."""

import math
from collections.abc import Iterable, Mapping

from fedcomp._arrays import lines, tensors
from fedcomp._arrays.tensors import Array
from fedcomp._sync.downlink.publication import Publication
from fedcomp._sync.tensor_roles import Role
from fedcomp._wire.envelope import fingerprint
from fedcomp_kernels.folding import ROWS

from .adoption import Adopted, adopt
from .shared import SharedFold

_SMALLEST = 1024
# Folding stops when under this share of clients, on a running mean, have kept up with the model.
_LEAST_CURRENT, _MEMORY = 0.5, 0.7


class Folding:
    """Folding starts in the second round or never, and a tensor that stops does not start again.

    Adopting a tensor gives up whatever its lattice had rounded away. That costs nothing while it is
    still a random draw, but would later.
    """

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._current: float | None = None
        self._round: tuple[SharedFold, Publication] | None = None
        self._adopted: dict[str, Adopted] = {}

    @property
    def candidates(self) -> frozenset[str]:
        return frozenset(self._names)

    def offer(self, model: Mapping[str, Array], drawn: Iterable[str]) -> None:
        """Name the tensors of a first model that may be folded."""
        self._names = {
            name
            for name in drawn
            for x in [model[name]]
            if x.size >= _SMALLEST and x.itemsize >= 4 and not lines.is_vector(x.shape)
        }

    def stop(self) -> None:
        self._names.clear()

    def note_participation(self, current: float) -> None:
        """Take in the share of a round's clients that hold one of the last two versions."""
        before = current if self._current is None else self._current
        self._current = current + _MEMORY * (before - current)
        if self._current < _LEAST_CURRENT:
            self.stop()

    def begin(
        self, folds: Mapping[str, float], sent: Publication, seed: int | None
    ) -> SharedFold | None:
        """Return the fold for a round of training, if any tensor has one."""
        if self._round and self._round[1] is sent:  # Another message, or nobody has answered.
            return self._round[0]
        if self._round:  # The strategy went on without offering its model.
            self.stop()
        self._round = None
        if sent.number:
            weights = {n: count for n, count in folds.items() if sent.roles.get(n) is Role.WEIGHT}
            self.open(self.narrow(weights, sent.exact, fingerprint(seed, sent.digest)), sent)
        return self._round[0] if self._round else None

    def narrow(
        self, folds: Mapping[str, float], model: Mapping[str, Array], unique: bytes
    ) -> SharedFold:
        """Stop folding the tensors that are not in ``folds``, and return a fold for the rest."""
        self._names &= folds.keys()
        columns = {
            name: min(math.ceil(x.size / folds[name] / ROWS), x.size // ROWS)
            for name, x in model.items()
            if name in self._names
        }
        return SharedFold(int.from_bytes(unique[:4]), columns)

    def open(self, fold: SharedFold, sent: Publication) -> None:
        """Record that clients fold their updates to this version."""
        self._round = (fold, sent) if fold.columns else None

    @property
    def is_open(self) -> bool:
        """Whether clients have been asked to fold, and the strategy's model is awaited."""
        return bool(self._round)

    def adopt(self, model: Mapping[str, Array]) -> dict[str, Array]:
        """Return the tensors that should take the place of those in the strategy's new model."""
        assert self._round
        (fold, sent), self._round, self._adopted = self._round, None, {}
        for name, columns in fold.columns.items():
            if name in fold.weak and name in model:
                earlier = sent.exact[name], sent.version[name]
                if found := adopt(model[name], *earlier, columns, fold.seed, fold.weak[name]):
                    self._adopted[name] = found
        self._names &= self._adopted.keys()
        return {name: found.exact for name, found in self._adopted.items()}

    def claim(self, model: Mapping[str, Array]) -> dict[str, Adopted]:
        """Return what was adopted and is still in a model that is about to be published."""
        adopted, self._adopted = self._adopted, {}
        kept = {
            n: x for n, x in adopted.items() if n in model and tensors.identical(model[n], x.exact)
        }
        self._names -= adopted.keys() - kept.keys()
        return kept
