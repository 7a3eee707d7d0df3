"""Reads a PyTorch profiler trace, and says where its attention time goes."""

from attnfuse.traces.report import table

__all__ = ["table"]
