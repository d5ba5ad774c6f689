"""Rule 4: a client's arrays reach another only through the models that the strategy publishes."""

from dataclasses import replace

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from bare import FEDAVG, Bare
from fedcomp._control.traits import Aggregation, Clipping
from helpers import drift, normal, pulled

START = {"w": normal(70, 80, scale=0.1), "v": normal(40, 50, seed=1), "b": normal(400, seed=2)}
ODD_REPLIES = {
    "as sent": lambda x, seed: x,
    "huge": lambda x, seed: x + normal(*x.shape, seed=seed, scale=1e4),
    "minute": lambda x, seed: x + normal(*x.shape, seed=seed, scale=1e-7),
    "replaced": lambda x, seed: normal(*x.shape, seed=seed),
    "solved": lambda x, seed: START["w"] if x.shape == (70, 80) else x,
    "sparse": lambda x, seed: x * (normal(*x.shape, seed=seed) > 0),
    "whole": lambda x, seed: np.rint(9 * x),
    "NaN": lambda x, seed: x * np.nan,
    "float64": lambda x, seed: x + normal(*x.shape, seed=seed, scale=0.01, dtype=float),
}
PRIVATE = replace(FEDAVG, clipping=Clipping.SERVER, privacy_wrapper="a wrapper")
OPTIONS = [
    {},
    {"preset": "max"},
    {"aggregation": "changes"},
    {"uplink": "feedback(topk)", "downlink": "quantize"},
    {"traits": replace(FEDAVG, aggregation=Aggregation.OTHER)},
    {"traits": PRIVATE},
]


def downloads(train, models, **options):
    """Publish these models whatever the replies are. Return what nodes 1 and 2 were sent."""
    run = Bare(train, **options)
    for model in models:
        run.exchange(model)
    return run.downloads[1], run.downloads[2]


def models_of(train):
    (run := Bare(train)).run(START, 4)
    return run.models


@settings(derandomize=True, deadline=None, max_examples=40, database=None, phases=[Phase.generate])
@given(
    st.lists(st.sampled_from([None, *ODD_REPLIES]), min_size=5, max_size=5),
    st.sampled_from(OPTIONS),
    st.sampled_from([0, 0.05, 1]),
)
def test_no_reply_changes_a_byte_that_another_client_is_sent(kinds, options, stiffness):
    usual = pulled(START, stiffness, 0.01)

    def odd(model, client, call):
        if client or not (kind := kinds[call - 1]):
            return usual(model, client, call)
        return {name: ODD_REPLIES[kind](x, call) for name, x in model.items()}

    models = models_of(usual)
    assert downloads(odd, models, **options) == downloads(usual, models, **options)


def test_the_weights_count_unless_there_is_a_privacy_wrapper():
    models = models_of(drift)
    for traits, are_equal in (FEDAVG, False), (replace(FEDAVG, privacy_wrapper="a wrapper"), True):
        even, uneven = (downloads(drift, models, traits=traits, weights=[w, 1, 1]) for w in (1, 99))
        assert (even == uneven) == are_equal
