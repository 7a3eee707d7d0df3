"""The launches of the Gluon kernels."""

from collections.abc import Sequence

import torch

from attnfuse.ir.derive import by_score
from attnfuse.ir.expr import KEY, make
from attnfuse.ir.plan import ONE_SWEEP, WIDEST_PIECE, Plan, padded
from attnfuse.ir.quantise import TILE, held
from attnfuse.ir.view import View
from attnfuse.kernels import common
from attnfuse.kernels.arguments import LaneStrides, Scratch
from attnfuse.kernels.launch import Addressed, Launch
from attnfuse.kernels.prepare_backward import BackwardPass
from attnfuse.kernels.prepare_forward import ForwardPass
from attnfuse.kernels.sm90 import persistent, prepare_fp8
from attnfuse.kernels.sm90.backward import attnfuse_backward_gluon
from attnfuse.kernels.sm90.bias import Bias, prepare
from attnfuse.kernels.sm90.descriptors import cut, of_bias, of_keys, of_sums, tiled, two
from attnfuse.kernels.sm90.forward import attnfuse_flash_gluon
from attnfuse.kernels.sm90.latent import attnfuse_latent_gluon
from attnfuse.kernels.sm90.persistent import REGISTERS, GluonLaunch
from attnfuse.kernels.sm90.sums import attnfuse_dq_from_sums
from attnfuse.kernels.sm90.tickets import attnfuse_clear
from attnfuse.kernels.static import Static

_SCORE = make("score", (), torch.float32)
_OVERLAPPED = 96  # channels of v, over which its product is long enough to run beside the softmax
_NARROW = 192  # channels of k and v, up to which their gradients leave room for a program's registers


def _shaped(static: Static, k: Sequence[View], v: Sequence[View], bias: Bias | None) -> Static:
    (channels, second, *_), (values, rest, *_) = ([x.shape[-1] for x in views] + [0] for views in (k, v))
    static = static.having(channels=channels, width=padded(channels), second=second, second_width=padded(second))
    static = static.having(value_channels=values, value_width=padded(values), value_second=rest)
    return static.having(bias=bool(bias), strip=bool(bias and bias.strip))


def _is_lazy(one: ForwardPass) -> bool:
    """Not if the logits may well rise with each tile, as under ALiBi. Dropout leaves no registers for it."""
    return not (one.call.largest or one.attention.dropout) and KEY not in one.attention.plain.axes


