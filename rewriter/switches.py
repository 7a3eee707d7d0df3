"""Which of SDPA's kernels the user has left on for a graph."""

from typing import Any

from torch import fx
from torch._guards import TracingContext

from attnfuse.patterns.nodes import name
from attnfuse.runtime.switches import SWITCHES, now


def guard() -> None:
    """Has Dynamo compile its present frame again, if there is one, once a kernel is switched off that is on now."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    needed = [SWITCHES[kernel] for kernel in now()]

    def sdpa_switches(builder: Any, _: Any) -> None:
        why = ["attnfuse: the kernels of SDPA that were switched on still are"]
        builder.guard_manager.root.add_lambda_guard(lambda _: all(is_on() for is_on in needed), why, None)

    if TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(sdpa_switches))


def sdpa_kernels(module: fx.GraphModule) -> frozenset[str]:
    """Returns the kernels of SDPA that are on now, and also under every `sdpa_kernel` inside the graph."""
    found = now()
    for node in (n for inner in module.modules() if isinstance(inner, fx.GraphModule) for n in inner.graph.nodes):
        if node.op == "call_function" and name(node) == "_sdpa_kernel":
            found &= {str(kernel.args[0]).lower().removesuffix("_attention") for kernel in node.all_input_nodes}
    return found
