"""Records of mixed roles, scales, dtypes and names, against what docs/roles.md promises."""

import math

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from fedcomp._arrays.lines import is_vector, matrix_shape
from lab import Lab

ROUNDS, CLIENTS = 4, 3
SHAPES = [(40, 60), (3, 3, 16, 24), (24, 8, 3, 3), (5000,), (300,), (1, 700), (400, 3), (7, 5)]
# The stated multiples of a reply's noise over its update, in energy, for a tensor and for a line.
TENSOR_NOISE, LINE_NOISE = {"balanced": 12, "max": 150}, {"balanced": 100, "max": 1200}


def norm(x):
    return math.sqrt(np.sum(np.square(x, dtype=float)))


def as_matrix(x):
    return x.reshape(1, -1) if is_vector(x.shape) else x.reshape(matrix_shape(x.shape))


class Kind:
    """A plain weight. ``unit`` is each entry's own scale, and ``pace`` how far it moves by it."""

    pace = 0.01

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

    def by_line(self, rows, columns):
        return (
            rows(len(m := as_matrix(np.ones(self.shape))))[:, None] * columns(m.shape[1])
        ).reshape(self.shape)

    def check_server(self, run, preset):
        """``run`` has the server's models, and what the clients were sent and replied."""
        errors, updates = (
            np.array([as_matrix(x) for x in found]) for found in run.errors_and_updates()
        )
        assert CLIENTS * norm(errors) ** 2 <= TENSOR_NOISE[preset] * norm(updates) ** 2
        for axes in (0, 1), (0, 2):
            noise, energy = (np.square(x).sum(axis=axes) for x in (errors, updates))
            # One line's noise is a few rare, large steps, so the bound is on its mean.
            assert np.mean(CLIENTS * noise / np.maximum(energy, 1e-300)) <= LINE_NOISE[preset]

    def check_received(self, seen, exact, index, preset):
        is_fine = index == 0 and preset == "balanced"
        limit = 0.035 if is_fine else 0.7 if preset == "balanced" else 3
        assert norm((seen - exact) / self.unit) <= limit * norm(exact / self.unit)


class Slow(Kind):
    pace = 1e-4

    def check_received(self, seen, exact, index, preset):
        if index:
            assert norm(seen - exact) <= 60 * self.pace * norm(self.unit)


class Uneven(Kind):
    def units(self):
        def spread(count):
            return 10 ** self.rng.uniform(-1.5, 1.5, count)

        return self.by_line(
            spread, spread if self.rng.random() < 0.5 or is_vector(self.shape) else np.ones
        )


class OneLargeRow(Kind):
    def units(self):
        return self.by_line(lambda n: np.where(np.arange(n) == 1, 1e4, 1), np.ones)


class SlowRows(Kind):
    def train(self, x, call):
        pace = self.by_line(lambda n: np.where(np.arange(n) % 3 == 1, 1e-4, 0.03), np.ones)
        return x + pace * self.unit * self.noise()


class Untouched(Kind):
    def train(self, x, call):
        self.moves = self.by_line(lambda n: np.arange(n) % 2 == 0, np.ones) > 0
        return np.where(self.moves, super().train(x, call), x)

    def check_server(self, run, preset):
        first, last = (model[~self.moves] for model in (run.models[0], run.models[-1]))
        np.testing.assert_allclose(last, first, rtol=1e-5)


class Decayed(Untouched):
    """Rows that are not trained still decay, as under AdamW, which leaves a rounded zero a zero."""

    def train(self, x, call):
        return super().train(x, call) * (1 - 1e-4)

    def check_server(self, run, preset):
        first, last = (model[~self.moves] for model in (run.models[0], run.models[-1]))
        assert last.all()
        assert norm(last - first) <= 0.01 * norm(first)


class Pruned(Kind):
    """From the second round, the smallest third of the first values is zero."""

    def start(self):
        first = super().start()
        self.kept = abs(first) > np.quantile(abs(first), 1 / 3)
        return first

    def train(self, x, call):
        return super().train(x, call) * (self.kept | (call < 2))

    def check_server(self, run, preset):
        assert not any(model[~self.kept].any() for model in run.models[2:])

    def check_received(self, seen, exact, index, preset):
        assert index < 2 or ((seen == 0) == (exact == 0)).all()


