"""Records of mixed kinds, scales and dtypes, against what docs/promises.md says.

Each tensor is held to the promise of the treatment that was planned for it, and to those that hold
for every tensor. A kind that must not get noise also says so.
"""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from bare import FEDAVG, Bare
from fedcomp._arrays.lines import is_vector, matrix_shape
from fedcomp._content.movement import barely_differs
from fedcomp._control.plan import Reason, Treatment
from fedcomp._control.traits import StrategyTraits
from fedcomp._tuning import FINE
from helpers import assert_identical, drift, normal, small_model
from thresholds import guards

ROUNDS, CLIENTS = 4, 3
SHAPES = [(40, 60), (3, 3, 16, 24), (24, 8, 3, 3), (5000,), (300,), (1, 700), (400, 3), (7, 5)]


class Weight:
    """``unit`` is each entry's own scale, and ``pace`` how far it moves by it."""

    pace, roughest = 0.01, Treatment.LOSSY

    def __init__(self, rng, shape, scale, dtype):
        self.rng, self.shape, self.scale, self.dtype = rng, shape, scale, dtype
        self.unit = scale * self.units()

    def units(self):
        return np.ones(self.shape)

    def noise(self):
        return self.rng.standard_normal(self.shape)

    def start(self):
        return self.unit * self.noise()

    def train(self, x, call):
        return x + self.pace * self.unit * self.noise()

    def by_line(self, rows, columns=np.ones):
        height, width = (1, self.shape[-1]) if is_vector(self.shape) else matrix_shape(self.shape)
        return (rows(height)[:, None] * columns(width)).reshape(self.shape)


class Slow(Weight):
    pace = 1e-4


class Uneven(Weight):
    def units(self):
        def spread(count):
            return 10 ** self.rng.uniform(-1.5, 1.5, count)

        return self.by_line(spread, spread if self.rng.random() < 0.5 else np.ones)


class OneLargeRow(Weight):
    def units(self):
        return self.by_line(lambda n: np.where(np.arange(n) == 1, 1e4, 1))


class Untouched(Weight):
    def train(self, x, call):
        return np.where(self.by_line(lambda n: np.arange(n) % 2 == 0), super().train(x, call), x)


class Pinned(Weight):
    """Entries all over it never move."""

    def units(self):
        self.moves = self.noise() > -1
        return super().units()

    def train(self, x, call):
        return np.where(self.moves, super().train(x, call), x)


class Clamped(Weight):
    def train(self, x, call):
        return np.clip(super().train(x, call), -self.scale, self.scale)


class Pruned(Weight):
    """From the second round, the smallest third of the first values is zero."""

    def start(self):
        first = super().start()
        self.kept = abs(first) > np.quantile(abs(first), 1 / 3)
        return first

    def train(self, x, call):
        return super().train(x, call) * (self.kept | (call < 2))


class Precise(Weight):
    """Only float64 can show how it moves."""

    pace = 1e-10

    def __init__(self, rng, shape, scale, dtype):
        super().__init__(rng, shape, scale, np.float64)


class Half(Weight):
    def __init__(self, rng, shape, scale, dtype):
        super().__init__(rng, shape, 0.05, np.float16)


class Positive(Weight):
    roughest = Treatment.FINE

    def start(self):
        return self.scale * np.exp(2 * self.noise())

    def train(self, x, call):
        return x * np.exp(0.2 * self.noise())


class Negative(Positive):
    def start(self):
        return -super().start()


class Probabilities(Positive):
    def start(self):
        return self.rng.uniform(0, 1, self.shape)

    def train(self, x, call):
        return np.clip(x + 0.02 * self.noise() + 0.1 * (x - 0.5), 0, 1)


class Offset(Positive):
    def start(self):
        signs = self.by_line(np.ones, lambda n: (-1.0) ** np.arange(n))
        return (3000 * signs + self.noise()) * self.scale

    def train(self, x, call):
        return x + 0.1 * self.scale * self.noise()


class Replaced(Positive):
    """As a moment is, or another layer in the same position."""

    def train(self, x, call):
        return self.unit * self.noise() ** 3 * 10.0 ** (call % 3 - 1)


class Mask(Weight):
    roughest = Treatment.EXACT

    def start(self):
        return np.where(self.noise() > 0, 0.3 * self.scale, -1.1 * self.scale)

    def train(self, x, call):
        return x


class Frozen(Mask):
    def start(self):
        return Weight.start(self)


KINDS = [
    *(Weight, Slow, Uneven, OneLargeRow, Untouched, Pinned, Clamped, Pruned, Precise, Half),
    *(Positive, Negative, Probabilities, Offset, Replaced, Mask, Frozen),
]


