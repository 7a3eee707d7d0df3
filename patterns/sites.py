"""Finds the nodes that might be attention, and walks forward from each to where it would end."""

import re
from collections.abc import Callable, Iterator

import torch
from torch import fx

from attnfuse.patterns import core, lookups, picking, pointwise  # noqa: F401 (importing them registers their rules)
from attnfuse.patterns.axes import RESHAPES, is_view
from attnfuse.patterns.lift import RULES, rule_name
from attnfuse.patterns.memory import Memory, is_exp_in_place, overwritten, storages
from attnfuse.patterns.nodes import DISGUISED, Stop, aten_name, example, is_flex, name, shape, written
from attnfuse.patterns.products import PRODUCTS, SDPA, factors, summands

EXPONENTIALS = {"exp", "exp2"}
_LOGARITHMS = {"logsumexp", "log_softmax", "_log_softmax"}
_COMPOSITES = {"multi_head_attention_forward", "_native_multi_head_attention", "_transformer_encoder_layer_fwd"}
_COMPOSITES |= {"softmin", "Softmin", "Softmax", "MultiheadAttention", "Transformer"}
_COMPOSITES |= {f"Transformer{side}{layer}" for side in ("Encoder", "Decoder") for layer in ("", "Layer")}
_FOREIGN = re.compile(r"^(?!attnfuse\.).*(attention|attn|fmha)(?!.*(backward|bwd))")
_REACH = 400  # steps between a softmax and its products
_NEARBY = 16  # nodes
_NO_PART_OF_ATTENTION = re.compile(r"linear|norm$|topk|sort|argmax|conv\d|convolution|embedding|attention")
_READ_ONLY_THE_SHAPE = {"size", "sym_size", "sym_numel", "numel", "dim", "_assert_tensor_metadata"}
_TAKE_A_TEMPLATE = {"expand_as", "view_as", "reshape_as", "type_as", "to"}


def is_followed(node: fx.Node) -> bool:
    """Whether lifting can look through this node."""
    known = rule_name(node) in RULES or f"{aten_name(node)}[0]" in RULES or picking.rule_for(node) is not None
    return is_view(node) or known


def is_product(node: fx.Node) -> bool:
    return node.op.startswith("call") and (name(node).removesuffix("_") in PRODUCTS or DISGUISED in node.meta)


def reads_only_the_shape(user: fx.Node, node: fx.Node) -> bool:
    called = name(user)
    if called in _READ_ONLY_THE_SHAPE or (called == "getattr" and user.args[1] in ("shape", "dtype", "device")):
        return True
    return (
        user.args[0] is not node
        if called in _TAKE_A_TEMPLATE
        else called.endswith("_like") or called.startswith("new_")
    )


def search(start: fx.Node, neighbours: Callable[[fx.Node], list[fx.Node]]) -> Iterator[list[fx.Node]]:
    """Yields the paths from `start` to products, shortest first."""
    paths, seen = [[start]], {start}
    for path in paths:
        for node in neighbours(path[-1]):
            if node not in seen and len(path) < _REACH:
                seen.add(node)
                if is_product(node):
                    yield [*path, node]
                elif not _NO_PART_OF_ATTENTION.search(name(node)):
                    paths.append([*path, node])


def readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not reads_only_the_shape(user, node)]


def is_jagged(node: fx.Node) -> bool:
    """Whether a node is SDPA on jagged nested tensors, which is a fused operator and needs no matching."""
    is_sdpa = node.op == "call_function" and name(node) == "scaled_dot_product_attention"
    return is_sdpa and getattr(example(node), "layout", None) == torch.jagged


def may_hold_an_anchor(node: fx.Node) -> bool:
    """Returns whether a node may be or hold a softmax or an SDPA call.

    It goes by names, so it works before lowering.
    """
    called = name(node)
    if node.op == "call_module" and node.graph.owning_module is not None:
        called = type(node.graph.owning_module.get_submodule(called)).__name__
    if called.removesuffix("_") in EXPONENTIALS:
        sums = (name(user) == "sum" for near in (node, *node.users) for user in near.users)
        logs = (name(n) in _LOGARITHMS for near in node.all_input_nodes for n in (near, *near.all_input_nodes))
        in_place = called.endswith("_") or is_exp_in_place(node)
        unread = in_place and not node.users  # its readers name the tensor that it wrote to
        return node.op.startswith("call") and (any(sums) or any(logs) or unread)
    named = called in core.SOFTMAXES or called in SDPA or called in _COMPOSITES
    return is_flex(node) or (node.op.startswith("call") and named and not is_jagged(node))


