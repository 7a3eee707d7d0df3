"""Prices a matched site's candidates and picks one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from attnfuse.cost_model import backward, copies, devices, ours, pytorch
from attnfuse.cost_model.problem import Problem, describe, elements
from attnfuse.cost_model.pytorch import Usage
from attnfuse.cost_model.setting import Setting
from attnfuse.ir import sdpa
from attnfuse.ir.plan import BlockSizes
from attnfuse.patterns.axes import extent
from attnfuse.patterns.match import Match
from attnfuse.patterns.nodes import Hints, arguments, example, measure, symbolic
from attnfuse.rewriter import regimes
from attnfuse.rewriter.options import BLOCKS, OptionError, Options
from attnfuse.rewriter.spec import kernel_device

LEAVE = "unchanged"  # the candidate that leaves the graph alone
PACKED = "packed_qkv"  # `flash`, on one buffer
OURS = (PACKED, *ours.KERNELS)  # the earlier one wins a tie
# Under symbolic sizes, the share of calls that bring a new length. A model has about 25 layers; decoding over a
# dynamic cache brings one with every step, and a prompt's length is taken to come 20 times.
_NEW_STEPS, _NEW_PROMPTS = 1 / 25, 1 / 500


@dataclass(frozen=True)
class Context:
    """What is known of how a site will run."""

    cuda_graphs: bool = False
    guard: Callable[[sympy.Basic], bool] | None = None  # has Dynamo compile again once a condition on sizes fails
    needs_gradients: bool = False
    open_ended: bool = False  # nothing guards the grad mode, so the graph may be differentiated later all the same


@dataclass(frozen=True)
class Choice:
    kernel: str | None
    reason: str
    candidates: dict[str, float] = field(default_factory=dict)
    setting: Setting = field(default_factory=Setting)
    tiles: BlockSizes = field(default_factory=BlockSizes)  # of our kernel, at this trace's sizes
    call: sdpa.Call | None = None
    repeats: bool = False  # whether SDPA gets k and v repeated, as its fused kernels here take no groups
    checked: bool = False  # whether SDPA's result must be searched for NaN that the source's fill would have replaced
    paged: bool = False  # whether k and v are read from their caches


class Pricer:
    """Prices one site at any values of its size symbols."""

    def __init__(self, match: Match, options: Options, device: devices.Device, context: Context) -> None:
        self.match, self.device, self.training = match, device, context.needs_gradients
        self.reproducible = self.training and torch.are_deterministic_algorithms_enabled()
        two_passes = options.deterministic or self.reproducible or any(options.block_sizes.of("_dq"))
        self.setting = Setting(options.block_sizes, context.cuda_graphs, options.deterministic, two_passes)
        self.kernel_device = device if device.is_gpu else kernel_device(torch.device("cpu"))
        self.paged = match.paged is not None and not self.training  # the backward would gather all the same
        call = sdpa.express(match.attention, match.dtype)
        # SDPA adds its mask, so NaN spreads from hidden keys. Its causal mask fills, but only in the forward pass.
        spreads = call is not None and (call.bias is not None or (match.differentiable and not device.is_gpu))
        self.checked = spreads and not match.is_sdpa and sdpa.fills(match.attention)
        self.call = call if call is not None and self._sdpa_serves(call) else None

    def _sdpa_serves(self, call: sdpa.Call) -> bool:
        match, sinks_rows = self.match, self.match.attention.dead in ("mean", "redo")
        if call.scales_q and match.is_sdpa and match.dtype.itemsize == 2:
            return False  # scaling q would add a rounding that the source does not have
        if match.dtype != example(match.result).dtype:
            return False  # autocast, which chose the narrower type, would narrow the call too
        if sinks_rows and match.dtype == torch.float16 and not match.is_sdpa:
            return False  # the source's fill absorbs the scores of an empty row; in SDPA no fp16 number can
        if any(map(free_unbacked_symbols, match.shape)):
            return False  # SDPA picks its kernel by sizes, which here depend on data
        # NaN behind a fill, and the gradient of a sunk row, are mended after a look at the data: not on a GPU, and
        # not under dropout, whose draws only SDPA knows.
        mended = self.checked or (match.differentiable and sinks_rows)
        return not (mended and (self.device.is_gpu or bool(match.attention.dropout)))

    def ours(self, kernel: str, problem: Problem, setting: Setting) -> float | None:
        priced = ours.price(kernel, problem, self.kernel_device, setting)
        back = backward.price(problem, self.kernel_device, setting) if self.match.differentiable else priced
        return priced.time + self.training * back.time if priced and back else None

    def join(self, problem: Problem) -> float:
        """What every candidate but `PACKED` pays for the gradient of a packed buffer."""
        buffer = self.match.packed and example(self.match.packed.buffer)
        needed = self.training and getattr(buffer, "requires_grad", False)
        return copies.join_gradients(problem, self.kernel_device, self.setting) if needed else 0.0

    def our_prices(self, problem: Problem) -> dict[str, float]:
        times = {kernel: time for kernel in ours.KERNELS if (time := self.ours(kernel, problem, self.setting))}
        packed = {PACKED: times["flash"]} if self.match.packed and "flash" in times else {}
        return packed | {kernel: time + self.join(problem) for kernel, time in times.items()}

    def tiles(self, kernel: str, problem: Problem) -> BlockSizes:
        """Those of every pass, at this trace's sizes. A summary is made for them, and so pins them."""
        kernel = "flash" if kernel == PACKED else kernel
        plans = [ours.price(kernel, problem, self.kernel_device, self.setting).plan]  # type: ignore[union-attr]
        if self.match.differentiable:
            for setting in (self.setting, replace(self.setting, two_passes=True)):
                found = backward.price(problem, self.kernel_device, setting)
                assert found is not None
                plans.append(found.plan.dkv if len(plans) == 1 else found.plan.dq or found.plan.dkv)
        return BlockSizes(*(size for plan in plans for size in (plan.block_q, plan.block_kv)))

    def problem(self, hints: Hints) -> tuple[Problem, list[int]]:
        match = self.match
        channels = sum(extent(term.channel) for term in match.terms), extent(match.roles.value_channel)
        attention, sizes = match.attention, match.sizes
        if self.paged and match.paged:
            attention, sizes = replace(attention, cache=match.paged.cache), match.paged.sizes
        shape, numbers, (d, dv) = ([measure(n, hints) for n in group] for group in (match.shape, sizes, channels))
        shape = [max(size, 1) for size in shape]
        return describe(attention, shape, match.group, (d, dv), match.dtype.itemsize, numbers), shape

    def repeats(self, problem: Problem) -> bool:
        masked = self.call is not None and self.call.bias is not None
        fused = [pytorch.backend(problem, masked, grouped, self.device) != "math" for grouped in (True, False)]
        return problem.group > 1 and fused == [False, True]

    def prices(self, hints: Hints, triton: bool) -> dict[str, float]:
        match, device, setting = self.match, self.device, self.setting
        in_place, shape = self.problem(hints)
        problem = replace(in_place, cached=False)
        queries, keys = match.shape[-2:]
        novelty = _NEW_PROMPTS if queries.free_symbols else _NEW_STEPS if keys.free_symbols else 0.0
        source = Usage(repeats=any(x.repeated for x in (match.v, *(t.k for t in match.terms))), novelty=novelty)
        if match.is_sdpa:
            given = arguments(match.anchor)
            mask = example(given.get("attn_mask", given.get("attn_bias")))
            size = 0 if mask is None else math.prod(measure(n, hints) for n in map(symbolic, mask.shape))
            found = {
                LEAVE: pytorch.sdpa(problem, replace(source, causal=given["is_causal"], mask=size), device, setting)
            }
        else:
            found = {LEAVE: pytorch.written_out(problem, source, device, setting)}
        joined = 0.0  # several products are first joined into one
        if len(match.terms) > 1:
            joined = 2 * problem.items * problem.keys * problem.channels * problem.itemsize / device.bandwidth / 1e6
        if (call := self.call) is not None:
            mask = 0 if call.bias is None else elements(call.bias.axes, shape)
            passes = call.scales_q + self.checked
            usage = Usage(call.causal, mask, self.repeats(problem), passes, novelty)
            found["sdpa"] = pytorch.sdpa(problem, usage, device, setting) + joined
        if self.training:
            fused = pytorch.TRAINING["gpu" if device.is_gpu else "cpu"]
            by_hand = {} if match.is_sdpa else {LEAVE: pytorch.TRAINING_BY_HAND}
            found = {name: time * by_hand.get(name, fused) for name, time in found.items()}
            if any(getattr(example(node), "requires_grad", False) and example(node).ndim for node in match.tensors):
                # SDPA writes a bias's gradient out for every item.
                dense = pytorch.written_out(problem, Usage(), device, setting)
                found = {name: time + dense * (name not in by_hand) for name, time in found.items()}
        if not triton or ours.unfit(problem):
            return found
        saved = self.join(problem) + self.paged * copies.gather(problem, self.kernel_device, setting)
        found = {name: time + saved for name, time in found.items()}
        return found | {kernel: time + joined for kernel, time in self.our_prices(in_place).items()}


