"""Prices a matched site's candidates and picks one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import sympy
import torch

from attnfuse.cost_model import devices, ours, pytorch
from attnfuse.cost_model.ours import Setting
from attnfuse.cost_model.problem import Problem, describe, elements
from attnfuse.cost_model.pytorch import Usage
from attnfuse.ir import sdpa
from attnfuse.ir.plan import Plan
from attnfuse.patterns.axes import extent
from attnfuse.patterns.match import Match
from attnfuse.patterns.nodes import arguments, example
from attnfuse.rewriter import regimes
from attnfuse.rewriter.operators import kernel_device
from attnfuse.rewriter.options import OptionError, Options
from attnfuse.rewriter.regimes import Hints

LEAVE = "unchanged"  # the candidate that leaves the graph alone
# Under symbolic sizes, the share of calls that bring a new length. A model has about 25 layers; decoding over a
# dynamic cache brings one with every step, and a prompt's length is taken to come 20 times.
_NEW_STEPS, _NEW_PROMPTS = 1 / 25, 1 / 500


@dataclass(frozen=True)
class Choice:
    kernel: str | None
    reason: str
    candidates: dict[str, float] = field(default_factory=dict)
    setting: Setting = field(default_factory=Setting)
    plan: Plan | None = None  # of our kernel, at this trace's sizes
    call: sdpa.Call | None = None
    repeats: bool = False  # whether SDPA gets k and v repeated, as its fused kernels here take no groups
    checked: bool = False  # whether SDPA's result must be searched for NaN that the source's fill would have replaced


class Pricer:
    """Prices one site at any values of its size symbols."""

    def __init__(self, match: Match, options: Options, device: devices.Device, cuda_graphs: bool) -> None:
        self.match, self.device = match, device
        self.setting = Setting(options.block_sizes, cuda_graphs, options.deterministic)
        self.kernel_device = device if device.is_gpu else kernel_device(torch.device("cpu"))
        self.call = sdpa.express(match.attention, match.dtype)
        if self.call is not None and self.call.scales_q and match.is_sdpa and match.dtype.itemsize == 2:
            self.call = None  # scaling q would add a rounding that the source does not have
        self.checked = self.call is not None and self.call.bias is not None and not match.is_sdpa
        self.checked &= sdpa.fills(match.attention)
        if self.checked and device.is_gpu:
            self.call = None  # looking for NaN in the result would wait for the GPU
        if match.dtype != example(match.result).dtype:
            self.call = None  # autocast, which chose the narrower type, would narrow the call too

    def problem(self, hints: Hints) -> tuple[Problem, list[int]]:
        match = self.match
        channels = sum(extent(term.channel) for term in match.terms), extent(match.roles.value_channel)
        shape, sizes, (d, dv) = ([measure(n, hints) for n in group] for group in (match.shape, match.sizes, channels))
        shape = [max(size, 1) for size in shape]
        return describe(match.attention, shape, match.group, (d, dv), match.dtype.itemsize, sizes), shape

    def repeats(self, problem: Problem) -> bool:
        masked = self.call is not None and self.call.bias is not None
        fused = [pytorch.backend(problem, masked, grouped, self.device) != "math" for grouped in (True, False)]
        return problem.group > 1 and fused == [False, True]

    def prices(self, hints: Hints, triton: bool) -> dict[str, float]:
        match, device, setting = self.match, self.device, self.setting
        problem, shape = self.problem(hints)
        queries, keys = match.shape[-2:]
        novelty = _NEW_PROMPTS if queries.free_symbols else _NEW_STEPS if keys.free_symbols else 0.0
        source = Usage(repeats=any(x.repeated for x in (match.v, *(t.k for t in match.terms))), novelty=novelty)
        if match.is_sdpa:
            given = arguments(match.anchor)
            mask = example(given.get("attn_mask", given.get("attn_bias")))
            size = 0 if mask is None else math.prod(measure(n, hints) for n in map(_expr, mask.shape))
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
        for kernel in ours.KERNELS if triton and not ours.unfit(problem) else ():
            if priced := ours.price(kernel, problem, self.kernel_device, setting):
                found[kernel] = priced.time + joined
        return found


def _expr(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def measure(size: sympy.Expr, hints: Hints) -> int:
    return int(size.xreplace(hints))


def _why_no_triton(match: Match, options: Options, device: devices.Device) -> str | None:
    if device.is_gpu:
        return None
    if options.kernel not in ("triton", *ours.KERNELS):
        return "the Triton kernels need a GPU"
    from attnfuse.kernels.program import INTERPRETED

    if not INTERPRETED:
        return "the Triton kernels need CUDA tensors, or TRITON_INTERPRET=1"
    dtypes = {match.dtype, *(node.dtype for expr in match.attention.expressions() for node in expr.walk())}
    if torch.bfloat16 in dtypes:
        raise OptionError(f"attnfuse: kernel={options.kernel!r} cannot run bf16 on a CPU, where Triton gets it wrong")
    return None


def choose(
    match: Match, options: Options, hints: Hints, cuda_graphs: bool, guard: Callable[..., bool] | None
) -> Choice:
    """`guard` makes Dynamo compile again when a condition on the sizes fails. Without it, one choice serves all."""
    where = example(match.result).device
    device = devices.TARGETS[options.target] if options.target else devices.profile(where)
    if options.kernel == "reference":
        return Choice("reference", "asked for by kernel='reference'")
    if device is None:
        return Choice(None, f"there are no kernels for this {where.type} device: they need NVIDIA's sm_80 or later")
    if device.sdpa == "cudnn" and not options.target and not torch.backends.cuda.cudnn_sdp_enabled():
        device = replace(device, sdpa="flash")
    pricer = Pricer(match, options, device, cuda_graphs)
    no_triton = _why_no_triton(match, options, device)
    problem, _ = pricer.problem(hints)
    prices = pricer.prices(hints, not no_triton)
    no_triton = no_triton or ours.unfit(problem)
    if not no_triton and prices.keys().isdisjoint(ours.KERNELS):
        pinned = {name: size for name, size in vars(options.block_sizes).items() if size}
        if pinned:
            raise OptionError(f"attnfuse: block_sizes={pinned} need more shared memory than this GPU has; try smaller")
        no_triton = "its heads need more shared memory than this GPU has"

    wanted = {"auto": tuple(prices), "triton": ours.KERNELS}.get(options.kernel, (options.kernel,))
    if options.deterministic and options.kernel == "auto" and not no_triton:
        wanted = ours.KERNELS  # PyTorch's kernels pick their tiles by the batch
    allowed = [name for name in wanted if name in prices]
    if not allowed:
        no_sdpa = "SDPA cannot express its score program, its sink or its rows with no visible key"
        return Choice(None, no_sdpa if options.kernel == "sdpa" else str(no_triton), prices)

    def merit(sizes: Hints) -> dict[str, float]:
        found = prices if sizes is hints else pricer.prices(sizes, not no_triton)
        if options.deterministic and not no_triton:
            alone = replace(pricer.problem(sizes)[0], items=1, summary=min(problem.summary, 1))
            found = {
                k: p.time for k in ours.KERNELS if (p := ours.price(k, alone, pricer.kernel_device, pricer.setting))
            }
        margins = {LEAVE: 1.0, "sdpa": 1.03}
        return {name: found.get(name, math.inf) * margins.get(name, device.margin) for name in allowed}

    best = regimes.pick(merit, match.shape, hints, guard if device.is_gpu or options.kernel == "auto" else None)
    if best == LEAVE:
        why = "no rewrite is predicted to be faster" if len(prices) > 1 else f"SDPA cannot express it, and {no_triton}"
        return Choice(None, why, prices)
    priced = ours.price(best, problem, pricer.kernel_device, pricer.setting) if best in ours.KERNELS else None
    reason = "predicted to be the fastest" if options.kernel == "auto" else f"asked for by kernel={options.kernel!r}"
    return Choice(
        best,
        reason,
        prices,
        pricer.setting,
        priced and priced.plan,
        pricer.call,
        pricer.repeats(problem),
        pricer.checked,
    )
