"""encode, decode, inspect and list, on files as people save them."""

import argparse
import json
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import fedcomp
from fedcomp._cli.files.read import read
from fedcomp._wire.envelope import Kind, seal
from helpers import BUILT_IN, normal

MODEL = {
    "layer.weight": normal(60, 70),
    "layer.bias": normal(60, seed=1),
    "steps": np.array(7),
    "mask": np.array([True, False]),
}
TORCH_MODEL = {name: torch.from_numpy(x) for name, x in MODEL.items()}
SAVERS = {
    "npz": lambda file: np.savez(file, **MODEL),
    "compressed npz": lambda file: np.savez_compressed(file, **MODEL),
    "safetensors": lambda file: file.write(safetensors.numpy.save(MODEL)),
    "torch": lambda file: torch.save(TORCH_MODEL, file),
    "old torch": lambda file: torch.save(TORCH_MODEL, file, _use_new_zipfile_serialization=False),
    "nested": lambda file: torch.save(
        {"epoch": 3, "state_dict": TORCH_MODEL, "optimizer": {"state": {0: torch.ones(2)}}}, file
    ),
    "with options": lambda file: torch.save(
        {"model": TORCH_MODEL, "args": argparse.Namespace(lr=0.1), "best": np.float64(0.9)}, file
    ),
    "prefixed": lambda file: torch.save({f"module.{n}": x for n, x in TORCH_MODEL.items()}, file),
    "parameters": lambda file: torch.save(
        {**TORCH_MODEL, "layer.bias": torch.nn.Parameter(TORCH_MODEL["layer.bias"])}, file
    ),
    "payload": lambda file: file.write(fedcomp.encode(MODEL, "raw")),
}


def save(path, kind="npz"):
    with path.open("wb") as file:
        SAVERS[kind](file)
    return path


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        np.testing.assert_array_equal(found[name], x, strict=True)


@pytest.mark.parametrize("kind", SAVERS)
def test_the_format_is_told_by_content(kind, tmp_path, command):
    source = save(tmp_path / "My Model.SAFETENSORS.npy", kind)
    command("encode", source, tmp_path / "out.fc", "--method", "raw")
    assert_same(fedcomp.decode((tmp_path / "out.fc").read_bytes()), MODEL)


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize("share", [0.02, 0.5, 0.99])
def test_a_truncated_file_gets_one_line(kind, share, tmp_path, command):
    data = save(source := tmp_path / "model", kind).read_bytes()
    source.write_bytes(data[: int(share * len(data))])
    assert "cut short" in command.fails("encode", source, tmp_path / "out.fc")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("a b.NPZ", np.load),
        ("a.safetensors", safetensors.numpy.load_file),
        ("a.Pt", lambda p: {n: x.numpy() for n, x in torch.load(p, weights_only=True).items()}),
    ],
)
def test_decode_writes_what_other_libraries_read(name, load, tmp_path, command):
    command("encode", save(tmp_path / "in"), payload := tmp_path / "p", "--seed", "1")
    command("decode", payload, tmp_path / name)
    found = dict(load(tmp_path / name))
    assert_same(found, fedcomp.decode(payload.read_bytes()))
    assert 0 < np.abs(found["layer.weight"] - MODEL["layer.weight"]).max() < 0.02
    assert {path.name for path in tmp_path.iterdir()} == {"in", "p", name}


def test_one_array_and_numbered_arrays(tmp_path, command):
    np.save(tmp_path / "x.npy", np.asfortranarray(MODEL["layer.weight"].astype(">f4")))
    command("encode", tmp_path / "x.npy", tmp_path / "p", "--method", "raw")
    command("decode", tmp_path / "p", tmp_path / "y.NPY")
    np.testing.assert_array_equal(np.load(tmp_path / "y.NPY"), MODEL["layer.weight"])
    np.savez(tmp_path / "many.npz", *(np.full(2, i) for i in range(12)))
    assert list(read(tmp_path / "many.npz").arrays) == [f"arr_{i}" for i in range(12)]


