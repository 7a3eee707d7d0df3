"""Guards against later writes around an operator that dissolves as AOTAutograd traces it, under any backend.

What a compiled graph saves counts its writes apart from the views that the graph returns, so autograd would not notice.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from attnfuse.patterns.aliases import Aliases, Writer
from attnfuse.patterns.nodes import example, name
from attnfuse.rewriter import copies


class TracedCall(NamedTuple):
    """The operator's node in Dynamo's graph."""

    node: fx.Node
    aliases: Aliases

    def operand(self, x: Tensor, at: int, is_mask: bool) -> Tensor:
        """Returns the tensor `x` at place `at` of the call's list, copied if it may be written to later.

        As in SDPA, the caller may write only to a mask.
        """
        refused = () if is_mask else self.aliases.exposed
        return _copied(x, self.aliases.writer_of_operand(self.node.args[0][at], self.node, refused))  # type: ignore[index,arg-type]

    def result(self, out: Tensor) -> Tensor:
        """Returns the first result `out`, which the latest kernel has saved, copied if it may be written to later."""
        mode: Any = get_proxy_mode()
        if mode is not None:
            copies.save_inputs_whole(next(filter(copies.keeps_its_result, reversed(mode.tracer.graph.nodes))))
        nodes = [user for user in self.node.users if user.args[1:] == (0,)]
        return _copied(out, self.aliases.writer(nodes[0], self.node)) if nodes else out


def _copied(x: Tensor, writer: Writer | None) -> Tensor:
    return torch.ops.attnfuse.copy.default(x) if writer is Writer.CALLER else x.clone() if writer else x


def traced_call(operator: str, q: Tensor) -> TracedCall | None:
    """The call that is being traced. An interpreter runs Dynamo's graph, and only its frame knows the node."""
    frame, runs = inspect.currentframe() if type(q) is not Tensor else None, list[tuple[Any, fx.Node]]()
    while frame := frame and frame.f_back:
        if frame.f_code is fx.Interpreter.run_node.__code__:
            node = frame.f_locals["n"]
            if not (isinstance(node.target, torch._ops.HigherOrderOperator) if runs else name(node) == operator):
                break
            runs.append((frame.f_locals["self"], node))
    if not runs or example(runs[0][1]) is None:
        return None
    (outermost, _), (_, node) = runs[-1], runs[0]
    if not hasattr(outermost, "attnfuse_aliases"):
        outermost.attnfuse_aliases = Aliases(outermost.graph)
    return TracedCall(node, outermost.attnfuse_aliases) if node in outermost.attnfuse_aliases else None
