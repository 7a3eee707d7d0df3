"""Names the graph break that keeps a site from being fused."""

from pathlib import PurePath

from torch import fx

from attnfuse.patterns import sites


def _before() -> str | None:
    """Returns the place of the graph break that this frame resumes after, which Dynamo puts into the frame's name,
    or None.
    """
    from torch._dynamo.symbolic_convert import tls

    code = getattr(getattr(tls, "current_tx", None), "f_code", None)
    if code is None or not code.co_name.startswith("torch_dynamo_resume_in"):
        return None
    return f"{PurePath(code.co_filename).name}:{code.co_name.rpartition('_at_')[2]}"


def _after(module: fx.GraphModule) -> str | None:
    why = getattr(module, "compile_subgraph_reason", None)
    if not (why and why.graph_break and why.user_stack):
        return None
    return f"{PurePath(why.user_stack[-1].filename).name}:{why.user_stack[-1].lineno}"


def _meets(start: fx.Node, op: str, forward: bool) -> bool:
    """Whether a node of this kind is reached with no product on the way."""
    work = [start]
    for node in work:
        near = sites.readers(node) if forward else node.all_input_nodes
        work += [
            x for x in near if x not in work and (x.op == op or (sites.is_followed(x) and not sites.is_product(x)))
        ]
    return any(node.op == op for node in work)


def remark(module: fx.GraphModule, anchor: fx.Node) -> str:
    """Returns the words that a reason gains if the weights leave the graph, or the scores enter it, beside a graph
    break.
    """
    place = None
    if _meets(anchor, "output", True):
        place = _after(module) or _before()
    elif not sites.follows_a_product(anchor) and _meets(anchor, "placeholder", False):
        place = _before()
    return f"; the graph break at {place} may be the cause" if place else ""
