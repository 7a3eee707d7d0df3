"""A report as a plain table."""

from attnfuse.reports.table import Table, printable, shown


def text(table: Table) -> str:
    columns = []
    for column in table.columns if table.rows else ():
        cells = [printable(column.heading), *(shown(row.get(column.key)) for row in table.rows)]
        pad, width = str.rjust if table.is_numeric(column) else str.ljust, max(map(len, cells))
        columns.append([pad(cell, width) for cell in cells])
    lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    return "\n".join([printable(table.title), *lines, *map(printable, table.notes)])
