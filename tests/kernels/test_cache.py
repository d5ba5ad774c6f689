"""Compiled code is kept outside the environment, follows the source, and may be lost."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fedcomp_kernels

CALL = """
import numpy as np
from fedcomp_kernels.cpu.shuffle import shuffled
print(shuffled(np.arange(8), 1000, 1))
"""
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"


@pytest.mark.slow
def test_the_cache_outlives_an_environment_and_survives_faults_and_upgrades(tmp_path):
    def launch(name, before="", upgrade=False):
        """Run in a fresh copy of the package. Return the result, and whether it compiled."""
        package = tmp_path / name / "fedcomp_kernels"
        source = Path(fedcomp_kernels.__file__).parent
        shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
        if upgrade:  # A file that the loop only inlines.
            noise = package / "noise.py"
            noise.write_text(noise.read_text().replace("0x735A2D97", "0x735A2D99"))
        environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}
        environment |= {"XDG_CACHE_HOME": str(tmp_path / "cache")}
        done = subprocess.run(
            [sys.executable, "-B", "-c", before + CALL],
            cwd=package.parent,
            env=environment,
            capture_output=True,
            text=True,
            check=True,
        )
        return done.stdout, "compiling" in done.stderr

    expected, compiled = launch("full disk", FULL_DISK)
    assert compiled
    assert launch("first") == (expected, True)
    assert launch("second") == (expected, False)
    upgraded, compiled = launch("upgraded", upgrade=True)
    assert compiled
    assert upgraded != expected
    for path in (tmp_path / "cache").rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:-100])
    assert launch("damaged") == (expected, True)


@pytest.mark.slow
def test_running_without_the_compiler_is_refused_by_name():
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    done = subprocess.run(
        [sys.executable, "-c", CALL], env=environment, capture_output=True, text=True
    )
    assert "NUMBA_DISABLE_JIT must not be set" in done.stderr.splitlines()[-1]
