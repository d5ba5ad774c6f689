"""Adding payloads as integers."""

import numpy as np
import pytest

import fedcomp
from fedcomp._compressors.summable.maxnorm import max_norm_methods
from fedcomp_kernels.cpu.shuffle import shuffled
from helpers import BUILT_IN, normal, round_trip, tamper

SHARED = [name for name in BUILT_IN if max_norm_methods(fedcomp.from_spec(name))]


def update(client):
    return {
        "weight": normal(12, 25, seed=client),
        "frozen": np.zeros(40, np.float32) if client % 3 else normal(40, seed=[1, client]),
        "half": normal(30, seed=[2, client]),
        "count": np.array(client),
    }


def options(name):
    return "norm=3.5" + (", k=100, round=4, rescale=true" if "rand_k" in name else "")


@pytest.mark.parametrize(
    ("spec", "clients"),
    [
        *((f"{name}({options(name)})", 40) for name in SHARED),
        ("qsgd_max_norm_two_scale(norm=3.5)", 1000),
        ("qsgdbp_all_reduce(norm=3.5, clients=1000000)", 1000),
        ("qsgdbp_all_reduce(norm=3.5, clients=1500)", 50),
        ("max_norm(16, norm=3.5, coder=entropy)", 50),
        ("feedback(inner=max_norm(2, norm=3.5, k=99))", 50),
    ],
)
def test_the_integer_sum_is_the_sum_of_the_decoded_updates(spec, clients):
    payloads = [fedcomp.encode(update(c), spec, seed=c) for c in range(clients)]
    weights = np.random.default_rng(0).integers(0, 1000, clients)
    total = fedcomp.decode_sum(iter(payloads), weights)
    decoded = [fedcomp.decode(payload) for payload in payloads]
    assert list(total) == list(update(0))
    for name, found in total.items():
        terms = np.array([w * d[name].astype(float) for w, d in zip(weights, decoded, strict=True)])
        # Each decoded term has been rounded to float32, and the integer sum has not.
        assert (abs(found - terms.sum(axis=0)) <= 2**-24 * abs(terms).sum(axis=0)).all()


@pytest.mark.parametrize("coder", ["fixed", "entropy", "lanes, clients=1000"])
def test_the_largest_integers_and_weights_add_exactly(coder):
    x = np.float32([65535, -65535, 1, 0] * 25)
    payload = fedcomp.encode({"x": x}, f"max_norm(16, norm=65535, coder={coder})")
    for weights in [1] * 1000, [2**27, 3] * 500:
        total = fedcomp.decode_sum([payload] * 1000, weights)["x"]
        assert total.tolist() == [sum(weights) * int(value) for value in x]


def payload(spec="qsgd_max_norm(norm=9)", **arrays):
    return fedcomp.encode(arrays or {"x": normal(99)}, spec)


@pytest.mark.parametrize(
    ("second", "weights", "cause"),
    [
        (payload("topk(0.5)"), None, "'x' of payload 1 cannot be summed: topk.* its own scales"),
        (payload("qsgd_max_norm(4, norm=9)"), None, "an earlier one uses"),
        (payload(x=normal(98)), None, r"its shape is \(98,\)"),
        (payload(y=normal(99)), None, "only one of payloads 0 and 1 has the tensor 'x'"),
        (payload(), [1], "one weight for each"),
        (payload(), [1, 2, 3], "one weight for each"),
        (payload(), [1, 0.5], "whole number"),
        (payload(), [1, -1], "whole number"),
        (payload(), [1, 2**47], "add up to more"),
        (payload()[:-1], None, "payload 1: the payload is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_summed_is_refused(second, weights, cause):
    with pytest.raises(ValueError, match=cause):
        fedcomp.decode_sum([payload(), second], weights)


def test_clients_that_measured_their_own_norms_are_refused():
    with pytest.raises(ValueError, match="same norm="):
        fedcomp.decode_sum([payload("qsgd_max_norm", x=normal(99, seed=s)) for s in range(2)])
    with pytest.raises(ValueError, match="no payloads"):
        fedcomp.decode_sum([])


def test_a_lane_that_would_spill_into_its_neighbour_is_refused():
    def fill(body):
        lanes = body[1][0][3][4]
        lanes[1] = b"\xff" * len(lanes[1])

    with pytest.raises(fedcomp.PayloadError, match="an integer lies outside"):
        fedcomp.decode_sum([tamper(payload("qsgdbp_all_reduce(norm=9, clients=4)"), fill)])


def test_what_a_given_norm_clips_is_carried_once():
    for spec in "qsgd_max_norm(norm=1)", "feedback(inner=qsgd_max_norm(norm=1))":
        state, sent = {}, 0
        for x in [3, -2, 1], *[[0, 0, 1]] * 4:
            sent += round_trip(spec, np.float32(x), state=state)
        assert sent.tolist() == [3, -2, 5]
        assert not any(x.any() for x in state.values())


@pytest.mark.parametrize("name", [name for name in SHARED if "biased" not in name])
def test_the_mean_of_many_clients_converges_on_their_update(name):
    x, clients = normal(200), 400
    norm = float(np.linalg.norm(x)) if "nuqsgd" in name else 4
    bits = "[2, 4]" if name.endswith("scale") else 2
    blocks = ", k=50, rescale=true" if "rand_k" in name else ""
    payloads = [
        fedcomp.encode({"x": x}, f"{name}({bits}, norm={norm}{blocks})", seed=seed)
        for seed in range(clients)
    ]
    spread = np.std([fedcomp.decode(payload)["x"] for payload in payloads], axis=0, dtype=float)
    scores = (fedcomp.decode_sum(payloads)["x"] / clients - x)[spread > 0] / spread[spread > 0]
    assert clients * np.mean(scores**2) < 1.4


@pytest.mark.parametrize("total", [1, 2, 5, 256, 257, 100_003])
def test_the_shuffle_is_a_permutation_with_an_inverse(total):
    order = shuffled(np.arange(total), total, 7)
    assert sorted(order) == list(range(total))
    assert shuffled(order, total, 7, inverse=True).tolist() == list(range(total))
    if total > 1000:
        assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.02
        assert abs(np.corrcoef(order, shuffled(np.arange(total), total, 8))[0, 1]) < 0.02


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("max_norm([4, 4])", "different numbers"),
        ("max_norm(17)", "from 1 to 16"),
        ("nuqsgd_max_norm([2, 4])", "need uniform levels"),
        ("qsgd_max_norm(rescale=true)", "blocks of k"),
        ("qsgd_max_norm(clients=4)", "coder=lanes"),
        ("qsgd_max_norm(nrom=4)", "did you mean norm"),
    ],
)
def test_senseless_arguments_are_refused(spec, cause):
    with pytest.raises(ValueError, match=cause):
        fedcomp.from_spec(spec)
