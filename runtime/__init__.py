"""Runs a `Call`, eagerly or as an operator, with its gradient."""
