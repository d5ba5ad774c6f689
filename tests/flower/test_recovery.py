"""Lost replies, lost state, large state and mixed fleets."""

import copy
import os
import stat
import time

import bad_day
import numpy as np
import pytest
import xxhash
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import FedAvg

import fedcomp
from fedcomp._flower import records
from fedcomp._session import nodes
from fedcomp._session.exchange import Exchange
from fedcomp._wire.envelope import Kind, seal
from fedcomp.testing import Federation
from fedcomp_client import spill, storage
from helpers import assert_same_model, drift, normal, small_model
from lab import FIRST, Lab, exchange, messages
from legacy_lab import LegacyLab, serve

WEIGHT = "layer.weight"


@pytest.mark.parametrize("options", bad_day.SETTINGS, ids=str)
@pytest.mark.recovers
def test_a_bad_day_gives_no_wrong_model_and_no_stall(options):
    counts = bad_day.simulate(250, options, seed=1)
    assert set(bad_day.FAULTS) <= set(counts)
    assert counts["good replies"] > 150
    assert (counts["killed while saving"] > 3) == ("state_dir" in options)


def halves(updates):
    """Top-k sends half of four values, so each residual can be followed by hand."""
    lab = Lab(lambda model, client, call: {WEIGHT: model[WEIGHT] + updates[call - 1]}, 1)
    grid = lab.grid(uplink="feedback(inner=topk(0.5))", downlink="raw")
    model = {WEIGHT: START}
    return lab, grid, model, lambda: (exchange(grid, model, [0])[0][WEIGHT] - START)[0].tolist()


START = np.arange(-100, 100, dtype=np.float32).reshape(50, 4) + 0.25
UPDATES = np.float32([[8, 7, 2, 1], [0, 0, 4, 4], [0, 0, 0, 0]])


@pytest.mark.parametrize("fate", ["timeout", "damage"])
def test_a_lost_reply_leaves_the_residual_as_it_was(monkeypatch, fate):
    lab, grid, model, send = halves([*UPDATES[:2], np.float32([0, 0, 0.5, 0])])
    assert send() == [8, 7, 0, 0]
    pull = lab.federation.pull_messages

    def damaged(ids):
        (reply,) = pull(ids)
        reply.content["arrays"] = records.pack(b"noise")
        return [reply]

    with monkeypatch.context() as patch:
        patch.setattr(
            lab.federation, "pull_messages", damaged if fate == "damage" else lambda _: []
        )
        assert all(r.has_error() for r in grid.send_and_receive(messages(model, [0]), timeout=0.01))
    assert send() == [0, 0, 2.5, 1]


def test_a_residual_that_arrived_is_not_sent_again_after_a_rollback():
    lab, _, _, send = halves(UPDATES)
    send()
    saved = copy.deepcopy(lab.federation.contexts[FIRST].state)
    assert send() == [0, 0, 6, 5]
    lab.federation.contexts[FIRST].state = saved
    assert send() == [0, 0, 0, 0]


def test_replies_in_flight_together_share_no_residual():
    _, grid, model, send = halves(UPDATES)
    send()
    ids = [id_ for _ in range(2) for id_ in grid.push_messages(messages(model, [0]))]
    sent = [
        reply.content["arrays"][WEIGHT].numpy()[0] - START[0] for reply in grid.pull_messages(ids)
    ]
    assert np.array(sent).tolist() == [[0, 0, 6, 5], [0, 0, 0, 0]]


def test_the_server_forgets_old_nodes_and_still_serves_them(monkeypatch):
    monkeypatch.setattr(nodes, "_MOST_NODES", 3)
    lab, model = Lab(nodes=8), small_model()
    grid = lab.grid()
    for client in [*range(8), 0]:
        model = exchange(grid, model, [client])[client]
    assert len(grid._run.session._nodes) == 3
    assert len(lab.seen[0]) == 2


def test_a_server_restarted_from_its_checkpoint_carries_on():
    lab = Lab()
    checkpoint = lab.run(small_model(), 3, uplink="feedback(inner=topk)")
    lab.run(checkpoint, 2, uplink="feedback(inner=topk)")
    assert [len(lab.seen[client]) for client in range(3)] == [5, 5, 5]
    np.testing.assert_allclose(lab.seen[0][3][WEIGHT], checkpoint[WEIGHT], atol=6e-3)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_MOST_IN_CONTEXT", 10_000)
    monkeypatch.setenv("FEDCOMP_STATE_DIR", str(tmp_path / "state"))
    return tmp_path / "state"


