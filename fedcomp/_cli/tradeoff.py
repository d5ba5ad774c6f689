"""The plot of error against bits that ``fedcomp compare`` draws."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .._files.write import replacing

_MARKERS = "osD^v"


def plot(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Draw rows that are in order of size. The line joins those that no smaller one beats."""
    figure = Figure(figsize=(9, max(4.5, 0.22 * len(rows) + 1)), layout="constrained")
    axes = figure.subplots()
    floor = min((row["error"] for row in rows if row["error"]), default=1) / 10
    front: list[tuple[float, float]] = []
    for i, row in enumerate(rows):
        point = row["bits_per_value"], row["error"] or floor
        if not front or point[1] < front[-1][1]:
            front.append(point)
        label = f"preset {row['preset']}" if row["preset"] else row["spec"][:60]
        axes.plot(
            *point,
            _MARKERS[i // 10 % len(_MARKERS)],
            fillstyle="full" if row["unbiased"] else "none",
            markersize=8,
            markeredgewidth=1.5,
            label=label.replace("$", r"\$") + ("" if row["error"] else " (exact)"),
        )
    axes.plot(*zip(*front, strict=True), color="0.7", linewidth=1, zorder=1)
    axes.set(xscale="log", yscale="log", xlabel="bits per value (float32 has 32)")
    axes.set(ylabel="squared error over squared norm", title="Filled marks are unbiased")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", fontsize=9)
    with replacing(path) as partial:
        figure.savefig(partial, dpi=110)
