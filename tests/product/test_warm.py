"""``fedcomp warm`` leaves nothing to compile, on this processor or on another."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fedcomp._cli import warm
from fedcomp_kernels import cache

TESTS = Path(__file__).parents[1]
NO_COMPILER = """
import sys, fedcomp_kernels.cache as cache
def refuse():
    raise AssertionError("a kernel was compiled")
cache._say_that_it_compiles = refuse
"""
ROUNDS = """
import lab, helpers
for options in {}, {"preset": "max"}, {"preset": "lossless"}:
    lab.Lab().run({"large": helpers.normal(600, 500), **helpers.small_model()}, 3, **options)
assert "scipy.linalg" not in sys.modules, "loading a kernel imports SciPy"
"""
ZOO = """
import pytest
sys.exit(pytest.main(["-qx", "--long", "zoo", "session", "uplink", "flower/test_secure.py"]))
"""

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("warm")]


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
    subprocess.run([sys.executable, "-m", "fedcomp", "warm"], env=environment, check=True)
    return environment


def run_without_compiling(code, environment):
    subprocess.run(
        [sys.executable, "-c", NO_COMPILER + code], env=environment, cwd=TESTS, check=True
    )


def test_a_federation_then_compiles_and_writes_nothing(warmed):
    folder = Path(warmed["NUMBA_CACHE_DIR"])
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    run_without_compiling(ROUNDS, warmed)
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before
    assert all(path.stat().st_mode & 0o004 for path in before), "another user cannot read it"


@pytest.mark.skipif(not cache.runs_portable_code(), reason="this processor is too old")
def test_the_cache_serves_another_processor(warmed):
    run_without_compiling(ROUNDS, warmed | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ","})


@pytest.mark.long
def test_the_zoo_then_compiles_nothing(warmed):
    run_without_compiling(ZOO, warmed)


def test_warming_a_device_compresses_there(device, copied, monkeypatch):
    monkeypatch.setattr("fedcomp._compressors.base._SMALL", 1)
    gpu, types = importlib.import_module("fedcomp_kernels.gpu"), set()
    scale_lines = gpu.scale_lines

    def watched(operands, *factors):
        types.update(x.values.dtype for x in operands)
        return scale_lines(operands, *factors)

    monkeypatch.setattr(gpu, "scale_lines", watched)
    warm.warm_device(device, [(64, 64)])
    assert types == {torch.float32, torch.float16, torch.bfloat16}
