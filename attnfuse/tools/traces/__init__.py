"""Reads a PyTorch profiler trace, and says where its attention time goes."""

from attnfuse.tools.traces.report import table

__all__ = ["table"]
