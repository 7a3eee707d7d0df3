"""The kernels in plain Triton, which run on every GPU and in the interpreter."""
