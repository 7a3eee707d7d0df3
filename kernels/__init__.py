"""Tensors, description and plan in; tensors out.

Keep this file empty of code: with a checkout on `sys.path`, transformers imports it as its own `kernels`.
"""
