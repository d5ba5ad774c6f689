"""fedcomp try, on apps that know nothing of fedcomp and on our own."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

import fedcomp
from fedcomp._cli import main
from fedcomp._spec.registry import REGISTRY
from fedcomp.testing import AppError, try_app

APPS = Path(__file__).parents[2] / "simulations"
PROJECT = """
[project]
name = "<b>demo"
[tool.flwr.app.components]
serverapp = "demo.server:app"
clientapp = "demo.client:app"
[tool.flwr.app.config]
rounds = 4
train.rate = 0.3
[tool.flwr.federations]
default = "local"
local.options.num-supernodes = 4
"""
TASK = """
import numpy as np
TARGET = np.random.default_rng(0).standard_normal((100, 100), np.float32)
def start(): return np.random.standard_normal((100, 100)).astype("f4")
def loss(w): return float(np.mean((w - TARGET) ** 2))
def train(w, context):
    print("sampled", context.node_config["partition-id"])
    noise = np.random.normal(0, 0.1, w.shape)
    return (w + context.run_config["train.rate"] * (TARGET - w + noise) / 10).astype("f4")
"""
CLIENT = """
from flwr.app import *
from flwr.clientapp import ClientApp
from demo import task
app = ClientApp()
@app.train()
def train(message, context):
    w = task.train(message.content["arrays"].to_numpy_ndarrays()[0], context)
    metrics = MetricRecord({"num-examples": 1, "=loss<i>": task.loss(w)})
    return Message(RecordDict({"arrays": ArrayRecord([w]), "m": metrics}), reply_to=message)
"""
LEGACY_CLIENT = """
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from demo import task
class Client(NumPyClient):
    def __init__(self, context): self.own = context
    def fit(self, parameters, config): return [task.train(parameters[0], self.own)], 100, {}
app = ClientApp(lambda context: Client(context).to_client(), mods=MODS)
"""
SERVER = """
import random
from flwr.app import *
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerAppComponents, ServerConfig, strategy as old
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from demo import task
def legacy():
    return old.FedAvg(
        fraction_fit=0.75, fraction_evaluate=0, evaluate_fn=lambda _, w, __: (task.loss(w[0]), {}),
        initial_parameters=ndarrays_to_parameters([task.start()]))
def strategy(grid, context):
    inner = FedAvg(fraction_train=0.75, fraction_evaluate=0)
    first = ArrayRecord([task.start()])
    inner.start(grid=grid, initial_arrays=first, num_rounds=context.run_config["rounds"])
def loop(grid, context):
    w = task.start()
    for _ in range(4):
        nodes = random.sample(list(grid.get_node_ids()), 3)
        sent = [Message(RecordDict({"arrays": ArrayRecord([w])}), n, "train") for n in nodes]
        w = sum(r.content["arrays"].to_numpy_ndarrays()[0] for r in grid.send_and_receive(sent)) / 3
def workflow(grid, context, fit=None):
    DefaultWorkflow(fit)(grid, LegacyContext(context, ServerConfig(4), legacy()))
def secagg(grid, context):
    workflow(grid, context, SecAggPlusWorkflow(1.0, 0.7))
def components(context):
    return ServerAppComponents(strategy=legacy(), config=ServerConfig(4))
app = ServerApp(server_fn=components) if KIND is components else ServerApp()
KIND is components or app.main()(KIND)
"""
PLUGIN = """
import numpy as np, fedcomp
class Signs(fedcomp.Compressor):
    def compress_array(self, x, seed): return [float(abs(x).mean()), np.packbits(x > 0)]
    def decompress_array(self, parts, shape):
        signs = np.unpackbits(parts[1], count=int(np.prod(shape))).reshape(shape)
        return np.where(signs, parts[0], -parts[0])