def _why_no_triton(match: Match, options: Options, device: devices.Device) -> str | None:
    if device.is_gpu:
        return None
    if options.kernel not in ("triton", *OURS):
        return "the Triton kernels need a GPU"
    from attnfuse.kernels.program import INTERPRETED

    if not INTERPRETED:
        return "the Triton kernels need CUDA tensors, or TRITON_INTERPRET=1"
    dtypes = {match.dtype, *(node.dtype for expr in match.attention.expressions() for node in expr.walk())}
    if torch.bfloat16 in dtypes:
        raise OptionError(f"attnfuse: kernel={options.kernel!r} cannot run bf16 on a CPU, where Triton gets it wrong")
    return None


def _impossible_sizes(pricer: Pricer, problem: Problem) -> OptionError | None:
    """The error for pinned tiles that do not fit, with the values that would."""
    blocks = pricer.setting.blocks

    def fits(sizes: BlockSizes) -> bool:
        setting = replace(pricer.setting, blocks=sizes)
        return any(pricer.ours(kernel, problem, setting) for kernel in ours.KERNELS)

    if fits(blocks) or not fits(BlockSizes()):
        return None
    for name, size in blocks.pinned().items():
        if valid := [other for other in BLOCKS if fits(replace(blocks, **{name: other}))]:
            return OptionError(
                f"attnfuse: {name}={size} needs more shared memory than this GPU has; here it may be {valid}"
            )
    return OptionError(f"attnfuse: block_sizes={blocks.pinned()} need more shared memory than this GPU has; halve them")