def last_bits(*arrays):
    """Return what adding a change to the server's tensor may lose in the tensor's own type."""
    return 2 * np.finfo(arrays[0].dtype).eps * np.max(np.abs(arrays), axis=0).astype(float)


def check_download(plan, bits, model, seen):
    if plan.download_reason is Reason.FROZEN:  # Averaging may have shifted its last bits.
        assert barely_differs(seen, model)
        return
    if plan.download is Treatment.EXACT:
        assert_identical(seen, model)
    assert (np.sign(seen) == np.sign(model)).all()
    assert model.min() <= seen.min() <= seen.max() <= model.max()
    error = abs(seen.astype(float) - model)
    if plan.download is Treatment.FINE:
        assert (error <= 2.0**-bits * np.minimum(abs(model), model.std(dtype=float))).all()
    assert (error <= 1.2 * plan.step + last_bits(model)).all()


def check_reply(plan, bits, model, seen, replied, decoded):
    is_still = replied == seen
    assert (decoded == model)[is_still].all()
    # Outside a sketch, a change may be rounded to nothing.
    is_kept = (decoded == model) & (is_still | (replied == 0)).any()
    assert (((replied.min() <= decoded) & (decoded <= replied.max())) | is_kept).all()
    assert not decoded[replied == 0].any()
    if plan.upload is Treatment.EXACT and plan.download_reason is not Reason.FROZEN:
        assert_identical(decoded, replied)
    if plan.upload is Treatment.FINE:
        # An entry arrives as its value, or as its change added to the server's own.
        change = replied.astype(float) - seen
        moved = np.clip(model + change, replied.min(), replied.max())
        error = np.minimum(abs(decoded - moved), abs(decoded - replied.astype(float)))
        sizes = np.minimum(np.minimum(abs(replied), abs(change)), replied.std(dtype=float))
        assert (error <= 2.0**-bits * sizes + last_bits(model, replied))[~is_still].all()


def check(kinds, traits=FEDAVG, **options):
    tensors = {str(i): kind for i, kind in enumerate(kinds)}

    def train(model, client, call):
        return {
            n: kind.train(model[n].astype(float), call).astype(kind.dtype)
            for n, kind in tensors.items()
        }

    run = Bare(train, CLIENTS, traits, **options)
    run.run({name: kind.start().astype(kind.dtype) for name, kind in tensors.items()}, ROUNDS)
    # A first round that changes nothing is repeated, so count from the end.
    for index in range(-ROUNDS, 0):
        found = run.models[index - 1], run.seen[0][index], run.replied[0][index]
        for name, kind in tensors.items():
            plan, arrays = run.plans[index].tensors[name], [model[name] for model in found]
            try:
                check_download(plan, run.plans[index].fine_bits, *arrays[:2])
                bits = 6 if traits == FEDAVG else 10
                check_reply(plan, bits, *arrays, run.decoded[0][index][name])
                assert index == -ROUNDS or plan.download <= kind.roughest
                assert traits == FEDAVG or Treatment.LOSSY not in (plan.download, plan.upload)
            except AssertionError as error:
                error.add_note(f"{index}: {type(kind).__name__} {kind.shape} {kind.scale} {plan}")
                raise


TENSORS = st.tuples(
    st.sampled_from(KINDS),
    st.sampled_from(SHAPES),
    st.sampled_from([1e-9, 1e-3, 0.05, 1, 700, 1e7]),
    st.sampled_from([np.float32, np.float32, np.float64]),
)


@settings(derandomize=True, deadline=None, max_examples=100, database=None, phases=[Phase.generate])
@given(
    st.lists(TENSORS, min_size=1, max_size=5),
    st.sampled_from([FEDAVG, FEDAVG, StrategyTraits()]),
    st.sampled_from(["balanced", "max"]),
    st.integers(0, 1000),
)
def test_any_record_keeps_its_promises(tensors, traits, preset, seed):
    rng = np.random.default_rng(seed)
    check([kind(rng, *rest) for kind, *rest in tensors], traits, preset=preset)


@pytest.mark.parametrize("preset", ["balanced", "max"])
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_each_kind_beside_a_larger_weight(kind, preset):
    rng = np.random.default_rng(0)
    kinds = [kind(rng, shape, 0.05, np.float32) for shape in SHAPES[:4]]
    check([*kinds, Weight(rng, (150, 150), 30, np.float32)], preset=preset)


@guards(FINE, bits=8, bits_beside_weights=4)
def test_fine_means_ten_bits_and_beside_trained_weights_six():
    for others, bits in ({}, 10), (small_model(), 6):
        (run := Bare(drift)).run({"v": normal(3000), **others}, 3)
        errors = abs(run.seen[0][-1]["v"] / run.models[-2]["v"] - 1)
        assert errors.max() <= 2.0**-bits
