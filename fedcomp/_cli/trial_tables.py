"""What ``fedcomp try`` found, as words and rows for a terminal, a page or a file."""

import csv
import io
import json
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from fedcomp._formatting import format_bytes, printable
from fedcomp.testing._paired import Tolerance
from fedcomp.testing._verdicts import Verdict

from .text import duration, print_table, rounded

Figures: TypeAlias = Mapping[str, Any]
Rows: TypeAlias = list[tuple[str, ...]]

_MOST_METRICS = 8
_OUTCOMES = {"within": "within", "beyond": "beyond", "unclear": "may be beyond"}
_PROMISES = {
    "mean": "your code uses the replies' arrays only through their weighted mean",
    "changes": "the replies are changes or gradients, used only through their weighted mean",
}


def title(figures: Figures) -> str:
    rounds, seeds = len(figures["runs"][0]["rounds"]), ", ".join(map(str, figures["seeds"]))
    return f"{figures['app']}: {figures['nodes']} nodes, {rounds} rounds, seeds {seeds}"


def best(figures: Figures) -> Figures | None:
    rows = *figures["methods"], *figures["refused"]
    return next((row for row in rows if row["method"] == figures["best"]), None)


def verdict(figures: Figures) -> Iterator[str]:
    """Yield the verdict on the best method, and then what else its user should know."""
    if not (row := best(figures)):
        yield "Only the plain app was run."
        return
    word = row["verdict"].capitalize()
    yield f"{word}: {row['method']}. {row['reason'][0].upper()}{row['reason'][1:]}."
    if declared := (row.get("options") or {}).get("aggregation"):
        yield (
            f'With aggregation="{declared}" you promise that {_PROMISES[declared]}. These runs '
            "cannot check that. Leave it out if you filter, clip, compare or vote on replies."
        )
    if longer := row.get("longer_run"):
        text = f"First downloads were {longer['first_download_share']:.0%} of this run's bytes."
        if longer["saving"]:
            text += f" One of {longer['rounds']} rounds would save about {longer['saving']:.0f}x."
        yield text


def lines_to_paste(figures: Figures) -> list[str]:
    """There are none for a method that should not be used."""
    if not (row := best(figures)) or row["verdict"] not in (Verdict.USE, Verdict.INCONCLUSIVE):
        return []
    options = "".join(f", {key}={_literal(value)}" for key, value in row["options"].items())
    wrapper, own = row["wrapper"], figures["runs"][0]["mods"]
    name = {"CompressedGrid": "grid", "CompressedSecAgg": "workflow"}.get(wrapper, "strategy")
    mods = ["fedcomp.compression_mod", *["fedcomp.secure_mod"] * (name == "workflow"), *own]
    removal = "; remove secaggplus_mod" * (name == "workflow")
    return [
        "import fedcomp",
        f"{name} = fedcomp.{wrapper}({name}{options})  # in the ServerApp",
        f"mods = [{', '.join(mods)}]  # for ClientApp(..., mods=mods){removal}",
    ]


def traffic_rows(figures: Figures) -> Rows:
    link = f"A round at {rounded(figures['bits_per_second'] / 1e6)} Mbit/s"
    return [("Method", "Verdict", "Saving", "Up", "Down", "Added to a round", link)] + [
        (
            row["method"],
            row["verdict"] or "",
            f"{row['saving']:.1f}x",
            *(format_bytes(row[key]) for key in ("bytes_up", "bytes_down")),
            duration(row["added_seconds"]) if row["options"] else "",
            duration(row["round_seconds"]),
        )
        for row in figures["methods"]
    ]


def metric_names(figures: Figures) -> list[str]:
    return list(figures["methods"][0]["metrics"])


def metric_rows(figures: Figures, name: str) -> Rows:
    rows: Rows = [(name, "At the end", "Change", "95% interval", "Tolerance")]
    for row in figures["methods"]:
        mean, change = (row["metrics"][name][key] for key in ("mean", "change"))
        value = "missing or not finite" if mean is None else f"{mean:.4g}"
        rows.append((row["method"], value, *(change_cells(change) if change else ("", "", ""))))
    return rows


def change_cells(change: Figures) -> tuple[str, str, str]:
    """Return the mean, the interval, and how that lies to the tolerance."""
    tolerance = Tolerance(**change["tolerance"])
    mean, low, high = (
        "" if change[key] is None else tolerance.show(change[key], "+")
        for key in ("mean", "low", "high")
    )
    sign = {"fall": "+", "rise": "-", None: "+/-"}[change["should"]]
    return mean, low and f"{low} to {high}", f"{_OUTCOMES[change['outcome']]} {sign}{tolerance}"


def notes(figures: Figures) -> Iterator[str]:
    for row in *figures["methods"][1:], *figures["refused"]:
        if row["verdict"] != Verdict.USE and row["method"] != figures["best"]:
            yield f"{row['method']} is {row['verdict']}: {row['reason']}."
    methods: dict[str, list[str]] = {}
    for row in figures["methods"]:
        for text in row["remarks"]:
            methods.setdefault(text, []).append(row["method"])
    for text, names in methods.items():
        yield f"{'; '.join(names)}: {text}."
    yield (
        "Bytes are whole Flower messages. A metric's end is its mean over the last fifth of the "
        "run, and each run is compared with the plain one of its seed."
    )


def print_all(figures: Figures, out: Path) -> None:
    """The verdict comes last, where a terminal leaves it in sight."""
    print(printable(title(figures)), end="\n\n")
    print_table("<<>>>>>", traffic_rows(figures))
    for name in metric_names(figures)[:_MOST_METRICS]:
        print()
        print_table("<>>><", metric_rows(figures, name))
    written = f"The page is {out / 'index.html'}, with results.json and results.csv beside it."
    for paragraphs in [*notes(figures), written], verdict(figures):
        wrap = textwrap.TextWrapper(100, break_long_words=False, break_on_hyphens=False)
        print("", *(wrap.fill(printable(text)) for text in paragraphs), sep="\n")
    if lines := lines_to_paste(figures):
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
