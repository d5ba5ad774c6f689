"""Machines and apps that are set up in other ways than ours."""

import gc
import itertools
import os
import sys

import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod

import fedcomp
from fedcomp._flower.records import to_arrays, to_record
from fedcomp.testing import Federation, _flower_internals
from fedcomp_client import spill, storage
from helpers import assert_same_model, drift, relative_error, small_model
from lab import FIRST, Lab, exchange, messages


@pytest.fixture
def state_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_MOST_IN_CONTEXT", 1000)
    monkeypatch.setenv("FEDCOMP_STATE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("uplink", [None, "qsgd_max_norm"])
@pytest.mark.recovers
def test_a_node_whose_disk_does_not_follow_it_recovers(uplink, state_folder, caplog):
    def on_another_machine(message, context, call_next):
        os.environ["FEDCOMP_STATE_DIR"] = str(state_folder / str(next(machines)))
        return call_next(message, context)

    machines, settled = itertools.count(), Lab()
    expected = settled.run(small_model(), 6, uplink=uplink)["layer.weight"]
    lab = Lab(mods=[on_another_machine, fedcomp.compression_mod])
    found = lab.run(small_model(), 6, uplink=uplink)["layer.weight"]
    assert len(lab.models) == 7
    assert all(len(lab.seen[client]) <= 7 for client in range(3))
    assert relative_error(found, expected) < 0.01
    ours, theirs = (x.strategy.traffic.rounds[-1].saving for x in (lab, settled))
    assert ours == pytest.approx(theirs, rel=0.2)
    assert caplog.text.count("keeps losing its state") == 1
    assert "FEDCOMP_STATE_DIR" in caplog.text


def test_a_test_federation_removes_its_own_files_and_no_others(state_folder):
    spill.write([b"another run's"], other := spill.Token.new())
    lab = Lab()
    lab.run(small_model(), 2)
    assert len(list(state_folder.iterdir())) == 4
    del lab
    gc.collect()
    assert [path.stem for path in state_folder.iterdir()] == [str(other)]


def test_the_oldest_state_files_make_room_under_the_cap(state_folder, monkeypatch):
    monkeypatch.setenv("FEDCOMP_STATE_MAX_BYTES", "3.5 kB")
    (mine := state_folder / "notes.state").write_bytes(bytes(9000))
    tokens = []
    for age in range(5, 0, -1):
        tokens.append(spill.Token.new())
        spill.write([bytes(1000)], tokens[-1])
        then = mine.stat().st_mtime - age
        os.utime(state_folder / f"{tokens[-1]}.state", (then, then))
    spill.write([bytes(1000)], tokens[-1])
    assert {path.stem for path in state_folder.iterdir()} == {*map(str, tokens[2:]), "notes"}


@pytest.mark.recovers
def test_a_mod_on_one_function_compresses_that_one_and_breaks_no_other(caplog):
    app, evaluated = ClientApp(), []

    @app.train(mods=[fedcomp.compression_mod])
    def train(message, context):
        trained = to_record(drift(to_arrays(message.content["arrays"]), 0, len(evaluated)))
        return Message(RecordDict({"arrays": trained}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        evaluated.append({name: x.numpy() for name, x in message.content["arrays"].items()})
        return Message(RecordDict({"m": MetricRecord({"loss": 1})}), reply_to=message)

    grid, model = (
        fedcomp.CompressedGrid(Federation(app, 1, raise_errors=False), aggregation="mean"),
        small_model(),
    )
    for _ in range(3):
        model = exchange(grid, model, [0])[0]
        exchange(grid, model, [0], "evaluate")
        assert_same_model(evaluated[-1], model)
    assert grid.traffic.plain_up > 10 * grid.traffic.bytes_up
    assert caplog.text.count("'evaluate' messages are served uncompressed") == 1


@pytest.mark.parametrize("mods", [[], [LocalDpMod(1, 1, 1, 0.1), fedcomp.compression_mod]])
def test_the_test_federation_explains_a_missing_or_misplaced_mod(mods):
    with pytest.raises(TypeError, match=r"no mod had unpacked.*ClientApp\(mods="):
        Lab(mods=mods).run(small_model(), 1)


def test_a_message_that_the_superlink_refuses_gets_an_error_reply():
    lab = Lab(nodes=2)
    push = lab.federation.push_messages
    lab.federation.push_messages = lambda sent: [
        push([m])[0] if m.metadata.dst_node_id == FIRST else "" for m in sent
    ]
    replies = lab.grid().send_and_receive(messages(small_model(), [0, 1]))
    assert [reply.has_error() for reply in replies] == [False, True]


def test_a_private_name_that_flower_has_moved_is_reported():
    with pytest.raises(ImportError, match=r"private Gone, which flwr [\d.]+ has moved"):
        _flower_internals._find("Gone", "nowhere", "common")


def test_a_failed_lazy_import_shows_its_cause(tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("import os\nos.removed_function()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(fedcomp._LAZY, "write_report", "broken")
    with pytest.raises(ImportError, match="removed_function"):
        from fedcomp import write_report  # noqa: F401


def test_a_round_needs_no_call_that_windows_lacks(state_folder, monkeypatch):
    for name in "fork", "killpg", "setsid", "getuid", "sched_getaffinity", "pread", "statvfs":
        monkeypatch.delattr(os, name, raising=False)
    for name in "fcntl", "resource", "pwd":
        monkeypatch.setitem(sys.modules, name, None)
    (lab := Lab()).run({"w": small_model()["layer.weight"].repeat(30, axis=0)}, 2)
    assert lab.strategy.traffic.saving > 5
