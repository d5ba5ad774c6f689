"""Each way of saving one model gives the comparison that two plain state_dicts give."""

import argparse
import copy
import json
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fedcomp


def trained():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(40, 40), nn.BatchNorm1d(40), nn.Linear(40, 40), nn.Linear(40, 40))
    adam, before = torch.optim.Adam(net.parameters()), copy.deepcopy(net.state_dict())
    net(torch.randn(32, 40)).square().mean().backward()
    adam.step()
    return before, net.state_dict(), adam.state_dict()


BEFORE, AFTER, ADAM = trained()
ARRAYS = {name: x.numpy() for name, x in AFTER.items()}


def renamed(change):
    return {change(name): x for name, x in AFTER.items()}


def folder(path, name, shards=1, state=AFTER):
    path.mkdir()
    (path / "config.json").write_text("{}")
    torch.save(ADAM, path / "optimizer.pt")
    save, where = save_file if name.endswith("safetensors") else torch.save, {}
    for i in range(shards):
        part, file = dict(list(state.items())[i::shards]), f"{i}-{name}" if shards > 1 else name
        save(part, path / file)
        where |= dict.fromkeys(part, file)
    if shards > 1:
        (path / f"{name}.index.json").write_text(json.dumps({"weight_map": where}))


def keras(path, arrays=ARRAYS):
    with h5py.File(path, "w") as file:
        for name, x in arrays.items():
            file[name.replace(".", "/")] = x
        file["optimizer/vars/0"] = np.ones(999)


def keras_archive(path):
    keras(inner := path.with_name("inner"))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("config.json", "{}")
        archive.write(inner, "model.weights.h5")


def npz(path, *arrays, **named):
    with path.open("wb") as file:
        np.savez(file, *arrays, **named)


CHECKPOINTS = {
    "any key": {"my_net": AFTER, "opt": ADAM, "epoch": 1},
    "a plain dict": {"w": dict(AFTER), "moments": ADAM["state"], "loss": torch.tensor(0.3)},
    "lightning": {"state_dict": AFTER, "optimizer_states": [ADAM]},
    "a config first": {"model": {"width": 40}, "params": AFTER},
    "objects": {
        "net_g": AFTER,
        "args": argparse.Namespace(out=Path("runs")),
        "version": torch.__version__,
        "losses": np.array([2.0, 1.0]),
        "best": np.float32(0.9),
        "rng": torch.get_rng_state(),
    },
    "an optimiser among the tensors": {**AFTER, "optimizer": ADAM},
    "a list of arrays": list(ARRAYS.values()),
    "a dict of arrays": {n: np.asfortranarray(x) if x.ndim else x for n, x in ARRAYS.items()},
    "opacus": renamed(lambda name: f"_module.{name}"),
    "a compiled block": renamed(lambda name: "module." + name.replace("3.", "3._orig_mod.")),
    "with a head": {
        **renamed(lambda name: "body." + name.replace("1.weight", "1.gamma")),
        "head.weight": AFTER["0.weight"],
        "body.mask": torch.ones(9, 9).tril(),
        "body.inv_freq": 0.5 ** torch.arange(16.0),
        "body.position_ids": torch.arange(9),
    },
}
SAVERS = {
    "save_pretrained": lambda path: folder(path, "model.safetensors"),
    "shards": lambda path: folder(path, "model.safetensors", 2),
    "old shards": lambda path: folder(path, "pytorch_model.bin", 3),
    "peft": lambda path: folder(path, "adapter_model.safetensors"),
    "keras": keras,
    "keras archive": keras_archive,
    "npz with text": lambda path: npz(path, **ARRAYS, arch="mlp", config={"width": 40}),
    "npz list": lambda path: npz(path, *ARRAYS.values()),
    **{name: lambda path, x=x: torch.save(x, path) for name, x in CHECKPOINTS.items()},
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(BEFORE, "before.pt")
    torch.save(AFTER, "after.pt")


@pytest.fixture
def figures(command):
    def compare(*words):
        found = json.loads(command("compare", *words, "--json", "--methods", "nf4").out)
        return found["values"], pytest.approx(found["methods"][0]["error"])

    return compare


@pytest.mark.parametrize("kind", SAVERS)
def test_it_compares_as_a_state_dict_does(kind, figures):
    SAVERS[kind](Path("saved"))
    assert figures("before.pt", "saved") == figures("before.pt", "after.pt")


def test_an_index_and_a_list_beside_a_file_without_order(figures):
    folder(Path("saved"), "model.safetensors", 2)
    np.savez("list", *(x.numpy() for x in BEFORE.values()))
    index = "saved/model.safetensors.index.json"
    assert figures("list.npz", index) == figures("before.pt", "after.pt")


def test_an_ambiguous_file_names_its_choices_and_a_key_picks(figures, command):
    torch.save({"student": AFTER, "ema": BEFORE, "opt": ADAM}, "two.pt")
    save_file(renamed("student.{}".format) | {"opt.m": torch.ones(9)}, "flat")
    assert "'student', 'ema'. Choose with --key" in command.fails("compare", "before.pt", "two.pt")
    assert "It has " in command.fails("compare", "before.pt", "flat", "--key", "pupil")
    for name in "two.pt", "flat":
        assert figures("before.pt", name, "--key", "student") == figures("before.pt", "after.pt")


def test_a_weight_that_one_file_lacks_is_left_out_only_on_request(figures, command):
    torch.save({**AFTER, "head.weight": torch.randn(4, 40)}, "more.pt")
    assert "--common" in command.fails("compare", "before.pt", "more.pt")
    assert figures("before.pt", "more.pt", "--common") == figures("before.pt", "after.pt")


def test_the_layers_of_a_nested_model_are_all_taken(command):
    layer = {"weight": torch.randn(30, 30), "bias": torch.randn(30)}
    torch.save({"first": layer, "second": layer, "head": {"bias": torch.randn(2)}}, "nested.pt")
    command("encode", "nested.pt", "out.fc", "--method", "Lossless")
    found = fedcomp.decode(Path("out.fc").read_bytes())
    assert len(found) == 5
    np.testing.assert_array_equal(found["second.weight"], layer["weight"])


def test_what_is_wrong_with_a_sound_file_is_named(command):
    torch.save(AFTER, "protocol.pt", pickle_protocol=4)
    assert "pickle protocol" in command.fails("encode", "protocol.pt", "out")
    assert "is a preset" in command.fails("encode", "after.pt", "out", "--method", "max")
    assert "'after.pt', 'before.pt'" in command.fails("encode", ".", "out")
    folder(Path("saved"), "model.safetensors", 2)
    assert "it is an input" in command.fails("encode", "saved", "saved/1-model.safetensors")
    Path("saved/1-model.safetensors").unlink()
    assert "not beside it" in command.fails("encode", "saved", "out")


def test_methods_may_have_commas_between_them_and_short_names(command):
    methods = "fp16,int8, quantize(bits=2, group=32),", "nf4"
    said = command("compare", "before.pt", "after.pt", "--json", "--methods", *methods)
    specs = {row["spec"] for row in json.loads(said.out)["methods"]}
    assert specs == {"fp16", "int8", "quantize(bits=2, group=32)", "nf4"}
