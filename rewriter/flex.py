"""FlexAttention, written out so that lowering can see it. It has the meaning that Inductor gives it.

A block that the mask does not list is hidden, and a full one is visible, whatever `mask_mod` says.

As in FlexAttention, the indices of a look-up are not checked.
"""

import math
import operator
import re
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true
from torch.utils._pytree import tree_leaves

from attnfuse.ir.expr import KEY, QUERY
from attnfuse.patterns.match import Match
from attnfuse.patterns.nodes import FLEX, example, name, shape
from attnfuse.runtime.blocks import FULL, PARTIAL
from attnfuse.runtime.library import ops

_NO_MASK = 1 << 30  # the side of the one block of a call that is given none
_MOST_WRITTEN = 1 << 26  # elements of a table's gradient, before it is summed
_ALONG_A_DIMENSION = re.compile(r"cum|softmax|flip|sort|roll|tri[lu]|norm|scatter|gather")  # and keep the shape


class _Lookup(NamedTuple):
    """A table with only its first indices, as in `table[h]` of `table[h][i]`."""

    table: Tensor
    indices: tuple


class _Elementwise(fx.Interpreter):
    """Runs a function of scalars on tensors of rank 4 that broadcast. It raises where that means something else."""

    def __init__(self, module: fx.GraphModule, scalars: list[Tensor]) -> None:
        super().__init__(module)
        self.extra_traceback, self._scalars = False, list(scalars)

    def _is_scalar(self, x: Any) -> bool:
        return any(x is known for known in self._scalars)

    def run_node(self, node: fx.Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        given = tree_leaves((args, kwargs), lambda x: isinstance(x, _Lookup))
        if node.target is torch.tensor and isinstance(args[0], int | float):
            found = self._scalars[0].new_full((), args[0], dtype=example(node).dtype)
        elif node.op == "output" or not any(self._is_scalar(x) or isinstance(x, _Lookup) for x in given):
            found = super().run_node(node)
        elif node.target in (operator.getitem, torch.ops.aten.index.Tensor):
            found = self._look_up(*args)
        elif any(isinstance(x, _Lookup) or (isinstance(x, Tensor) and not self._is_scalar(x)) for x in given):
            raise ValueError("it works on a row of a table")
        else:
            found, shapes = super().run_node(node), [x.shape for x in given if isinstance(x, Tensor)]
            if _ALONG_A_DIMENSION.search(name(node)) or (found.ndim and found.shape != torch.broadcast_shapes(*shapes)):
                raise ValueError("it is not pointwise")
            if not (found.ndim or str(node.target).startswith("new_")):
                raise ValueError("it reduces")
            self._scalars.append(found := found if found.ndim else found[None, None, None, None])
        if isinstance(found, Tensor) and not found.ndim:  # it would lose its say in the type of a result
            self._scalars.append(found := found.to(self._scalars[0].device)[None, None, None, None])
        return found

    def _look_up(self, source: Any, subscript: Any) -> Any:
        table, earlier = source if isinstance(source, _Lookup) else (source, ())
        indices = *earlier, *(subscript if isinstance(subscript, tuple | list) else [subscript])
        if self._is_scalar(table) or not all(isinstance(x, int | torch.SymInt) or self._is_scalar(x) for x in indices):
            raise ValueError("it slices")
        if len(indices) < table.ndim:
            return _Lookup(table, indices)
        self._scalars.append(found := table[indices])
        return found


def _apply(module: fx.GraphModule, scalars: list[Tensor], captured: tuple) -> Tensor:
    return _Elementwise(module, scalars).run(*scalars, *captured)  # type: ignore[no-any-return]


def _visible(block_mask: tuple, kept: Tensor, at: list[Tensor]) -> Tensor:
    lists, (rows, columns) = [x for x in block_mask[2:6] if x is not None], map(guard_scalar, block_mask[-3:-1])
    if rows == columns == _NO_MASK and statically_known_true(block_mask[0] == 1):
        return kept
    table = ops.blocks.default(lists, (at[3].shape[3] + columns - 1) // columns)
    for dim in (0, 1):
        if table.shape[dim] != 1 and table.shape[dim] != at[dim].shape[dim]:
            raise ValueError("its lists are for other heads")
    items = [0 if table.shape[dim] == 1 else at[dim] for dim in (0, 1)]
    kind = table[*items, at[2] // rows, at[3] // columns]
    return (kind == FULL) | ((kind == PARTIAL) & kept)


def written_out(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: fx.GraphModule,
    block_mask: tuple,
    scale: float,
    kernel_options: dict[str, Any],
    score_tensors: tuple = (),
    mask_tensors: tuple = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes FlexAttention in plain operators, and returns the result and each row's log-sum-exp and largest logit
    in base 2.
    """
    if kernel_options.get("BACKEND", "AUTO") == "FLASH":
        raise ValueError("it asks for FlashAttention-4")
    (batch, heads, *_), wide = q.shape, torch.promote_types(q.dtype, torch.float32)
    k, v = (x[:, :, None].expand(batch, -1, heads // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
    scores = q.to(wide) @ k.to(wide).mT * scale
    at = [
        torch.arange(size, device=q.device).view([-1 if dim == axis else 1 for dim in range(4)])
        for axis, size in enumerate(scores.shape)
    ]
    kept = _visible(block_mask, _apply(block_mask[-1], at, mask_tensors), at)
    logits = torch.where(kept, _apply(score_mod, [scores, *at], score_tensors).to(wide), -math.inf)
    out = torch.ops.aten._safe_softmax.default(logits, -1).to(v.dtype) @ v
    return out, logits.logsumexp(-1) * math.log2(math.e), logits.detach().amax(-1) * math.log2(math.e)


def _looks_up(node: fx.Node) -> bool:
    return bool(node.meta.get(FLEX)) and (name(node) == "index" or any(map(_looks_up, node.all_input_nodes)))


def objection(match: Match, trains: bool) -> str | None:
    """Returns why a FlexAttention site must be left alone, or None.

    FlexAttention's memory is linear in the length, and it looks nothing up for a block that is hidden. Ours must be no
    worse.
    """
    for load in (load for expr in match.attention.expressions() for load in expr.find("load") if KEY in load.axes):
        node, sizes = match.tensors[load.value], sympy.prod(match.shape[axis] for axis in load.axes)
        made = node.meta.get(FLEX) and node.target is not ops.blocks.default
        if made and (QUERY in load.axes or _looks_up(node)):
            return f"`{name(node)}` in its score_mod or mask_mod has no rule, and would have to be written out"
        small = (sizes.is_Integer and sizes <= _MOST_WRITTEN) or (sizes - sympy.prod(shape(node))).is_nonpositive
        if trains and QUERY in load.axes and example(node).requires_grad and not small:
            return "the gradient of a table that it looks up would have to be written out for every score"
    return None
