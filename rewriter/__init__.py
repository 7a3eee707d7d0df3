"""The backend: lowering, choosing, the `torch.ops.attnfuse` operators, replacement and the report."""
