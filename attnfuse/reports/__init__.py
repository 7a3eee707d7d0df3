"""The reports of `attnfuse explain` and `attnfuse trace`: one table, written for a terminal or as a file."""

from attnfuse.reports.table import Column, Roofline, Row, Table
from attnfuse.reports.terminal import text

__all__ = ["Column", "Roofline", "Row", "Table", "text"]
