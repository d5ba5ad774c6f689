"""Compression under Flower's own SecAgg+ mod and workflow."""

import zlib

import numpy as np
import pytest
from flwr.app import Context, Error, Message, RecordDict
from flwr.client.mod import adaptiveclipping_mod, fixedclipping_mod, secaggplus_mod
from flwr.common import parameters_to_ndarrays
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

import fedcomp
from fedcomp._flower import records
from fedcomp._secagg import vectors
from fedcomp._secagg.mixing import centred
from fedcomp._wire.envelope import Kind, open_envelope
from helpers import assert_identical, drift, normal, relative_error, small_model
from legacy_lab import LegacyLab, as_parameters, numbered

MODS = fedcomp.compression_mod, fedcomp.secure_mod
CONFIGS, MASKED = "secaggplus_configs", "masked_params"
STAGES = "setup", "share_keys", "collect_masked_vectors", "unmask"
FINEST = "qsgd_max_norm(16)"


def stock():
    return DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(1.0, 2, max_weight=10))


class SecureLab(LegacyLab):
    def __init__(self, train=drift, nodes=3, mods=MODS):
        self.replied = {}

        def recorded(model, client, call):
            self.replied[client] = train(model, client, call)
            return self.replied[client]

        super().__init__(recorded, nodes, mods=mods, raise_errors=False)

    def serve(self, workflow, rounds, model=None, wrap=lambda strategy: strategy, grid=None):
        self.models, self.failures, self.means = [], [], []
        inner = legacy.FedAvg(initial_parameters=as_parameters(model or small_model()))
        aggregate = inner.aggregate_fit

        def watched(server_round, results, failures):
            self.models.append(numbered(parameters_to_ndarrays(results[0][1].parameters)))
            clients = [proxy.node_id - 101 for proxy, _ in results]
            self.means.append(self.mean_reply(clients))
            self.failures.append(failures)
            return aggregate(server_round, results, failures)

        inner.aggregate_fit = watched
        context = LegacyContext(
            Context(1, 0, {}, RecordDict(), {}), ServerConfig(rounds), wrap(inner)
        )
        workflow(grid or self.federation, context)
        return self.models[-1] if self.models else None

    def mean_reply(self, clients):
        weights = [1 + client for client in clients]
        return {
            name: np.average([self.replied[c][name] for c in clients], 0, weights)
            for name in self.replied[clients[0]]
        }


def assert_right_sums(lab):
    assert lab.models
    for model, mean in zip(lab.models, lab.means, strict=True):
        for name in mean:
            np.testing.assert_allclose(model[name], mean[name], rtol=0, atol=3e-5)


def finest():
    return fedcomp.CompressedSecAgg(stock(), uplink=FINEST, downlink="raw")


def at_stage(stage, change, *, client=1, server_round="2"):
    """Return an outermost mod that changes one client's reply at one stage."""

    def mod(message, context, call_next):
        found = message.content.config_records.get(CONFIGS, {}).get("stage")
        place = found, context.node_config["partition-id"], message.metadata.group_id
        reply = call_next(message, context)
        return change(reply, context) if place == (stage, client, server_round) else reply

    return mod


def drop_out(reply, context):
    return Message(error=Error(5, "gone"), metadata=reply.metadata)


def test_uploads_are_far_smaller_than_stock_and_unbiased():
    model, plain = {"weight": normal(400, 500, scale=0.1)}, SecureLab(mods=[secaggplus_mod])
    theirs = plain.serve(stock(), 3, model)["0"] - model["weight"]
    lab, workflow = SecureLab(), fedcomp.CompressedSecAgg(stock())
    ours = lab.serve(workflow, 3, model)["0"] - model["weight"]
    assert np.vdot(ours, theirs) / np.vdot(theirs, theirs) == pytest.approx(1, abs=0.02)
    assert relative_error(ours, theirs) < 4.2  # It has earned a noise of 3.
    assert plain.federation.bytes_up / 3 / workflow.traffic.rounds[-1].bytes_up > 19
    assert lab.federation.bytes_down < plain.federation.bytes_down / 10
    assert 0.9 < workflow.traffic.bytes_up / lab.federation.bytes_up < 1
    assert len(workflow.traffic.rounds) == 3
    assert workflow.traffic.float32_up == 3 * 3 * 4 * 200_000


