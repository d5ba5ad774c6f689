"""A real SuperLink and two SuperNodes, with a relay between them."""

from pathlib import Path

import pytest

from fedcomp_simulations.launch import deploy

APP = Path(__file__).parents[2] / "simulations" / "traffic-app"


@pytest.mark.slow
@pytest.mark.long
def test_differences_cross_the_wire_and_the_apps_state_survives():
    """At 10 million parameters, fedcomp's state is in a file."""
    first, second = deploy.rounds(APP, "balanced", megabytes=40, count=2)
    assert (first["remembered"], second["remembered"]) == ([1, 1], [2, 2])
    assert second["bytes_down"] < first["bytes_down"] / 2
    for way in "up", "down":
        framing = second[f"wire_{way}"] - second[f"bytes_{way}"]
        assert 0 < framing < 20_000 + second[f"bytes_{way}"] / 50
        assert second[f"wire_{way}"] < second[f"float32_{way}"] / 8