def choose(match: Match, options: Options, hints: Hints, context: Context) -> Choice:
    where = example(match.result).device
    device = devices.TARGETS[options.target] if options.target else devices.profile(where)
    if options.kernel == "reference":
        return Choice("reference", "asked for by kernel='reference'")
    if device is None:
        return Choice(None, f"there are no kernels for this {where.type} device: they need NVIDIA's sm_80 or later")
    if device.sdpa == "cudnn" and not options.target and not torch.backends.cuda.cudnn_sdp_enabled():
        device = replace(device, sdpa="flash")
    pricer = Pricer(match, options, device, context)
    problem, _ = pricer.problem(hints)
    no_triton = _why_no_triton(match, options, device) or ours.unfit(problem)
    prices = pricer.prices(hints, not no_triton)
    if not no_triton and prices.keys().isdisjoint(ours.KERNELS):
        if error := _impossible_sizes(pricer, problem):
            raise error
        no_triton = "its heads need more shared memory than this GPU has"

    wanted = {"auto": tuple(prices), "triton": OURS}.get(options.kernel, (options.kernel,))
    steady = options.deterministic and not no_triton
    if options.kernel == "auto" and not no_triton and (steady or pricer.reproducible):
        wanted = OURS  # PyTorch's kernels pick their tiles by the batch, and add to dq in any order
    allowed = [name for name in wanted if name in prices]
    if not allowed:
        no_sdpa = "SDPA cannot express its score program, its sink or its rows with no visible key"
        unpacked = "q, k and v are not plain cuts that share out one dense tensor"
        why = no_triton or (unpacked if options.kernel == PACKED and not match.packed else "its tiles do not fit")
        return Choice(None, no_sdpa if options.kernel == "sdpa" else why, prices)

    def merit(sizes: Hints) -> dict[str, float]:
        found = prices if sizes is hints else pricer.prices(sizes, not no_triton)
        if steady:
            found = found | pricer.our_prices(pricer.problem(sizes)[0].alone())
        margins = {LEAVE: 1.0, "sdpa": 1.03}
        return {name: found.get(name, math.inf) * margins.get(name, device.margin) for name in allowed}

    best = regimes.pick(merit, match.shape, hints, context.guard if device.is_gpu or options.kernel == "auto" else None)
    if best == LEAVE:
        why = "no rewrite is predicted to be faster" if len(prices) > 1 else f"SDPA cannot express it, and {no_triton}"
        return Choice(None, why, prices)
    reason = "predicted to be the fastest" if options.kernel == "auto" else f"asked for by kernel={options.kernel!r}"
    reason += ", with its backward" * context.needs_gradients
    paged = pricer.paged and best in ours.KERNELS
    reason += "; its pages are read in place" * paged
    tiles = pricer.tiles(best, problem) if best in OURS else BlockSizes()
    return Choice(
        best, reason, prices, pricer.setting, tiles, pricer.call, pricer.repeats(problem), pricer.checked, paged
    )