@pytest.mark.parametrize("stage", STAGES)
def test_a_dropout_at_any_stage_leaves_the_right_sum(stage):
    lab = SecureLab(nodes=4, mods=[at_stage(stage, drop_out), *MODS])
    lab.serve(finest(), 3)
    plain = SecureLab(nodes=4, mods=[at_stage(stage, drop_out), secaggplus_mod])
    plain.serve(stock(), 2)
    # Flower itself gives up a round in which a client never shared its keys.
    assert len(lab.models) == len(plain.models) + 1 == (3 if stage in STAGES[2:] else 2)
    assert_right_sums(lab)


def test_a_dropout_leaves_exactly_the_sum_of_the_others_integers(monkeypatch):
    given, summed = [], []
    contribute, combine = vectors.contribute, vectors.combine
    monkeypatch.setattr(
        "fedcomp_client.secure.contribute",
        lambda plan, reply, sent, weight, *rest: (
            given.append((plan.round, weight, contribute(plan, reply, sent, weight, *rest)))
            or given[-1][2]
        ),
    )
    monkeypatch.setattr(
        "fedcomp_server.secagg.grid.combine",
        lambda *args: summed.append(args) or combine(*args),
    )
    lab = SecureLab(nodes=4, mods=[at_stage(STAGES[2], drop_out), *MODS])
    lab.serve(fedcomp.CompressedSecAgg(stock()), 2)
    plan, sums, weight, *_ = summed[1]
    survivors = [found for turn, each, found in given if turn == 1 and each != 2]
    assert (len(survivors), weight, len(plan.mixed)) == (3, 1 + 3 + 4, 1)
    for i, width in enumerate(plan.widths):
        assert_identical(centred(sums[i], width), centred(sum(x[i] for x in survivors), width))


def test_the_server_gets_only_masked_bits_and_what_stock_shows():
    def run(mods, workflow):
        replies = []
        keep = at_stage(STAGES[2], lambda reply, _: replies.append(reply.content) or reply)
        SecureLab(lambda m, *_: {**m, "0": m["0"] + 0.01}, mods=[keep, *mods]).serve(workflow, 2)
        return replies[0]

    ours, theirs = run(MODS, fedcomp.CompressedSecAgg(stock())), run([secaggplus_mod], stock())
    masked = ours[CONFIGS].pop(MASKED)
    del theirs[CONFIGS][MASKED]
    assert {k: dict(record) for k, record in ours.items()} == {
        k: dict(r) for k, r in theirs.items()
    }
    ((_, _, _, mixed, _),) = open_envelope(masked, Kind.MASKED)
    # Unmasked, its integers would be nearly all equal.
    assert len(zlib.compress(mixed, 9)) > len(mixed) > 10_000


def test_counters_variances_ties_masks_and_frozen_layers():
    model = {
        "weight": normal(50, 60),
        "tied": normal(50, 60),
        "frozen": normal(300, 300, seed=1),
        "var": np.float32([1e-6, 10]),
        "count": np.array(3),
        "mask": np.triu(np.full((30, 30), -np.inf, np.float32), 1),
    }

    def train(sent, client, call):
        moved = drift({"0": sent["0"]}, client, call)["0"]
        return {
            **sent,
            "0": moved,
            "1": moved,
            "3": sent["3"] * np.float32(0.5),
            "4": np.array(client + call),
        }

    lab, workflow = SecureLab(train), fedcomp.CompressedSecAgg(stock())
    last = lab.serve(workflow, 3, model)
    assert_identical(last["0"], last["1"])
    np.testing.assert_allclose(last["2"], model["frozen"], rtol=1e-6)
    np.testing.assert_allclose(last["3"], model["var"] / 8, rtol=0.05)
    assert last["4"] == pytest.approx(lab.means[-1]["4"])
    np.testing.assert_array_equal(last["5"], model["mask"])
    assert workflow.traffic.rounds[-1].bytes_up < 3 * 4100


def test_what_is_clipped_arrives_later_even_after_a_round_that_was_lost():
    def train(model, client, call):
        return {"0": model["0"] + (0.1 if call == 2 else 0.001) * np.sign(normal(200, 250))}

    lose = [at_stage(STAGES[3], drop_out, client=c, server_round="3") for c in (0, 1)]
    lab, model = SecureLab(train, mods=[*lose, *MODS]), {"0": normal(200, 250, seed=1)}
    last = lab.serve(finest(), 4, model)["0"] - model["0"]
    assert len(lab.models) == 3
    assert abs(lab.models[1]["0"] - model["0"]).max() < 0.01
    np.testing.assert_allclose(abs(last), 0.102, rtol=1e-3)


