"""What a process has to load. A deployed client starts afresh for every message."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import fedcomp
import fedcomp_kernels

TESTS = Path(__file__).parents[1]
ROUND_TRIP = "fedcomp.decode(fedcomp.encode({'x': numpy.arange(999.0)}, 'quantize'))"

pytestmark = pytest.mark.slow


def loaded_by(code, cwd=TESTS, **env):
    script = f"import sys, numpy, fedcomp\n{code}\nprint(*sys.modules)"
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=cwd, env=os.environ | env, text=True
    )
    return set(output.split())


def test_the_core_needs_neither_flower_nor_torch():
    assert not loaded_by(ROUND_TRIP) & {"flwr", "torch", "triton", "ml_dtypes"}


def test_importing_it_loads_nothing_slow():
    assert not loaded_by("import fedcomp._cli") & {"numba", "scipy", "matplotlib", "flwr"}


def test_a_numpy_federation_never_imports_torch():
    loaded = loaded_by("import lab, helpers; lab.Lab().run(helpers.small_model(), 2)")
    assert "fedcomp_client.mod" in loaded
    assert not loaded & {"torch", "triton", "ray", "ml_dtypes", "sklearn"}


def test_kernels_work_where_no_cache_can_be_written(tmp_path):
    copy = shutil.copytree(
        Path(fedcomp_kernels.__file__).parent,
        tmp_path / "fedcomp_kernels",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    # A file where each cache folder would go stops even root.
    (blocker := copy / "__pycache__").touch()
    code = f"{ROUND_TRIP}; assert sys.modules['fedcomp_kernels'].__file__.startswith({str(copy)!r})"
    assert "fedcomp_kernels.cpu" in loaded_by(
        code, tmp_path, HOME=str(blocker), XDG_CACHE_HOME=str(blocker)
    )


def test_every_public_name_resolves():
    assert all(getattr(fedcomp, name).__doc__ for name in dir(fedcomp))
    assert fedcomp.__version__ == metadata.version("fedcomp")
    with pytest.raises(AttributeError, match="no attribute 'nothing'"):
        _ = fedcomp.nothing
