"""Shows what ``fedcomp compare`` found, as a table and as a plot."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedcomp._formatting import format_bytes
from fedcomp._output import replacing

from .text import duration, print_table, rounded

_MARKERS = "osD^v"


def print_comparison(figures: Mapping[str, Any]) -> None:
    plain = figures["float32_bytes"]
    print(
        f"{figures['values']:,} values. As float32 they take {format_bytes(plain)}, and "
        f"{duration(figures['float32_transfer_seconds'])} at "
        f"{rounded(figures['bits_per_second'] / 1e6)} Mbit/s.\n"
    )
    heads = "Bits/value", "Ratio", "Error", "Unbiased", "Encode", "Decode", "Transfer", "To paste"
    rows = [
        (
            rounded(row["bits_per_value"]),
            f"{rounded(row['ratio'])}x",
            f"{row['error']:.2g}",
            "yes" if row["unbiased"] else "no",
            *(
                f"{rounded(plain / 1e6 / max(row[key], 1e-9), 2)} MB/s"
                for key in ("encode_seconds", "decode_seconds")
            ),
            duration(row["transfer_seconds"]),
            f'preset="{row["preset"]}"' if row["preset"] else f"uplink={json.dumps(row['spec'])}",
        )
        for row in figures["methods"]
    ]
    print_table(">>><>>><", [heads, *rows])
    print(
        "\nError is squared error over squared norm, for one upload. Unbiased error cancels over "
        "clients\nand rounds, so training bears far more of it than of biased error."
    )
    if any(row["preset"] for row in figures["methods"]):
        print(
            "A preset's row is its uplink once a run has shown that the model bears noise. The "
            "first rounds\ncost more. Downloads are compressed too, though a client's first takes "
            "about 5 bits a value.\nTo forecast a whole run, pass --rounds."
        )


def plot(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Draw rows that are in order of size. The line joins those that no smaller one beats."""
    from matplotlib.figure import Figure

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
