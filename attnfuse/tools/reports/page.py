"""A report as one HTML page, which loads nothing and runs nothing."""

from html import escape

from attnfuse.tools.reports import plot
from attnfuse.tools.reports.table import Table, Value, shown

_LONG = 56  # characters, from which a cell may wrap
_IN_LEGEND = 14
_STYLE = """
:root { color-scheme: light dark; --ink: #1d2430; --faint: #5b6575; --rule: #dde1e8; --paper: #fff; --dot: #1763c6; }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e3e7ee; --faint: #9aa4b4; --rule: #333a46; --paper: #15181e; --dot: #6cb0ff; }
}
body { margin: 2rem auto; padding: 0 1.5rem; max-width: 100rem; font: 15px/1.45 system-ui, sans-serif;
  color: var(--ink); background: var(--paper); }
h1 { font-size: 1.4rem; }
h2 { font-size: 1.1rem; margin: 1.8rem 0 .6rem; }
h1, h2, li { overflow-wrap: anywhere; }
ul { padding-left: 1.2rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: .35rem .55rem; border-bottom: 1px solid var(--rule); text-align: left; vertical-align: top; }
th { vertical-align: bottom; border-bottom: 2px solid var(--faint); }
td { white-space: nowrap; }
td.long { white-space: normal; overflow-wrap: anywhere; min-width: 20rem; max-width: 30rem; }
.right { text-align: right; }
figure { margin: 0; display: flex; flex-wrap: wrap; gap: 1rem 2rem; align-items: flex-start; }
svg { flex: 0 1 760px; min-width: 0; font-size: 12px; }
figcaption { flex: 1 1 18rem; min-width: 0; font-size: 13px; }
figcaption ol { margin: .7rem 0; }
figcaption li span { display: block; overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
figcaption p { color: var(--faint); }
li::marker { color: var(--dot); font-weight: bold; }
text { fill: var(--faint); }
.grid { stroke: var(--rule); }
.roof { fill: none; stroke: var(--ink); stroke-width: 2; }
.under { fill: var(--dot); opacity: .06; }
circle { fill: var(--dot); stroke: var(--paper); }
.number { fill: var(--dot); font-weight: bold; stroke: var(--paper); stroke-width: 3; paint-order: stroke; }
"""


def _text(value: Value) -> str:
    return escape(shown(value))


def _table(table: Table) -> list[str]:
    numeric = [table.is_numeric(column) for column in table.columns]

    def line(tag: str, first: Value, values: list[Value]) -> str:
        cells = []
        for value, right in zip([first, *values], [True, *numeric], strict=True):
            style = ' class="right"' if right else ' class="long"' if len(shown(value)) > _LONG else ""
            cells.append(f"<{tag}{style}>{_text(value)}</{tag}>")
        return f"<tr>{''.join(cells)}</tr>"

    head = line("th", "#", [column.heading for column in table.columns])
    body = [line("td", at, [row.get(column.key) for column in table.columns]) for at, row in enumerate(table.rows, 1)]
    return ['<div class="scroll"><table>', f"<thead>{head}</thead>", "<tbody>", *body, "</tbody></table></div>"]


def _figure(table: Table) -> list[str]:
    if table.roofline is None or not (points := plot.points(table)):
        return []
    legend = [f'<li value="{point.number}"><span>{escape(point.label)}</span></li>' for point in points[:_IN_LEGEND]]
    more = f", and {len(points) - _IN_LEGEND} more are plotted" if len(points) > _IN_LEGEND else ""
    caption = f"Numbers are rows of the table{more}. Under the slope, memory limits a call; further right, arithmetic."
    return [
        f"<h2>Roofline of {_text(table.roofline.name)}</h2>",
        f"<figure>{plot.svg(table.roofline, points)}",
        f"<figcaption><ol>{''.join(legend)}</ol><p>{caption}</p></figcaption></figure>",
    ]


def as_html(table: Table) -> str:
    lines = [
        "<!doctype html>",
        '<html lang="en"><head><meta charset="utf-8">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{_text(table.title)}</title><style>{_STYLE}</style></head><body>",
        f"<h1>{_text(table.title)}</h1>",
        *(["<ul>", *(f"<li>{_text(note)}</li>" for note in table.notes), "</ul>"] if table.notes else []),
        *_figure(table),
        *(["<h2>Table</h2>", *_table(table)] if table.rows else []),
        "</body></html>",
    ]
    return "\n".join(lines) + "\n"
