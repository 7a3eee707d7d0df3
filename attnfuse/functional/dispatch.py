"""Takes checked arguments in flash-attn's layouts to the kernels or to the CPU route, eagerly or in a graph."""

import hashlib
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnfuse.functional import cpu, describe, views, weights
from attnfuse.functional.describe import Captured, Options
from attnfuse.rewriter import packed
from attnfuse.rewriter.operators import library
from attnfuse.rewriter.spec import loads, source_hash

ops = torch.ops.attnfuse
OUT, LSE, WEIGHTS = 1, 2, 3  # how many results are wanted

_SOURCE = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = source_hash() + hashlib.sha256(_SOURCE).hexdigest()[:12]


def uses_kernels(q: Tensor) -> bool:
    return q.is_cuda or (os.environ.get("TRITON_INTERPRET") == "1" and q.dtype in (torch.float16, torch.float32))


def _refuse_tangents(tensors: list[Tensor | None]) -> None:
    """The operators would drop them in silence."""
    if any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError("attnfuse: these functions have no forward-mode derivative")


def attend(
    operands: list[Tensor], options: Options, captured: Captured, sizes: list[int], results: int
) -> list[Tensor]:
    """The first `results` of: the output, the log-sum-exp and the signed weights.

    `operands` are q, k and v, then any packed tensors that they were cut from. `sizes` are those of `describe.spec`.
    """
    q = operands[0]
    kernels = uses_kernels(q)
    if torch.compiler.is_compiling():
        return ops.attend(operands, list(captured), sizes, results, kernels, _VERSION, *options)
    if forward_ad._current_level >= 0:
        _refuse_tangents([*operands, *captured])
    return _attend(operands, options, captured, sizes, results, kernels, q.is_meta or type(q) is not Tensor)


def _attend(
    operands: list[Tensor],
    options: Options,
    captured: Captured,
    sizes: list[int],
    results: int,
    kernels: bool,
    traced: bool,
) -> list[Tensor]:
    """If `traced`, the tensors may hold no data."""
    q, k, v, *buffers = operands
    shape, page_size = q.shape, 0 if captured.table is None else int(k.shape[1])
    if not options.cached:  # each element is read many times, so strided channels cost more than a copy
        q, k, v = [x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v)]
    trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    direct = not (trains or traced)
    q, k, v = views.arranged(q, k, v, options.cached, direct)
    if captured.slopes is not None:
        captured = captured._replace(slopes=captured.slopes.detach().unflatten(-1, q.shape[1:3]))
    ranks = tuple([None if x is None else x.ndim for x in captured])
    spec = describe.spec(options, ranks, q.dtype, int(shape[-1]), page_size)
    rest = [x for x in captured if x is not None], sizes, spec

    if not kernels:
        out, lse = (ops.on_cpu if traced else cpu.attend)(q, k, v, *rest, results > OUT)
    elif trains and buffers and all(x.is_contiguous() for x in buffers):
        last = len(buffers) - 1
        places = [n for at, x in ((0, q), (last, k), (last, v)) for n in packed.place(at, buffers[at], x)]
        out, lse, _ = ops.packed_qkv_train.default(buffers, places, *rest, None, None, None)
    elif trains or results > OUT:
        out, lse, _ = ops.cheapest_train.default(q, k, v, *rest, None, None, None)
    else:
        out = ops.cheapest.default(q, k, v, *rest, None)

    found = [views.restored(out, len(shape), direct)]
    if results > OUT:
        found.append(lse.view(*shape[:-3], shape[-2], shape[-3]))
    if results > LSE:
        found.append(weights.signed(loads(spec).record, q.detach(), k.detach(), *rest[:2]).flatten(1, 2))
    return found


def _composite(
    operands: list[Tensor], captured: list[Any], sizes: list[int], results: int, kernels: bool, _: str, *options: Any
) -> list[Tensor]:
    return _attend(operands, Options(*options), Captured(*captured), sizes, results, kernels, True)


# Dynamo sees this one operator, which dissolves when the graph is traced further. Compile caches key on Dynamo's graph,
# so the arguments hold all that decides what it becomes, our version included.
library.define(
    "attend(Tensor[] operands, Tensor?[] captured, SymInt[] sizes, int results, bool kernels, str version, "
    "float? scale, int left, int right, float softcap, float dropout, bool deterministic, int splits, bool cached, "
    "bool top_left) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
library.impl("attend", _composite, "CompositeImplicitAutograd")
