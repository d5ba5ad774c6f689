"""Runs that go on: on the same wrapper, and in a new process with new contexts."""

import copy
import json
import pickle

import numpy as np
import pytest
from flwr.app import RecordDict
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import FedAdam, FedAvg

import fedcomp
from fedcomp._flower.records import to_arrays, to_record
from fedcomp._session.state_folder import StateFolder
from fedcomp_client import spill, storage
from helpers import assert_same_model, normal, relative_error, small_model
from lab import FIRST, Lab, exchange
from legacy_lab import LegacyLab, as_parameters

START = {"w": normal(300, 400, scale=0.02), "b": normal(400, seed=1), "n": np.array(0)}


def train(model, client, call):
    steps = {name: normal(*model[name].shape, seed=[client, call], scale=3e-4) for name in "wb"}
    return {"n": model["n"] + 1} | {name: model[name] + step for name, step in steps.items()}


@pytest.fixture(autouse=True)
def node_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCOMP_STATE_DIR", str(tmp_path / "nodes"))
    return tmp_path / "nodes"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "server"


def new_run(lab, *, renames=False):
    """Flower gives each run new contexts, and a restarted SuperNode a new id."""
    contexts = lab.federation.contexts
    for node, context in list(contexts.items()):
        context.state, context.run_id = RecordDict(), context.run_id + 1
        if renames:
            context.node_id += 100
            contexts[context.node_id] = contexts.pop(node)


def total(strategy):
    return strategy.traffic.bytes_up + strategy.traffic.bytes_down


def downloads(lab):
    return [tally.bytes_down for tally in lab.strategy.traffic.rounds]


@pytest.mark.parametrize("inner", [FedAvg, FedAdam])
@pytest.mark.parametrize("in_new_processes", [False, True])
def test_twenty_starts_cost_about_as_much_as_one(inner, in_new_processes, folder):
    def make():
        settings = {"eta": 3e-4} if inner is FedAdam else {}
        return inner(fraction_evaluate=0, **settings)

    once, lab, model, kept = Lab(train), Lab(train), to_record(START), make()
    expected = once.run(START, 20, make(), seed=0)
    strategy = fedcomp.CompressedStrategy(kept, seed=0)
    for _ in range(20):
        if in_new_processes:
            strategy = fedcomp.CompressedStrategy(kept, seed=0, state_dir=folder)
            new_run(lab)
        model = strategy.start(lab.federation, model, 1).arrays
    assert len(strategy.traffic.rounds) == 20
    assert total(strategy) < (1.1 if inner is FedAvg else 1.3) * total(once.strategy)
    assert relative_error(to_arrays(model)["w"], expected["w"]) < 0.02


@pytest.mark.parametrize("renames", [False, True])
@pytest.mark.parametrize("age", [0, 1, 3])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_new_run_builds_on_what_nodes_hold(
    folder, node_folder, monkeypatch, renames, age, is_large
):
    monkeypatch.setattr(storage, "_MOST_IN_CONTEXT", 100 if is_large else 2**23)
    lab = Lab(train)
    lab.run(START, 12, state_dir=folder)
    before, checkpoint = downloads(lab), lab.models[-1 - age]
    new_run(lab, renames=renames)
    lab.run(checkpoint, 2, state_dir=folder)
    assert downloads(lab)[:12] == before
    assert downloads(lab)[12] < 2 * before[-1] < before[0]
    assert relative_error(lab.seen[0][-2]["w"], checkpoint["w"]) < 0.02
    assert lab.seen[0][-2]["n"] == checkpoint["n"]
    files = list(node_folder.iterdir())
    assert (len(files), len({path.stat().st_ino for path in files})) == (3, 1)


def test_a_node_that_had_missed_rounds_gets_a_difference_after_the_restart(folder):
    lab, model = Lab(train), START
    grid = lab.grid(state_dir=folder)
    for number in range(30):
        model = exchange(grid, model, [0, 1] if number < 26 else [0])[0]
    new_run(lab)
    grid = lab.grid(state_dir=folder)
    exchange(grid, model, [1])
    first, *_, last = (tally.bytes_down for tally in grid.traffic.rounds)
    assert last < first / 4


def test_a_legacy_strategy_resumes(folder):
    lab, model = LegacyLab(), small_model()
    for _ in range(2):
        new_run(lab)
        inner = legacy.FedAvg(initial_parameters=as_parameters(model))
        model = lab.run(inner, 3, {"state_dir": folder})
    assert len(downloads(lab)) == 6
    assert downloads(lab)[3] < downloads(lab)[0] / 2


def harm_each(folder):
    for path in folder.glob("*.piece"):
        path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.parametrize(
    ("harm", "model", "inner", "words"),
    [
        (harm_each, None, FedAvg, "damaged"),
        (lambda x: next(x.glob("*.piece")).unlink(), None, FedAvg, "No such file"),
        (lambda x: (x / "fedcomp.index").write_text("../../passwd"), None, FedAvg, "damaged"),
        (lambda x: StateFolder(x).commit(b"\x81\xa7release\xa30.1"), None, FedAvg, "0.1 wrote"),
        (None, START | {"w": normal(300, 400, seed=9, scale=0.02)}, FedAvg, "another model"),
        (None, START | {"w": normal(400, 400, scale=0.02)}, FedAvg, "another model"),
        (None, None, FedAdam, "another strategy"),
    ],
)
def test_an_unusable_folder_costs_a_whole_download_and_one_warning(
    folder, caplog, harm, model, inner, words
):
    lab, fresh = Lab(train), Lab(train)
    last = lab.run(START, 4, state_dir=folder)
    if harm:
        harm(folder)
    new_run(lab)
    lab.seen.clear()
    caplog.clear()
    found = lab.run(model or last, 3, inner(fraction_evaluate=0), state_dir=folder, seed=0)
    (warning,) = (
        record.message
        for record in caplog.records
        if record.levelname == "WARNING" and "state" in record.message
    )
    assert words in warning
    assert len(downloads(lab)) == 3
    expected = fresh.run(model or last, 3, inner(fraction_evaluate=0), seed=0)
    assert_same_model(lab.seen[0][0], fresh.seen[0][0])
    assert relative_error(found["w"], expected["w"]) < 1e-3
    new_run(lab)
    lab.run(found, 1, inner(fraction_evaluate=0), state_dir=folder)
    assert len(downloads(lab)) == 4