class Positive(Kind):
    def start(self):
        return self.scale * np.exp(2 * self.noise())

    def train(self, x, call):
        return x * np.exp(0.2 * self.noise())

    def check_server(self, run, preset):
        for model, mean in zip(run.models[1:], run.means(), strict=True):
            np.testing.assert_allclose(model, mean, rtol=0.04)

    def check_received(self, seen, exact, index, preset):
        np.testing.assert_allclose(seen, exact, rtol=1 / 64)


class Negative(Positive):
    def start(self):
        return -super().start()


class Probabilities(Kind):
    def start(self):
        return self.rng.uniform(0, 1, self.shape)

    def train(self, x, call):
        return np.clip(x + 0.02 * self.noise() + 0.1 * (x - 0.5), 0, 1)

    def check_server(self, run, preset):
        for model, mean in zip(run.models[1:], run.means(), strict=True):
            assert 0 <= model.min() <= model.max() <= 1 + 1e-6
            assert (model[mean == 0] == 0).all()
            np.testing.assert_allclose(model[mean == 1], 1, rtol=1e-6)
            np.testing.assert_allclose(model, mean, atol=0.03)

    def check_received(self, seen, exact, index, preset):
        assert 0 <= seen.min() <= seen.max() <= max(exact.max(), 1)


class Counts(Kind):
    def start(self):
        return np.rint(1000 * self.noise())

    def train(self, x, call):
        return np.rint(x) + self.rng.integers(-3, 4, self.shape)

    def check_server(self, run, preset):
        np.testing.assert_allclose(run.models[1:], run.means(), rtol=1e-6, atol=1e-4)

    def check_received(self, seen, exact, index, preset):
        np.testing.assert_allclose(seen, exact, rtol=3e-6)


class Mask(Counts):
    def start(self):
        return np.where(self.noise() > 0, 0.3 * self.scale, -1.1 * self.scale)

    def train(self, x, call):
        return self.start()


class Replaced(Kind):
    """As a moment is, or another layer in the same position."""

    def train(self, x, call):
        return self.unit * self.noise() ** 3 * 10.0 ** (call % 3 - 1)

    def check_server(self, run, preset):
        for model, mean, replies in zip(run.models[1:], run.means(), run.replies, strict=True):
            assert (abs(model - mean) <= np.mean(np.abs(replies), axis=0) / 30).all()

    def check_received(self, seen, exact, index, preset):
        if index:
            np.testing.assert_allclose(seen, exact, rtol=1 / 64)


class Frozen(Kind):
    """Half its values are a large constant, as in an attention mask."""

    def start(self):
        return np.where(self.noise() > 0, -1e4 * self.scale, super().start())

    def train(self, x, call):
        return x

    def check_server(self, run, preset):
        np.testing.assert_allclose(run.models[-1], run.models[0], rtol=1e-5)

    def check_received(self, seen, exact, index, preset):
        np.testing.assert_allclose(seen, exact, rtol=1 / 64)


class Offset(Kind):
    def start(self):
        self.offset = 3000 * self.by_line(
            np.ones, lambda n: (-1.0) ** np.arange(n) if not is_vector(self.shape) else np.ones(n)
        )
        return (self.offset + self.noise()) * self.scale

    def train(self, x, call):
        return x + 0.1 * self.scale * self.noise()

    def check_received(self, seen, exact, index, preset):
        assert abs(seen - exact).max() <= 0.05 * self.scale


class Precise(Slow):
    """Only float64 can show how it moves."""

    pace = 1e-10

    def __init__(self, rng, shape, scale, dtype):
        super().__init__(rng, shape, scale, np.float64)


KINDS = [
    *(Kind, Slow, Uneven, OneLargeRow, SlowRows, Untouched, Decayed, Pruned, Positive, Negative),
    *(Probabilities, Counts, Mask, Replaced, Frozen, Offset, Precise),
]


