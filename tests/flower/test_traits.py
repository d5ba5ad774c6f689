"""What a strategy needs of compression, however its aggregation is put together or hidden."""

import functools
import json
import threading
from unittest import mock

import numpy as np
import pytest
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import fedavg

import fedcomp
from fedcomp._control.traits import Aggregation, Clipping
from fedcomp._flower.records import to_arrays, to_record
from fedcomp_server.traits import traits_of
from helpers import assert_same_model, drift, normal, relative_error, small_model
from lab import FIRST, Lab, exchange
from legacy_lab import LegacyLab, serve

WEIGHT, QUIET = "layer.weight", {"fraction_evaluate": 0}


def with_an_outlier(model, client, call):
    wild = {name: x + normal(*x.shape, seed=7, scale=0.05) for name, x in model.items()}
    return drift(model if client else wild, client, call)


def honest(replies):
    return [reply for reply in replies if reply.metadata.src_node_id != FIRST]


class Filtering(flower.FedAvg):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, honest(replies))


class TrimmedMomentum(flower.FedAvgM, flower.FedTrimmedAvg):
    beta = 0.2


class FilteredMomentum(flower.FedAvgM, Filtering):
    pass


class Checking(flower.FedAvg):
    def _check_and_log_replies(self, replies, *arguments, **named):
        return super()._check_and_log_replies(honest(replies), *arguments, **named)


@functools.wraps(fedavg.aggregate_arrayrecords)
def median(contents, _):
    models = [to_arrays(content["arrays"]) for content in contents]
    return to_record({name: np.median([m[name] for m in models], 0) for name in models[0]})


def move(kind, **options):
    last = Lab(with_an_outlier, 5).run(small_model(), 2, kind(**QUIET), **options)
    return last[WEIGHT] - small_model()[WEIGHT]


@pytest.mark.parametrize("kind", [TrimmedMomentum, FilteredMomentum, Checking, Filtering])
def test_a_filter_anywhere_in_the_class_order_still_keeps_an_outlier_out(kind):
    assert relative_error(move(kind, seed=0), move(kind, plain=True)) < 0.5


@pytest.mark.parametrize("patches_method", [False, True])
def test_so_does_a_patched_function_of_flowers(patches_method):
    def aggregate_train(self, server_round, replies):
        return median([reply.content for reply in replies], ""), None

    patch = fedavg, "aggregate_arrayrecords", median
    with mock.patch.object(
        *(flower.FedAvg, "aggregate_train", aggregate_train) if patches_method else patch
    ):
        assert relative_error(move(flower.FedAvg), move(flower.FedAvg, plain=True)) < 1e-4


def test_the_users_strategy_is_never_changed():
    inner, seen = flower.FedAvg(**QUIET), []
    before = dict(vars(inner))
    Lab(lambda *a: seen.append(dict(vars(inner))) or drift(*a)).run(small_model(), 2, inner)
    assert all(found == before for found in [*seen, vars(inner)])


def treatments(lab, tmp_path):
    fedcomp.write_report(lab.strategy, path := tmp_path / "report.json")
    rounds = json.loads(path.read_text())["rounds"]
    return [found["tensors"][0]["reply_treatment"] for found in rounds]


class Reading(flower.FedAvg):
    """It looks into a reply in one round, and otherwise only into the mean."""

    reads_in = None

    def aggregate_train(self, server_round, replies):
        replies = list(replies)
        if server_round == self.reads_in:
            replies[0].content["arrays"][WEIGHT].numpy()
        arrays, metrics = super().aggregate_train(server_round, replies)
        self.largest = arrays[WEIGHT].numpy().max()
        return arrays, metrics


@pytest.mark.parametrize(
    ("reads_in", "expected"),
    [(None, "fine lossy lossy lossy"), (1, "fine fine fine fine"), (2, "fine lossy fine fine")],
)
def test_a_subclass_is_lossy_for_as_long_as_only_the_mean_reads(reads_in, expected, tmp_path):
    inner = Reading(**QUIET)
    inner.reads_in = reads_in
    (lab := Lab()).run(small_model(), 4, inner)
    assert treatments(lab, tmp_path) == expected.split()


