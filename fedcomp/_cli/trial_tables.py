"""What ``fedcomp try`` found, as rows for a terminal, a page or a file."""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from fedcomp._formatting import format_bytes, printable

from .text import duration, print_table, rounded

Figures: TypeAlias = Mapping[str, Any]
Rows: TypeAlias = list[tuple[str, ...]]

_MOST_METRICS = 8
_VERDICTS = {True: "within the seeds' noise", False: "beyond the seeds' noise", None: ""}


def title(figures: Figures) -> str:
    rounds, seeds = len(figures["runs"][0]["rounds"]), ", ".join(map(str, figures["seeds"]))
    return f"{figures['app']}: {figures['nodes']} nodes, {rounds} rounds, seeds {seeds}"


def traffic_rows(figures: Figures) -> Rows:
    link = f"A round at {rounded(figures['bits_per_second'] / 1e6)} Mbit/s"
    return [("Method", "Up", "Down", "Saving", "Added to a round", link)] + [
        (
            row["method"],
            *(format_bytes(row[key]) for key in ("bytes_up", "bytes_down")),
            f"{row['saving']:.1f}x",
            duration(row["added_seconds"]) if row["options"] else "",
            duration(row["round_seconds"]),
        )
        for row in figures["methods"]
    ]


def metric_names(figures: Figures) -> list[str]:
    return list(dict.fromkeys(name for row in figures["methods"] for name in row["metrics"]))


def metric_rows(figures: Figures, name: str) -> Rows:
    rows: Rows = [(name, "Last round", "Spread", "Change", "")]
    for row in figures["methods"]:
        found = row["metrics"].get(name, {})
        mean, spread, change = (found.get(key) for key in ("mean", "spread", "change"))
        is_compared = row["options"] and change is not None
        rows.append(
            (
                row["method"],
                "missing or not finite" if mean is None else f"{mean:.4g}",
                "" if spread is None else f"{spread:.2g}",
                f"{change:+.2g}" if is_compared else "",
                _VERDICTS[found["within_noise"]] if is_compared else "",
            )
        )
    return rows


def notes(figures: Figures) -> Iterator[str]:
    yield "Bytes are whole Flower messages, first downloads included."
    if not metric_names(figures):
        yield "The app reported no metrics, so nothing here shows its quality."
    elif len(figures["seeds"]) == 1:
        yield "One seed cannot show whether a change is noise. Pass --seeds 0 1 2."
    else:
        yield "Spread is the standard deviation over seeds. Noise is two standard errors."
        if not any(found["spread"] for found in figures["methods"][0]["metrics"].values()):
            yield "The seeds do not change the plain run, so judge a change by its size."
    methods: dict[str, list[str]] = {}
    for row in figures["methods"]:
        for text in row["remarks"]:
            methods.setdefault(text, []).append(row["method"])
    for text, names in methods.items():
        yield f"{', '.join(names)}: {text}."


def lines_to_paste(figures: Figures) -> list[str]:
    """They are for the method that saves most within the noise, or else for the first."""
    if not (rows := [row for row in figures["methods"] if row["options"]]):
        return []
    kept = [
        r for r in rows if r["metrics"] and all(m["within_noise"] for m in r["metrics"].values())
    ]
    best = max(kept, key=lambda row: row["saving"], default=rows[0])
    options = "".join(f", {key}={_literal(value)}" for key, value in best["options"].items())
    wrapper, mods = best["wrapper"], "fedcomp.compression_mod"
    name = {"CompressedGrid": "grid", "CompressedSecAgg": "workflow"}.get(wrapper, "strategy")
    mods += ", fedcomp.secure_mod" * (name == "workflow")
    why = "it saves most within the noise" if kept else "check its metrics above first"
    return [
        f"import fedcomp  # {best['method']}: {why}",
        f"{name} = fedcomp.{wrapper}({name}{options})  # in the ServerApp",
        f"app = ClientApp(mods=[{mods}])  # on the clients, before any other mod",
    ]


def print_all(figures: Figures, out: Path) -> None:
    print(printable(title(figures)), end="\n\n")
    print_table("<>>>>>", traffic_rows(figures))
    for name in metric_names(figures)[:_MOST_METRICS]:
        print()
        print_table("<>>><", metric_rows(figures, name))
    written = f"The page is {out / 'index.html'}, with results.json and results.csv beside it."
    for lines in [*notes(figures), written], lines_to_paste(figures):
        print("", *map(printable, lines), sep="\n")


def as_json(figures: Figures) -> str:
    return json.dumps(figures, indent=1, allow_nan=False)


def as_csv(figures: Figures) -> str:
    """One row for each run, with the last value of each metric."""
    names, writer = metric_names(figures), csv.writer(file := io.StringIO())
    writer.writerow(["method", "seed", "bytes_up", "bytes_down", *map(_as_text, names)])
    for run in figures["runs"]:
        totals = (sum(r[key] for r in run["rounds"]) for key in ("bytes_up", "bytes_down"))
        values = (run["metrics"].get(name, [[0, None]])[-1][1] for name in names)
        writer.writerow([_as_text(run["method"]), run["seed"], *totals, *values])
    return file.getvalue()


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + printable(cell)


def _literal(value: object) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)
