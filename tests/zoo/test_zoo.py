"""Each app of the zoo against its plain twin."""

import functools

import aggregation_apps  # noqa: F401 (importing these fills APPS)
import apps  # noqa: F401
import network_apps  # noqa: F401
import packed_apps  # noqa: F401
import pytest
import science_apps  # noqa: F401
import statistics_apps  # noqa: F401

from zoo import APPS, run

# How many times an app's tolerance each preset may use.
SLACK = {"balanced": 1, "max": 5}


@functools.cache
def plain(kind):
    return run(kind())


@pytest.mark.parametrize("preset", ["balanced", pytest.param("max", marks=pytest.mark.long)])
@pytest.mark.parametrize("kind", APPS, ids=lambda kind: kind.__name__)
def test_it_trains_as_without_compression(kind, preset, caplog):
    first, expected, *_ = plain(kind)
    _, on_server, as_received, saving = run(kind(), preset=preset)
    assert expected < first
    allowed = SLACK[preset] * kind.tolerance * (expected if kind.is_relative else first - expected)
    assert on_server - expected < allowed
    assert as_received - expected < allowed
    assert saving > 0.88 * kind.saving
    assert "likely to suffer" not in caplog.text
