"""Prices a matched site's candidates and picks one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import sympy
import torch

from attnfuse.cost_model import copies, ours, profiles
from attnfuse.cost_model.devices import SDPA_MARGIN, Device
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.setting import Setting
from attnfuse.ir import sdpa
from attnfuse.ir.plan import BlockSizes
from attnfuse.patterns.match import Match, Mla
from attnfuse.patterns.nodes import Hints, example
from attnfuse.rewriter import forms, regimes
from attnfuse.rewriter.options import BLOCKS, OptionError, Options
from attnfuse.rewriter.pricing import LEAVE, MLA, OURS, PACKED, Context, Pricer
from attnfuse.rewriter.spec import kernel_device

_WIDEST_FP32_LATENT = 256
_DOUBT = 0.7  # µs by which a price may be off, however small the site
_NOT_MLA = Mla(None, None, "it runs on DTensors", False)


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
    bounded: bool = False  # whether the logits must be shown to be small enough for SDPA
    form: Match | None = None  # the site as the kernel takes it, if that is not as it was matched
    plain: bool = False  # whether PyTorch's operators compute `mla`


def _why_no_triton(match: Match, options: Options, device: Device) -> str | None:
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


class _Candidates:
    """All that could serve a site. `kernels` has the pricer of the form that each of ours would take."""

    def __init__(
        self, match: Match, absorbed: Match | None, options: Options, hints: Hints, make: Callable[..., Pricer]
    ) -> None:
        self.source, self.mla = make(match), match.mla or _NOT_MLA
        self.absorbed, expanded = (make(form) if form else None for form in (absorbed, self.mla.expanded))
        self.no_triton = _why_no_triton(match, options, self.source.device)
        self.kernels = {} if self.no_triton else self._triton(expanded, hints)
        if not self.kernels and not self.no_triton:
            problem = self.source.problem(hints)
            if not ours.unfit(problem) and (error := _impossible_sizes(self.source, problem)):
                raise error
            self.no_triton = ours.unfit(problem) or "its heads need more shared memory than this GPU has"

        self.steady = options.deterministic and not self.no_triton
        self.only_triton = not self.no_triton and (self.steady or self.source.reproducible)
        form, served = absorbed or self.mla.expanded, self.kernels.get(MLA)
        unserved = form and form.attention.latent and not (served and served.match.attention.latent)
        if served and served.match.attention.latent and options.kernel == "auto" and match.dtype == torch.float32:
            # In fp32 a wide latent overflows the kernel's registers.
            unserved = served.problem(hints).value_channels > _WIDEST_FP32_LATENT
        if unserved and options.kernel in ("auto", MLA) and not self.only_triton:
            self.kernels[MLA] = make(form, plain=True)
            self.absorbed = self.kernels[MLA] if absorbed else None

    def _triton(self, expanded: Pricer | None, hints: Hints) -> dict[str, Pricer]:
        """Those of the first form that the kernels can take."""
        packed = (PACKED,) if self.source.match.packed else ()
        offers = (self.absorbed, (MLA,)), (expanded, (MLA, *ours.KERNELS)), (self.source, (*packed, *ours.KERNELS))
        for pricer, names in offers:
            if pricer and (fit := [name for name in names if pricer.ours(name, pricer.problem(hints), pricer.setting)]):
                return dict.fromkeys(fit, pricer)
        return {}

    def prices(self, hints: Hints, alone: bool = False) -> dict[str, float]:
        """With `alone`, ours are priced without the rest of the batch."""
        source, whole = self.source, self.source.problem(hints)
        expansion = self.absorbed.projections(hints, False) if self.absorbed else 0.0
        building = self.mla.joins * copies.join_channels(whole, source.device, source.setting)
        gather = max((pricer.gather(hints) for pricer in self.kernels.values()), default=0.0)
        saved = 0.0 if self.no_triton else source.join(whole) + gather
        found = {name: time + expansion + building + saved for name, time in source.pytorch(hints).items()}
        for name, pricer in self.kernels.items():
            problem = pricer.problem(hints).alone() if alone else pricer.problem(hints)
            if time := pricer.ours(name, problem, pricer.setting):
                time += pricer.projections(hints, True) if pricer.match.absorption else expansion
                time += (0.0 if name == PACKED else pricer.join(problem)) + pricer.joined(problem)
                time += pricer.realign(hints)
                found[name] = time + (0.0 if pricer.match.apart else building)
        copying = source.copying(hints)
        return {name: time + copying * (name != LEAVE) for name, time in found.items()}


def _why_not(match: Match, options: Options, no_triton: str | None) -> str:
    """The reason why the kernel that was asked for is no candidate."""
    mla = match.mla or _NOT_MLA
    if options.kernel == "sdpa":
        return "SDPA cannot express its score program, its sink or its rows with no visible key"
    if options.kernel == MLA and not mla.expanded:
        return f"it has no shared second key, and nothing to absorb: {mla.reason or forms.NO_GAIN}"
    if options.kernel == PACKED and not match.packed and not no_triton:
        return "q, k and v are not plain cuts that share out one dense tensor"
    return no_triton or "its tiles do not fit"


def choose(match: Match, options: Options, hints: Hints, context: Context) -> Choice:
    where, mla = example(match.result).device, match.mla or _NOT_MLA
    device = options.target or profiles.of(where)
    absorbed, within = None, sympy.true
    if mla.absorbed and options.kernel in ("auto", "triton", MLA, "reference"):
        gain = forms.gain(mla.absorbed, bool(device and device.is_gpu))
        pays, within = regimes.is_positive(gain, match.shape, hints, context.guard)
        absorbed = mla.absorbed if pays else None
    if options.kernel == "reference":
        form = absorbed or mla.expanded
        reason = "asked for by kernel='reference'" + forms.remark(mla, form, bool(absorbed))
        return Choice("reference", reason, form=form and forms.for_kernel(form, False))
    if device is None:
        return Choice(None, f"there are no kernels for this {where.type} device: they need NVIDIA's sm_80 or later")
    if device.sdpa == "cudnn" and not options.target and "cudnn" not in context.sdpa:
        device = replace(device, sdpa="flash")
    for_kernels = device if device.is_gpu else kernel_device(torch.device("cpu"))
    make = partial(Pricer, options=options, device=device, kernel_device=for_kernels, context=context)
    candidates = _Candidates(match, absorbed, options, hints, make)
    prices, no_triton = candidates.prices(hints), candidates.no_triton
    if not (options.target or candidates.source.sdpa_is_on(context.sdpa, hints, options.kernel == "sdpa")):
        prices.pop("sdpa")
        if options.kernel == "sdpa" or (options.kernel == "auto" and len(prices) == 1):
            return Choice(None, "the kernel of SDPA that it needs is switched off, as by sdpa_kernel", prices)

    wanted = {"auto": tuple(prices), "triton": OURS}.get(options.kernel, (options.kernel,))
    if options.kernel == "auto" and candidates.only_triton:
        wanted = OURS  # PyTorch's kernels pick their tiles by the batch, and add to dq in any order
    one_way = bool(match.attention.dropout) and options.kernel == "auto"
    if one_way:
        # Our kernels, SDPA and the source each draw their own. A checkpoint's two runs may be graphs that differ in
        # their gradients and in the sizes that they were traced at, so the choice may depend on neither.
        wanted = OURS if candidates.kernels else (LEAVE,)
    allowed = [name for name in wanted if name in prices]
    if not allowed:
        return Choice(None, _why_not(match, options, no_triton), prices)

    def merit(sizes: Hints) -> dict[str, float]:
        found = prices if sizes is hints and not candidates.steady else candidates.prices(sizes, candidates.steady)
        margins, doubt = {LEAVE: 1.0, "sdpa": SDPA_MARGIN}, dict.fromkeys(OURS, _DOUBT)
        return {n: found.get(n, math.inf) * margins.get(n, device.margin) + doubt.get(n, 0) for n in allowed}

    guard = context.guard if device.is_gpu or options.kernel == "auto" else None
    best = regimes.pick(merit, match.shape, hints, guard, within)
    pricer = candidates.kernels.get(best, candidates.source)
    remark = forms.remark(mla, pricer.match, bool(absorbed) or options.kernel not in ("auto", "triton", MLA))
    if one_way and best == LEAVE:
        return Choice(None, f"only our kernels take over dropout, and {no_triton}", prices)
    if best == LEAVE:
        why = "no rewrite is predicted to be faster" if len(prices) > 1 else f"SDPA cannot express it, and {no_triton}"
        return Choice(None, why + remark, prices)
    reason = "predicted to be the fastest" if options.kernel == "auto" else f"asked for by kernel={options.kernel!r}"
    reason = "its dropout must draw alike at all sizes" if one_way else reason
    reason += ", with its backward" * context.needs_gradients + remark
    problem = pricer.problem(hints)
    if best == "sdpa":
        choice = Choice(best, reason, prices, pricer.setting, call=pricer.call, repeats=pricer.repeats(problem))
        return replace(choice, checked=pricer.checked, bounded=pricer.bounded)
    reason += "; its pages are read in place" * pricer.paged + "; PyTorch's operators compute it" * pricer.plain
    plans = [] if pricer.plain else pricer.plans(best, problem)
    passes = zip(("forward", "backward")[: 1 + context.needs_gradients], plans, strict=False)
    if in_gluon := " and ".join(name for name, plan in passes if plan.gluon):
        reason += f"; {in_gluon} in Gluon"
    tiles = BlockSizes(*(size for plan in plans for size in (plan.block_q, plan.block_kv)))  # a summary pins them
    form = pricer.match if pricer.paged or pricer.match.apart else None
    return Choice(best, reason, prices, pricer.setting, tiles, form=form, plain=pricer.plain)
