"""Lays a run's figures out as one page, with no scripts and nothing to fetch."""

import base64
import html
from collections.abc import Iterable, Iterator, Sequence

from fedcomp._formatting import format_bytes, printable

from .charts import DOWN, OTHER, UP, chart
from .figures import Figures

_MOST_ROWS = 1000
_ROWS_SHOWN = 12
_MOST_CHARTS = 12

_HEAD = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>fedcomp run report</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem }}
h1 {{ line-height: 1.2; margin-bottom: .3rem }}
h2 {{ margin: 2.2rem 0 .4rem; border-bottom: 1px solid #d8dde4 }}
p, figcaption, td {{ overflow-wrap: anywhere }}
.charts {{ display: grid; gap: 1rem;
  grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)) }}
figure {{ margin: 0 }} figcaption {{ font-weight: 600 }} img {{ width: 100% }}
.scroll {{ overflow-x: auto }}
table {{ border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }}
th, td {{ text-align: left; padding: .2rem .6rem; border-bottom: 1px solid #eceff3 }}
td {{ min-width: 6rem }}
.n {{ text-align: right; white-space: nowrap; min-width: 0 }}
summary {{ cursor: pointer; margin: .5rem 0; color: {UP} }}
.warning {{ background: #fdf1e4; border-left: 4px solid {DOWN}; padding: .5rem .8rem }}
.up {{ color: {UP} }} .down {{ color: {DOWN} }}
</style></head><body>"""


def render(figures: Figures) -> str:
    sections = _summary, _metrics, _noise, _rounds, _layers, _clients, _recoveries
    parts = (part for section in sections for part in section(figures))
    return "\n".join([_HEAD, *parts, "</body></html>"])


def _summary(figures: Figures) -> Iterator[str]:
    total = figures["total"]
    plain = total["plain_up"] + total["plain_down"]
    yield f"<h1>{total['saving']:.1f}x fewer bytes</h1>" if plain else "<h1>Nothing has moved</h1>"
    yield _paragraph(
        f"fedcomp moved {format_bytes(_moved(total))} in {len(figures['rounds'])} rounds, where "
        f"Flower alone would have moved {format_bytes(plain)}. Against float32, that is "
        f"{total['ratio']:.1f}x. Settings: {figures['settings']}. Headers, first downloads and "
        "resends count. Flower's own framing is in neither figure. fedcomp took "
        f"{figures['server_seconds']:.2f} s on the server."
    )
    if warning := figures["noise"]["warning"]:
        yield f'<p class="warning">Warning: {_text(warning)}</p>'
    if advice := figures["advice"]:
        yield f'<p class="warning">Advice: {_text(advice)}.</p>'
    rows = [
        (label, format_bytes(ours), format_bytes(theirs), f"{theirs / ours:.1f}x" if ours else "")
        for label, ours, theirs in (
            ("Up, to the server", total["bytes_up"], total["plain_up"]),
            ("Down, to the clients", total["bytes_down"], total["plain_down"]),
        )
    ]
    yield _table("<>>>", ("Direction", "fedcomp", "Flower alone", "Saving"), rows)


def _noise(figures: Figures) -> Iterator[str]:
    yield "<h2>What compression cost each tensor</h2>"
    rows = [{"round": r["round"], **row} for r in figures["rounds"] for row in r["tensors"]]
    if not rows:
        yield _paragraph("No compressed tensor has been trained.")
        return
    yield _paragraph(figures["noise"]["meaning"])
    if all(row["noise"] is None for row in rows):
        yield _paragraph("Replies are not measured when they are lossless, private or masked.")
    drawn = []
    for key, colour, title in ("undone_share", UP, "undone share"), ("gap", DOWN, "gap"):
        worst: dict[int, float] = {}
        for row in rows:
            worst[row["round"]] = max(worst.get(row["round"], 0), row[key] or 0)
        if any(worst.values()):
            drawn.append(
                (f"The largest {title} of any tensor", chart({colour: list(worst.items())}))
            )
    yield _charts(drawn)
    has_many = len({row["record"] for row in rows}) > 1
    rows.sort(key=lambda row: (-row["round"], -(row["undone_share"] or 0), -row["gap"]))
    cells = [
        (
            row["round"],
            f"{row['record']}: {row['name']}" if has_many else row["name"],
            row["role"],
            *(_real(row[key], 2) for key in ("noise", "undone_share", "gap")),
        )
        for row in rows
    ]
    yield _table("><<>>>", ("Round", "Tensor", "Role", "Noise", "Undone share", "Gap"), cells)


def _metrics(figures: Figures) -> Iterator[str]:
    yield "<h2>Your metrics against bytes</h2>"
    if not (metrics := figures["metrics"]):
        yield _paragraph("The run has reported none.")
        return
    drawn = sorted(metrics, key=lambda metric: metric["name"].endswith("]"))[:_MOST_CHARTS]
    yield _charts(
        (
            _text(f"{metric['name']} ({metric['source']})"),
            chart({OTHER: [(p["bytes"], p["value"]) for p in metric["points"]]}, by_bytes=True),
        )
        for metric in drawn
    )
    rows = [
        (m["name"], m["source"], last["round"], format_bytes(last["bytes"]), _real(last["value"]))
        for m in metrics
        for last in m["points"][-1:]
    ]
    yield _table("<<>>>", ("Metric", "From", "Last round", "Bytes by then", "Value"), rows)


def _rounds(figures: Figures) -> Iterator[str]:
    yield "<h2>Rounds, and the steps chosen</h2>"
    if not (rounds := figures["rounds"]):
        return
    lines = {
        colour: [(r["round"], r[key]) for r in rounds]
        for colour, key in ((UP, "bytes_up"), (DOWN, "bytes_down"))
    }
    caption = 'Bytes <span class="up">up</span> and <span class="down">down</span>'
    drawn = [
        (caption, chart(lines, of_bytes=True)),
        ("Saving in each round", chart({OTHER: [(r["round"], r["saving"]) for r in rounds]})),
    ]
    records = list(dict.fromkeys(steps["record"] for r in rounds for steps in r["steps"]))
    for record in records[: _MOST_CHARTS // 2]:
        own = [(r["round"], s) for r in rounds for s in r["steps"] if s["record"] == record]
        for key, colour, title in (
            ("uplink_bits", UP, "Uplink bits a value"),
            ("downlink_step", DOWN, "Downlink step of the largest tensor"),
        ):
            if any(steps[key] for _, steps in own):
                caption = _text(f"{title}: {record}" if len(records) > 1 else title)
                drawn.append((caption, chart({colour: [(at, steps[key]) for at, steps in own]})))
    yield _charts(drawn)
    rows = [
        (
            r["round"],
            *_traffic(r),
            f"{r['server_seconds']:.3f} s",
            ", ".join(_real(steps["downlink_step"]) for steps in r["steps"]),
            ", ".join(steps["uplink"] or "" for steps in r["steps"]),
        )
        for r in rounds
    ]
    heads = "Round", "Up", "Down", "Saving", "Server time", "Downlink step", "Uplink"
    yield _table(">>>>>><", heads, rows)


def _layers(figures: Figures) -> Iterator[str]:
    yield "<h2>Layers, dearest first</h2>"
    layers, total = figures["layers"], max(_moved(figures["total"]), 1)
    has_many = len({layer["record"] for layer in layers}) > 1
    outside = {"name": "(headers, masked sums and other records)", **figures["outside_layers"]}
    rows = [
        (
            f"{row['record']}: {row['name']}" if has_many and row is not outside else row["name"],
            "" if row is outside else f"{row['values']:,}",
            format_bytes(row["bytes_up"]),
            format_bytes(row["bytes_down"]),
            f"{_moved(row) / total:.1%}",
            "" if row is outside else _real(row["step"]),
        )
        for row in sorted([*layers, outside], key=_moved, reverse=True)
    ]
    yield _table("<>>>>>", ("Tensor", "Values", "Up", "Down", "Share", "Last downlink step"), rows)


def _clients(figures: Figures) -> Iterator[str]:
    yield "<h2>Clients, dearest first</h2>"
    clients = sorted(figures["clients"], key=_moved, reverse=True)
    yield _table(
        "<>>>", ("Node", "Up", "Down", "Saving"), [(c["node"], *_traffic(c)) for c in clients]
    )


def _recoveries(figures: Figures) -> Iterator[str]:
    yield "<h2>Recoveries</h2>"
    counts = ", ".join(f"{kind}: {count}" for kind, count in figures["recovery_counts"].items())
    yield _paragraph(counts or "None: every client answered, and nothing was sent twice.")
    if events := figures["recoveries"]:
        rows = [(e["round"], e["node"], e["kind"], e["detail"]) for e in events]
        yield _table(">>><", ("Round", "Node", "Event", "Detail"), rows)


def _moved(row: Figures) -> int:
    return int(row["bytes_up"] + row["bytes_down"])


def _traffic(row: Figures) -> tuple[str, str, str]:
    return format_bytes(row["bytes_up"]), format_bytes(row["bytes_down"]), f"{row['saving']:.1f}x"


def _real(value: float | None, digits: int = 4) -> str:
    return "\N{EN DASH}" if value is None else f"{value:.{digits}g}"


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _paragraph(text: str) -> str:
    return f"<p>{_text(text)}</p>"


def _charts(drawn: Iterable[tuple[str, bytes]]) -> str:
    """Each caption is HTML already."""
    figures = (
        f'<figure><figcaption>{caption}</figcaption><img alt="A chart of the table below" '
        f'src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"></figure>'
        for caption, svg in drawn
    )
    return f'<div class="charts">{"".join(figures)}</div>'


def _table(alignment: str, heads: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """``alignment`` has a ``<`` or ``>`` for each column. A long table is folded."""

    def line(tag: str, cells: Sequence[object]) -> str:
        styles = (' class="n"' if side == ">" else "" for side in alignment)
        pairs = zip(styles, cells, strict=True)
        return (
            f"<tr>{''.join(f'<{tag}{style}>{_text(cell)}</{tag}>' for style, cell in pairs)}</tr>"
        )

    def table(shown: Sequence[Sequence[object]]) -> str:
        body = "\n".join(line("td", row) for row in shown)
        return f'<div class="scroll"><table>{line("th", heads)}\n{body}</table></div>'

    if len(rows) <= 2 * _ROWS_SHOWN:
        return table(rows)
    rest = rows[_ROWS_SHOWN:_MOST_ROWS]
    label = f"{len(rest):,} more"
    label += f"; the JSON report has all {len(rows):,}" if len(rows) > _MOST_ROWS else ""
    return f"{table(rows[:_ROWS_SHOWN])}<details><summary>{label}</summary>{table(rest)}</details>"
