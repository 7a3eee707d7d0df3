"""An operator that holds the place of a rewritten site while the graph is decomposed.

SDPA itself cannot: those of the source's calls that were not rewritten must be decomposed with the rest.
"""

import torch
from torch import Tensor, fx

_library = torch.library.Library("attnfuse_export", "DEF")
_library.define("attention(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, bool grouped) -> Tensor")
ATTENTION = torch.ops.attnfuse_export.attention.default


@torch.library.register_fake(ATTENTION, lib=_library)
def _fake(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, grouped: bool) -> Tensor:
    return q.new_empty(*q.shape[:-1], v.shape[-1])


def to_sdpa(graph: fx.Graph) -> None:
    """Turns each stand-in into the SDPA call that torch-mlir lowers to `tm_tensor.attention`."""
    for node in graph.find_nodes(op="call_function", target=ATTENTION):
        *operands, causal, grouped = node.args
        with graph.inserting_before(node):
            sdpa = torch.ops.aten.scaled_dot_product_attention.default
            call = graph.call_function(sdpa, (*operands, 0.0, causal), {"enable_gqa": grouped})
        node.replace_all_uses_with(call, propagate_meta=True)
        graph.erase_node(node)
