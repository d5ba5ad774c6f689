"""Line charts as SVG. No text of the user's goes into them."""

import io
import math
import statistics
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

UP, DOWN, OTHER, LIMIT = "#1f6fb5", "#d9730d", "#2f7d57", "#a8323e"
# Beyond this, the span of an axis could overflow.
_LARGEST = 1e300
_SIZE = 5, 2.7

Line = Sequence[tuple[float, float | None]]
Band = Mapping[float, Sequence[float]]


def chart(
    lines: Mapping[str, Line],
    *,
    by_bytes: bool = False,
    of_bytes: bool = False,
    limit: tuple[str, float | None] = ("", None),
) -> bytes:
    """Draw a line in each colour, against rounds or else cumulative bytes. None leaves a gap.

    A ``limit`` is a word of ours, and the level at which to draw it.
    """
    figure = Figure(figsize=_SIZE, layout="constrained")
    axes = figure.subplots()
    for colour, line in lines.items():
        ys = [math.nan if y is None or abs(y) > _LARGEST else y for _, y in line]
        marker = "." if len(line) <= 120 else ""
        axes.plot([x for x, _ in line], ys, color=colour, marker=marker, linewidth=1.3)
    if (level := limit[1]) is not None:
        axes.axhline(level, color=LIMIT, linestyle="--", linewidth=1)
        place = axes.get_yaxis_transform()
        axes.text(0.99, level, limit[0], color=LIMIT, transform=place, ha="right", va="bottom")
    if not by_bytes:
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    if of_bytes:
        axes.yaxis.set_major_formatter(EngFormatter(unit="B"))
    return _finished(figure, by_bytes=by_bytes)


def band_chart(bands: Mapping[str, Band]) -> bytes:
    """Draw in each colour the mean of each round's values, and their range."""
    figure = Figure(figsize=_SIZE, layout="constrained")
    axes = figure.subplots()
    for colour, band in bands.items():
        shown = {at: ys for at, ys in band.items() if max(map(abs, ys)) <= _LARGEST}
        low, mean, high = ([f(ys) for ys in shown.values()] for f in (min, statistics.mean, max))
        axes.fill_between(list(shown), low, high, color=colour, alpha=0.13, linewidth=0)
        axes.plot(list(shown), mean, color=colour, marker="." * (len(shown) <= 30), linewidth=1.3)
    return _finished(figure, by_bytes=False)


def _finished(figure: Figure, *, by_bytes: bool) -> bytes:
    (axes,) = figure.axes
    if by_bytes:
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.xaxis.set_major_formatter(EngFormatter(unit="B"))
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("bytes so far, both directions" if by_bytes else "round")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return file.getvalue()