def is_anchor(node: fx.Node) -> bool:
    """Returns whether a node is a softmax, an SDPA call, or the `exp` of a softmax between two products, lowered or
    not.
    """
    return may_hold_an_anchor(node) and (name(node).removesuffix("_") not in EXPONENTIALS or looks_like_attention(node))


def is_foreign(node: fx.Node) -> bool:
    """Whether a node is somebody else's fused attention."""
    operator = isinstance(node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)
    return operator and not may_hold_an_anchor(node) and bool(_FOREIGN.search(str(node.target)))


def follows_a_product(node: fx.Node) -> bool:
    return any(search(node, lambda near: near.all_input_nodes))


def looks_like_attention(anchor: fx.Node, plainly: bool = False) -> bool:
    """Returns whether an anchor lies between two products.

    With `plainly`, one that is spelled otherwise does not count.
    """
    sides = search(anchor, readers), search(anchor, lambda near: near.all_input_nodes)
    found = (any(not (plainly and DISGUISED in path[-1].meta) for path in paths) for paths in sides)
    return aten_name(anchor) in SDPA or all(found)


def ending(
    anchor: fx.Node, memory: Memory, live: set[fx.Node], wanted: fx.Node | None = None
) -> tuple[fx.Node, fx.Node | None, list[fx.Node]]:
    """The product with the values, its factor that holds the weights, and nodes that could be the site's last.

    That product is the nearest, unless another is `wanted`.
    """

    def only_reader(node: fx.Node) -> fx.Node | None:
        found = [user for user in readers(node) if user in live]
        return found[0] if len(found) == 1 and (not written(found[0]) or overwritten(found[0]) is node) else None

    if anchor.kwargs.get("out") is not None:
        raise Stop("it writes its result to `out`", anchor)
    if is_flex(anchor):
        raise Stop(
            "it is FlexAttention that we do not read, as where a mod slices or takes a changing float",
            anchor,
        )
    if not aten_name(anchor):
        raise Stop("it runs on a tensor subclass or under a torch.func transform, or it cannot be traced", anchor)
    if aten_name(anchor) in SDPA:
        firsts = [user for user in anchor.users if rule_name(user).endswith("[0]")]
        consumer, weights = anchor if isinstance(example(anchor), torch.Tensor) else next(iter(firsts), None), None
    else:
        paths = list(search(anchor, lambda node: [user for user in readers(node) if user in live]))
        taken = (_taken(path) for path in paths if wanted in (None, path[-1]))
        weights, consumer = next(filter(None, taken), (None, None))
        unknown = [node for path in paths for node in path if not is_followed(node)]
        if consumer is None and unknown:
            raise Stop(f"`{name(unknown[0])}` is not a step that attention is known to take", unknown[0])
        if consumer is not None and written(consumer):
            raise Stop("the product with the values is written into another tensor", consumer)
    if consumer is None:
        raise Stop("no matrix product takes its result", anchor)

    # A hand-written softmax may divide after the product.
    bases, node = [consumer], only_reader(consumer)
    while aten_name(anchor) in EXPONENTIALS and node is not None and is_view(node):
        node = only_reader(node)
    if aten_name(anchor) in EXPONENTIALS and node is not None and aten_name(node) in ("div", "mul"):
        bases.append(node)

    ends: list[fx.Node] = []
    for base in bases:
        # If the result is next copied into another layout, the kernel may as well write that layout.
        end, previous, node = base, base, only_reader(base)
        while node is not None and is_view(node) and not written(node) and _keeps_every_element(node, previous):
            if storages(node) != storages(previous) and memory.position[node] - memory.position[base] <= _NEARBY:
                end = node
            previous, node = node, only_reader(node)
        ends += dict.fromkeys([end, base])
    return consumer, weights, ends


def _taken(path: list[fx.Node]) -> tuple[fx.Node, fx.Node] | None:
    """The factor by which a path enters its product, and that product."""
    *steps, product = path
    entries = reversed(steps) if summands(product) else steps[-1:]
    return next(((node, product) for node in entries if aten_name(product) and node in factors(product)), None)


def _keeps_every_element(node: fx.Node, source: fx.Node) -> bool:
    same = example(node).dtype == example(source).dtype and example(node).device == example(source).device
    rearranged = aten_name(node) in RESHAPES or sorted(shape(node), key=str) == sorted(shape(source), key=str)
    return same and rearranged and node.args[0] is source and aten_name(node) != "detach"
