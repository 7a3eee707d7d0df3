"""A `torch.compile` backend that finds attention by its meaning and runs it in fused kernels."""

from attnfuse import testing
from attnfuse.api import backend, explain, rewrite

__all__ = ["backend", "explain", "rewrite", "testing"]