@pytest.mark.recovers
def test_a_client_that_lost_its_model_is_mended_inside_the_protocol():
    forget = at_stage(STAGES[1], lambda reply, context: context.state.pop("fedcomp") and reply)
    lab = SecureLab(mods=[forget, *MODS])
    lab.serve(finest(), 2)
    assert lab.failures == [[], []]
    assert_right_sums(lab)


def cut_short(reply, context):
    reply.content[CONFIGS][MASKED] = reply.content[CONFIGS][MASKED][:-9]
    return reply


def on_client_one(special, usual):
    return lambda message, context, call_next: (
        special if context.node_config["partition-id"] == 1 else usual
    )(message, context, call_next)


def spoiled(change):
    return lambda model, client, call: (change if client == 1 else dict)(drift(model, client, call))


@pytest.mark.parametrize(
    ("train", "mods", "cause"),
    [
        (spoiled(lambda m: {**m, "1": m["1"] * np.nan}), MODS, "tensor '1' is not finite"),
        (spoiled(lambda m: {**m, "1": m["1"][1:]}), MODS, "tensor '1' has shape (199,)"),
        (spoiled(lambda m: {**m, "1": m["1"] + 1e12}), MODS, "too large to be summed"),
        (drift, [at_stage(STAGES[2], cut_short, server_round="1"), *MODS], "damaged or cut short"),
    ],
    ids=["nan", "shape", "huge", "damaged"],
)
def test_an_unfit_client_is_a_dropout(train, mods, cause):
    lab = SecureLab(train, mods=mods)
    lab.serve(finest(), 1)
    assert cause in lab.failures[0][0].args[0].reason
    assert_right_sums(lab)


@pytest.mark.recovers
def test_secure_mod_works_alone_and_for_a_stock_server():
    for mods, workflow in ([fedcomp.secure_mod], finest()), (MODS, stock()):
        lab = SecureLab(mods=mods)
        lab.serve(workflow, 1)
        assert lab.failures == [[]]
        assert_right_sums(lab)


@pytest.mark.parametrize("preset", ["balanced", "max"])
def test_a_compressed_grid_gives_a_stock_workflow_the_downlink_and_no_drift(preset):
    start = {"0": normal(60, 70, scale=0.1)}
    pace = np.where(normal(60, 70, seed=1) > 0, 2e-3, 1e-4)
    lab = SecureLab(lambda model, *_: {"0": model["0"] + pace}, mods=[MODS[0], secaggplus_mod])
    grid = fedcomp.CompressedGrid(lab.federation, preset=preset)
    final = lab.serve(stock(), 12, start, grid=grid)["0"]
    assert_right_sums(lab)
    assert abs(final - start["0"] - 12 * pace).max() < 1e-3
    assert grid.traffic.plain_down > 10 * grid.traffic.bytes_down


@pytest.mark.parametrize("preset", ["balanced", "max"])
@pytest.mark.parametrize("rate", [pytest.param(0.2, marks=pytest.mark.long), 0.9])
def test_a_stiff_problem_converges_though_only_sums_are_seen(preset, rate):
    goals = [normal(50, 60) + normal(50, 60, seed=1 + client) / 3 for client in range(3)]
    lab = SecureLab(lambda m, client, _: {"0": m["0"] - rate * (m["0"] - goals[client])})
    lab.serve(
        fedcomp.CompressedSecAgg(stock(), preset=preset, seed=0), 35, {"0": normal(50, 60, seed=9)}
    )
    errors = [relative_error(model["0"], np.average(goals, 0, [1, 2, 3])) for model in lab.models]
    assert max(errors[-3:]) < 1e-5


def test_a_positive_matrix_stays_positive_in_the_sum():
    def train(model, client, call):
        return {"0": model["0"] * np.exp(normal(40, 40, seed=[client, call], scale=0.5))}

    lab = SecureLab(train)
    lab.serve(fedcomp.CompressedSecAgg(stock(), preset="max"), 3, {"0": np.exp(normal(40, 40))})
    np.testing.assert_allclose(lab.models[-1]["0"], lab.means[-1]["0"], rtol=0.02)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"uplink": "topk"}, "uplink: topk lets each client choose its own scales, positions"),
        ({"uplink": "feedback(inner=entropy)"}, "integers of two clients do not add up"),
        ({"uplink": "qsgd_max_norm_two_scale"}, "each client's mask"),
        ({"uplink": "max_norm(coder=entropy)"}, "look random"),
        ({"preset": "lossless"}, "always rounds"),
    ],
)
def test_what_cannot_be_summed_is_refused_with_the_reason(options, cause):
    with pytest.raises(ValueError, match=cause):
        fedcomp.CompressedSecAgg(stock(), **options)