@pytest.mark.parametrize("word", ["mean", "changes"])
def test_an_undeclared_aggregation_gets_one_line_with_what_to_add_and_its_gain(word, caplog):
    def train(model, client, call):
        moved = drift(model, client, call)
        return moved if word == "mean" else {name: moved[name] - x for name, x in model.items()}

    def saving(aggregation):
        grid, model = Lab(train).grid(aggregation=aggregation), small_model()
        for _ in range(30):
            replies = exchange(grid, model, range(3)).values()
            model = {
                name: np.mean([reply[name] for reply in replies], 0) + (word != "mean") * x
                for name, x in model.items()
            }
        return grid.traffic.saving

    saving(None)
    (line,) = [text for text in caplog.messages if "aggregation=" in text]
    assert f'add aggregation="{word}"' in line
    assert 0.5 < float(line.split()[-1].rstrip("x")) / saving(word) < 2


def private():
    return flower.DifferentialPrivacyClientSideFixedClipping(flower.FedAvg(), 0.1, 1, 3)


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: [1, (x,)], lambda x: {"stages": [x]}])
def test_a_privacy_wrapper_is_found_wherever_it_is_held(hold):
    (outer := flower.FedAvg()).held = hold(private())
    assert traits_of(outer).clipping is Clipping.CLIENTS
    with pytest.raises(ValueError, match="does not protect those"):
        fedcomp.CompressedStrategy(outer, ratio=50)


def test_an_unused_median_in_an_attribute_changes_nothing():
    (inner := flower.FedAvg()).fallback = flower.FedMedian()
    assert traits_of(inner) == traits_of(flower.FedAvg())
    assert traits_of(inner).aggregation is Aggregation.MEAN


def test_a_grid_refuses_a_ratio_under_clipping_from_any_thread():
    lab, errors = Lab(), []

    def run():
        with pytest.raises(ValueError, match="does not protect those") as caught:
            private().start(lab.grid(ratio=50), to_record(small_model()), 1)
        errors.append(caught)

    (thread := threading.Thread(target=run)).start()
    thread.join()
    assert errors
    assert not lab.seen


@pytest.mark.parametrize("workflow", [False, True])
def test_a_grid_is_exact_where_legacy_clients_add_the_noise(workflow):
    grid = fedcomp.CompressedGrid(LegacyLab().federation)
    noised = legacy.DPFedAvgFixed(legacy.FedAvg(), 3, 0.1, server_side_noising=False)
    serve(grid, noised, 2, workflow=workflow)
    assert 1 < grid.traffic.plain_up / grid.traffic.bytes_up < 2


def test_a_strategy_may_train_while_it_configures_a_round():
    class Twice(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            ask = functools.partial(super().configure_train, server_round, arrays, config, grid)
            first, second = (grid.send_and_receive(ask()) for _ in range(2))
            self.found = [[to_arrays(r.content["arrays"]) for r in x] for x in (first, second)]
            return ask()

    (lab := Lab(nodes=2)).run(small_model(), 1, inner := Twice(**QUIET))
    for call, replies in enumerate(inner.found):
        assert len(replies) == 2
        true = [lab.replied[c][call][WEIGHT] - lab.seen[c][call][WEIGHT] for c in range(2)]
        found = [reply[WEIGHT] - small_model()[WEIGHT] for reply in replies]
        assert relative_error(sum(found), sum(true)) < 0.1


def test_a_legacy_strategy_may_sample_a_client_twice():
    class Twice(legacy.FedAvg):
        def configure_fit(self, *arguments, **named):
            asked = super().configure_fit(*arguments, **named)
            return [*asked, min(asked, key=lambda pair: pair[0].node_id)]

    def steady(model, client, _):
        return drift(model, client, 0)

    ours, plain = (LegacyLab(steady).run(Twice(), 2, x) for x in ({"preset": "lossless"}, None))
    assert_same_model(ours, plain)
