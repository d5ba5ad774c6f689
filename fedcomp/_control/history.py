"""What the models so far have shown of one tensor."""

import math

import msgspec
from msgspec.structs import replace

from fedcomp._arrays import backend, tensors
from fedcomp._arrays.lines import LineScales
from fedcomp._arrays.sampling import stride_for
from fedcomp._arrays.tensors import Array
from fedcomp._content import exactness, movement, weights
from fedcomp._content.weights import Content
from fedcomp._lattice.lattices import Cells
from fedcomp._lattice.tensor import LatticeTensor
from fedcomp._tuning import CONTROL

from .response import Estimate, Probe, measure


class Move(msgspec.Struct, frozen=True):
    """A tensor's latest move.

    Attributes
    ----------
    size, energy
        Its mean magnitude and mean square, with any noise.
    signal, usual_signal
        That energy without the uplink's noise, and a running geometric mean of that.
    count
        How many moves the tensor has made, with this one.
    """

    size: float
    energy: float
    signal: float
    usual_signal: float
    is_nudge: bool
    count: int


class TensorHistory(msgspec.Struct, frozen=True):
    """It is never changed, so a model that forks can share it.

    Attributes
    ----------
    content
        None if the values cannot be rounded.
    was_integer
        Strategies turn integers into floats as they average, but clients still count in them.
    still_rounds
        For how many rounds it has not moved.
    exact_rounds, times_solved
        For how many more rounds it is exact because of its response, and how often that began.
    first_download
        The first values and what was published for them, until the response is known to be small.
    """

    values: Array
    content: Content | None
    is_discrete: bool = False
    has_structure: bool = False
    was_integer: bool = False
    began_at_zero: bool = False
    move: Move | None = None
    still_rounds: int = 0
    response: Estimate = Estimate()
    probe: Probe | None = None
    exact_rounds: int = 0
    times_solved: int = 0
    first_download: tuple[Array, LatticeTensor] | None = None
    owed: Array | None = None

    @classmethod
    def of(cls, x: Array, *, was_integer: bool = False) -> "TensorHistory":
        return cls(x, None, was_integer=was_integer, began_at_zero=not x.any()).with_values(x)

    def with_values(self, x: Array, scales: LineScales | None = None) -> "TensorHistory":
        """``scales`` are kept if they fit, where it has none of its own yet."""
        was_integer = self.was_integer or x.dtype.kind in "biu"
        is_float = not was_integer and x.size > 1 and tensors.is_float(x.dtype)
        earlier = self.content.scales if self.content else scales
        if not (is_float and (content := weights.examine(x, earlier))):
            return TensorHistory(x, None, was_integer=was_integer)
        return replace(
            self,
            values=x,
            content=content,
            is_discrete=exactness.is_discrete(x),
            has_structure=exactness.has_structure(x, began_at_zero=self.began_at_zero),
        )

    @property
    def is_frozen(self) -> bool:
        return self.still_rounds >= (CONTROL.rounds_to_freeze if self.move else 1)

    def stands_still(self, x: Array) -> bool:
        if self.content and x.shape == self.values.shape and tensors.is_float(x.dtype):
            return movement.barely_differs(x, self.values)
        return tensors.identical(x, self.values)

    def is_continued_by(self, x: Array) -> bool:
        """Whether these may be its values a few rounds earlier or later."""
        if x.shape != self.values.shape:
            return False
        return not (self.content and tensors.can_round(x)) or movement.was_nudged(x, self.values)

    def after_standing(self, x: Array) -> "TensorHistory":
        latest = self if tensors.identical(x, self.values) else self.with_values(x)
        return replace(latest, values=x, still_rounds=self.still_rounds + 1, owed=None)

    def after_moving(self, x: Array, noise: float) -> "TensorHistory":
        """``noise`` is N / E, as it was planned for the replies that made this move."""
        exact_rounds = max(self.exact_rounds - 1, 0)
        if not self.content or x.shape != self.values.shape:
            fresh = TensorHistory.of(x, was_integer=self.was_integer)
            return replace(fresh, exact_rounds=exact_rounds, times_solved=self.times_solved)
        if not (latest := self.with_values(x)).content:
            return latest
        size, energy = movement.change_sums(x, self.values)
        signal = usual = energy / (1 + noise)
        if self.move:
            memory = CONTROL.movement_memory
            usual = self.move.usual_signal**memory * signal ** (1 - memory)
        is_nudge = movement.is_nudge(signal, latest.content.spread**2)
        # A run that converges must be followed at once, and one that leaps only by degrees.
        signal, usual = min(signal, 2 * usual), min(usual, 4 * signal)
        move = Move(size, energy, signal, usual, is_nudge, self.move.count + 1 if self.move else 1)
        return replace(latest, move=move, still_rounds=0, exact_rounds=exact_rounds, owed=None)

    def measured(
        self, before: "TensorHistory", sent: LatticeTensor, values: int, share: float
    ) -> "TensorHistory":
        """Add what the latest move shows of the response, on a sample of about so many ``values``.

        ``share`` is the part of the move that came from replies to the version ``sent``.
        """
        if not (self.move and self.move.is_nudge and share):
            return replace(self, probe=None)
        stride = stride_for(self.values.shape, values)
        steps: float | Array = 0
        if isinstance(lattice := sent.lattice, Cells):
            steps = lattice.step * (lattice.scales.sample(stride) if lattice.scales else 1)
        old, new, given = before.values.reshape(-1), self.values.reshape(-1), sent.strided(stride)
        # All are scaled alike, so that float32 can hold them however small they are.
        unit = 2.0 ** math.frexp(self.move.size)[1]
        probe = Probe(*backend.cpu().errors_and_move(old, new, stride, given, steps, unit))
        mean, standard_error = measure(probe, self.probe)
        response = self.response.followed_by(Estimate(mean / share, standard_error / share))
        first = self.first_download if before.move else (before.values, sent)
        return replace(self, probe=probe, response=response, first_download=first)

    def judged(self, response: Estimate) -> "TensorHistory":
        """Make it exact for a while if the response shows that it is not being trained."""
        if not (self.move and self.probe) or self.exact_rounds:
            return self
        if response.at_least <= CONTROL.solved_response or not self.probe.is_telling:
            # An app's sums show from the second move on.
            is_cleared = response.at_most < CONTROL.solved_response and self.move.count > 2
            return replace(self, first_download=None) if is_cleared else self
        owed = None
        if response.mean < 0 and self.first_download:
            first, sent = self.first_download
            owed = tensors.widen(sent.values()) - tensors.widen(first)
        return self.solved(owed)

    def solved(self, owed: Array | None = None) -> "TensorHistory":
        """Make it exact, for twice as many rounds as the last time."""
        return replace(
            self,
            response=Estimate(),
            probe=None,
            exact_rounds=CONTROL.exact_rounds << self.times_solved,
            times_solved=self.times_solved + 1,
            first_download=None,
            owed=owed,
        )