def test_wrong_wrapping_is_explained():
    with pytest.raises(TypeError, match="as a whole"):
        fedcomp.CompressedSecAgg(stock().fit_workflow)
    with pytest.raises(ValueError, match="leave the strategy bare"):
        SecureLab().serve(finest(), 1, wrap=fedcomp.CompressedStrategy)
    with pytest.raises(ValueError, match=r"wrap the workflow in fedcomp\.CompressedSecAgg"):
        SecureLab(mods=[MODS[0], secaggplus_mod]).serve(stock(), 1, wrap=fedcomp.CompressedStrategy)
    wrapper = legacy.DifferentialPrivacyServerSideFixedClipping
    with pytest.raises(ValueError, match="cannot clip updates that SecAgg"):
        SecureLab().serve(fedcomp.CompressedSecAgg(stock()), 1, wrap=lambda s: wrapper(s, 1, 1, 3))
    with pytest.raises(ValueError, match="voids the guarantee"):
        SecureLab().serve(
            finest(),
            1,
            wrap=lambda s: legacy.DifferentialPrivacyClientSideFixedClipping(s, 1, 1, 3),
        )


def test_damaged_keys_are_a_dropout(caplog):
    def cut(reply, context):
        reply.content[CONFIGS]["fedcomp.keys"] = reply.content[CONFIGS]["fedcomp.keys"][:-3]
        return reply

    lab = SecureLab(nodes=4, mods=[at_stage(STAGES[1], cut), *MODS])
    lab.serve(finest(), 3)
    assert "node 102 was dropped: the payload is damaged" in caplog.text
    assert_right_sums(lab)


def test_a_client_with_flowers_own_mod_is_dropped_at_setup_by_name(caplog):
    lab = SecureLab(mods=[MODS[0], on_client_one(secaggplus_mod, MODS[1])])
    lab.serve(finest(), 1)
    assert "node 102 was dropped: it needs fedcomp.secure_mod" in caplog.text
    assert 1 not in lab.seen


@pytest.mark.parametrize("mods", [[*MODS, secaggplus_mod], [MODS[0], secaggplus_mod, MODS[1]]])
def test_listing_both_secure_mods_is_refused_by_name(mods):
    with pytest.raises(ValueError, match="secaggplus_mod"):
        SecureLab(mods=mods).serve(finest(), 1)


@pytest.mark.parametrize("stage", STAGES)
def test_a_node_that_goes_offline_is_a_dropout(stage):
    """The SuperLink answers for it, so the error does not come from the node."""

    def unplug(messages, timeout=None):
        messages = list(messages)
        found = messages[0].content.config_records.get(CONFIGS, {}).get("stage")
        if (found, messages[0].metadata.group_id) == (stage, "2"):
            gone = lab.federation.contexts.pop(102)
            ids = push(messages)
            lab.federation.contexts[102] = gone
            return ids
        return push(messages)

    lab = SecureLab(nodes=4)
    push, lab.federation.push_messages = lab.federation.push_messages, unplug
    lab.serve(finest(), 3)
    assert len(lab.models) == (3 if stage in STAGES[2:] else 2)
    assert_right_sums(lab)


def test_an_error_does_not_quote_a_clients_values():
    lab = SecureLab(spoiled(lambda m: {**m, "1": m["1"] + np.float32(7.654e12)}))
    lab.serve(finest(), 1)
    reason = lab.failures[0][0].args[0].reason
    assert "too large to be summed" in reason
    assert "7.6" not in reason.replace("7.7", "7.6")


def test_a_strategy_that_takes_noise_for_curvature_gets_less():
    def last_upload(kind):
        def wrap(inner):
            return kind(initial_parameters=inner.initial_parameters)

        workflow = fedcomp.CompressedSecAgg(stock(), seed=0)
        SecureLab().serve(workflow, 4, {"w": normal(400, 500, scale=0.1)}, wrap)
        return workflow.traffic.rounds[-1].bytes_up

    assert last_upload(legacy.FedAdam) > 1.3 * last_upload(legacy.FedAvg)


