"""Times attnfuse beside its peers on a GPU. See docs/benchmarks.md."""
