"""The page of ``fedcomp try``: the verdict, and then the evidence for it."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from fedcomp.testing._verdicts import Verdict
from fedcomp_server.report import markup
from fedcomp_server.report.charts import Band, band_chart

from . import trial_tables
from .trial_tables import Figures, Rows

_PLAIN_COLOUR = "#555555"
_COLOURS = "#1f6fb5 #d9730d #2f7d57 #b0368f #8a6d00 #6a4fc4 #c22f2f #008b9b"
_MOST_CHARTED = 12
# The chart of changes reaches this many tolerances to each side.
_REACH = 4


def render(figures: Figures) -> str:
    return markup.page(f"fedcomp try: {figures['app']}", _parts(figures))


def _parts(figures: Figures) -> Iterator[str]:
    methods = [row["method"] for row in figures["methods"]]
    colours = dict(
        zip(
            methods,
            itertools.chain([_PLAIN_COLOUR], itertools.cycle(_COLOURS.split())),
            strict=False,
        )
    )
    first, *more = trial_tables.verdict(figures)
    is_good = (trial_tables.best(figures) or {}).get("verdict") == Verdict.USE
    yield markup.banner(first, is_good=is_good)
    yield from map(markup.paragraph, more)
    if lines := trial_tables.lines_to_paste(figures):
        yield "<pre>{}</pre>".format("\n".join(map(markup.text, lines)))
    yield f"<h1>{markup.text(trial_tables.title(figures))}</h1>"
    yield _table("<<>>>>>", trial_tables.traffic_rows(figures))
    yield from map(markup.paragraph, trial_tables.notes(figures))
    if names := trial_tables.metric_names(figures):
        yield from _changes(figures, names, colours)
        yield "<h2>Round by round</h2>"
        key = (
            f'<span style="color: {colour}">&#9632;&nbsp;{markup.text(name)}</span>'
            for name, colour in colours.items()
        )
        yield f"<p>A line is the mean over the seeds, and its band their range. {' '.join(key)}</p>"
        yield markup.charts(
            (markup.text(name), band_chart({colours[x]: _band(figures, x, name) for x in methods}))
            for name in names[:_MOST_CHARTED]
        )
    for name in names:
        yield _table("<>>><", trial_tables.metric_rows(figures, name))


def _changes(figures: Figures, names: list[str], colours: dict[str, str]) -> Iterator[str]:
    """The chart is HTML, so that the user's names stay text and it fits a phone."""
    yield "<h2>Changes against the tolerance</h2>"
    yield markup.paragraph(
        "A dot is the mean change from the plain runs, and its bar the 95% interval. A method "
        "passes if every bar lies in the green. The grey line is no change."
    )
    for name in names[:_MOST_CHARTED]:
        yield f"<h3>{markup.text(name)}</h3>"
        for row in figures["methods"]:
            if change := row["metrics"][name]["change"]:
                mean, _, outcome = trial_tables.change_cells(change)
                label = markup.text(f"{row['method']}: {mean or 'no value'}, {outcome}")
                bar = _interval(change, colours[row["method"]])
                yield f'<div class="change"><div>{label}</div><div class="axis">{bar}</div></div>'


def _interval(change: Figures, colour: str) -> str:
    def span(kind: str, low: float, high: float, style: str = "") -> str:
        left, right = (50 + 50 * min(max(x / _REACH, -1), 1) for x in (low, high))
        return (
            f'<i class="{kind}" style="left: {left:.1f}%; width: {right - left:.1f}%; {style}"></i>'
        )

    low = -_REACH if change["should"] == "fall" else -1
    parts = [span("allowed", low, _REACH if change["should"] == "rise" else 1), span("zero", 0, 0)]
    for kind, keys in ("bar", ("low", "high")), ("dot", ("mean", "mean")):
        if change[keys[0]] is not None:
            low, high = (change[key] / change["tolerance"]["amount"] for key in keys)
            parts.append(span(kind, low, high, f"color: {colour}"))
    return "".join(parts)


def _band(figures: Figures, method: str, name: str) -> Band:
    values: dict[float, list[float]] = defaultdict(list)
    for run in figures["runs"]:
        for at, value in run["metrics"].get(name, []) if run["method"] == method else ():
            values[at] += [] if value is None else [value]
    return {at: found for at, found in sorted(values.items()) if found}


def _table(alignment: str, rows: Rows) -> str:
    return markup.table(alignment, rows[0], rows[1:])
