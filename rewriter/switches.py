"""Which of SDPA's kernels the user has left on."""

import torch
from torch import fx

from attnfuse.patterns.nodes import name

_SWITCHES = {
    "cudnn": torch.backends.cuda.cudnn_sdp_enabled,
    "flash": torch.backends.cuda.flash_sdp_enabled,
    "efficient": torch.backends.cuda.mem_efficient_sdp_enabled,
    "math": torch.backends.cuda.math_sdp_enabled,
}
ALL = frozenset(_SWITCHES)


def sdpa_kernels(module: fx.GraphModule) -> frozenset[str]:
    """Those that are on now, and under every `sdpa_kernel` inside the graph."""
    found = frozenset(kernel for kernel, is_on in _SWITCHES.items() if is_on())
    for node in (n for inner in module.modules() if isinstance(inner, fx.GraphModule) for n in inner.graph.nodes):
        if node.op == "call_function" and name(node) == "_sdpa_kernel":
            found &= {str(kernel.args[0]).lower().removesuffix("_attention") for kernel in node.all_input_nodes}
    return found
