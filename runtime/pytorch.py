"""Runs any call in PyTorch's own operators: in SDPA where that is asked for and right, or else as the reference."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from attnfuse.ir import operands, quantise, reference, sdpa
from attnfuse.ir.attention import ABSORBING, Attention
from attnfuse.ir.call import Call
from attnfuse.ir.derive import by_score
from attnfuse.ir.describe import BY_HEADS
from attnfuse.ir.evaluate import Evaluator
from attnfuse.ir.expr import Expr, number
from attnfuse.ir.reference import Results, product
from attnfuse.ir.sdpa import ABSORBS, LARGEST_LOGIT, SAFE_FILL, SdpaForm
from attnfuse.runtime.checkpoints import may_be_checkpointed
from attnfuse.runtime.library import ops
from attnfuse.runtime.modes import Shared, local_sdpa, once

ROWS = 256  # of a block. PyTorch's CPU kernel is as fast on this many as on all
_SCORES = 1 << 22  # that the backward alone writes out at a time, unless one kv head has more
Block = tuple[slice, slice]  # some rows, and all the keys that they see


@lru_cache(maxsize=1024)
def _invariants(expr: Expr, masks: int) -> tuple[Expr, ...]:
    """Returns the largest parts of an expression that load only the first `masks` tensors."""
    if all(load.value < masks for load in expr.find("load")):
        return (expr,)
    return () if expr.op == "load" else tuple(x for arg in expr.args for x in _invariants(arg, masks))


def _settled(addend: Tensor, dtype: torch.dtype) -> Tensor:
    """Rewrites the rows of an additive mask that absorb their scores, so that they overflow neither `dtype` nor
    SDPA.
    """
    top, lowest = addend.amax(-1, keepdim=True), torch.finfo(dtype).min
    limit = ABSORBING if addend.is_cpu else ABSORBS[torch.float32]  # the CPU's kernel adds as eager attention does
    absorbs = (top <= max(limit, lowest)) & (top > -math.inf)
    return addend.masked_fill(absorbs, -math.inf).masked_fill_(absorbs & (addend == top), max(SAFE_FILL, lowest))


def _for_a_gpu(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a mask as SDPA's GPU kernels take it: in q's dtype, and from an aligned address."""
    if mask.dtype != dtype:
        mask = torch.where(mask.isinf(), mask, mask.clamp(min=torch.finfo(dtype).min)).to(dtype)
    whole = mask.is_contiguous() and statically_known_true(mask.storage_offset() == 0)
    return mask if whole else mask.clone(memory_format=torch.contiguous_format)


