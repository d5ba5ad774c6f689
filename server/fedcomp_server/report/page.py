"""Lays a run's figures out as one page, with no scripts and nothing to fetch."""

from collections.abc import Iterator
from datetime import datetime

from fedcomp._formatting import format_bytes

from . import markup
from .charts import DOWN, OTHER, UP, chart
from .figures import Figures

_MOST_CHARTS = 12


def render(figures: Figures) -> str:
    sections = _summary, _metrics, _noise, _rounds, _layers, _clients, _recoveries
    parts = (part for section in sections for part in section(figures))
    return markup.page("fedcomp run report", parts)


def _summary(figures: Figures) -> Iterator[str]:
    total, health = figures["total"], figures["health"]
    yield markup.banner(health["sentence"], is_good=health["is_healthy"])
    plain = total["plain_up"] + total["plain_down"]
    yield f"<h1>{total['saving']:.1f}x fewer bytes</h1>" if plain else "<h1>Nothing has moved</h1>"
    if started := figures["started"]:
        run = f"Run {figures['run_id']}" if figures["run_id"] else "The run"
        yield markup.paragraph(f"{run}, from {datetime.fromisoformat(started):%d %B %Y, %H:%M} UTC")
    yield markup.paragraph(
        f"fedcomp moved {format_bytes(_moved(total))} in {len(figures['rounds'])} rounds, where "
        f"Flower alone would have moved {format_bytes(plain)}. Against float32, that is "
        f"{total['ratio']:.1f}x. Settings: {figures['settings']}. Headers, first downloads and "
        "resends count. Flower's own framing is in neither figure. fedcomp took "
        f"{figures['server_seconds']:.2f} s on the server."
    )
    if warning := figures["noise"]["warning"]:
        yield f'<p class="warning">Warning: {markup.text(warning)}</p>'
    if advice := figures["advice"]:
        yield f'<p class="warning">Advice: {markup.text(advice)}.</p>'
    rows = [
        (label, format_bytes(ours), format_bytes(theirs), f"{theirs / ours:.1f}x" if ours else "")
        for label, ours, theirs in (
            ("Up, to the server", total["bytes_up"], total["plain_up"]),
            ("Down, to the clients", total["bytes_down"], total["plain_down"]),
        )
    ]
    yield markup.table("<>>>", ("Direction", "fedcomp", "Flower alone", "Saving"), rows)


def _noise(figures: Figures) -> Iterator[str]:
    yield "<h2>How each tensor travelled, and why</h2>"
    rows = [{"round": r["round"], **row} for r in figures["rounds"] for row in r["tensors"]]
    if not rows:
        yield markup.paragraph("No compressed tensor has been trained.")
        return
    yield markup.paragraph(figures["noise"]["meaning"])
    if all(row["noise"] is None for row in rows):
        yield markup.paragraph("Replies are not shown when they are private or masked.")
    drawn = []
    for key, colour, title, word in (
        ("undone_share", UP, "undone share", "harmful"),
        ("noise", UP, "noise", "the preset's limit"),
        ("gap", DOWN, "gap", ""),
    ):
        worst: dict[int, float] = {}
        for row in rows:
            worst[row["round"]] = max(worst.get(row["round"], 0), row[key] or 0)
        if any(worst.values()):
            svg = chart({colour: list(worst.items())}, limit=(word, figures["limits"].get(key)))
            drawn.append((f"The largest {title} of any tensor", svg))
    yield markup.charts(drawn)
    has_many = len({row["record"] for row in rows}) > 1
    rows.sort(key=lambda row: (-row["round"], -(row["undone_share"] or 0), -row["gap"]))
    cells = [
        (
            row["round"],
            f"{row['record']}: {row['name']}" if has_many else row["name"],
            row["treatment"],
            row["reply_treatment"] or "\N{EN DASH}",
            "; up, ".join(dict.fromkeys([row["reason"], row["reply_reason"]])),
            *(_real(row[key], 2) for key in ("noise", "undone_share", "gap")),
        )
        for row in rows
    ]
    heads = "Round", "Tensor", "Down", "Up", "Why", "Noise", "Undone share", "Gap"
    yield markup.table("><<<<>>>", heads, cells)


