"""A `torch.compile` backend that finds attention by its meaning and runs it in fused kernels."""

from attnfuse import functional, paddle, testing
from attnfuse.api import backend, explain, rewrite
from attnfuse.traces.registry import register_perf_model

__all__ = ["backend", "explain", "functional", "paddle", "register_perf_model", "rewrite", "testing"]
