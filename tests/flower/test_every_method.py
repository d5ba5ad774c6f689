"""Each compressor through Flower, in both directions."""

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

import fedcomp
from helpers import (
    BUILT_IN,
    SPECS,
    assert_identical,
    assert_same_model,
    is_signed,
    normal,
    relative_error,
    round_trip,
    small_model,
)
from lab import Lab, exchange

WEIGHT = "layer.weight"


@pytest.mark.parametrize("spec", list(filter(is_signed, SPECS)))
def test_as_an_uplink_it_does_what_it_does_alone(spec):
    lab, model = Lab(), {WEIGHT: normal(150, 200, scale=0.1)}
    grid = lab.grid(uplink=spec, downlink="raw")
    received = exchange(grid, model, [0])[0][WEIGHT] - model[WEIGHT]
    update = lab.replied[0][0][WEIGHT] - model[WEIGHT]
    alone = fedcomp.encode({WEIGHT: update}, spec, seed=0)
    expected = relative_error(fedcomp.decode(alone)[WEIGHT], update)
    assert relative_error(received, update) == pytest.approx(expected, rel=0.3, abs=1e-9)
    # With several scales, the client first proposes its mask in an exchange of its own.
    scales = np.size(getattr(fedcomp.from_spec(spec), "bits", 1))
    proposal = update.size * np.log2(scales) / 8
    assert grid.traffic.bytes_up < 1.03 * len(alone) + 100 + proposal


def follow(spec):
    """Return each round's error, and how much of the gap to the model each round closed."""
    lab, model = Lab(), {WEIGHT: normal(40, 40, scale=0.1)}
    grid, errors, closed = lab.grid(downlink=spec), [], []
    for step in range(24):
        model = {WEIGHT: model[WEIGHT] + normal(40, 40, seed=step + 1, scale=0.005)}
        exchange(grid, model, [0, 1] if step % 6 == 5 else [0], "evaluate")
        errors.append(relative_error(lab.evaluated[0][-1][WEIGHT], model[WEIGHT]))
        if step:
            closed.append(
                1 - errors[-1] / relative_error(lab.evaluated[0][-2][WEIGHT], model[WEIGHT])
            )
    assert_same_model(lab.evaluated[1][-1], lab.evaluated[0][-1])
    return errors, np.median(closed)


@pytest.mark.parametrize("spec", [*filter(is_signed, BUILT_IN), "qsgd(2)", "nuqsgd_mod(2)"])
def test_as_a_downlink_it_never_drifts(spec):
    errors, closed = follow(spec)
    assert max(errors) < 0.025
    # The server falls back on a lattice now and then, but most rounds are the compressor's work.
    gap = normal(40, 40, scale=0.005)
    alone = round_trip(spec, gap, seed=0)
    assert closed > max(
        0.5 * np.vdot(alone, gap) ** 2 / np.vdot(alone, alone) / np.vdot(gap, gap), 0.001
    )


@fedcomp.register("decodes_to_zeros")
class DecodesToZeros(fedcomp.Compressor):
    def compress_array(self, x, seed):
        return []

    def decompress_array(self, parts, shape):
        return np.zeros(shape)


def test_a_downlink_that_sends_nothing_is_caught_by_the_lattice():
    errors, closed = follow("decodes_to_zeros")
    assert max(errors) < 0.025
    assert closed == 0


@pytest.mark.parametrize("direction", ["uplink", "downlink"])
@pytest.mark.parametrize(
    "spec",
    [
        *(s for s in SPECS if not is_signed(s)),
        "topk(values=spike_packing)",
        "standard_policy(second_moment_4bit)",
    ],
)
def test_unsigned_levels_are_refused_before_the_run(direction, spec):
    with pytest.raises(ValueError, match=f"{direction}: .*unsigned levels"):
        fedcomp.CompressedStrategy(FedAvg(), **{direction: spec})


def test_rules_choose_in_both_directions():
    spec = "rules(when(suffix('bias', 'var'), raw), otherwise=terngrad)"
    lab, model = Lab(), {**small_model(), "running_var": 1 + abs(normal(99))}
    grid = lab.grid(uplink=spec, downlink=spec)
    for _ in range(3):
        sent, model = model, exchange(grid, model, [0])[0]
        for name in "layer.bias", "running_var":
            assert_identical(lab.seen[0][-1][name], sent[name])
            assert_identical(model[name], lab.replied[0][-1][name])
    assert np.mean(model[WEIGHT] == sent[WEIGHT]) > 0.5
    assert grid.traffic.rounds[-1].ratio > 14


def test_a_running_maximum_survives_between_messages():
    def train(model, client, call):
        return {WEIGHT: model[WEIGHT] + normal(200, 250, scale=0.01 / call**2)}

    lab, model = Lab(train), {WEIGHT: small_model()[WEIGHT]}
    grid = lab.grid(uplink="quantize(2, tensor, history=true)", downlink="raw")
    first, second = (
        abs(exchange(grid, model, [0])[0][WEIGHT] - model[WEIGHT]).max() for _ in range(2)
    )
    assert second == pytest.approx(first, rel=1e-4)