"""
WRAPPERS = {
    "strategy": "CompressedStrategy",
    "loop": "CompressedGrid",
    "components": "CompressedStrategy",
    "workflow": "CompressedStrategy",
    "secagg": "CompressedSecAgg",
}


def write_app(kind="strategy"):
    mods = "[secaggplus_mod]" if kind == "secagg" else "[]"
    client = CLIENT if kind in ("strategy", "loop", "own") else LEGACY_CLIENT.replace("MODS", mods)
    Path("my app/demo").mkdir(parents=True)
    Path("my app/pyproject.toml").write_text(PROJECT, "utf-8-sig")
    for name, text in ("task", TASK), ("client", client), ("server", SERVER.replace("KIND", kind)):
        Path(f"my app/demo/{name}.py").write_text(text)
    return "my app"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    known = dict(REGISTRY)
    yield
    REGISTRY.clear()
    REGISTRY.update(known)


def last(trial):
    (points,) = trial.metrics.values()
    return points[-1][1]


@pytest.mark.parametrize("kind", WRAPPERS)
def test_each_kind_of_app_is_compressed_on_the_same_clients(kind, capsys):
    plain, ours = try_app(write_app(kind), ["balanced"], seeds=[3])
    sampled = [line for line in capsys.readouterr().out.splitlines() if "sampled" in line]
    rounds = [sorted(sampled[i : i + 3]) for i in range(0, 24, 3)]
    assert rounds[:4] == rounds[4:]
    assert (plain.wrapper, ours.wrapper) == (None, WRAPPERS[kind])
    assert len(plain.rounds) == len(ours.rounds) == 4
    assert plain.bytes_up > 12 * 40_000
    least = 2.4 if kind == "loop" else 4  # The loop has not declared its aggregation.
    assert plain.bytes_up + plain.bytes_down > least * (ours.bytes_up + ours.bytes_down)
    assert last(ours) != last(plain) == pytest.approx(last(ours), rel=0.02)
    assert "demo" not in sys.modules


def test_one_direction_alone_and_a_lossless_run_that_repeats_the_plain_one():
    plain, lossless = try_app(app := write_app(), {"exact": {"preset": "lossless"}}, seeds=[0])
    assert last(lossless) == last(plain)
    up, down = (try_app(app, "int4", seeds=[0], direction=way)[1] for way in ("up", "down"))
    assert 4 * up.bytes_up < lossless.bytes_up < 1.2 * down.bytes_up
    assert 2 * down.bytes_down < lossless.bytes_down < 1.2 * up.bytes_down


def test_the_command_with_a_compressor_of_ones_own(command):
    Path("my_signs.py").write_text(PLUGIN + "fedcomp.register('signs')(Signs)")
    words = "try", write_app(), "--import", "my_signs.py", "--methods", "balanced,signs", "fp16"
    words += "--tolerance", "3%", "--seeds", "0,1", "--run-config", "rounds=3 train.rate=0.5"
    table = command(*words).out
    assert table.count("+3%\n") == 3
    assert "4 nodes, 3 rounds" in table
    exec(table.splitlines()[-2], {"fedcomp": fedcomp, "strategy": FedAvg()})
    figures = json.loads(Path("fedcomp-try/results.json").read_text())
    rows = {row["method"]: row for row in figures["methods"]}
    assert rows["plain"]["bytes_up"] / rows["fp16"]["bytes_up"] == pytest.approx(2, rel=0.05)
    assert 15 < rows["plain"]["bytes_up"] / rows["signs"]["bytes_up"] < 32
    page = Path("fedcomp-try/index.html").read_text()
    assert (page.count("<img"), page.count('class="axis"')) == (1, 3)
    assert page.index("<strong>") < page.index("<pre>") < page.index("<h1>")
    assert "<b>" not in page
    assert "<i>" not in page
    head, *runs = csv.reader(Path("fedcomp-try/results.csv").read_text().splitlines())
    assert (head[-1], len(runs)) == ("'=loss<i> (training)", 8)

    def trainings():
        command(*words)
        return Path("fedcomp-try/app.log").read_text().count("sampled") // 9

    next(Path("fedcomp-try").glob("run-*.json")).write_text("{")
    assert trainings() == 8 + 1
    Path("my_signs.py").write_text(Path("my_signs.py").read_text() + "\n# edited")
    assert trainings() == 8 + 1 + 2


@pytest.mark.parametrize("kind", ["strategy", "components"])
def test_an_app_that_fails_gets_its_own_traceback_and_the_runs_name(kind, capsys):
    assert main(["try", write_app(kind), "--run-config", 'train.rate="fast"']) == 1
    said = capsys.readouterr().err
    assert 'task.py", line' in said
    assert "failed in the run 'plain, seed 0'" in said.splitlines()[-1]
    Path("my app/demo/task.py").write_text("import no_such_package")
    with pytest.raises(AppError, match=r"its import.*no_such_package"):
        try_app("my app")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["."], "has no pyproject.toml"),
        (["my app", "--methods", "quantise"], "did you mean quantize"),
        (["my app", "--run-config", "round=3"], "did you mean rounds"),
        (["my app", "--run-config", "rounds"], "takes pairs"),
        (["my app", "--seeds", "a"], "whole numbers"),
        (["my app", "--tolerance", "0.5"], "Write 0.5%"),
        (["my app", "--tolerance", "loss=-1%"], "--tolerance takes"),
        (["my app", "--import", "nothing_here"], "--import nothing_here failed"),
    ],
)
def test_mistakes(words, cause, command):
    write_app()
    assert cause in command.fails("try", *words)


def edit(path, old, new):
    text = Path(path).read_text("utf-8-sig")
    assert old in text
    Path(path).write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("supernodes = 4", 'supernodes = "4"', "num-supernodes is '4', and must be a whole number"),
        ("supernodes = 4", "supernodes = 0", "num-supernodes is 0"),
        ('"demo.server:app"', '"demo.server"', "serverapp is 'demo.server'"),
        ("clientapp =", "client =", "clientapp is missing"),
        ("demo.server:app", "demo.serve:app", "'demo.serve:app' as its serverapp, but there is no"),
        ("demo.client:app", "demo.server:app", "has no ClientApp of that name"),
        ("rounds = 4", "rounds = [4]", "config.rounds is [4]"),
    ],
)
def test_a_wrong_value_in_pyproject_is_named(old, new, cause, command):
    edit(f"{write_app()}/pyproject.toml", old, new)
    assert cause in command.fails("try", "my app")


def verdicts(command, *words):
    """The link is slow, so that no verdict hangs on this machine's speed."""
    said = command("try", "my app", "--bandwidth", "0.001", "--tolerance", "3%", *words).out
    figures = json.loads(Path("fedcomp-try/results.json").read_text())
    rows = figures["methods"][1:] + figures["refused"]
    return {row["method"]: row["verdict"] for row in rows}, " ".join(said.split())


