"""Tells whether a call, or the graph that is being traced, is better served by PyTorch's operators than by ours."""

import torch
import torch.nn.functional as F
from torch._guards import active_fake_mode

from attnfuse.rewriter import everywhere
from attnfuse.runtime.modes import constant, sdpa_is_replaced

_WRAPPED = "_torchdynamo_orig_backend", "compiler_fn"


@constant
def _goes_to_our_backend() -> bool:
    """Returns whether the graph that Dynamo is tracing will be compiled by our backend.

    Dynamo has no public way to ask. If its private one changes, the answer is no, which gives the same values.
    """
    from torch._dynamo.symbolic_convert import tls

    backend = getattr(getattr(getattr(tls, "current_tx", None), "output", None), "compiler_fn", None)
    while inner := next((vars(backend)[name] for name in _WRAPPED if name in getattr(backend, "__dict__", ())), None):
        backend = inner
    return getattr(backend, "__name__", None) == "attnfuse" or everywhere.serves(backend)


@constant
def is_exporting() -> bool:
    """Returns whether `torch.export` is tracing. On torch 2.11, PyTorch's own function is always true under Dynamo."""
    return torch.compiler.is_exporting()


def is_faking() -> bool:
    """Returns whether fake tensors are in use outside a compiler, as when memory is estimated.

    That matters because a fake tensor cannot become a tensor of another class.
    """
    return not torch.compiler.is_compiling() and active_fake_mode() is not None


def wants_pytorch(quantises: bool) -> bool:
    """Returns whether a traced call should be written in PyTorch's operators rather than in ours.

    Our backend matches those under the user's options, and an exported program should run anywhere. But they could not
    tell the backend that a call `quantises`.
    """
    return torch.compiler.is_compiling() and (is_exporting() or (not quantises and _goes_to_our_backend()))


@constant
def _sdpa_is_distributed() -> bool:
    return sdpa_is_replaced()


def sdpa_is_hooked() -> bool:
    """Returns whether `context_parallel` has replaced SDPA.

    The comparison leaves a guard, so that a graph compiled outside `context_parallel` does not serve inside.
    """
    return F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention and _sdpa_is_distributed()
