"""What a site gives beside its product with the values: a factor of its rows, and reductions of their logits.

Views, `detach` and casts to a wider type may lie between the logits and a reduction. If a reduction is read before the
softmax, the kernel runs that much earlier. In a row that an added `finfo.min` hides altogether, the log-sum-exp gets
its true gradient, where PyTorch's is too large by the count of keys.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import sympy
import torch
from torch import fx

from attnfuse.ir.expr import Expr
from attnfuse.patterns.axes import RESHAPES, Run, extent, fresh, is_view, leaves, through_view, used
from attnfuse.patterns.lift import Lifter
from attnfuse.patterns.memory import storages
from attnfuse.patterns.nodes import Stop, arguments, aten_name, example, name, shape, written
from attnfuse.patterns.normalisation import Softmax, bare
from attnfuse.patterns.sites import readers

_REDUCTIONS = {"logsumexp", "amax", "max"}
_ON_THE_WAY = {*RESHAPES, "detach", "float", "double", "to", "clone", "contiguous"}
_ON_THE_WAY |= {"permute", "transpose", "movedim", "swapaxes", "mT", "getattr"}


class Factor(NamedTuple):
    """A factor for each row, by which the graph multiplies the kernel's result, or q."""

    expr: Expr
    tensors: tuple[fx.Node, ...]
    sizes: tuple[sympy.Expr, ...]


class Reduction(NamedTuple):
    """The largest logit or the log-sum-exp, over the keys and perhaps further axes."""

    node: fx.Node  # which has its value
    largest: bool
    dims: tuple[Run, ...]  # of the tensor that it reduces, less the keys
    over: tuple[int, ...]
    detached: bool
    path: tuple[fx.Node, ...]  # from the logits to `node`


class Reductions(NamedTuple):
    each: tuple[Reduction, ...]
    early: fx.Node | None  # if one is read before the site ends, the node in front of which the kernel runs

    @property
    def largest(self) -> bool:
        return any(x.largest for x in self.each)


def may_be_reduced(node: fx.Node) -> bool:
    """Whether a reader of scores is a reduction, or leads to one. It is judged by names, to serve before lowering."""
    return name(node) in _REDUCTIONS or (name(node) in _ON_THE_WAY and any(map(may_be_reduced, node.users)))


def _viewed(node: fx.Node, dims: Sequence[Run]) -> list[Run] | None:
    """The axes of a view that keeps every element, its precision and every axis whole, given those of its source."""
    old, new = example(node.args[0]), example(node)
    if new.device != old.device or torch.promote_types(old.dtype, new.dtype) != new.dtype or new.is_complex():
        return None
    if aten_name(node) in RESHAPES:
        rest = list(used(dims))
        found: list[Run] = []
        for size in shape(node):
            count = next((n for n in range(len(rest) + 1) if extent(rest[:n]) == size), None)
            if count is None:
                return None
            found, rest = [*found, tuple(rest[:count])], rest[count:]
        return found
    own = [fresh(size) for size in shape(node)]
    try:
        moved = dict(zip(through_view(node, own)[1], dims, strict=True))
    except Stop:
        return None
    found = [moved.get(run, ()) if run else () for run in own]
    return found if tuple(map(extent, found)) == shape(node) and len(used(found)) == len(used(dims)) else None


def _from(lifter: Lifter, live: set[fx.Node], path: Sequence[fx.Node], dims: Sequence[Run]) -> Iterator[Reduction]:
    """Yields the reductions that the last node of `path` is or leads to.

    That node reads logits with the axes `dims`.
    """
    node, key = path[-1], set(leaves(lifter.key))
    if written(node) or not aten_name(node):
        return
    if is_view(node) and (viewed := _viewed(node, dims)) is not None:
        for reader in readers(node):
            if reader in live and reader.args[:1] == (node,):
                yield from _from(lifter, live, [*path, reader], viewed)
    elif aten_name(node) in _REDUCTIONS and "other" not in (given := arguments(node)):
        named = [given["dim"]] if isinstance(given.get("dim"), int) else given.get("dim") or range(len(dims))
        over = tuple(dim % len(dims) for dim in named)
        if not isinstance(example(node), torch.Tensor):  # it also says where the largest lies
            path = [*path, *(results := [user for user in node.users if user in live])]
            if [user.args[1:] for user in results] != [(0,)]:
                return
        if key <= set(used(dims[dim] for dim in over)):
            rows = tuple(tuple(axis for axis in run if axis not in key) for run in dims)
            detached = any(aten_name(x) == "detach" or x in lifter.memory.without_grad for x in path)
            yield Reduction(path[-1], aten_name(node) != "logsumexp", rows, over, detached, tuple(path))


