import gc
import importlib
import os
import sys
import threading

import pytest
import torch

from backends import back, there
from fedcomp._cli import main
from fedcomp._telemetry.ledger import Ledger
from fedcomp_kernels import cpu

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


torch.set_num_threads(1)  # The workers share the cores.


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked long")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("long"):
        items[:] = [item for item in items if not item.get_closest_marker("long")]
    # Tests that wait for other processes go first, while the other workers have plenty to do.
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_collection_finish():
    """Flower collects garbage for each array that it frees. Spare it every imported module."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def scratch_flower_home(tmp_path_factory):
    os.environ["FLWR_HOME"] = str(tmp_path_factory.mktemp("flwr"))


@pytest.fixture(autouse=True)
def no_hidden_fallback(request, monkeypatch):
    """A whole download or plain messages give the right model, and so could hide any fault."""
    events, note_event = [], Ledger.note_event

    def watched(ledger, round_index, node, kind, detail=""):
        if kind in ("sent again", "uncompressed"):
            events.append((kind, detail))
        note_event(ledger, round_index, node, kind, detail)

    monkeypatch.setattr(Ledger, "note_event", watched)
    yield
    assert not events or request.node.get_closest_marker("recovers"), events[0]


@pytest.fixture(scope="session")
def quick_interpreter():
    """Triton's interpreter patches its language again on each call of a device function.

    That is over half of its time, and once for each module in a launch does as well.
    """
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    patch_lang, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_lang(function)
        return patched[function.__module__]

    def launch_afresh(*arguments, **named):
        patched.clear()
        return launch(*arguments, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", patch_once)
        patch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        yield


@pytest.fixture
def device(quick_interpreter):
    """Where Triton runs: the GPU if there is one, and otherwise the CPU, interpreted."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["numba", "triton"])
def kernel(request):
    """Call a kernel by name with NumPy arrays, and get NumPy arrays back."""
    if request.param == "numba":
        return lambda name, *arguments, **named: getattr(cpu, name)(*arguments, **named)
    device, gpu = request.getfixturevalue("device"), importlib.import_module("fedcomp_kernels.gpu")
    # What is passed by name stays on the host.
    return lambda name, *arguments, **named: back(
        getattr(gpu, name)(*there(arguments, device), **named)
    )


@pytest.fixture
def copied(device, monkeypatch):
    """Lists the bytes of each copy to the host. Without a GPU, torch's CPU tensors stand in."""
    monkeypatch.setattr("fedcomp._arrays.tensors._has_kernels", lambda x: True)
    monkeypatch.setattr("fedcomp_client.devices._local", threading.local())
    sizes, numpy = [], torch.Tensor.numpy

    def counting(x, **options):
        if "fedcomp" in sys._getframe(1).f_globals["__name__"]:
            sizes.append(x.nbytes)
        return numpy(x, **options)

    monkeypatch.setattr(torch.Tensor, "numpy", counting)
    return sizes


class Command:
    """Runs ``fedcomp`` in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *words):
        code, said = main(list(map(str, words))), self._capsys.readouterr()
        assert code == 0, said.err
        return said

    def fails(self, *words):
        """Return the one line that a failure prints."""
        assert main(list(map(str, words))) == 1
        said = self._capsys.readouterr()
        (line,) = said.err.splitlines()
        assert not said.out
        return line


@pytest.fixture
def command(capsys):
    return Command(capsys)