def _metrics(figures: Figures) -> Iterator[str]:
    yield "<h2>Your metrics against bytes</h2>"
    if not (metrics := figures["metrics"]):
        yield markup.paragraph("The run has reported none.")
        return
    drawn = sorted(metrics, key=lambda metric: metric["name"].endswith("]"))[:_MOST_CHARTS]
    yield markup.charts(
        (
            markup.text(f"{metric['name']} ({metric['source']})"),
            chart({OTHER: [(p["bytes"], p["value"]) for p in metric["points"]]}, by_bytes=True),
        )
        for metric in drawn
    )
    rows = [
        (m["name"], m["source"], last["round"], format_bytes(last["bytes"]), _real(last["value"]))
        for m in metrics
        for last in m["points"][-1:]
    ]
    yield markup.table("<<>>>", ("Metric", "From", "Last round", "Bytes by then", "Value"), rows)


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
    for key, colour, title, word in (
        ("ratio", OTHER, "Ratio against float32 in each round", "asked for"),
        ("largest_upload", UP, "The largest upload", "the cap"),
    ):
        if limit := figures["limits"][key]:
            line = [(r["round"], r[key]) for r in rounds]
            drawn.append(
                (title, chart({colour: line}, of_bytes=key != "ratio", limit=(word, limit)))
            )
    records = list(dict.fromkeys(steps["record"] for r in rounds for steps in r["steps"]))
    for record in records[: _MOST_CHARTS // 2]:
        own = [(r["round"], s) for r in rounds for s in r["steps"] if s["record"] == record]
        for key, colour, title in (
            ("uplink_bits", UP, "Uplink bits a value"),
            ("downlink_step", DOWN, "Downlink step of the largest tensor"),
        ):
            if any(steps[key] for _, steps in own):
                caption = markup.text(f"{title}: {record}" if len(records) > 1 else title)
                drawn.append((caption, chart({colour: [(at, steps[key]) for at, steps in own]})))
    yield markup.charts(drawn)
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
    yield markup.table(">>>>>><", heads, rows)


def _layers(figures: Figures) -> Iterator[str]:
    if figures["is_private"]:
        yield markup.paragraph(
            "Under differential privacy, bytes are not shown by layer or client."
        )
        return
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
    yield markup.table(
        "<>>>>>", ("Tensor", "Values", "Up", "Down", "Share", "Last downlink step"), rows
    )


def _clients(figures: Figures) -> Iterator[str]:
    if figures["is_private"]:
        return
    yield "<h2>Clients, dearest first</h2>"
    clients = sorted(figures["clients"], key=_moved, reverse=True)
    yield markup.table(
        "<>>>", ("Node", "Up", "Down", "Saving"), [(_name(c), *_traffic(c)) for c in clients]
    )


def _recoveries(figures: Figures) -> Iterator[str]:
    yield "<h2>Recoveries</h2>"
    counts = ", ".join(f"{kind}: {count}" for kind, count in figures["recovery_counts"].items())
    yield markup.paragraph(counts or "None: every client answered, and nothing was sent twice.")
    if events := figures["recoveries"]:
        rows = [(e["round"], _name(e), e["kind"], e["detail"]) for e in events]
        yield markup.table("><<<", ("Round", "Node", "Event", "Detail"), rows)


def _name(row: Figures) -> str:
    return str(row["node"] if row["partition_id"] is None else f"partition {row['partition_id']}")


def _moved(row: Figures) -> int:
    return int(row["bytes_up"] + row["bytes_down"])


def _traffic(row: Figures) -> tuple[str, str, str]:
    return format_bytes(row["bytes_up"]), format_bytes(row["bytes_down"]), f"{row['saving']:.1f}x"


def _real(value: float | None, digits: int = 4) -> str:
    return "\N{EN DASH}" if value is None else f"{value:.{digits}g}"
