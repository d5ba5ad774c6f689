"""How the grid of a secure sum follows the controller's plan and the earlier sums."""

from fedcomp._control.plan import Conditions, Noise, Reason, RoundPlan, TensorPlan
from fedcomp._secagg.forecast import Forecast
from fedcomp._tuning import BALANCED, SECAGG
from helpers import normal
from thresholds import guards

MODEL = {"w": normal(200, 250)}


def planned(noise=0.5, weights=([1],)):
    """Return the plan after a sum for each list of weights. Each needed a norm of 0.01."""
    tensor = TensorPlan(Reason.WEIGHT, Reason.WEIGHT, noise=Noise(most=noise))
    asked, forecast = RoundPlan(Conditions(), {"w": tensor}, 6), Forecast(0, 8, 1000)
    forecast.begin(10)
    for each in weights:
        forecast.learn(forecast.plan(MODEL, asked), {"w": 0.01}, each)
    return forecast.plan(MODEL, asked)


@guards(SECAGG, headroom=1)
def test_the_grid_holds_a_change_that_is_half_as_large_again_as_the_last():
    assert 0.015 < planned().norms[0] < 0.03


@guards(SECAGG, weight_memory=0)
def test_a_heavy_client_that_skips_rounds_still_fits_when_it_comes_back():
    assert planned(weights=[[500], *[[1]] * 5]).unit > 400


@guards(SECAGG, weight_memory=1)
def test_one_that_never_comes_back_is_forgotten():
    assert planned(weights=[[500], *[[1]] * 200]).unit < 20


@guards(SECAGG, noise_of_8_bits=0)
@guards(BALANCED, summed_bits=8)
def test_the_less_noise_is_earned_the_more_bits_are_summed():
    bits = [plan.counts[0] * plan.widths[0] / 50_000 for plan in map(planned, (3.5, 0.5, 0.001))]
    assert bits == [2, 13, 21]
