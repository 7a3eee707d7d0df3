"""The names under which our operators appear in a trace, whose reader must not import torch."""

from attnfuse.cost_model import ours

FORWARDS = (*ours.KERNELS, "mla", "cheapest")  # the last picks one of the others at run time, so it can take no summary
LABEL = "attnfuse::problem"  # its arguments are q, whether this is a backward, and the fields of the `Problem`
