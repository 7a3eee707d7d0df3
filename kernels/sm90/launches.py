"""The launches of the Gluon kernels."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from attnfuse.ir.derive import by_score
from attnfuse.ir.expr import KEY
from attnfuse.ir.plan import ONE_SWEEP, WIDEST_PIECE, Plan, padded, pieces
from attnfuse.ir.view import View
from attnfuse.kernels import common, direct
from attnfuse.kernels.arguments import LaneStrides
from attnfuse.kernels.common import Attending
from attnfuse.kernels.families import Declined, declining
from attnfuse.kernels.launch import Addressed, Launch, Tiled, Tiling, addressed
from attnfuse.kernels.prepare_backward import BackwardPass
from attnfuse.kernels.prepare_forward import ForwardPass
from attnfuse.kernels.program import INTERPRETED
from attnfuse.kernels.sm90.backward import attnfuse_backward_gluon
from attnfuse.kernels.sm90.bias import Bias, prepare
from attnfuse.kernels.sm90.forward import attnfuse_flash_gluon
from attnfuse.kernels.sm90.latent import attnfuse_latent_gluon
from attnfuse.kernels.sm90.pipes import tile_layout
from attnfuse.kernels.sm90.sums import attnfuse_dq_from_sums, block_layout
from attnfuse.kernels.sm90.tickets import attnfuse_clear
from attnfuse.kernels.static import Static

_REGISTERS = 512  # of a multiprocessor, for each thread of a warpgroup
_FETCHING, _COPYING = 24, 56  # the least of a producer that drives the copy engine, and of one that copies rows
_SHORTEST_RUN = 64  # rows. Shorter copies cost the producer more than copying the rows itself does
_OVERLAPPED = 96  # channels of v, over which its product is long enough to run beside the softmax
_HELD = 192  # channels of k and v that the registers hold beside their gradients
_INTERPRETED_PROGRAMS = 2
_carve_out = torch._C._get_sm_carveout_experimental
_failed: set[tuple] = set()  # Triton keeps no failure, and each new shape would wait seconds for it again


class _Launch(Launch):
    def _compile(self, *tensors: Any) -> None:
        variant = self.kernel, *self.fixed[-2:]  # its generated function and its `Static`
        if variant in _failed:
            raise Declined
        try:
            with declining():
                super()._compile(*tensors)
        except Declined:
            _failed.add(variant)
            raise


class _Persistent(_Launch):
    """It leaves alone the multiprocessors that PyTorch sets aside for other kernels, at the time of each call."""

    multiprocessors = resident = 1

    def grid_now(self) -> tuple:
        return min(self.grid[0], max(self.multiprocessors - (_carve_out() or 0), 1) * self.resident), 1, 1

    def direct(self) -> tuple[Callable[..., None], dict] | None:
        if (found := super().direct()) is None:
            return None
        whole, maps = found
        beside = cache(lambda _: direct.starter(self.compiled, self.grid_now(), self.fixed))
        return lambda *args: (beside(count) if (count := _carve_out()) else whole)(*args), maps


_tile_layout = cache(tile_layout)


def _for_gluon(tiling: Tiling, layout: Any = None) -> Tiling:
    layout = layout or _tile_layout(tiling.block[-1], len(tiling.block))
    return Tiling(*tiling[:4], layout, tiling.kind if INTERPRETED else TensorDescriptor)


def _tiled(views: Sequence[View], rows: int, varlen: bool, widths: Sequence[int] = ()) -> Addressed:
    """The plan was made for inputs that the copy engine can address. A result may still span too many items."""
    widths = widths or [padded(x.shape[-1]) for x in views]
    found = [Tiling.of(x, (rows, width), varlen) for x, width in zip(views, widths, strict=True)]
    if len(tilings := [_for_gluon(x) for x in found if x]) < len(views):
        raise Declined
    return Addressed(tuple(map(Tiled, views, tilings)), tuple([x.steps for x in tilings]), True)


@cache
def _multiprocessors(device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else _INTERPRETED_PROGRAMS


def _programs(one: Attending, tickets: int, plan: Plan) -> int:
    return min(tickets, _multiprocessors(one.steps.device) * plan.resident)


def _persistent(
    one: Attending, kernel: Any, tickets: int, tensors: tuple, fixed: tuple, static: Static, plan: Plan
) -> None:
    consumers, least = plan.warps // 4, _COPYING if static.layout.cached else _FETCHING
    at_launch = _REGISTERS // (plan.resident * (consumers + 1)) // 8 * 8
    registers = min((at_launch * (consumers + 1) - least) // consumers // 8 * 8, 240)
    spare = at_launch * (consumers + 1) - registers * consumers
    static = static.having(tma=True, stages=plan.stages, buffers=plan.buffers, registers=registers, spare=spare)
    static = static.having(**LAB.get(kernel.__name__, {}))
    launch = _Persistent(kernel, _programs(one, tickets, plan), tensors, (*fixed, static), registers=at_launch)
    launch.multiprocessors, launch.resident = _multiprocessors(one.steps.device), plan.resident
    one.steps.launch(launch)


LAB: dict = {}


def _cut(x: View, *second: View, values: bool = False) -> list[View]:
    """An operand in pieces. One that has a `second` is in pieces already."""
    first, *rest = (LAB.get("value_pieces", pieces) if values else LAB.get("pieces", pieces))(x.shape[-1])
    return [x, *second] if second or not rest else [x.narrow(-1, 0, first), x.narrow(-1, first, *rest)]


def _two(pieces: Sequence[Any]) -> tuple:
    """As a kernel takes them."""
    return (*pieces, None)[:2]


def _shaped(static: Static, k: Sequence[View], v: Sequence[View], bias: Bias | None) -> Static:
    (channels, second, *_), (values, rest, *_) = ([x.shape[-1] for x in views] + [0] for views in (k, v))
    static = static.having(channels=channels, width=padded(channels), second=second, second_width=padded(second))
    static = static.having(value_channels=values, value_width=padded(values), value_second=rest)
    return static.having(bias=bool(bias), strip=bool(bias and bias.strip))


def _bias_tiles(bias: Bias | None, plan: Plan) -> tuple[Tiled | None, tuple]:
    """The kernel's argument, and its strides."""
    if bias is None:
        return None, ()
    if (tiling := Tiling.of(bias.view, (plan.block_q, plan.block_kv), False, whole_rows=False)) is None:
        raise Declined
    layout = _tile_layout(plan.block_kv, 3, 8 * bias.view.dtype.itemsize)
    return Tiled(bias.view, _for_gluon(tiling, layout)), tiling.steps