def test_the_same_wrapper_takes_another_model_as_a_new_one():
    lab, fresh, other = Lab(train), Lab(train), START | {"w": normal(300, 400, seed=9)}
    lab.run(START, 8)
    lab.strategy.start(lab.federation, to_record(other), 1)
    fresh.run(other, 1)
    assert_same_model(lab.seen[0][-1], fresh.seen[0][0])
    assert downloads(lab)[-1] == pytest.approx(downloads(fresh)[0], rel=0.01)


def test_saving_costs_about_a_download_and_the_folder_stays_small(folder, monkeypatch):
    written, write = [], StateFolder._write
    monkeypatch.setattr(StateFolder, "_write", lambda *x: written.append(len(x[2])) or write(*x))
    (folder / "notes.piece").parent.mkdir()
    (folder / "notes.piece").touch()
    lab, model = Lab(train), START
    grid = lab.grid(state_dir=folder)
    for _ in range(100):
        model = exchange(grid, model, [0])[0]
    assert sum(written) < 2.6 * grid.traffic.bytes_down
    assert sum(x.stat().st_size for x in folder.iterdir()) < 5 * grid.traffic.rounds[0].bytes_down
    assert (folder / "notes.piece").exists()
    assert {x.stat().st_mode & 0o77 for x in folder.iterdir() if x.stem != "notes"} == {0}


def test_a_full_disk_costs_one_warning_and_no_round(folder, monkeypatch, caplog):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(StateFolder, "_write", full)
    found = Lab(train).run(START, 4, state_dir=folder, seed=0)
    assert relative_error(found["w"], Lab(train).run(START, 4, seed=0)["w"]) < 1e-4
    assert caplog.text.count("could not be saved") == 1


def test_a_node_finds_nothing_for_a_server_without_the_folders_secret(folder, tmp_path):
    """The two servers publish the same versions, so the second names those that nodes have."""
    lab = Lab(train)
    exchange(lab.grid(state_dir=folder), START, [1])
    new_run(lab)
    other = lab.grid(state_dir=tmp_path / "other")
    model = exchange(other, START, [0])[0]
    before = other.traffic.bytes_down
    exchange(other, model, [1])
    assert other.traffic.bytes_down > 1.9 * before


def test_a_file_is_shared_only_if_it_is_really_the_same(node_folder):
    first = spill.Token.new()
    second, third = (spill.Token.new()._replace(content=first.content) for _ in range(2))
    for data, token in (b"mine", first), (b"mine", second), (b"ours", third):
        spill.write([data], token)
    assert first.path.samefile(second.path)
    spill.remove(first)
    assert (bytes(spill.read(second)), bytes(spill.read(third))) == (b"mine", b"ours")


@pytest.mark.parametrize("value", ["a file", "a file/below", 3])
def test_a_state_dir_that_cannot_be_is_refused(value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a file").touch()
    with pytest.raises((ValueError, TypeError), match="state_dir must be"):
        fedcomp.CompressedStrategy(FedAvg(), state_dir=value)


@pytest.mark.parametrize("clone", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
@pytest.mark.parametrize("options", [{}, {"uplink": "feedback(inner=topk(0.1))", "ratio": 20}])
def test_a_wrapper_can_be_pickled_and_goes_on(clone, options, folder):
    lab = Lab(train)
    model = lab.run(START, 4, state_dir=folder, **options)
    twin = clone(lab.strategy)
    assert (twin.traffic, twin.fraction_evaluate) == (lab.strategy.traffic, 0)
    twin.start(lab.federation, to_record(model), 1)
    first, *_, last = (tally.bytes_down for tally in twin.traffic.rounds)
    assert (len(twin.traffic.rounds), len(downloads(lab))) == (5, 4)
    assert last < first / 2
    assert isinstance(clone(fedcomp.CompressedStrategy(legacy.FedAvg())), legacy.Strategy)


def test_the_report_covers_every_start(folder, tmp_path):
    lab, model = Lab(train), to_record(START)
    for start in 0, 3:
        new_run(lab)
        strategy = fedcomp.CompressedStrategy(FedAvg(fraction_evaluate=0), state_dir=folder)
        score = lambda number, _, start=start: {"score": start + number}  # noqa: E731
        model = strategy.start(lab.federation, model, 3, evaluate_fn=score).arrays
    fedcomp.write_report(strategy, tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    (points,) = (metric["points"] for metric in report["metrics"])
    assert [(x["round"], x["value"]) for x in points] == [(n, n) for n in range(7)]
    assert sum(x["bytes_up"] for x in report["clients"]) == strategy.traffic.bytes_up
    assert 0 <= report["outside_layers"]["bytes_up"] < strategy.traffic.bytes_up / 20
    assert {x["node"]: x["partition_id"] for x in report["clients"]}[str(FIRST)] == "0"
