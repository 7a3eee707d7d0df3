"""The reports of `attnfuse explain` and `attnfuse trace`: one table, written for a terminal or as a file."""

from attnfuse.tools.reports.files import check, write
from attnfuse.tools.reports.table import Column, Roofline, Row, Table, printable
from attnfuse.tools.reports.terminal import text

__all__ = ["Column", "Roofline", "Row", "Table", "check", "printable", "text", "write"]
