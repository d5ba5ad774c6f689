"""The page of ``fedcomp try``, on which the runs are overlaid."""

import itertools
from collections.abc import Iterator

from fedcomp_server.report import markup
from fedcomp_server.report.charts import Line, chart

from . import trial_tables
from .trial_tables import Figures, Rows

_PLAIN_COLOUR = "#555555"
_COLOURS = "#1f6fb5 #d9730d #2f7d57 #b0368f #8a6d00 #6a4fc4 #c22f2f #008b9b"
_MOST_CHARTED = 12


def render(figures: Figures) -> str:
    return markup.page(f"fedcomp try: {figures['app']}", _parts(figures))


def _parts(figures: Figures) -> Iterator[str]:
    names = [row["method"] for row in figures["methods"]]
    colours = dict(zip(names, [_PLAIN_COLOUR, *_COLOURS.split() * len(names)], strict=False))
    key = " ".join(
        f'<span style="color: {colour}">&#9632;&nbsp;{markup.text(name)}</span>'
        for name, colour in colours.items()
    )
    yield f"<h1>{markup.text(trial_tables.title(figures))}</h1>"
    yield _table("<>>>>>", trial_tables.traffic_rows(figures))
    yield from map(markup.paragraph, trial_tables.notes(figures))
    for number, name in enumerate(trial_tables.metric_names(figures)):
        yield f"<h2>{markup.text(name)}</h2>"
        if number < _MOST_CHARTED:
            yield f"<p>{key}</p>"
            yield markup.charts(
                (caption, chart(_lines(figures, name, colours, by), by_bytes=by, overlay=True))
                for caption, by in (("By round, a line for each seed", False), ("By bytes", True))
            )
        head, *rows = trial_tables.metric_rows(figures, name)
        yield _table("<>>><", [("Method", *head[1:]), *rows])
    if lines := trial_tables.lines_to_paste(figures):
        yield "<h2>To paste</h2><pre>{}</pre>".format("\n".join(map(markup.text, lines)))


def _lines(figures: Figures, name: str, colours: dict[str, str], by_bytes: bool) -> dict[str, Line]:
    """A gap parts each seed's line from the next."""
    lines: dict[str, list[tuple[float, float | None]]] = {}
    for run in figures["runs"]:
        spent = [0, *itertools.accumulate(r["bytes_up"] + r["bytes_down"] for r in run["rounds"])]
        points = run["metrics"].get(name, [])
        if by_bytes:
            points = [(spent[min(at, len(spent) - 1)], value) for at, value in points if at > 0]
        lines.setdefault(colours[run["method"]], []).extend(
            [*points, *((x, None) for x, _ in points[-1:])]
        )
    return dict(lines)


def _table(alignment: str, rows: Rows) -> str:
    return markup.table(alignment, rows[0], rows[1:])