@pytest.mark.parametrize("ending", [".safetensors", ".pt", ".npz"])
def test_bfloat16(ending, tmp_path, command):
    x = torch.from_numpy(MODEL["layer.weight"]).bfloat16()
    safetensors.torch.save_file({"file": x}, tmp_path / "in")
    command("encode", tmp_path / "in", tmp_path / "p", "--method", "raw")
    said = command("decode", tmp_path / "p", out := tmp_path / f"out{ending}")
    found = read(out).arrays["file"]
    assert found.dtype == (np.float32 if ending == ".npz" else ml_dtypes.bfloat16)
    assert ("no bfloat16" in said.err) == (ending == ".npz")
    np.testing.assert_array_equal(found.astype(np.float32), x.float().numpy())


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def zip_of_text(file, _):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("notes.txt", "hello")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda file, _: None, "is empty"),
        (lambda file, _: file.write(b"weights,1,2,3"), "unknown format"),
        (lambda file, _: file.write(b"version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (lambda file, trap: pickle.dump(trap, file), "could run code"),
        (lambda file, trap: torch.save({"model": trap}, file), "could run code"),
        (lambda file, _: torch.save(torch.nn.Linear(2, 2), file), "state_dict"),
        (lambda file, trap: np.savez(file, x=np.array([trap])), "could run code"),
        (lambda file, _: np.savez(file, names=np.array(["a"])), "'names' has dtype"),
        (lambda file, _: np.savez(file), "no tensors"),
        (lambda file, _: torch.save({"epoch": 1}, file), "no tensors"),
        (
            lambda file, _: torch.save({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, file),
            "two",
        ),
        (zip_of_text, "notes.txt"),
    ],
)
def test_an_unusable_file_is_named_and_never_run(write, cause, tmp_path, command):
    with (source := tmp_path / "model.pt").open("wb") as file:
        write(file, Trap(tmp_path / "sprung"))
    line = command.fails("encode", source, tmp_path / "out")
    assert cause in line
    assert str(source) in line
    assert list(tmp_path.iterdir()) == [source]


def test_an_input_is_never_replaced(tmp_path, command):
    before = save(source := tmp_path / "model.png").read_bytes()
    (tmp_path / "soft.npz").symlink_to(source)
    (tmp_path / "hard.npz").hardlink_to(source)
    for name in "model.png", "soft.npz", "hard.npz", f"../{tmp_path.name}/model.png":
        for verb in "encode", "decode":
            assert "it is an input" in command.fails(verb, source, tmp_path / name)
    assert "it is an input" in command.fails("compare", source, "--plot", source)
    assert source.read_bytes() == before


def test_a_failed_write_leaves_the_old_file(tmp_path, command):
    # The checksum is right, so only the second tensor's turn shows that it is too short.
    body = [[], [["a", 0, [1], [0, bytes(4)]], ["b", 0, [9], [0, bytes(4)]]]]
    (payload := tmp_path / "p").write_bytes(seal(Kind.TENSORS, body))
    (out := tmp_path / "out.npz").write_text("old")
    assert "tensor 'b'" in command.fails("decode", payload, out)
    assert out.read_text() == "old"
    assert set(tmp_path.iterdir()) == {payload, out}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("encode missing out", "missing: No such file"),
        ("encode . out", "without a file of weights"),
        ("encode model nowhere/out", "no folder"),
        ("encode model .", "not an ordinary file"),
        ("encode model out --method quantise", "did you mean quantize"),
        ("encode model out --method second_moment_4bit", "unsigned levels"),
        ("decode model out.npz", "not a fedcomp payload"),
        ("inspect model", "not a fedcomp payload"),
        ("decode payload out.txt", "must end in"),
        ("decode payload out.npy", "holds one array"),
    ],
)
def test_mistakes(words, cause, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    files = {save(tmp_path / "model"), save(tmp_path / "payload", "payload")}
    assert cause in command.fails(*words.split())
    assert set(tmp_path.iterdir()) == files


def test_inspect_accounts_for_every_byte(tmp_path, command):
    model = {**MODEL, "head\x1b[2J\n": MODEL["layer.weight"], "empty": np.zeros(0)}
    (payload := tmp_path / "p").write_bytes(data := fedcomp.encode(model, "quantize(bits=2)"))
    figures = json.loads(command("inspect", payload, "--json").out)
    found = {tensor["name"]: tensor for tensor in figures["tensors"]}
    assert list(found) == list(model)
    assert figures["bytes"] == len(data)
    assert 0 < figures["header_bytes"] < 150
    assert 2 < 8 * found["layer.weight"]["bytes"] / 4200 < 2.4
    assert (found["steps"]["method"], found["steps"]["shape"]) == ("raw", [])
    assert found["head\x1b[2J\n"]["tied_to"] == "layer.weight"
    table = command("inspect", payload).out
    assert "\x1b" not in table
    assert len(table.splitlines()) == len(model) + 3
    assert f"{len(data):,}" in table.splitlines()[-1]


def test_list_shows_every_method(command):
    methods = json.loads(command("list", "--json").out)
    assert [method["name"] for method in methods][: len(BUILT_IN)] == BUILT_IN
    assert "mean_sign" in [method["name"] for method in methods]
    methods = methods[: len(BUILT_IN)]
    assert all(m["summary"] and "The same" not in m["summary"] for m in methods)
    assert all(
        fedcomp.from_spec(m["signature"]) == fedcomp.from_spec(m["name"])
        for m in methods
        if "..." not in m["signature"]
    )
    assert command("list", "NF4").out.startswith("nf4(group=64)")
    assert "did you mean quantize" in command.fails("list", "quantise")
    assert set(BUILT_IN) < {line.split(" ")[0] for line in command("list").out.splitlines()}


@pytest.mark.parametrize(
    ("names", "ending"),
    [
        (["a\0one", "a\0two"], "npz"),
        (["x" * 70_000], "npz"),
        (["a", "a.npy"], "npz"),
        (["__metadata__"], "safetensors"),
    ],
    ids=range(4),
)
def test_decode_refuses_names_that_the_format_cannot_hold(names, ending, command, tmp_path):
    source, target = tmp_path / "m.fc", tmp_path / f"m.{ending}"
    source.write_bytes(fedcomp.encode({n: normal(4, seed=i) for i, n in enumerate(names)}, "raw"))
    assert "cannot hold a tensor named" in command.fails("decode", source, target)
    assert not target.exists()
    command("decode", source, tmp_path / "m.pt")
    assert list(torch.load(tmp_path / "m.pt")) == names