def downloads(grid, count):
    model, sizes = small_model(), []
    for _ in range(count):
        model = exchange(grid, model, [0])[0]
        sizes.append(grid.traffic.rounds[-1].bytes_down)
    return sizes


def test_a_large_state_goes_to_one_private_file(folder):
    lab = Lab()
    context = lab.federation.contexts[FIRST]
    context.state["mine"] = ConfigRecord({"kept": 1})
    first, *later = downloads(lab.grid(), 4)
    assert max(later) < first / 2
    saved = lab.federation.contexts[FIRST].state
    assert saved["mine"]["kept"] == 1
    assert saved["fedcomp"].count_bytes() < 100
    (path,) = folder.iterdir()
    assert (stat.S_IMODE(folder.stat().st_mode), stat.S_IMODE(path.stat().st_mode)) == (
        0o700,
        0o600,
    )


@pytest.mark.parametrize(
    "harm", [lambda p: p.unlink(), lambda p: p.write_bytes(p.read_bytes()[:-1])]
)
@pytest.mark.recovers
def test_a_missing_or_damaged_file_is_mended_in_the_exchange(folder, harm):
    lab = Lab()
    grid = lab.grid()
    model = exchange(grid, small_model(), [0])[0]
    harm(*folder.iterdir())
    assert all(isinstance(reply, dict) for reply in exchange(grid, model, [0, 1]).values())
    assert_same_model(lab.seen[0][-1], lab.seen[1][-1])


@pytest.mark.recovers
@pytest.mark.parametrize("fits_the_context", [False, True])
def test_a_failed_write_costs_at_most_a_whole_download(
    folder, monkeypatch, caplog, fits_the_context
):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(spill.os, "replace", full)
    monkeypatch.setattr(storage, "_MOST_WITHOUT_A_DISK", 10**6 if fits_the_context else 10_000)
    first, second = downloads(Lab().grid(), 2)
    assert second < 0.2 * first if fits_the_context else second > 0.7 * first
    assert ("FEDCOMP_STATE_DIR" in caplog.text) != fits_the_context
    assert not list(folder.iterdir())


def test_only_our_own_stale_files_are_swept(folder):
    folder.mkdir()
    old, new = spill.Token.new(), spill.Token.new()
    names = [f"{old}.state", f"{old}.x1.part", "notes.state", f"{new}.state"]
    for name in names:
        (folder / name).touch()
    for name in names[:3]:
        os.utime(folder / name, (0, time.time() - 3 * 24 * 3600))
    downloads(Lab().grid(), 1)
    assert [(folder / name).exists() for name in names] == [False, False, True, True]


def test_a_state_that_shrinks_leaves_no_file(folder):
    grid = Lab().grid()
    exchange(grid, small_model(), [0])
    exchange(grid, {WEIGHT: normal(9, 9)}, [0])
    assert not list(folder.iterdir())


def test_a_token_cannot_name_a_file_elsewhere(folder, tmp_path):
    (tmp_path / "other.state").write_bytes(b"mine")
    lab = Lab()
    lab.federation.contexts[FIRST].state["fedcomp"] = ConfigRecord({"arrays": "../other"})
    downloads(lab.grid(), 1)
    assert (tmp_path / "other.state").read_bytes() == b"mine"


@pytest.mark.recovers
def test_an_apps_own_record_under_our_key_is_kept():
    lab = Lab()
    lab.federation.contexts[FIRST].state["fedcomp"] = MetricRecord({"mine": 1})
    downloads(lab.grid(), 2)
    assert lab.federation.contexts[FIRST].state["fedcomp"] == MetricRecord({"mine": 1})


@pytest.mark.parametrize("strict", [True, False], ids=["raises KeyError", "skips what is missing"])
@pytest.mark.recovers
def test_a_node_without_the_mod_is_found_however_it_loads_the_model(strict, caplog):
    app = ClientApp()

    @app.train()
    def train(message, context):
        sent = message.content["arrays"]
        own = {
            n: sent[n].numpy() if strict or n in sent else 0 * x for n, x in small_model().items()
        }
        return Message(RecordDict({"arrays": records.to_record(own)}), reply_to=message)

    grid = fedcomp.CompressedGrid(Federation(app, 2, raise_errors=False))
    for reply in exchange(grid, small_model(), [0, 1]).values():
        assert_same_model(reply, small_model())
    assert caplog.text.count("lacks the mod") == 1


