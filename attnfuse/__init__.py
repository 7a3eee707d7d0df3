"""A `torch.compile` backend that finds attention by its meaning and runs it in fused kernels."""

from attnfuse import functional, paddle, testing
from attnfuse.api import backend, explain, rewrite

__all__ = ["backend", "explain", "functional", "paddle", "rewrite", "testing"]
