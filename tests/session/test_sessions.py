"""The protocol without Flower, and the negotiation of its format."""

import subprocess
import sys
from pathlib import Path

import msgpack
import pytest
from bare_federation import BareFederation, train_through_faults
from fedcomp._wire.versions import VERSION

import fedcomp
from fedcomp._session.config import Config
from fedcomp._wire.envelope import Kind, open_envelope, seal
from helpers import normal


@pytest.mark.recovers
@pytest.mark.parametrize(
    ("uplink", "bound"), [(None, 1), ("qsgd_max_norm", 1e-3), ("feedback(quantize)", 0.01)]
)
def test_a_federation_trains_through_a_lost_state_and_a_lost_reply(uplink, bound):
    assert train_through_faults(uplink=uplink) < bound


@pytest.mark.slow
def test_that_federation_never_imports_flower():
    script = "import sys, bare_federation as b; b.train_through_faults(); print(*sys.modules)"
    folders = [str(Path(__file__).parents[i]) for i in (0, 1)]
    command = [sys.executable, "-c", f"import sys; sys.path += {folders}; {script}"]
    loaded = subprocess.check_output(command, text=True).split()
    assert "fedcomp._session.exchange" in loaded
    assert "flwr" not in loaded


def test_the_server_writes_the_first_format_until_a_client_has_said_what_it_reads():
    federation = BareFederation(nodes=1)
    for _ in range(2):
        federation.round({"w": normal(60, 70)})
    assert [msgpack.unpackb(data)[1] for data in federation.wire] == [1, *[VERSION] * 3]


def test_a_peer_that_reads_later_formats_is_answered_in_ours():
    data = seal(Kind.QUESTION, [], notes={"unknown": [1]})
    assert open_envelope(data, Kind.QUESTION, 0)[1:] == (1, VERSION, {"unknown": [1]})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedcomp._wire.envelope.VERSION", VERSION + 5)
        federation = BareFederation(nodes=1)
        for _ in range(2):
            federation.round({"w": normal(60, 70)})
    assert msgpack.unpackb(federation.wire[-1])[-1][0] == VERSION + 5
    assert max(msgpack.unpackb(data)[1] for data in federation.wire) == VERSION


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_every_version_up_to_ours_is_read(version):
    assert fedcomp.decode(seal(Kind.TENSORS, [[], [["x", 0, [3], [0]]]], version))["x"].size == 3


@pytest.mark.parametrize("mark", [b"\xc3", b"\xff"])
def test_an_unknown_coder_is_not_read_as_another(mark):
    data = seal(Kind.TENSORS, [["entropy"], [["x", 0, [99], [1, 0x3F80, mark + bytes(9)]]]])
    with pytest.raises(fedcomp.PayloadError, match=f"mark {mark.hex()} is unknown: upgrade"):
        fedcomp.decode(data)


def test_a_config_cannot_be_changed():
    with pytest.raises(AttributeError):
        Config.build().uplink = None
