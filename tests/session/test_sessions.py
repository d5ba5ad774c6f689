"""The protocol without Flower: faults on the way, and peers of another release."""

import subprocess
import sys
from pathlib import Path

import pytest

import fedcomp
from bare import Bare
from fedcomp._session.config import Config
from fedcomp._wire.envelope import Kind, seal
from helpers import assert_same_model, normal, relative_error

GOAL, START = {"w": normal(60, 70)}, {"w": normal(60, 70, seed=1)}


def descend(model, client, call):
    return {"w": model["w"] + (GOAL["w"] - model["w"]) / 5}


@pytest.mark.recovers
@pytest.mark.parametrize("uplink", [None, "qsgd_max_norm", "feedback(quantize)"])
def test_a_federation_trains_through_a_lost_state_and_a_lost_reply(uplink):
    run = Bare(descend, uplink=uplink)
    model = run.run(START, 5)
    run.storages[0].clear()
    run.lost.add(1)
    assert relative_error(run.run(model, 20)["w"], GOAL["w"]) < 1e-4
    assert [len(run.decoded[node]) for node in range(3)] == [25, 24, 25]


@pytest.mark.recovers
@pytest.mark.parametrize("junk", [b"", b"\x93\x01\x02\x03", bytes(999), "cut"])
def test_state_that_cannot_be_read_costs_one_download(junk):
    model = (run := Bare(nodes=2)).run(START, 3)
    for key, data in run.storages[0].items():
        run.storages[0][key] = data[:-9] if junk == "cut" else junk
    run.run(model, 2)
    assert len(run.downloads[0]) == len(run.downloads[1]) + 1
    for ours, theirs in zip(run.seen[0], run.seen[1], strict=True):
        assert_same_model(ours, theirs)


@pytest.mark.slow
def test_such_a_federation_never_imports_flower():
    script = "import sys, bare, helpers; bare.Bare().run(helpers.small_model(), 2)"
    command = [sys.executable, "-c", f"{script}; print(*sys.modules)"]
    loaded = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[1]).split()
    assert "fedcomp._session.exchange" in loaded
    assert "flwr" not in loaded


@pytest.mark.parametrize("mark", [b"\xc4", b"\xff"])
def test_an_unknown_coder_is_not_read_as_another(mark):
    data = seal(Kind.TENSORS, [["entropy"], [["x", 0, [99], [1, 0x3F80, mark + bytes(9)]]]])
    with pytest.raises(fedcomp.PayloadError, match=f"mark {mark.hex()} is unknown: upgrade"):
        fedcomp.decode(data)


def test_a_config_cannot_be_changed():
    with pytest.raises(AttributeError):
        Config.build().uplink = None
