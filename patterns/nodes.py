"""What a node is: its example value, its sizes, its arguments and its side effects."""

import inspect
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._ops import OpOverload, OpOverloadPacket

VALUE = "attnfuse_value"  # where values go that we propagated ourselves
_VALUES = (VALUE, "example_value", "val")
AUTOCAST = "attnfuse_autocast"  # whether a node runs under autocast
FLEX = "attnfuse_flex"  # whether a node is a part of FlexAttention, written out
DISGUISED = "attnfuse_disguised"  # whether a node counts as a product, though it is not named as one
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Hints = Mapping[sympy.Symbol, sympy.Integer]  # a value for each size symbol

_IN_PLACE_OPERATORS = re.compile(r"setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift|matmul)")
_WRITE_THEIR_STATE = re.compile(r"batch_norm|instance_norm|renorm|observer|fake_quant|_foreach_|backward|setattr")
_RANDOM = re.compile(r"rand|bernoulli|dropout|nomial|normal|gumbel|rrelu|poisson|gamma|dirichlet")
_KNOWN_MODULES = re.compile(r"torch|torch\.(functional|nn\.functional|_C(\._\w+)?|_tensor)|_?operator|math|builtins")


class Stop(Exception):
    """A node cannot be followed. The message says why, in words for the user."""

    def __init__(self, reason: str, *nodes: fx.Node) -> None:
        super().__init__(reason)
        self.nodes = nodes


def example(arg: Any) -> Any:
    """The fake value of a node. Anything else stands for itself."""
    if not isinstance(arg, fx.Node):
        return arg
    return next((arg.meta[key] for key in _VALUES if key in arg.meta), None)


def with_example(meta: dict[str, Any], value: Any) -> dict[str, Any]:
    """Returns a copy of a node's metadata, for a node with another value."""
    origin = "nn_module_stack", "stack_trace", "source_fn_stack", "custom", AUTOCAST
    kept = {key: meta[key] for key in origin if key in meta}
    return kept | {key: value for key in _VALUES if key in meta}


def symbolic(number: Any) -> sympy.Expr:
    number = example(number)
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def shape(node: fx.Node) -> tuple[sympy.Expr, ...]:
    return tuple(map(symbolic, example(node).shape))


def hint(number: Any) -> int:
    """The value of a size in this trace, without a guard. A size that depends on data is taken to be large."""
    known = number.node.hint if isinstance(number, torch.SymInt) else number
    return 1024 if known is None else int(known)


def dim_order(value: torch.Tensor) -> list[int]:
    """Returns a tensor's dimensions in the order in which they lie in memory, outermost first."""
    return sorted(range(value.ndim), key=lambda dim: -hint(value.stride(dim)))


def measure(size: sympy.Expr, hints: Hints) -> int:
    return int(size.xreplace(hints))


def name(node: fx.Node) -> str:
    """The operator's plain name: `add_` for `aten.add_.Tensor`, and for a call of that method.

    An input has none, though that of a region is named after the operator that made it.
    """
    target = "" if node.op in ("placeholder", "get_attr") else node.target
    if isinstance(target, OpOverload):
        return target.overloadpacket.__name__
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def aten_name(node: fx.Node) -> str:
    """The name of an ATen node's operator, in-place or not; empty for any other node."""
    if not isinstance(node.target, OpOverload) or node.target.namespace not in ("aten", "prims"):
        return ""
    if any(argument.is_out for argument in node.target._schema.arguments):
        return ""
    found = name(node)
    return found.strip("_").removeprefix("i") if found.startswith("__") else found.removesuffix("_")


def by_name(schema: torch.FunctionSchema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | dict(kwargs)
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema.arguments}


def arguments(node: fx.Node) -> dict[str, Any]:
    """An ATen node's arguments by name, with defaults filled in."""
    assert isinstance(node.target, OpOverload)
    return by_name(node.target._schema, node.args, node.kwargs)


def is_flex(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator) and name(node) == "flex_attention"


def is_known(node: fx.Node) -> bool:
    """Whether the node is one of PyTorch's own functions, whose names tell what they write."""
    if is_flex(node):
        return True
    if isinstance(node.target, OpOverload | OpOverloadPacket):
        return str(node.target).startswith(("aten.", "prims.", "attnfuse."))
    if node.op == "call_module":
        module = node.graph.owning_module and node.graph.owning_module.get_submodule(str(node.target))
        quiet = module is not None and not (module._forward_hooks or module._forward_pre_hooks)
        return quiet and type(module).__module__.startswith("torch.nn.") and not getattr(module, "inplace", False)
    return node.op == "call_method" or bool(_KNOWN_MODULES.fullmatch(getattr(node.target, "__module__", None) or ""))


def written(node: fx.Node) -> list[fx.Node]:
    """The inputs that a node may write to."""
    if not node.op.startswith("call"):
        return []
    found: list[fx.Node] = []
    if isinstance(node.target, OpOverload):
        given = arguments(node)
        changed = [given[a.name] for a in node.target._schema.arguments if a.alias_info and a.alias_info.is_write]
    elif not is_known(node) or _WRITE_THEIR_STATE.search(name(node)):
        changed = node.all_input_nodes
    else:
        changed = [node.kwargs.get("out"), (*node.args, *node.kwargs.values())[:1] if _is_in_place(node) else None]
    fx.map_arg(changed, found.append)
    return found if name(node) != "detach_" else []


def _is_in_place(node: fx.Node) -> bool:
    called = name(node)
    if node.op == "call_module" or node.target in (operator.and_, operator.or_, operator.not_):
        return False
    if _IN_PLACE_OPERATORS.fullmatch(called.strip("_")) or (called.endswith("_") and not called.endswith("__")):
        return True
    if inspect.isfunction(node.target) and "inplace" in (signature := inspect.signature(node.target)).parameters:
        return bool(signature.bind(*node.args, **node.kwargs).arguments.get("inplace"))
    return False


def is_assignment(node: fx.Node) -> bool:
    return node.target is operator.setitem and isinstance(example(node.args[0]), torch.Tensor)


def is_inactive_dropout(node: fx.Node) -> bool:
    if aten_name(node) not in ("dropout", "native_dropout"):
        return False
    given = arguments(node)
    return given["train"] is False or symbolic(given["p"]).is_zero is True


def must_run(node: fx.Node) -> bool:
    """Whether a node matters even if nobody reads its result or what it writes."""
    if not node.op.startswith("call") or not is_known(node):
        return True
    if isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags:
        return not is_inactive_dropout(node) and "scaled_dot_product" not in name(node)
    if _RANDOM.search(name(node)) or node.op == "call_module":
        return True
    value = example(node)
    if isinstance(value, tuple | list) and value:
        value = value[0]
    return not isinstance(value, torch.Tensor) and name(node) not in (
        "size",
        "sym_size",
        "getattr",
        "getitem",
        "setitem",
    )
