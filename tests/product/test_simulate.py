"""The simulate command and its data."""

import gzip
import hashlib
import re
import sys

import numpy as np
import pytest

from fedcomp._cli import main
from fedcomp_simulations.benchmarks import experiment
from fedcomp_simulations.workloads import catalog, fashion, fashion_data, gpt
from fedcomp_simulations.workloads.workload import Schedule, dirichlet_split


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """Work in an empty folder, on a machine without the data set and with no mirror."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fashion_data, "DEBIAN_FOLDER", tmp_path / "debian")
    monkeypatch.setattr(fashion_data, "MIRROR", (tmp_path / "mirror").as_uri())


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def write_data_set(folder, zipped=True):
    """A learnable stand-in: each class lights up its own rows."""
    folder.mkdir()
    rng, files = np.random.default_rng(0), {}
    for split, count in ("train", 400), ("t10k", 100):
        labels = rng.integers(0, 10, count, np.uint8)
        images = rng.integers(0, 60, (count, 28, 28), np.uint8)
        images[np.arange(28) // 2 == labels[:, None]] = 255
        files |= {
            f"{split}-images-idx3-ubyte": idx(images),
            f"{split}-labels-idx1-ubyte": idx(labels),
        }
    for name, data in files.items():
        (folder / (f"{name}.gz" if zipped else name)).write_bytes(
            gzip.compress(data) if zipped else data
        )
    return files


def figures(output):
    plain, compressed = map(float, re.search(r"rounds +([\d.]+)% +([\d.]+)%", output).groups())
    return plain, compressed, float(re.search(r"in total.* ([\d.]+)x fewer", output)[1])


@pytest.mark.long
def test_the_default_run_keeps_its_accuracy_on_a_twentieth_of_the_bytes(capsys, tmp_path):
    assert main(["simulate", "--report", "run.html"]) == 0
    output = capsys.readouterr()
    plain, compressed, ratio = figures(output.out)
    assert plain > 95
    assert compressed > plain - 0.5
    assert ratio > 20
    assert not output.err  # A progress bar is only for a terminal.
    # The report's baseline is Flower's own arrays, which have headers that float32 has not.
    saving = re.search(r"([\d.]+)x fewer bytes", (tmp_path / "run.html").read_text())[1]
    assert ratio <= float(saving) < 1.01 * ratio
    assert (tmp_path / "fedcomp-digits.png").read_bytes().startswith(b"\x89PNG")


def test_the_two_runs_are_paired(capsys, tmp_path):
    assert main(["simulate", "--rounds", "3", "--preset", "lossless", "--plot", "a b.SVG"]) == 0
    plain, compressed, ratio = figures(capsys.readouterr().out)
    assert plain == compressed
    assert 1 < ratio < 3
    assert "<svg" in (tmp_path / "a b.SVG").read_text()


@pytest.mark.parametrize(("workload", "zipped"), [("silo", True), ("device", False)])
def test_the_fashion_workloads_train_from_a_folder(capsys, tmp_path, monkeypatch, workload, zipped):
    schedule = catalog.SCHEDULES[workload]
    fewer = Schedule(schedule.clients // 3, schedule.per_round // 3, schedule.rounds)
    monkeypatch.setitem(catalog.SCHEDULES, workload, fewer)
    write_data_set(tmp_path / "my data", zipped)
    assert main(["simulate", "--workload", workload, "--data", "my data", "--rounds", "2"]) == 0
    plain, compressed, ratio = figures(capsys.readouterr().out)
    assert min(plain, compressed) > 20
    assert ratio > 4


@pytest.mark.slow
@pytest.mark.long
def test_curves_are_tabled_drawn_and_not_trained_twice(capsys, tmp_path):
    command = ["curves", "--workloads", "digits", "--rounds", "3", "--seeds", "0", "1", "--methods"]
    assert main([*command, "lossless", "nf4"]) == 0
    table = capsys.readouterr().out
    assert re.search(r"digits \| lossless \| 2 \| [\d.]+% \| \+0.00 points \| \+0.00 points", table)
    assert 5 < float(re.search(r"nf4.* ([\d.]+)x \|\n", table)[1]) < 7.2
    assert (tmp_path / "fedcomp-curves/curves.png").read_bytes().startswith(b"\x89PNG")
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*.json")}
    assert main([*command, "lossless", "nf4"]) == 0
    assert capsys.readouterr().out == table
    assert len(written) == 6
    assert written == {path: path.stat().st_mtime_ns for path in written}
    assert main([*command, "best"]) == 1
    assert "unknown method 'best'" in capsys.readouterr().err


def test_the_text_workload_has_its_documented_size_and_learns():
    workload = catalog.build("text", seed=0)
    model = workload.initial_model()
    assert sum(x.size for x in model.values()) == 434_176
    assert workload.quality(model) > 4.7
    assert workload.quality(workload.train(model, workload.batches(0, 1))) < 3.6


def test_the_network_has_its_documented_size(tmp_path):
    write_data_set(tmp_path / "debian")
    model = fashion.Fashion(fashion_data.load(), Schedule(10, 10, 1), 0).initial_model()
    assert sum(x.size for x in model.values()) == 206_922


def test_the_split_gives_out_every_example_unevenly():
    labels = np.arange(5000) % 10
    shards = dirichlet_split(labels, 100, np.random.default_rng(0))
    assert sorted(np.concatenate(shards)) == list(range(5000))
    assert min(map(len, shards)) > 0
    assert np.mean([np.bincount(labels[s]).max() / len(s) for s in shards]) > 0.3


def test_a_download_is_kept_only_if_its_checksum_matches(tmp_path, monkeypatch):
    files = write_data_set(tmp_path / "mirror")
    with pytest.raises(fashion_data.DataError, match="checksum"):
        fashion_data.load(download=True)
    assert not list(tmp_path.glob("cache/**/*ubyte*"))
    sums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    monkeypatch.setattr(fashion_data, "SHA256", sums)
    assert len(fashion_data.load(download=True).train_labels) == 400
    assert len(fashion_data.load().test_labels) == 100


def refusal(capsys, *arguments):
    assert main(["simulate", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--workload", "silo"], "apt install dataset-fashion-mnist.*--data.*--download"),
        (["--workload", "silo", "--download"], "could not download"),
        (["--uplink", "topp"], "uplink: unknown compressor 'topp'"),
        (["--preset", "best"], "unknown preset"),
        (["--plot", "nowhere/a.png"], "no folder nowhere"),
        (["--plot", "a.txt"], r"\.png"),
        (["--data", "x"], "go with --workload"),
    ],
)
def test_mistakes_get_one_line(capsys, arguments, cause):
    assert re.search(cause, refusal(capsys, *arguments))


@pytest.mark.parametrize(
    ("zipped", "damage", "cause"),
    [
        (True, lambda d: d[:-9], "damaged gzip"),
        (False, lambda d: d[:-9], "should hold"),
        (False, lambda d: b"<html>", "not an IDX file"),
    ],
)
def test_damaged_data_is_named(capsys, tmp_path, zipped, damage, cause):
    write_data_set(tmp_path / "debian", zipped)
    (path,) = tmp_path.glob("debian/t10k-images*")
    path.write_bytes(damage(path.read_bytes()))
    assert re.search(f"t10k-images.*{cause}", refusal(capsys, "--workload", "silo"))


@pytest.mark.parametrize(("module", "extra"), [("sklearn", "sim"), ("torch", "torch")])
def test_a_missing_extra_is_named(capsys, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install ".[{extra}]"' in refusal(capsys, "--workload", "silo")


@pytest.mark.parametrize(
    ("name", "size"),
    [("gpt-scratch", 7_299_072), ("gpt-finetune", 7_372_800), ("gpt-lora", 393_216)],
)
@pytest.mark.long
def test_the_gpt_workloads_have_their_documented_sizes(name, size, tiny_pretraining):
    assert sum(x.size for x in catalog.build(name, seed=0).initial_model().values()) == size


@pytest.fixture
def tiny_pretraining(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(gpt, "_PRETRAINING_STEPS", 1)
    monkeypatch.setattr(gpt, "_PRETRAINING_BATCH", 1)


def test_a_fine_tune_learns_from_a_checkpoint_that_is_trained_once(monkeypatch, tiny_pretraining):
    for name, value in ("_WIDTH", 64), ("_LAYERS", 1), ("_BATCH_BYTES", 256):
        monkeypatch.setattr(gpt, name, value)
    monkeypatch.setattr("fedcomp_simulations.workloads.language_model._TEST_TOKENS", 2048)
    monkeypatch.setattr("fedcomp._downlink.publisher.WORTH_ASKING", 1)
    written = gpt.pretrain("cpu").stat().st_mtime_ns
    plain, ours = (
        experiment.run(catalog.build("gpt-finetune", 0, rounds=2), options, lambda: None)
        for options in (None, {"seed": 0})
    )
    assert gpt.pretrain("cpu").stat().st_mtime_ns == written
    assert plain.final_quality < plain.quality[0] - 0.5
    assert abs(ours.change(plain)) < 0.5
    assert ours.bytes_down[0] < plain.bytes_down[0] / 100