def _reductions(lifter: Lifter, logits: Expr, live: set[fx.Node]) -> dict[Reduction, fx.Node]:
    """Returns each reduction of the logits, with the node whose logits it reads."""
    memory = lifter.memory
    found: dict[fx.Node, tuple[Reduction, fx.Node]] = {}
    for (node, at, version), expr in lifter.done.items():
        dims = [leaves(i) for i in at if isinstance(i, tuple)]
        if bare(expr) is not bare(logits) or len(dims) < len(at) or len(set(used(dims))) < len(used(dims)):
            continue
        for reader in (reader for reader in readers(node) if reader in live and reader.args[:1] == (node,)):
            for each in _from(lifter, live, [reader], dims):
                reads = [(x.all_input_nodes[0], memory.position[x]) for x in each.path if aten_name(x)]
                intact = [version if storages(x) == storages(node) else -1 for x, _ in reads]
                if [memory.last_write(*read) for read in reads] == intact:
                    found.setdefault(each.node, (each, node))
    return dict(found.values())


def _outside(node: fx.Node, held: set[fx.Node], live: set[fx.Node]) -> list[fx.Node]:
    return [user for user in readers(node) if user in live and user not in held]


def _gets_a_gradient(lifter: Lifter, node: fx.Node, held: set[fx.Node], live: set[fx.Node]) -> bool:
    """Returns whether a gradient could reach `node` from outside the site."""
    work, seen = _outside(node, held, live), set(held)
    while work:
        user = work.pop()
        value = example(user)
        if user.op == "output":
            return True
        if user in seen or user in lifter.memory.without_grad or name(user) in ("detach", "item"):
            continue
        if written(user) or value is None:
            return True
        seen.add(user)
        if not isinstance(value, torch.Tensor) or value.is_floating_point() or value.is_complex():
            work += _outside(user, held, live)
    return False


def _early(lifter: Lifter, logits: fx.Node, sources: Sequence[fx.Node]) -> fx.Node:
    memory = lifter.memory
    ready = (max(memory.position[x], memory.last_write(x, lifter.end)) < memory.position[logits] for x in sources)
    if not all(ready) or (logits in memory.without_grad) != (memory.nodes[lifter.end] in memory.without_grad):
        raise Stop("its log-sum-exp or largest logit is read before its values are ready")
    return logits


def reduced(
    lifter: Lifter,
    softmax: Softmax,
    rows: Run,
    sources: Sequence[fx.Node],
    live: set[fx.Node],
    trains: Callable[[fx.Node], bool],
) -> tuple[Reductions, set[fx.Node]] | None:
    """The reductions that a kernel can give, and the nodes that go with the site, if no other reads the scores.

    `sources` are the tensors that the kernel reads. It raises `Stop` if it cannot give one.
    """
    found = {x: node for x, node in _reductions(lifter, softmax.logits, live).items() if set(used(x.dims)) == set(rows)}
    spine = lifter.spine.union(*(x.path for x in found))
    given = {x.node for x in found}
    for node in sorted(spine):  # and what follows from those alone, such as the shift of a softmax written by hand
        if (inputs := spine.intersection(node.all_input_nodes)) and inputs <= given:
            given.add(node)
    held, end = spine - given, lifter.memory.nodes[lifter.end]
    if not found or any(_outside(node, spine, live) for node in held - {end}):
        return None

    def is_read(node: fx.Node) -> bool:
        return any(user not in given or is_read(user) for user in _outside(node, held, live))

    if not (wanted := [x for x in found if is_read(x.node)]):
        return None
    if softmax.sink or softmax.muted or softmax.floor > -math.inf:
        raise Stop("its log-sum-exp or largest logit is used beside a sink, zeroed weights or an unshifted `exp`")
    for x in (x for x in wanted if not x.detached):
        # Under dropout a checkpoint's two runs must decide alike, though only the second has gradients.
        if x.largest and (softmax.dropout or trains(x.node)) and _gets_a_gradient(lifter, x.node, held, live):
            raise Stop("its largest logit may need a gradient, which the kernels do not give; detach it")
        if not (x.largest or lifter.differentiable) and trains(x.node):
            raise Stop("its log-sum-exp needs a gradient, and its result does not")
    first = min(lifter.memory.position[user] for x in wanted for user in x.node.users if user in live - held)
    early = _early(lifter, min(found[x] for x in wanted), sources) if first <= lifter.end else None
    return Reductions(tuple(wanted), early), spine