def _needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def repeated(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


class Route:
    """Gives a call's results from its tensors. Layers whose masks are the same may share one.

    With `repeats`, SDPA gets k and v copied for each head. Unless it is `traced`, it looks at a CPU's data: to go block
    by block, which skips what the mask's bounds hide, and to keep large logits from SDPA's backward.
    """

    def __init__(self, call: Call, sizes: Sequence[int], repeats: bool = False, traced: bool = False) -> None:
        self.call, self.sizes, self.repeats, self.traced = call, sizes, repeats, traced
        self._shared: Shared = {}

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        call, first = self.call, tensors[0]
        if (
            call.layout == "heads"
            and not (first.is_cpu and not self.traced)
            and (out := self._at_once(tensors)) is not None
        ):
            by_heads = call.attention.order == BY_HEADS
            return [out.contiguous().transpose(1, 2) if by_heads else out.transpose(1, 2).contiguous()]
        given = operands.operands(call, tensors, self.sizes)
        dense = self._dense if call.pins.kernel == "sdpa" else reference.written_out
        if quantise.is_modelled(call.exact if call.pins.quantises and may_be_checkpointed() else call, first.dtype):
            dense = quantise.of_fp8 if call.attention.descales else partial(quantise.of_halves, call.group)
        reads = call.layout == "tokens" and call.pins.kernel == "sdpa" and first.is_cpu and not self.traced
        attention = reference.with_scalars_read(call.attention, given.captured) if reads else call.attention
        out, lse = reference.attend(attention, given, call.lse, call.seeded, dense)
        rows = [lse] if call.lse and lse is not None else []
        rows += [reference.largest(attention, given)] if call.largest else []
        shape = operands.lse_shape(call, given.q)
        return [operands.as_result(call, out), *(x.reshape(shape).contiguous() for x in rows)]

    def _form(self, attention: Attention, q: Tensor) -> SdpaForm | None:
        """Returns how SDPA computes the call, or None if it must not.

        Under `sdpa_kernel`, only the math kernel takes any call.
        """
        switches = torch.backends.cuda
        takes_any = q.is_cpu and switches.flash_sdp_enabled() and not attention.dropout and self.call.layout == "tokens"
        if self.call.pins.kernel != "sdpa" or self.call.lse or not (takes_any or switches.math_sdp_enabled()):
            return None
        return None if attention.dropout and self.call.seeded else sdpa.for_a_door(attention, q.dtype)

    def _at_once(self, tensors: Sequence[Tensor]) -> Tensor | None:
        """Runs SDPA with no views, on operands that are in its layout already, or returns None if it cannot."""
        call, (q, k, v) = self.call, tensors[:3]
        if (form := self._form(call.attention, q)) is None or not (q.numel() and v.numel()):
            return None
        mask = self._shared.get("whole")
        if form.bias is not None and mask is None:
            given = operands.operands(call, tensors, self.sizes)
            shape = operands.scores(call, given.q, given.v, self.sizes)
            mask = self._mask(form, Evaluator(shape, given.captured, self.sizes, q.device), q, "whole")
        return self._sdpa(form, q, k, v, mask)

    def _mask(self, form: SdpaForm, evaluate: Evaluator, q: Tensor, key: Any) -> Tensor:
        """Returns SDPA's additive mask, as [batch, heads, queries, keys]."""
        bias, shared = form.bias, self._shared
        assert bias is not None

        def whole(known: dict[Expr, Tensor]) -> Tensor:
            mask = evaluate(bias, known=known).flatten(1, 2)
            if form.sinks_rows and self.call.attention.mask.addends:
                mask = _settled(mask, mask.dtype if q.is_cpu else q.dtype)
            mask = (mask if q.is_cpu else _for_a_gpu(mask, q.dtype)).expand(-1, -1, -1, evaluate.shape[-1])
            return mask if mask.stride(-1) == 1 else mask.contiguous()

        if self.call.layout != "heads":  # its sequences have nothing in common
            return whole({})
        parts = _invariants(bias, self.call.attention.mask.count("load"))
        if parts == (bias,):
            return once(shared, key, lambda: whole({}))
        return whole(once(shared, (key, "parts"), lambda: {part: evaluate(part) for part in parts}))

    def _sdpa(self, form: SdpaForm, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        channels = v.shape[-1]
        if form.causal and k.shape[2] > q.shape[2]:  # as in a static cache. The flash kernel takes only a square
            k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
        if self.repeats:
            k, v = repeated(k, q.shape[1]), repeated(v, q.shape[1])
        if pads := q.is_cpu and channels != q.shape[-1]:  # the CPU's fused kernel takes one head size only
            q, k, v = (F.pad(x, (0, max(channels, q.shape[-1]) - x.shape[-1])) for x in (q, k, v))
        options = {"is_causal": form.causal, "scale": form.scale.value, "enable_gqa": bool(q.shape[1] != k.shape[1])}
        dropout = self.call.attention.dropout
        out = local_sdpa()(q, k, v, mask, dropout.value if dropout else 0.0, **options)
        if out.is_cuda and out.requires_grad:
            out = ops.steady_gradient.default(out)
        return out[..., :channels] if pads else out

    def _dense(
        self, attention: Attention, qkv: Sequence[Tensor], evaluate: Evaluator, kept: Tensor | None, with_lse: bool
    ) -> Results:
        (q, k), v = reference.joined(attention, qkv[0], qkv[1], evaluate), qkv[2]
        attention, looks = replace(attention, second=None), q.is_cpu and not self.traced
        form, limit = self._form(attention, q), LARGEST_LOGIT[q.itemsize]
        checks = looks and not attention.dropout and _needs_gradients(q, k, v)  # under dropout SDPA is written out
        if form and checks and sdpa.largest_score(q, k) * form.scale.value > limit:
            form = None

        def block(rows: slice, keys: slice) -> Results:
            parts = q[..., rows, :], k[..., keys, :], v[..., keys, :]
            shape = *parts[0].shape[:-1], parts[1].shape[-2]
            own = Evaluator(shape, evaluate.tensors, self.sizes, q.device, corner=(rows.start, keys.start))
            if form:
                mask = self._mask(form, own, q, rows.start) if form.bias else None
                if not (checks and mask is not None and (mask.amax(-1).nan_to_num(neginf=0.0).abs() > limit).any()):
                    rows_of_q, keys_of_k, values = (x.flatten(1, 2) for x in parts)
                    return self._sdpa(form, rows_of_q, keys_of_k, values, mask).unflatten(1, shape[1:3]), None
            return reference.written_out(
                attention, parts, own, None if kept is None else kept[..., rows, keys], with_lse
            )

        gains = not form or (form.bias and not attention.repair and (attention.mask.lower or attention.mask.upper))
        if not (looks and gains and q.shape[-2] > ROWS):
            return block(slice(0, q.shape[-2]), slice(0, k.shape[-2]))
        blocks = once(self._shared, (attention.mask, *evaluate.shape), lambda: _blocks(attention, evaluate))
        outs, lses = zip(*(block(*each) for each in blocks), strict=True)
        return torch.cat(outs, -2), torch.cat(lses, -1) if with_lse else None


def _blocks(attention: Attention, evaluate: Evaluator) -> list[Block]:
    """Cuts the rows into blocks, each with the keys that it sees, and at least one.

    A row that is repaired needs all keys.
    """
    (*_, queries, keys), found = evaluate.shape, []
    bounds = [None if attention.repair else x for x in (attention.mask.lower, attention.mask.upper)]
    lower, upper = (None if x is None else evaluate(x).expand(-1, -1, -1, queries, 1) for x in bounds)
    for first in range(0, queries, ROWS):
        rows = slice(first, min(first + ROWS, queries))
        start = 0 if lower is None else min(max(int(lower[..., rows, :].min()), 0), keys - 1)
        stop = keys if upper is None else min(int(upper[..., rows, :].max()) + 1, keys)
        found.append((rows, slice(start, max(stop, start + 1))))
    return found


# ---------------------------------------------------------------- gradients


@contextmanager
def _autograd_on() -> Iterator[None]:
    """Switches autograd on inside an operator, where it is otherwise off."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False), torch.enable_grad():
        yield


def differentiated(
    call: Call,
    tensors: Sequence[Tensor],
    sizes: Sequence[int],
    wanted: list[int],
    grad: Tensor,
    grad_lse: Tensor | None,
) -> Sequence[Tensor]:
    """The gradients of the leading tensors and the `wanted` captured ones. With gradients on, they have a graph."""
    again, given = torch.is_grad_enabled(), list(tensors)
    places = [*range(call.leading), *(call.leading + at for at in wanted)]
    with _autograd_on(), torch._C._DisableFuncTorch():
        for at in places:
            x = given[at]
            given[at] = x.view_as(x) if again and x.requires_grad else x.detach().requires_grad_()
        found = Route(replace(call, lse=grad_lse is not None, largest=False), sizes)(given)
    weights, leaves = [grad, grad_lse][: len(found)], [given[at] for at in places]
    with _autograd_on():
        return torch.autograd.grad(found, leaves, weights, create_graph=again, materialize_grads=True)  # type: ignore[arg-type]


def _given(attention: Attention, sizes: Sequence[int], queried: Sequence[Tensor], keyed: Sequence[Tensor]) -> None:
    """Fills the gradients of a dense batch. Its logits must be the score times a number."""
    shape = (*queried[0].shape[:-1], keyed[0].shape[-2])
    if 0 in shape:
        return
    attention, heads = (
        reference.of_one_sequence(attention, shape, sizes, None),
        max(_SCORES * shape[1] // math.prod(shape), 1),
    )
    scale = number(by_score(attention.shown), ())
    for q, grad, out, lse, dq, k, v, dk, dv in zip(*(x.split(heads, 1) for x in (*queried, *keyed)), strict=True):
        logits = reference.logits_of(attention, q, k, Evaluator((*q.shape[:-1], shape[-1]), (), (), q.device))
        found = (logits - lse).exp().masked_fill(lse.isinf(), 0.0)
        delta = (grad.to(found.dtype) * out).sum(-1, keepdim=True).masked_fill(lse.isinf(), 0.0)
        by_scores = found * (product(grad, v.mT) - delta) * scale
        dq.copy_(product(by_scores, k))
        dk.copy_(product(by_scores.mT, q).sum(2, keepdim=True))
        dv.copy_(product(found.mT, grad).sum(2, keepdim=True))


def _from_results(
    call: Call, tensors: Sequence[Tensor], sizes: Sequence[int], out: Tensor, lse: Tensor, grad: Tensor
) -> list[Tensor]:
    """Computes the backward alone, from an output and a log-sum-exp that the caller gives."""
    (q, k, v, captured, *_), grads = (
        operands.operands(call, tensors, sizes),
        [x.new_zeros(x.shape) for x in tensors[:3]],
    )
    dq, dk, dv = operands.factors(call, grads, sizes)
    rows = (operands.rows(call, x, k.shape[1]) for x in (grad, out))
    pairs: Any = [((q, *rows, lse.reshape(*q.shape[:-1], 1), dq), (k, v, dk, dv))]

    def sequences(parts: Sequence[Tensor], offsets: Any) -> Any:
        lengths = reference.pieces(captured[offsets], parts[0].shape[-2])
        return zip(*(x.split(lengths, -2)[1:-1] for x in parts), strict=True)

    if varlen := call.attention.varlen:
        pairs = zip(*map(sequences, pairs[0], (varlen.query_offsets, varlen.key_offsets)), strict=True)
    attention = reference.with_scalars_read(call.attention, captured)
    with torch._C._DisableAutocast():
        for pair in pairs:
            _given(attention, sizes, *pair)
    return grads


def gradients(
    call: Call, tensors: Sequence[Tensor], sizes: Sequence[int], wanted: list[int], *saved: Any
) -> Sequence[Tensor]:
    """The operator `backward`, for the calls that its kernels do not serve."""
    out, lse, grad, grad_lse = saved
    if not call.gradients:
        return _from_results(call, tensors, sizes, out, lse, grad)
    if call.pins.kernel == "reference" and grad_lse is None and not grad.any():  # as for most calls of `mend`
        return [grad.new_zeros(())] * (call.leading + len(wanted))
    with torch.no_grad():
        return differentiated(call, tensors, sizes, wanted, grad, grad_lse)