def test_a_method_that_loses_on_every_seed_is_harmful_and_the_default_is_recommended(command):
    write_app()
    found, said = verdicts(command, "--methods", "topk(99%)", "lossless", "balanced")
    assert found == {"topk(99%)": "harmful", "lossless": "not worth it", "balanced": "use this"}
    assert "Use this: balanced." in said
    assert "First downloads were" not in said
    short = verdicts(command, "--methods", "balanced", "--run-config", "rounds=2")[1]
    assert "of this run's bytes. One of 20 rounds would save about" in short
    wider = verdicts(command, "--methods", "topk(99%)", "--tolerance", "=loss<i>=any")[0]
    assert wider == {"topk(99%)": "inconclusive"}
    assert "import fedcomp" not in verdicts(command, "--methods", "topk(99%)")[1]
    found, said = verdicts(command, "--methods", "balanced", "--bandwidth", "1e9")
    assert (found, "longer at this bandwidth" in said) == ({"balanced": "not worth it"}, True)
    assert verdicts(command, "--methods", "balanced", "--seeds", "0")[0] == {
        "balanced": "inconclusive"
    }
    assert main(["try", "my app", "--tolerance", "acc=1%"]) == 1


def test_a_loop_is_also_tried_with_the_declaration_that_fits(command):
    write_app("loop")
    found, said = verdicts(command, "--methods", "balanced")
    assert found == {"balanced": "use this", 'balanced, aggregation="mean"': "use this"}
    assert 'CompressedGrid(grid, preset="balanced", aggregation="mean")' in said
    assert "you promise that your code uses the replies' arrays only" in said


def test_clipping_under_secagg_gets_its_lines_and_a_refused_method_is_not_the_apps_fault(command):
    write_app("secagg")
    edit("my app/demo/client.py", "secaggplus_mod]", "secaggplus_mod, fixedclipping_mod]")
    edit(
        "my app/demo/client.py", "import secaggplus_mod", "import secaggplus_mod, fixedclipping_mod"
    )
    private = "old.DifferentialPrivacyClientSideFixedClipping(legacy(), 0.01, 9.0, 3)"
    edit("my app/demo/server.py", "ServerConfig(4), legacy()", f"ServerConfig(4), {private}")
    found, said = verdicts(command, "--methods", "topk", "max_norm", "balanced", "--seeds", "0")
    assert found == {"topk": "refused", "max_norm": "refused", "balanced": "inconclusive"}
    assert "[fedcomp.compression_mod, fedcomp.secure_mod, fixedclipping_mod]" in said
    assert said.endswith("remove secaggplus_mod")
    with pytest.raises(ValueError, match="topk lets each client"):
        try_app("my app", ["topk"], seeds=[0])


