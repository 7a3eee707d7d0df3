"""Ties reads to writes. Graphs still hold in-place operators, so a node's tensor may change after the node has run."""

import re
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import sympy
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from attnfuse.patterns.nodes import aten_name, example, is_known, must_run, name, shape, symbolic, written

# These change a tensor's shape in place, so the example values of earlier nodes no longer describe them.
_RESHAPE_IN_PLACE = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"),
    *("as_strided_", "resize_", "resize_as_", "set_", "shallow_copy_data_"),
}
_IN_PLACE = re.compile(r"[a-z]\w*[a-z0-9]_|i(add|sub|mul|truediv)")


def is_dtensor(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def local(value: Any) -> Any:
    """The tensor that holds this rank's part of a DTensor. Anything else stands for itself."""
    return value._local_tensor if is_dtensor(value) else value


def storages(node: fx.Node) -> set[Hashable]:
    return memory_of(example(node))


def memory_of(values: Any) -> set[Hashable]:
    found: set[Hashable] = set()
    for value in map(local, tree_leaves(values)):
        if isinstance(value, torch.Tensor):
            try:
                found.add(value.untyped_storage()._cdata)
            except RuntimeError:  # a wrapper, or a sparse tensor
                found.add(id(value))
    return found


def _layout(node: fx.Node) -> tuple:
    value = example(node)
    strides = [symbolic(stride) for stride, size in zip(value.stride(), shape(node), strict=True) if size != 1]
    return value.dtype, shape(node), strides, symbolic(local(value).storage_offset())


def is_exp_in_place(node: fx.Node) -> bool:
    """Returns whether a node is `torch.exp(x, out=x)`."""
    return node.target is torch.exp and node.args == (node.kwargs.get("out"),)


def overwritten(node: fx.Node) -> fx.Node | None:
    """The tensor that an in-place operator both writes to and returns."""
    if not is_known(node) or not node.args or written(node) != [node.args[0]] or name(node) in _RESHAPE_IN_PLACE:
        return None
    (target,) = written(node)
    values = (local(example(tensor)) for tensor in (node, target))
    if not all(type(value) is FakeTensor and value.layout == torch.strided for value in values):
        return None
    in_place = _IN_PLACE.fullmatch(name(node)) or is_exp_in_place(node)
    returned = in_place and not example(node).is_nested and storages(node) == storages(target)
    return target if returned and _layout(node) == _layout(target) else None


def is_reshape_of(node: fx.Node, other: fx.Node) -> bool:
    """Whether two tensors in one storage are the same elements in the same order."""

    def stretch(tensor: fx.Node) -> tuple | None:
        dtype, sizes, strides, offset = _layout(tensor)
        packed = [sympy.prod(sizes[dim + 1 :]) for dim, size in enumerate(sizes) if size != 1]
        return (dtype, sympy.prod(sizes), offset) if strides == packed else None

    return _layout(node) == _layout(other) or (stretch(node) is not None and stretch(node) == stretch(other))


class Memory:
    """The writes of one graph. A time is the position of the node that reads."""

    def __init__(self, graph: fx.Graph) -> None:
        self.nodes = list(graph.nodes)
        self.position = {node: at for at, node in enumerate(self.nodes)}
        self._writes: dict[Hashable, list[int]] = defaultdict(list)
        self._reshaped: set[Hashable] = set()
        self.without_grad: set[fx.Node] = set()  # the nodes of the graph's no_grad regions
        enabled = True
        for at, node in enumerate(self.nodes):
            enabled = bool(node.args[0]) if node.target is torch._C._set_grad_enabled else enabled
            if not enabled:
                self.without_grad.add(node)
            for storage in set().union(*map(storages, written(node))):
                self._writes[storage].append(at)
                if name(node) in _RESHAPE_IN_PLACE:
                    self._reshaped.add(storage)

    def last_write(self, node: fx.Node, time: int) -> int:
        """The position of the last write to the memory of `node` before `time`, or -1."""
        histories = (self._writes.get(storage, []) for storage in storages(node))
        return max((times[at - 1] for times in histories if (at := bisect_left(times, time))), default=-1)

    def holder(self, node: fx.Node, time: int) -> fx.Node | None:
        """The node whose result the tensor of `node` holds at `time`: itself, or an in-place operator on all of it."""
        at = self.last_write(node, time)
        if at <= self.position[node]:
            return node
        write = self.nodes[at]
        whole = aten_name(write) and written(write) == [write.args[0]] and _layout(written(write)[0]) == _layout(node)
        return write if whole else None

    def adopt(self, node: fx.Node, place: fx.Node) -> None:
        """Takes in a node that was added in front of `place`, and writes nothing that `place` does not."""
        self.position[node] = self.position[place]
        if place in self.without_grad:
            self.without_grad.add(node)

    def is_legible(self, node: fx.Node) -> bool:
        return self._reshaped.isdisjoint(storages(node))

    def live(self, removable: Callable[[fx.Node], bool] = lambda _: False) -> set[fx.Node]:
        """The nodes that the graph's outputs and side effects depend on."""
        live: set[fx.Node] = set()
        given = set().union(*(storages(node) for node in self.nodes if node.op in ("placeholder", "get_attr")))
        read = set(given)
        for node in reversed(self.nodes):
            targets = [storages(target) for target in written(node)]
            writes = any(not target or not read.isdisjoint(target) for target in targets)
            if writes or not live.isdisjoint(node.users) or (must_run(node) and not removable(node)):
                live.add(node)
                if is_known(node):  # a site's result keeps the name of the memory that its source has written to
                    read -= storages(node) - given
                read.update(*map(storages, node.all_input_nodes))
        return live
