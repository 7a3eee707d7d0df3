"""Which module runs each node of a graph that Dynamo has traced.

Dynamo's own record has the text of an expression and not the module, and misses one that is called through a method.
"""

import sys
from collections.abc import Iterator
from functools import wraps
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import fx, nn

if TYPE_CHECKING:
    from torch._guards import Source

_KEY = "attnfuse_owners"
PATH = "attnfuse"  # the key of our own entry in a node's `nn_module_stack`


class Owner(NamedTuple):
    module: nn.Module
    source: "Source"  # how the traced frame reaches it


def start_noting() -> bool:
    """Has Dynamo note the owners of the nodes that it makes from now on. False if it did so already."""
    from torch._dynamo.output_graph import SubgraphTracer

    create = SubgraphTracer.create_node
    if hasattr(create, _KEY):
        return False

    @wraps(create)
    def create_node(tracer: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node, output = create(tracer, *args, **kwargs), tracer.output_graph
        if hasattr(output, "root_tx"):
            found = {id(owner.module): owner for owner in _tracing(output.current_tx)}
            vars(output).setdefault(_KEY, {}).update(found)
            node.meta[_KEY] = tuple(found)  # plain numbers, as others copy and pickle this
        return node

    setattr(create_node, _KEY, True)
    SubgraphTracer.create_node = create_node  # type: ignore[method-assign, assignment]
    return True


def _tracing(tx: Any) -> Iterator[Owner]:
    """The `self` of each frame that is being traced, innermost first, with no new guard."""
    from torch._dynamo.variables import CellVariable, LazyVariableTracker

    while tx is not None:
        code = tx.f_code
        name = code.co_varnames[0] if code.co_name == "forward" and code.co_argcount else "self"
        variable = getattr(tx, "symbolic_locals", {}).get(name)
        if type(variable) is CellVariable:
            variable = tx.output.side_effects.load_cell(variable)
        if variable is not None:
            variable = variable.unwrap()
            lazy = issubclass(type(variable), LazyVariableTracker)
            value = variable.peek_value() if lazy else vars(variable).get("value")
            if isinstance(value, nn.Module) and variable.source is not None:
                yield Owner(value, variable.source)
        tx = getattr(tx, "parent", None)


def owners(node: fx.Node) -> list[Owner]:
    """Returns the modules that run a node, innermost first. Call it while Dynamo waits for the backend."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    known = vars(InstructionTranslator.current_tx().output).get(_KEY, {})
    return [known[number] for number in node.meta.get(_KEY, ())]


def all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    return [node for each in module.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes]


def set_path(node: fx.Node, path: str, module: nn.Module | None) -> None:
    node.meta["nn_module_stack"] = {**(node.meta.get("nn_module_stack") or {}), PATH: (path, type(module))}


def frames() -> Iterator[FrameType]:
    """Python's stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_in(frame: FrameType) -> nn.Module | None:
    found = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
    return found if isinstance(found, nn.Module) else None


def running() -> Iterator[nn.Module]:
    """The modules whose methods are on Python's stack, innermost first."""
    return (module for module in map(module_in, frames()) if module is not None)