OWN_START = """
class Own(FedAvg):
    def start(self, grid, arrays, evaluate_fn):
        for r in 1, 2:
            sent = self.configure_train(r, arrays, ConfigRecord(), grid)
            arrays, _ = self.aggregate_train(r, grid.send_and_receive(sent))
            evaluate_fn(r, arrays)
def own(grid, context):
    strategy = Own(fraction_evaluate=0)
    for first in 0, 2:
        strategy.start(grid, ArrayRecord([task.start()]), lambda r, _: {"score": first + r})
def components("""


def test_no_metric_is_missed_where_a_strategy_has_its_own_start():
    edit(f"{write_app('own')}/demo/server.py", "def components(", OWN_START)
    for trial in try_app("my app", ["balanced"], seeds=[0]):
        assert trial.metrics["score (server evaluation)"] == [[r, r] for r in (1, 2, 3, 4)]
        assert len(trial.metrics["=loss<i> (training)"]) == 4


def test_too_few_nodes_are_refused_rather_than_waited_for():
    with pytest.raises(ValueError, match="waits for 2 nodes, and there are 1"):
        try_app(write_app("components"), nodes=1)


def test_an_installed_compressor_is_found_by_its_entry_point(command, monkeypatch, tmp_path):
    Path("their_signs.py").write_text(PLUGIN)
    Path("theirs-1.dist-info").mkdir()
    Path("theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1\n")
    points = "[fedcomp.compressors]\ntheirs = their_signs:Signs\nbroken = their_signs:Gone\n"
    Path("theirs-1.dist-info/entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    data = fedcomp.encode({"w": np.linspace(-1, 1, 800)}, "theirs")
    del REGISTRY["theirs"]  # A receiver finds it by itself too.
    assert fedcomp.decode(data)["w"][0] == pytest.approx(-0.5, abs=0.01)
    assert "theirs" in command("list").out
    with pytest.raises(ValueError, match="entry point 'broken'"):
        fedcomp.from_spec("broken")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("app", "config"),
    [
        ("pytorch-app", {"num-server-rounds": 2}),
        ("secagg-app", {"num-server-rounds": 3}),
        ("secagg-app", {"num-server-rounds": 8, "clipping": "adaptive", "dropout-round": 0}),
        ("traffic-app", {"megabytes": 1, "rounds": 2}),
    ],
)
def test_an_app_that_uses_fedcomp_already_gets_each_runs_settings(app, config):
    plain, ours = try_app(APPS / app, ["max"], seeds=[0], run_config=config, nodes=4)
    assert plain.bytes_up > (6 if "clipping" in config else 8) * ours.bytes_up
    assert "uses fedcomp already" in ours.remarks[-1]


@pytest.mark.slow
@pytest.mark.long
def test_the_lora_app_learns_and_its_counter_reads_real_bytes():
    from pydoc_data.topics import topics

    import tokenizers
    import transformers

    words = tokenizers.ByteLevelBPETokenizer()
    words.train_from_iterator(topics.values(), 300, show_progress=False)
    words.save("words.json")
    transformers.PreTrainedTokenizerFast(tokenizer_file="words.json").save_pretrained("tiny")
    shape = transformers.GPT2Config(vocab_size=300, n_positions=48, n_embd=64, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(shape).save_pretrained("tiny")
    config = {
        "model": "tiny",
        "num-server-rounds": 8,
        "learning-rate": 0.01,
        "report-file": "r.json",
    }
    plain, ours = try_app(APPS / "lora-app", ["balanced"], seeds=[0], run_config=config, nodes=20)
    (losses,) = ours.metrics.values()
    assert losses[0][1] - 0.05 > last(ours) == pytest.approx(last(plain), rel=0.01)
    total = json.loads(Path("r.json").read_text())["total"]
    assert total["saving"] > 3
    for rounds in 5, 8:
        resumed = config | {"run-dir": str(Path("run").absolute()), "num-server-rounds": rounds}
        (second,) = try_app(APPS / "lora-app", [], seeds=[0], run_config=resumed, nodes=20)
    assert len(second.rounds) == 3
    assert last(second) == pytest.approx(last(plain), rel=0.01)
    config["budget-megabytes"] = 2e-6 * (total["bytes_up"] + total["bytes_down"])
    with pytest.raises(AppError, match=r"'plain, seed 0'.*budget"):
        try_app(APPS / "lora-app", [], seeds=[0], run_config=config, nodes=20)