def clipping(kind, noise=0.0, clients=3):
    """Return Flower's mod, and a function that wraps a strategy."""
    if kind == "fixed":
        wrapper = legacy.DifferentialPrivacyClientSideFixedClipping
        return fixedclipping_mod, lambda inner: wrapper(inner, noise, 0.5, clients)
    wrapper = legacy.DifferentialPrivacyClientSideAdaptiveClipping
    return adaptiveclipping_mod, lambda inner: wrapper(inner, noise, clients, 0.5, 0.5, 0.2, 1e-9)


@pytest.mark.parametrize("kind", ["fixed", "adaptive"])
def test_clipped_sums_give_the_stock_runs_model_in_fewer_bytes(kind):
    (mod, wrap), model = clipping(kind), {"w": normal(300, 400, scale=0.1), "b": normal(400)}
    plain, lab = SecureLab(mods=[secaggplus_mod, mod]), SecureLab(mods=[*MODS, mod])
    theirs = plain.serve(stock(), 5, model, wrap)["0"] - model["w"]
    ours = lab.serve(fedcomp.CompressedSecAgg(stock()), 5, model, wrap)["0"] - model["w"]
    assert np.vdot(ours, theirs) / np.vdot(theirs, theirs) == pytest.approx(1, abs=0.01)
    assert relative_error(ours, theirs) < 0.01
    assert plain.federation.bytes_up > 4 * lab.federation.bytes_up


@pytest.mark.parametrize("stage", STAGES)
def test_under_clipping_a_dropout_costs_the_rounds_that_it_costs_stock(stage):
    mod, wrap = clipping("fixed", clients=4)
    plain = SecureLab(nodes=4, mods=[at_stage(stage, drop_out), secaggplus_mod, mod])
    lab = SecureLab(nodes=4, mods=[at_stage(stage, drop_out), *MODS, mod])
    start = small_model()["layer.weight"]
    theirs = plain.serve(stock(), 3, wrap=wrap)["0"] - start
    ours = lab.serve(fedcomp.CompressedSecAgg(stock()), 3, wrap=wrap)["0"] - start
    assert len(lab.models) == len(plain.models) == 2
    assert relative_error(ours, theirs) < 0.01


def test_under_clipping_nothing_that_clients_are_sent_depends_on_updates_or_weights():
    """The strategy drops the updates, so only fedcomp could carry news of them."""
    mod, wrap = clipping("fixed")

    def deaf(inner):
        moved = lambda r: normal(200, 250, scale=0.1) + normal(200, 250, seed=r, scale=0.01)  # noqa: E731
        inner.aggregate_fit = lambda r, *_: (as_parameters({"w": moved(r)}), {})
        return wrap(inner)

    def told(change, weight=None):
        heard = []

        def listen(message, context, call_next):
            if plan := message.content.config_records.get("fedcomp.plan"):
                downloads = records.payloads(message.content).values()
                heard.append((context.node_id, *plan.values(), *downloads))
            return call_next(message, context)

        def weigh(message, context, call_next):
            reply = call_next(message, context)
            if weight and "fitres.num_examples" in reply.content:
                reply.content["fitres.num_examples"]["num_examples"] = weight
            return reply

        lab = SecureLab(lambda m, *_: {"0": change(m["0"])}, mods=[listen, *MODS, weigh, mod])
        lab.serve(fedcomp.CompressedSecAgg(stock()), 4, {"w": normal(200, 250, scale=0.1)}, deaf)
        return sorted(heard), lab.seen

    noise = normal(200, 250, seed=77)
    first, *others = (
        told(lambda x: x + 1e-5 * noise),
        told(lambda x: x + noise, weight=7),
        told(lambda x: x + (noise > 3)),
    )
    assert len(first[0]) == 12
    for plans, seen in others:
        assert plans == first[0]
        for ours, theirs in zip(seen[0], first[1][0], strict=True):
            assert_identical(ours["0"], theirs["0"])


def test_a_sum_that_overflows_is_skipped_with_a_warning(caplog):
    def train(model, client, call):
        return {
            "0": model["0"]
            + normal(200, 250, seed=[client, call], scale=10.0 ** (call // 3 * 2 - 4))
        }

    lab, workflow = SecureLab(train), fedcomp.CompressedSecAgg(stock())
    lab.serve(workflow, 4, {"w": normal(200, 250)})
    np.testing.assert_allclose(lab.models[2]["0"], lab.models[1]["0"], rtol=1e-6)
    assert np.std(lab.models[3]["0"] - lab.models[2]["0"]) > 0.005
    assert caplog.text.count("did not fit its secure sum") == 1
