"""The parts of a page that has no scripts and nothing to fetch. Text is always escaped."""

import base64
import html
from collections.abc import Iterable, Sequence

from fedcomp._formatting import printable

from .charts import DOWN, OTHER, UP

_MOST_ROWS = 1000
_ROWS_SHOWN = 12
_LONG_CELL = 40  # Characters, from which a cell is kept wide on a narrow screen.

_HEAD = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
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
td {{ min-width: 5.5rem }} td.long {{ min-width: 15rem }}
.n {{ text-align: right; white-space: nowrap; min-width: 0 }}
summary {{ cursor: pointer; margin: .5rem 0; color: {UP} }}
.warning {{ background: #fdf1e4; border-left: 4px solid {DOWN}; padding: .5rem .8rem }}
.healthy {{ background: #e9f5ee; border-left: 4px solid {OTHER}; padding: .5rem .8rem }}
pre {{ background: #f3f5f8; padding: .7rem; white-space: pre-wrap; overflow-wrap: anywhere }}
h3 {{ margin: 1rem 0 .2rem; font-size: 1rem; overflow-wrap: anywhere }}
.change {{ display: grid; gap: 0 1rem; align-items: center; margin: .3rem 0;
  grid-template-columns: repeat(auto-fit, minmax(min(20rem, 100%), 1fr)) }}
.axis {{ position: relative; height: 1.5rem; background: #f9e9ea }}
.axis i {{ position: absolute; top: 0; height: 100% }}
.allowed {{ background: #d9eedf }} .zero {{ border-left: 1px solid #8a94a1 }}
.axis .bar {{ top: 44%; height: 12%; background: currentcolor }}
.axis .dot {{ top: 50%; height: 0; margin: -5px; border: 5px solid; border-radius: 50% }}
.up {{ color: {UP} }} .down {{ color: {DOWN} }}
@media (max-width: 30rem) {{
  h1 {{ font-size: 1.4rem }} table, pre {{ font-size: 12px }} th, td {{ padding: .2rem .3rem }} }}
</style>"""


def page(title: str, parts: Iterable[str]) -> str:
    return "\n".join(
        [_HEAD, f"<title>{text(title)}</title></head><body>", *parts, "</body></html>"]
    )


def text(value: object) -> str:
    return html.escape(printable(str(value)))


def paragraph(words: str) -> str:
    return f"<p>{text(words)}</p>"


def banner(words: str, *, is_good: bool) -> str:
    return f'<p class="{"healthy" if is_good else "warning"}"><strong>{text(words)}</strong></p>'


def charts(drawn: Iterable[tuple[str, bytes]]) -> str:
    """Each caption is HTML already."""
    figures = (
        f'<figure><figcaption>{caption}</figcaption><img alt="A chart of the table below" '
        f'src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"></figure>'
        for caption, svg in drawn
    )
    return f'<div class="charts">{"".join(figures)}</div>'


def table(alignment: str, heads: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """``alignment`` has a ``<`` or ``>`` for each column. A long table is folded."""

    def line(tag: str, cells: Sequence[object]) -> str:
        parts = []
        for side, cell in zip(alignment, map(text, cells), strict=True):
            kind = "n" if side == ">" else "long" if len(cell) > _LONG_CELL else None
            parts.append(
                f'<{tag} class="{kind}">{cell}</{tag}>' if kind else f"<{tag}>{cell}</{tag}>"
            )
        return f"<tr>{''.join(parts)}</tr>"

    def block(shown: Sequence[Sequence[object]]) -> str:
        body = "\n".join(line("td", row) for row in shown)
        return f'<div class="scroll"><table>{line("th", heads)}\n{body}</table></div>'

    if len(rows) <= 2 * _ROWS_SHOWN:
        return block(rows)
    rest = rows[_ROWS_SHOWN:_MOST_ROWS]
    label = f"{len(rest):,} more"
    label += f"; the JSON report has all {len(rows):,}" if len(rows) > _MOST_ROWS else ""
    return f"{block(rows[:_ROWS_SHOWN])}<details><summary>{label}</summary>{block(rest)}</details>"
