"""The benchmark command checks what it times. Speed itself is never asserted."""

import pytest

from fedcomp._cli import main
from fedcomp_kernels import cpu

SMALL = ["bench", "--only=cpu", "--only=server", "--cpu-values=20000", "--server-values=20000"]


def test_it_reports_ratios(capsys):
    assert main(SMALL) == 0
    lines = capsys.readouterr().out.splitlines()
    assert any(
        line.startswith("  4-bit quantise and pack") and line.endswith("x") for line in lines
    )
    assert "peak memory" in lines[-1]


def test_a_wrong_kernel_is_refused(capsys, monkeypatch):
    right = cpu.quantize_pack
    monkeypatch.setattr(
        cpu, "quantize_pack", lambda x, bits, group, *_, **__: right(x, bits, group, 7)
    )
    assert main(SMALL) == 1
    assert "differs from" in capsys.readouterr().err


@pytest.mark.long
def test_the_whole_round_is_split_by_side_and_held_to_the_rates_of_real_training(capsys):
    assert main(["bench", "--only=round", "--round-values=1000000"]) == 0
    lines = [line.strip() for line in capsys.readouterr().out.splitlines()]
    for label in "the server", "one client", "without Flower's serialisation":
        assert any(line.startswith(label) and line.endswith("x") for line in lines)
    up, down = (float(line.split()[-1]) for line in lines if line.startswith("bits a value"))
    assert 0.5 < up < 0.8
    assert 0.25 < down < 0.7
    assert lines[-1].startswith("Compression wins")
