"""A report as a plain table."""

import math
import unicodedata

from attnfuse.tools.reports.table import Table, printable, shown

_GAP = "  "


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def text(table: Table, width: float = math.inf) -> str:
    """Formats a table as text.

    Columns that do not fit in `width` go to further blocks, which repeat the first column.
    """
    blocks: list[list[list[str]]] = []
    for column in table.columns if table.rows else ():
        cells = [printable(column.heading), *(shown(row.get(column.key)) for row in table.rows)]
        widest, right = max(map(_width, cells)), table.is_numeric(column)
        pads = [" " * (widest - _width(cell)) for cell in cells]
        cells = [pad + cell if right else cell + pad for cell, pad in zip(cells, pads, strict=True)]
        if not blocks:
            blocks.append([cells])
        elif len(blocks[-1]) > 1 and sum(_width(other[0] + _GAP) for other in blocks[-1]) + widest > width:
            blocks.append([blocks[0][0], cells])
        else:
            blocks[-1].append(cells)
    parts = ["\n".join(_GAP.join(line).rstrip() for line in zip(*block, strict=True)) for block in blocks]
    return "\n\n".join(filter(None, [printable(table.title), *parts, "\n".join(map(printable, table.notes))]))
