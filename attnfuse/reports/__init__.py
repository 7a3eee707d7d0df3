"""The reports of `attnfuse explain` and `attnfuse trace`: one table, written for a terminal or as a file."""

from attnfuse.reports.files import check, write
from attnfuse.reports.table import Column, Roofline, Row, Table, printable
from attnfuse.reports.terminal import text

__all__ = ["Column", "Roofline", "Row", "Table", "check", "printable", "text", "write"]