def test_an_app_that_fails_first_is_not_taken_for_one_without_the_mod(caplog):
    def flaky(model, client, call):
        if call <= 2:  # The first try, and its exact repeat.
            raise RuntimeError("out of memory")
        return drift(model, client, call)

    lab = Lab(flaky, raise_errors=False)
    grid = lab.grid()
    assert "out of memory" in exchange(grid, small_model(), [0])[0].reason
    exchange(grid, small_model(), [0])
    assert len(lab.seen[0]) == 3
    assert 0 < grid.traffic.bytes_up < 0.9 * grid.traffic.plain_up
    assert "lacks the mod" not in caplog.text


def as_version_2(data):
    body = bytearray(data[:-10])
    body[4] = 2
    return bytes(body) + b"\xc4\x08" + xxhash.xxh3_64_digest(body)


def test_a_server_of_another_release_gets_an_error_that_names_both_versions():
    def older_server(message, context, call_next):
        data = records.payloads(message.content)["arrays"]
        message.content["arrays"] = records.pack(as_version_2(data))
        return call_next(message, context)

    lab = Lab(mods=[older_server, fedcomp.compression_mod])
    with pytest.MonkeyPatch.context() as patch:  # Such a server would take the node to have a mod.
        patch.setattr(Exchange, "may_lack_mod", False)
        reason = exchange(lab.grid(), small_model(), [0])[0].reason
    assert "protocol version 2, and this fedcomp reads version 3" in reason
    assert not lab.seen


@pytest.mark.recovers
def test_a_client_of_another_release_is_served_uncompressed_with_one_warning(caplog):
    def older_mod(message, context, call_next):
        """As the releases so far do, it answers what it cannot read with a miss."""
        if not records.payloads(message.content):
            return call_next(message, context)
        miss = as_version_2(seal(Kind.MISS, [[], [], "upgrade fedcomp"]))
        return Message(records.miss_content(miss, message.content), reply_to=message)

    ours, plain = Lab(mods=[older_mod], nodes=2), Lab(nodes=2)
    assert_same_model(ours.run(small_model(), 3), plain.run(small_model(), 3, plain=True))
    assert caplog.text.count("runs another release of fedcomp") == 1
    assert "protocol version 2, and this fedcomp reads version 3" in caplog.text


def test_a_checkpoint_that_cannot_be_loaded_is_named():
    def missing(context):
        raise FileNotFoundError("model.safetensors")

    lab = Lab(mods=[fedcomp.compression_mod_with(checkpoint=missing)])
    grid = lab.grid()
    exchange(grid, small_model(), [0])
    lab.federation.contexts[FIRST].state.clear()
    assert "model.safetensors" in exchange(grid, small_model(), [0])[0].reason


@pytest.mark.parametrize("nodes", [2, 3])
@pytest.mark.parametrize(
    "spoil",
    [lambda model: {n: x[:-1] for n, x in model.items()}, lambda model: dict([*model.items()][:1])],
)
def test_one_misshapen_reply_does_not_end_the_run(nodes, spoil, caplog):
    def train(model, client, call):
        return drift(model if client else spoil(model), client, call)

    shapes = [x.shape for x in small_model().values()]
    assert [x.shape for x in Lab(train, nodes).run(small_model(), 2).values()] == shapes
    serve(LegacyLab(train, nodes).federation, fedcomp.CompressedStrategy(legacy.FedAvg()), 2)
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert sum("names or shapes differ" in text for text in warnings) == 4


def test_clients_may_all_change_the_models_shape():
    final = Lab(lambda model, *_: {WEIGHT: model[WEIGHT][:-1]}).run(small_model(), 3)
    assert final[WEIGHT].shape == (197, 250)


def test_a_strategy_of_ones_own_gets_replies_of_any_shape():
    shapes = []

    class Uneven(FedAvg):
        def aggregate_train(self, server_round, replies):
            shapes.extend(reply.content["arrays"][WEIGHT].shape for reply in replies)
            return None, None

    lab = Lab(lambda model, client, call: {WEIGHT: model[WEIGHT][client:]})
    fedcomp.CompressedStrategy(Uneven()).start(lab.federation, records.to_record(small_model()), 1)
    assert sorted(shapes) == [(198, 250), (199, 250), (200, 250)]
