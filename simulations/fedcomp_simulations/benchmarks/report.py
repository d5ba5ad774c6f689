"""Shows compressed runs beside plain ones."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from fedcomp._formatting import format_bytes
from fedcomp._output import replacing

from .experiment import Outcome


def table(plain: Outcome, compressed: Outcome) -> str:
    is_loss, last = plain.measures_loss, min(plain.judged_rounds, len(plain.bytes_up))
    rows = [
        ("", "plain", "fedcomp", ""),
        (
            f"{'loss' if is_loss else 'accuracy'}, last {last} rounds",
            *(show_quality(run.final_quality, is_loss) for run in (plain, compressed)),
            show_change(compressed.change(plain), is_loss),
        ),
        (
            "  as clients receive it",
            "",
            "",
            show_change(compressed.change(plain, received=True), is_loss),
        ),
    ]
    for label, before, after in (
        ("bytes up", sum(plain.bytes_up), sum(compressed.bytes_up)),
        ("bytes down", sum(plain.bytes_down), sum(compressed.bytes_down)),
        ("bytes in total", plain.total_bytes, compressed.total_bytes),
    ):
        rows.append(
            (label, format_bytes(before), format_bytes(after), f"{before / after:.1f}x fewer")
        )
    return "\n".join(f"{a:<26}{b:>9}{c:>10}   {d}".rstrip() for a, b, c, d in rows)


def show_quality(quality: float, is_loss: bool) -> str:
    return f"{quality:.3f}" if is_loss else f"{quality:.2%}"


def show_change(change: float, is_loss: bool) -> str:
    return f"{change:+.2f}" + ("% loss" if is_loss else " points")


def plot(panels: Mapping[str, Mapping[str, Outcome]], path: Path) -> None:
    """Draw quality against bytes: a panel for each title, with a line for each of its runs."""
    figure = Figure(figsize=(2.5 + 4.5 * len(panels), 4), layout="constrained")
    labels = list(dict.fromkeys(label for runs in panels.values() for label in runs))
    lines = {}
    for i, (title, runs) in enumerate(panels.items()):
        axes, shown = figure.add_subplot(1, len(panels), i + 1), []
        is_loss = next(iter(runs.values())).measures_loss
        for label, outcome in runs.items():
            spent = np.cumsum(np.add(outcome.bytes_up, outcome.bytes_down))
            rounds = [r for r in outcome.quality if r]
            quality = [outcome.quality[r] * (1 if is_loss else 100) for r in rounds]
            colour = f"C{labels.index(label) - 1}" if labels.index(label) else "black"
            (lines[label],) = axes.plot(spent[np.subtract(rounds, 1)], quality, ".-", color=colour)
            shown += quality
        if len(set(shown)) > 20:  # The first rounds would squash the ends of the curves.
            low, high = np.percentile(shown, [0, 90] if is_loss else [10, 100])
            axes.set_ylim(low - (high - low) / 20, high + (high - low) / 20)
        measure = "test loss" if is_loss else "test accuracy (%)"
        axes.set(xscale="log", xlabel="total bytes, both directions", ylabel=measure, title=title)
        axes.xaxis.set_major_formatter(EngFormatter(unit="B"))
        axes.grid(alpha=0.3)
    figure.legend(lines.values(), lines.keys(), loc="outside right center")
    with replacing(path) as partial:
        figure.savefig(partial, dpi=110)