def _is_lazy(one: ForwardPass) -> bool:
    """Not if the logits may well rise with each tile, as under ALiBi. Dropout leaves no registers for it."""
    return not (one.call.largest or one.attention.dropout) and KEY not in one.attention.plain.axes


def _keys(one: ForwardPass, pieces: Sequence[View], widths: Sequence[int]) -> tuple[Addressed, Addressed]:
    """Of k or of v, for the copy engine and for the warps (`cache.py`)."""
    rows, none = one.plan.block_kv, Addressed((None,) * len(pieces), ((),) * len(pieces), False)
    if not one.attention.cache:
        return _tiled(pieces, rows, one.varlen, widths), none._replace(args=())
    run = one.attention.cache.together(rows)
    by_runs = _tiled(pieces, run, False, [min(x, 64) for x in widths]) if run >= LAB.get("run", _SHORTEST_RUN) else none
    return by_runs, addressed(pieces, (rows,) * len(pieces), False, False)


def _latent(one: ForwardPass) -> None:
    rest = one.k.shape[-1] - WIDEST_PIECE
    k = one.k.narrow(-1, 0, WIDEST_PIECE), one.k.narrow(-1, WIDEST_PIECE, rest), *one.second[1:]
    tiled, cache = _keys(one, k, (WIDEST_PIECE, WIDEST_PIECE, *[padded(x.shape[-1]) for x in k[2:]]))
    if one.checks_first:
        one.check()
    numbers, strides, *rest_of = one.fixed(tuple([x.broadcast_strides for x in one.operands]))
    steps = common.by_operand(("k", "k2"), tiled.strides[::2])
    tensors = *_two([one.q, *one.second[:1]]), *(*tiled.args, None)[:3], one.out, cache.args, one.scratch, one.captured
    fixed = numbers, strides, steps, *rest_of, one.static.having(lazy=_is_lazy(one)).having(**LAB.get("latent", {}))
    one.steps.launch(_Launch(attnfuse_latent_gluon, one.programs, tensors, fixed, registers=_REGISTERS // 3 // 8 * 8))


def _counter(one: ForwardPass, programs: int, checks: bool) -> View | None:
    """Of the tickets. The kernel that `checks` the indices clears it too."""
    counter = one.steps.buffer([1], torch.int32) if one.programs > programs else None
    if checks:
        one.check(counter)
    elif counter:
        one.steps.launch(Launch(attnfuse_clear, 1, (counter,), (), 1))
    return counter


def forward(one: ForwardPass) -> None:
    """The registers hold 256 channels of the result, so a wider v takes a launch for each so many."""
    if one.kernel != "flash":
        return _latent(one)
    plan, programs, bias = one.plan, _programs(one, one.programs, one.plan), prepare(one, one.static)
    q, k = _cut(one.q, *one.second[:1]), _cut(one.k, *one.second[1:])
    code, (of_bias, bias_strides) = one.program(one.parts, bias and bias.load), _bias_tiles(bias, plan)
    for first in range(0, one.v.shape[-1], WIDEST_PIECE):
        channels = min(one.v.shape[-1] - first, WIDEST_PIECE)
        v, out = (_cut(x.narrow(-1, first, channels), values=True) for x in (one.v, one.out))
        (keys, k_cache), (values, v_cache) = (_keys(one, x, [padded(y.shape[-1]) for y in x]) for x in (k, v))
        lanes = _tiled(q, 64, one.varlen), keys, values, _tiled(out, 64, one.varlen)
        scratch = one.scratch._replace(counter=_counter(one, programs, one.checks_first and not first))
        caches = k_cache.args, v_cache.args
        tensors = *[x for lane in lanes for x in _two(lane.args)], of_bias, caches, scratch, one.captured
        steps = [lane.strides[0] for lane in lanes] + [x for lane in lanes[:2] for x in lane.strides[1:]]
        numbers, strides, *schedule, _ = one.fixed(tuple(steps))
        cache_strides = common.by_operand(("v", "k", "k2"), (v_cache.strides[0], *k_cache.strides))
        static = _shaped(one.static, k, v, bias).having(lazy=_is_lazy(one), overlaps=channels > _OVERLAPPED)
        fixed = numbers, strides._replace(bias=bias_strides), cache_strides, *schedule, code
        _persistent(one, attnfuse_flash_gluon, one.programs, tensors, fixed, static, plan)


def _sums(total: View, dq: Sequence[View]) -> list[Tiled]:
    """For the first block and, if that is narrower, the last."""
    widths = dict.fromkeys(min(padded(x.shape[-1]), 64) for x in dq)
    return [
        Tiled(total, _for_gluon(Tiling([total.numel() // 64, 64], [64, 1], [x, 64], ()), block_layout()))
        for x in widths
    ]


def by_keys(one: BackwardPass, plan: Plan, fused: bool) -> None:
    """A `fused` pass also gives dq, which it sums in the blocks of `sums.py`."""
    bias, (scratch, records) = prepare(one, one.static(plan)[0]), one.scratch_for("dkv", plan)
    static, code = one.static(plan, fetched=bias and bias.load)
    rows, keys, attention, written = plan.block_q, plan.block_kv, one.attention, one.written(plan)
    k, v, dq = _cut(one.k, *one.second[1:]), _cut(one.v, values=True), _cut(*one.dq)
    queried = _cut(one.q, *one.second[:1]), _cut(one.saved.grad, values=True)
    sides = ((k, v), keys), (queried, rows), ((_cut(*written[::2]), _cut(written[1], values=True)), keys)
    lanes = [[_tiled(views, block, one.varlen) for views in side] for side, block in sides]
    (of_bias, bias_strides), (schedule, tickets) = _bias_tiles(bias, plan), one.over_keys(plan)
    strides = LaneStrides(*[first.strides + value.strides for first, value in lanes], bias_strides, records)  # type: ignore[call-arg]
    # Under a window, jobs are equally long and start at different rows: one head's rows at a time fit in L2.
    alike = one.group if attention.mask.axes.isdisjoint(one.call.group) and attention.mask.lower is None else 1
    fixed: tuple = one.numbers, strides, one.extent, one.layout, *schedule, alike, plan.abreast, code
    widths = [sum([padded(x.shape[-1]) for x in views]) for views in (k, v)]  # two of these channels take a register
    busy = not by_score(attention.shown).is_uniform
    slab = min(rows, 64 if keys == 64 or sum(widths) <= (192 if busy else 256) else 32)
    bits = bool((summary := one.call.summary("dkv", plan)) and summary.bits)
    static = _shaped(static, k, v, bias).having(fused=fused, bits=bits, split=plan.splits > 1, slab=slab)
    static = static.having(holds=sum(widths) <= _HELD and not (busy or attention.dropout), ordered=plan.abreast > 0)
    if plan.abreast:
        scratch = scratch._replace(progress=one.steps.buffer([tickets], torch.int32, zeros=True))
    row_tiles = one.items * one.tile_count(one.shape[-2], rows)
    total = one.steps.buffer([row_tiles * rows * widths[0]], torch.float32, zeros=True) if fused else None
    operands = (
        *[x for side in lanes for lane in side for x in _two(lane.args)],
        of_bias,
        *(_two(_sums(total, dq)) if total else (None, None)),
    )
    for sweep in (0, 1) if max(widths) > ONE_SWEEP else (-1,):
        tensors = *operands, scratch._replace(counter=one.counters.narrow(0, 4 * (sweep > 0), 1)), one.captured
        _persistent(one, attnfuse_backward_gluon, tickets, tensors, fixed, static.having(sweep=sweep), plan)
    one.sum_shares(plan, written)
    if fused:
        of_dq = common.by_operand(("dq", "dq2"), [x.broadcast_strides for x in dq])
        fixed = one.numbers, of_dq, one.extent, one.layout, code, static
        one.steps.launch(Launch(attnfuse_dq_from_sums, row_tiles, (total, *_two(dq), one.captured), fixed))
