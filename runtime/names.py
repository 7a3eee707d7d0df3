"""The names under which our operators appear in a trace, whose reader must not import torch."""

FORWARDS = "flash", "split_kv", "packed_qkv", "mla", "sparse", "cheapest", "reference"  # of one implementation
LABEL = "attnfuse::problem"  # its arguments are q, whether this is a backward, and the fields of the `Problem`