def _latent(one: ForwardPass) -> None:
    keys, cache = of_keys(one, [*cut(one.k), *one.second[1:]], WIDEST_PIECE)
    if one.checks_first:
        one.check()
    numbers, strides, *rest = one.fixed(tuple([x.broadcast_strides for x in one.operands]))
    q, k = two([one.q, *one.second[:1]]), (*two(keys.args), *two(keys.args[2:])[:1])
    static = one.static.having(lazy=_is_lazy(one), by_runs=keys.tma)
    fixed = numbers, strides, common.by_operand(("k", "k2"), keys.strides[::2]), *rest, static
    tensors = *q, *k, one.out, cache.args, one.scratch, one.captured
    one.steps.launch(
        GluonLaunch(attnfuse_latent_gluon, one.programs, tensors, fixed, registers=REGISTERS // 3 // 8 * 8)
    )


def _counter(one: ForwardPass, checks: bool) -> View | None:
    """Of the tickets. The kernel that `checks` the indices clears it too."""
    counter = one.steps.buffer([1], torch.int32) if one.programs > persistent.room(one.steps, one.plan) else None
    if checks:
        one.check(counter)
    elif counter:
        one.steps.launch(Launch(attnfuse_clear, 1, (counter,), (), 1))
    return counter


def _flash(
    one: ForwardPass,
    lanes: Sequence[Addressed],
    caches: Sequence[Addressed],
    bias: Bias | None,
    scratch: Scratch,
    static: Static,
) -> None:
    """`lanes` are q, k, v and the result, and `caches` are k and v."""
    code, (bias_tiles, bias_strides) = one.program(one.parts, bias and bias.load), of_bias(bias, one.plan)
    pointers = tuple([cache.args for cache in caches])
    tensors = *[x for lane in lanes for x in two(lane.args)], bias_tiles, pointers, scratch, one.captured
    steps = [lane.strides[0] for lane in lanes] + [x for lane in lanes[:2] for x in lane.strides[1:]]
    numbers, strides, *schedule, _ = one.fixed(tuple(steps))
    strides = strides._replace(
        bias=bias_strides, scales=scratch.key_scales.broadcast_strides if scratch.key_scales else ()
    )
    cache_strides = common.by_operand(("v", "k", "k2"), (caches[1].strides[0], *caches[0].strides))
    fixed = numbers, strides, cache_strides, *schedule, code
    persistent.launch(one.steps, attnfuse_flash_gluon, one.programs, tensors, fixed, static, one.plan)


def _in_fp8(one: ForwardPass) -> None:
    bias, out = prepare(one, one.static), prepare_fp8.cut_values(one.out)
    static = _shaped(one.static, [one.k, *one.second[1:]], out, bias)
    static, counter = (
        static.having(fp8=True, any_size=False),
        _counter(one, one.checks_first),
    )
    if one.q.dtype.itemsize > 1:
        parts = one.parts
        linear = parts["shown"] is parts["plain"] is _SCORE and parts["shown_scale"] is parts["plain_scale"]
        static = static.having(quantised=True, linear=linear)
    else:  # scales would leave no registers for it
        static = static.having(overlaps=len(out) == 1 and one.plan.stages > 2)
    q, k, blocks, row_scales, key_scales = prepare_fp8.prepare(one, static)
    widths, wide = ([held(x.shape[-1]) for x in pieces] for pieces in (q, out))
    each = [tiled([x], rows, False) for x, rows in zip(blocks, wide, strict=True)]
    values = Addressed(tuple([x.args[0] for x in each]), each[0].strides, True)
    lanes = (
        tiled(q, 64, one.varlen, widths),
        tiled(k, TILE, one.varlen, widths),
        values,
        tiled(out, 64, one.varlen, wide),
    )
    scratch = one.scratch._replace(counter=counter, row_scales=row_scales, key_scales=key_scales)
    _flash(one, lanes, [Addressed((), ((), ()), False)] * 2, bias, scratch, static)


def forward(one: ForwardPass) -> None:
    """The registers hold 256 channels of the result, so a wider v takes a launch for each so many."""
    if one.kernel != "flash":
        return _latent(one)
    if one.plan.fp8:
        return _in_fp8(one)
    q, k, bias = cut(one.q, *one.second[:1]), cut(one.k, *one.second[1:]), prepare(one, one.static)
    for first in range(0, one.v.shape[-1], WIDEST_PIECE):
        channels = min(one.v.shape[-1] - first, WIDEST_PIECE)
        v, out = (cut(x.narrow(-1, first, channels)) for x in (one.v, one.out))
        (keys, k_cache), (values, v_cache) = of_keys(one, k), of_keys(one, v)
        lanes = tiled(q, 64, one.varlen), keys, values, tiled(out, 64, one.varlen)
        scratch = one.scratch._replace(counter=_counter(one, one.checks_first and not first))
        static = _shaped(one.static, k, v, bias)
        static = static.having(lazy=_is_lazy(one), overlaps=channels > _OVERLAPPED, by_runs=keys.tma)
        _flash(one, lanes, (k_cache, v_cache), bias, scratch, static)


def _by_keys_static(one: BackwardPass, static: Static, plan: Plan, summed: int) -> Static:
    """Two of the channels that are `summed` take a register, and a program with a slope of its own takes many."""
    busy, summary = not by_score(one.attention.shown).is_uniform, one.call.summary("dkv", plan)
    slab = min(plan.block_q, 64 if plan.block_kv == 64 or summed <= (_NARROW if busy else 256) else 32)
    bits = bool(summary and summary.bits)
    return static.having(slab=slab, bits=bits, split=plan.splits > 1, ordered=plan.abreast > 0)


def by_keys(one: BackwardPass, plan: Plan, fused: bool) -> None:
    """A `fused` pass also gives dq, which it sums in the blocks of `sums.py`."""
    bias, (scratch, records) = prepare(one, one.static(plan)[0]), one.scratch_for("dkv", plan)
    static, code = one.static(plan, fetched=bias and bias.load, unscaled=True)
    rows, keys, mask, written = plan.block_q, plan.block_kv, one.attention.mask, one.written(plan)
    k, v, dq = cut(one.k, *one.second[1:]), cut(one.v), cut(*one.dq)
    queried = cut(one.q, *one.second[:1]), cut(one.saved.grad)
    sides = ((k, v), keys), (queried, rows), ((cut(*written[::2]), cut(written[1])), keys)
    lanes = [[tiled(views, block, one.varlen) for views in side] for side, block in sides]
    (bias_tiles, bias_strides), (schedule, tickets) = of_bias(bias, plan), one.over_keys(plan)
    strides = LaneStrides(*[first.strides + value.strides for first, value in lanes], bias_strides, records)  # type: ignore[call-arg]
    # Under a window, jobs are equally long and start at different rows: one head's rows at a time fit in L2.
    alike = one.group if mask.axes.isdisjoint(one.call.group) and mask.lower is None else 1
    fixed: tuple = one.numbers, strides, one.extent, one.layout, *schedule, alike, plan.abreast, code
    widths = [sum([padded(x.shape[-1]) for x in views]) for views in (k, v)]
    static = _by_keys_static(one, _shaped(static, k, v, bias), plan, sum(widths)).having(fused=fused)
    if plan.abreast:
        scratch = scratch._replace(progress=one.steps.buffer([tickets], torch.int32, zeros=True))
    row_tiles = one.items * one.tile_count(one.shape[-2], rows)
    total = one.steps.buffer([row_tiles * rows * widths[0]], torch.float32, zeros=True) if fused else None
    operands, sums = [x for side in lanes for lane in side for x in two(lane.args)], of_sums(total, dq) if total else ()
    for sweep in (0, 1) if max(widths) > ONE_SWEEP else (-1,):
        counted = scratch._replace(counter=one.counters.narrow(0, 4 * (sweep > 0), 1))
        tensors, own = (*operands, bias_tiles, *two(sums), counted, one.captured), static.having(sweep=sweep)
        persistent.launch(one.steps, attnfuse_backward_gluon, tickets, tensors, fixed, own, plan)
    one.sum_shares(plan, written)
    if fused:
        of_dq = common.by_operand(("dq", "dq2"), [x.broadcast_strides for x in dq])
        fixed = one.numbers, of_dq, one.extent, one.layout, code, static
        one.steps.launch(Launch(attnfuse_dq_from_sums, row_tiles, (total, *two(dq), one.captured), fixed))
