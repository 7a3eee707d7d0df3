"""`attnfuse explain`: what the backend would do with a model on a GPU, found without the GPU or the weights."""

from attnfuse.tools.dry_run.rows import table
from attnfuse.tools.dry_run.workloads import Request

__all__ = ["Request", "table"]
