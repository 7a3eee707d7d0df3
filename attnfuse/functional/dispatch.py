"""Takes checked arguments in flash-attn's layouts to the kernels or to the CPU route, eagerly or in a graph."""

import os
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnfuse.functional import cpu, cpu_gradients, describe, eager, views, weights
from attnfuse.functional.describe import Captured, Options
from attnfuse.ir.attention import split_scale
from attnfuse.rewriter import packed
from attnfuse.rewriter.operators import library
from attnfuse.rewriter.spec import loads, version_of
from attnfuse.rewriter.traced import call_of

ops = torch.ops.attnfuse
OUT, LSE, WEIGHTS = 1, 2, 3  # how many results are wanted
_GRADIENTS = 0  # none of them, but the backward

_VERSION = version_of(__file__)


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
    return _attend(operands, options, captured, sizes, results, kernels, views.is_traced(q))


def gradients(operands: list[Tensor], options: Options, captured: Captured, sizes: list[int]) -> list[Tensor]:
    """dq, dk and dv. `operands` are q, k, v, the output's gradient, the output and the log-sum-exp."""
    return attend(operands, options, captured, sizes, _GRADIENTS)


def _trains(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _compact(tensors: list[Tensor], options: Options) -> list[Tensor]:
    """Without a cache each element is read many times, so strided channels cost more than a copy."""
    return tensors if options.cached else [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]


def _described(
    q: Tensor, k: Tensor, options: Options, captured: Captured, sizes: list[int]
) -> tuple[list[Tensor], list[int], str]:
    """The operators' arguments after q, k and v, given q and k as they take them."""
    if captured.slopes is not None:
        captured = captured._replace(slopes=captured.slopes.detach().unflatten(-1, q.shape[1:3]))
    ranks = tuple([None if x is None else x.ndim for x in captured])
    rope = 0 if captured.q_rope is None else int(captured.q_rope.shape[-1])
    page_size = 0 if captured.table is None else int(k.shape[-2])
    spec = describe.spec(options, ranks, q.dtype, int(q.shape[-1]), rope, page_size)
    return [x for x in captured if x is not None], sizes, spec


def _gradients(
    operands: list[Tensor], options: Options, captured: Captured, sizes: list[int], kernels: bool, traced: bool
) -> list[Tensor]:
    q, k, v, grad, out, lse = *_compact(operands[:5], options), operands[5]
    rank, direct = q.ndim, not (traced or _trains(operands))
    (q, grad, out), (k, v) = views.arranged([q, grad, out], [k, v], options.cached, direct)
    rest = _described(q, k, options, captured, sizes)
    if kernels:
        from attnfuse.kernels.stats import stats_of

        stats = stats_of(lse, q.dtype, split_scale(loads(rest[2]).record.shown)[1])
        found = ops.backward.default(q, k, v, *rest, [], grad, None, out, stats, None, None)
    else:
        found = cpu_gradients.operator(q, k, v, *rest, grad, out, lse.reshape(q.shape[:-1]))
    return [views.restored(x, rank, direct) for x in found]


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
    if results == _GRADIENTS:
        return _gradients(operands, options, captured, sizes, kernels, traced)
    shape, buffers = operands[0].shape, operands[3:]
    queried, keyed = operands[:1], operands[1:3]
    if captured.q_rope is not None and captured.k_rope is not None:
        queried, keyed = [*queried, captured.q_rope], [*keyed, captured.k_rope]
    queried, keyed = _compact(queried, options), _compact(keyed, options)
    trains = _trains([*queried, *keyed])
    direct = not (trains or traced)
    one_node = trains and kernels and not (traced or options.cached) and len(queried) == 1 and eager.serves()
    (q, *q_rope), (k, v, *k_rope) = views.arranged(queried, keyed, options.cached, direct or one_node)
    if q_rope:
        captured = captured._replace(q_rope=q_rope[0], k_rope=k_rope[0])
    rest = _described(q, k, options, captured, sizes)

    if not kernels:
        out, lse = (ops.on_cpu if traced else cpu.attend)(q, k, v, *rest, results > OUT)
    elif trains or results > OUT:
        if trains and buffers and all(x.is_contiguous() and x.stride(-1) == 1 for x in buffers):
            last = len(buffers) - 1
            places = [n for at, x in ((0, q), (last, k), (last, v)) for n in packed.place(at, buffers[at], x)]
            train, leaves = partial(ops.packed_qkv_train.default, buffers, places), buffers
        else:
            operator = ops.mla_train if options.mla else ops.cheapest_train
            train, places, leaves = partial(operator.default, q, k, v), [], [*queried, *keyed]
        out, lse, *_ = eager.Trained.apply(train, places, rest, *leaves) if one_node else train(*rest, None, None, None)
    else:
        out = (ops.mla if options.mla else ops.cheapest).default(q, k, v, *rest, None)

    found = [views.restored(out, len(shape), direct)]
    if results > OUT:
        found.append(lse.view(*shape[:-3], shape[-2], shape[-3]))
    if results > LSE:
        found.append(weights.signed(loads(rest[2]).record, q.detach(), k.detach(), *rest[:2]).flatten(1, 2))
    return found


def _composite(
    operands: list[Tensor], captured: list[Any], sizes: list[int], results: int, kernels: bool, _: str, *options: Any
) -> list[Tensor]:
    out, *rest = _attend(operands, Options(*options), Captured(*captured), sizes, results, kernels, True)
    call = call_of("attend", out) if kernels and out.requires_grad and results != _GRADIENTS else None
    return [call.result(out) if call else out, *rest]


# Dynamo sees this one operator, which dissolves when the graph is traced further. Compile caches key on Dynamo's graph,
# so the arguments hold all that decides what it becomes, our version included.
library.define(
    "attend(Tensor[] operands, Tensor?[] captured, SymInt[] sizes, int results, bool kernels, str version, "
    "float? scale, int left, int right, float softcap, float dropout, bool deterministic, int splits, bool cached, "
    "bool top_left, bool mla) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
library.impl("attend", _composite, "CompositeImplicitAutograd")