class Run:
    """One tensor through a run. ``seen`` and ``replies`` are by round, and then by client."""

    def __init__(self, lab, name):
        self.models = [model[name].astype(float) for model in lab.models]
        self.seen = [model[name].astype(float) for model in lab.seen[0]]
        self.replies = [
            [lab.replied[c][r][name].astype(float) for c in range(CLIENTS)] for r in range(ROUNDS)
        ]

    def means(self):
        return [np.mean(replies, axis=0) for replies in self.replies]

    def errors_and_updates(self):
        """Return each round's error in the aggregate, and one client's update."""
        moves = np.diff(self.models, axis=0)
        errors = [
            move - (mean - seen)
            for move, mean, seen in zip(moves, self.means(), self.seen, strict=True)
        ]
        return errors, [
            replies[0] - seen for replies, seen in zip(self.replies, self.seen, strict=True)
        ]


def check(kinds, names, preset):
    tensors = dict(zip(names, kinds, strict=False))

    def train(model, client, call):
        return {
            n: kind.train(model[n].astype(float), call).astype(kind.dtype)
            for n, kind in tensors.items()
        }

    lab = Lab(train, CLIENTS)
    start = {name: kind.start().astype(kind.dtype) for name, kind in tensors.items()}
    lab.run(start, ROUNDS, FedAvg(fraction_evaluate=0), preset=preset, seed=0)
    for name, kind in tensors.items():
        run = Run(lab, name)
        try:
            kind.check_server(run, preset)
            for index, (seen, exact) in enumerate(zip(run.seen, run.models, strict=False)):
                kind.check_received(seen, exact, index, preset)
        except AssertionError as error:
            error.add_note(
                f"{name!r} is {type(kind).__name__} {kind.shape} {kind.scale} {kind.dtype}"
            )
            raise


NAMES = [
    [str(i) for i in range(9)],
    [f"layer{i}.weight" for i in range(9)],
    [f"bn{i}.running_var" for i in range(9)],
]
TENSORS = st.tuples(
    st.sampled_from(KINDS),
    st.sampled_from(SHAPES),
    st.sampled_from([1e-9, 1e-3, 0.05, 1, 700, 1e7]),
    st.sampled_from([np.float32, np.float32, np.float64]),
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None, phases=[Phase.generate])
@given(
    st.lists(TENSORS, min_size=1, max_size=5),
    st.sampled_from(NAMES),
    st.sampled_from(["balanced", "max"]),
    st.integers(0, 1000),
)
def test_any_record_keeps_its_promises(tensors, names, preset, seed):
    rng = np.random.default_rng(seed)
    check([kind(rng, *rest) for kind, *rest in tensors], names, preset)


@pytest.mark.parametrize(("kind", "shape"), [(Slow, (40, 60)), (OneLargeRow, (400, 3))])
def test_a_fast_tensor_does_not_coarsen_the_downlink_of_the_rest(kind, shape):
    rng = np.random.default_rng(83)
    others = [Kind(rng, (40, 60), scale, np.float32) for scale in (1e-9, 1e-3)]
    check([*others, kind(rng, shape, 1e-9, np.float32)], NAMES[0], "max")


@pytest.mark.parametrize("preset", ["balanced", "max"])
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_each_kind_beside_a_larger_weight(kind, preset):
    rng = np.random.default_rng(0)
    kinds = [kind(rng, shape, 0.05, np.float32) for shape in SHAPES[:4]]
    check([*kinds, Kind(rng, (150, 150), 30, np.float32)], NAMES[0], preset)


@pytest.mark.parametrize("seed", [0, 3, 7])
def test_a_few_large_lines_do_not_get_rare_huge_steps(seed):
    rng = np.random.default_rng(seed)
    kinds = [Uneven(rng, shape, 0.05, np.float32) for shape in SHAPES[:4]]
    check([*kinds, Kind(rng, (150, 150), 30, np.float32)], NAMES[0], "max")
