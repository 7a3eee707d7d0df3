"""Hopper's kernels, in Gluon. Only `sums.py` and `trust.py` may be loaded for a plan that does not ask for them."""
