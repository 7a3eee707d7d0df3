"""Prices a matched site's candidates and picks one."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import sympy
import torch

from attnfuse.cost_model import copies, ours, profiles
from attnfuse.cost_model.choose import Choice
from attnfuse.cost_model.contest import LEAVE, MLA, OURS, PACKED, SPARSE, Contest
from attnfuse.cost_model.cost import FREE, Cost
from attnfuse.cost_model.devices import Device
from attnfuse.cost_model.problem import LOAD_COST, Problem
from attnfuse.ir import labels, quantise
from attnfuse.ir.call import Call
from attnfuse.ir.plan import BlockSizes, Pins
from attnfuse.ir.sdpa import SdpaForm
from attnfuse.patterns.match import Match, Mla
from attnfuse.patterns.nodes import Hints, example
from attnfuse.rewriter import close_calls, forms, regimes, scales
from attnfuse.rewriter.fused import Fused
from attnfuse.rewriter.options import BLOCKS, OptionError, Options
from attnfuse.rewriter.pricing import Context, Pricer, quantises
from attnfuse.runtime import switches

_WIDEST_FP32_LATENT = 256
IN_FP8 = "; products in FP8"
_NOT_MLA = Mla(None, None, "it runs on DTensors", False)


@dataclass(frozen=True)
class Decision:
    """What becomes of a site."""

    kernel: str | None
    reason: str
    choice: Choice = field(default_factory=lambda: Choice(LEAVE))
    pins: Pins = field(default_factory=Pins)
    sdpa: SdpaForm | None = None
    checked: bool = False  # whether SDPA's result must be searched for NaN that the source's fill would have replaced
    bounded: bool = False  # whether the logits must be shown to be small enough for SDPA
    form: Match | None = None  # the site as the kernel takes it, if that is not as it was matched
    plain: bool = False  # whether PyTorch's operators compute `mla`
    alone: bool = False  # no other site could share its summaries, so its operator makes them
    shards: Any = None  # on DTensors, the `Shards` that it was priced for

    @property
    def precision(self) -> str | None:
        rounds = self.pins.quantises if self.kernel == "reference" else self.kernel and self.choice.in_fp8
        return "fp8" if rounds else None


def why_no_triton(dtypes: Iterable[torch.dtype], options: Options, device: Device) -> str | None:
    if device.is_gpu:
        return None
    if options.kernel not in ("triton", *OURS):
        return "the Triton kernels need a GPU"
    from attnfuse.kernels.program import INTERPRETED

    if not INTERPRETED:
        return "the Triton kernels need CUDA tensors, or TRITON_INTERPRET=1"
    if torch.bfloat16 in dtypes:
        raise OptionError(f"attnfuse: kernel={options.kernel!r} cannot run bf16 on a CPU, where Triton gets it wrong")
    return None


def _why_unfit(problem: Problem) -> str:
    return ours.unfit(problem) or "its heads need more shared memory than this GPU has"


def _impossible_sizes(pricer: Pricer, problem: Problem) -> OptionError | None:
    """The error for pinned tiles that do not fit, with the values that would."""
    blocks = pricer.pins.blocks

    def fits(sizes: BlockSizes) -> bool:
        pins = replace(pricer.pins, blocks=sizes)
        return any(pricer.offer(kernel, problem, pins) for kernel in ours.KERNELS)

    if fits(blocks) or not fits(BlockSizes()):
        return None
    for name, size in blocks.pinned().items():
        if valid := [other for other in BLOCKS if fits(replace(blocks, **{name: other}))]:
            return OptionError(
                f"attnfuse: {name}={size} needs more shared memory than this GPU has; here it may be {valid}"
            )
    return OptionError(f"attnfuse: block_sizes={blocks.pinned()} need more shared memory than this GPU has; halve them")


def _with_widening(in_place: Pricer, hints: Hints, pricer: Pricer) -> float:
    """Returns a form's least time, counting a 16-bit copy of an FP8 cache if the form does not read that in place.

    Hopper's kernels for many queries read no FP8 cache, and may be worth that copy.
    """
    offers = (pricer.offer(kernel, pricer.problem(hints), pricer.pins) for kernel in ours.KERNELS)
    least = min((offer.cost.time for offer in offers if offer), default=math.inf)
    return least + (pricer is not in_place) * in_place.gather(hints).time


class _Candidates:
    """The candidates that could serve a site.

    `kernels` has the pricer of the form that each of our kernels would take.
    """

    def __init__(
        self, match: Match, absorbed: Match | None, options: Options, hints: Hints, make: Callable[..., Pricer]
    ) -> None:
        self.source, self.mla = make(match), match.mla or _NOT_MLA
        self.absorbed, expanded = (make(form) if form else None for form in (absorbed, self.mla.expanded))
        dtypes = (node.dtype for expr in match.attention.expressions() for node in expr.walk())
        self.no_triton = why_no_triton(chain([match.dtype], dtypes), options, self.source.device)
        scaled = scales.on_queries(match, hints) if self.source.training else match
        own = self.source if scaled is match else make(scaled)
        if own.match.attention.descales and not self.no_triton and options.kernel != "split_kv":
            own = min(own, make(replace(match, paged=None)), key=partial(_with_widening, own, hints))
        self.kernels = {} if self.no_triton else self._triton(own, expanded, hints)
        if not self.kernels and not self.no_triton:
            problem = self.source.problem(hints)
            if not ours.unfit(problem) and (error := _impossible_sizes(self.source, problem)):
                raise error
            self.no_triton = _why_unfit(problem)

        self.sparse = self._sparse([make(form) for form in match.sparse], hints) if self.kernels else None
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

    def _triton(self, own: Pricer, expanded: Pricer | None, hints: Hints) -> dict[str, Pricer]:
        """Returns the kernels that can serve the first form that any kernel can take, each with that form's pricer."""
        packed = (PACKED,) if own.match.packed else ()
        offers = (self.absorbed, (MLA,)), (expanded, (MLA, *ours.KERNELS)), (own, (*packed, *ours.KERNELS))
        for pricer, names in offers:
            if pricer and (fit := [name for name in names if pricer.offer(name, pricer.problem(hints), pricer.pins)]):
                return dict.fromkeys(fit, pricer)
        return {}

    def _sparse(self, forms: list[Pricer], hints: Hints) -> Pricer | None:
        """Returns the pricer of the cheapest sparse form that can serve, or None."""
        costs = {pricer: cost for pricer in forms if pricer.paged and (cost := self._over_picks(pricer, hints))}
        expansion = max((x.projections(hints, False).time for x in costs if x.match.absorption), default=0)
        return min(costs, key=lambda x: costs[x].time + expansion * (not x.match.absorption), default=None)

    def _over_picks(self, pricer: Pricer, hints: Hints) -> Cost | None:
        offer = pricer.offer(SPARSE, pricer.problem(hints), pricer.pins)
        return offer and offer.cost + pricer.listing(hints)[0] + (
            pricer.projections(hints, True) if pricer.match.absorption else FREE
        )

    def costs(self, hints: Hints, alone: bool = False) -> dict[str, Cost]:
        """Returns the cost of each candidate. With `alone`, our kernels are priced without the rest of the batch."""
        source, whole = self.source, self.source.problem(hints)
        expansion = self.absorbed.projections(hints, False) if self.absorbed else FREE
        building = copies.join_channels(whole, source.device) * self.mla.joins
        gather = max((pricer.gather(hints) for pricer in self.kernels.values()), key=lambda x: x.time, default=FREE)
        saved = FREE if self.no_triton else source.join(whole) + gather
        found = {name: cost + expansion + building + saved for name, cost in source.pytorch(hints).items()}
        for name, pricer in self.kernels.items():
            problem = pricer.problem(hints).alone() if alone else pricer.problem(hints)
            if self.sparse and problem.program_tiles:  # picks leave no tile wholly visible, so each reads the mask
                problem = replace(problem, program=problem.program + LOAD_COST)
            if offer := pricer.offer(name, problem, pricer.pins):
                cost = offer.cost + (pricer.projections(hints, True) if pricer.match.absorption else expansion)
                cost += (FREE if name == PACKED else pricer.join(problem)) + pricer.joined(problem)
                cost += pricer.learning(problem)
                found[name] = cost + pricer.realign(hints) + (FREE if pricer.match.apart else building)
        if self.sparse and (picking := self._over_picks(self.sparse, hints)):
            spared = self.sparse.listing(hints)[1]
            if self.sparse.match.absorption and not self.absorbed:
                spared += self.sparse.projections(hints, False)
            found = {name: other + spared for name, other in found.items()}
            found[SPARSE] = picking + (FREE if self.sparse.match.absorption else expansion)
        copying = source.copying(hints)
        return {name: cost + copying * (name != LEAVE) for name, cost in found.items()}


def _why_not(match: Match, options: Options, no_triton: str | None) -> str:
    """The reason why the kernel that was asked for is no candidate."""
    mla = match.mla or _NOT_MLA
    if options.kernel == "sdpa":
        return "SDPA cannot express its score program, sink, log-sum-exp, largest logit or rows with no visible key"
    if options.kernel == MLA and not mla.expanded:
        return f"it has no shared second key, and nothing to absorb: {mla.reason or forms.NO_GAIN}"
    if options.kernel == SPARSE and not no_triton:
        return "its mask is not made of picks, or the sparse kernel does not serve what else it does"
    if options.kernel == PACKED and not match.packed and not no_triton:
        return "q, k and v are not plain cuts that share out one dense tensor"
    return no_triton or "its tiles do not fit"


def device_for(where: torch.device, options: Options, context: Context) -> Device | None:
    return options.target or switches.live(where, context.sdpa)


def _for_kernels(device: Device) -> Device:
    return device if device.is_gpu else profiles.interpreted()


def no_kernels(where: torch.device) -> Decision:
    return Decision(None, f"there are no kernels for this {where.type} device: they need NVIDIA's sm_80 or later")


def _allowed(prices: Mapping[str, float], options: Options, only_ours: bool) -> tuple[str, ...]:
    wanted = {"auto": OURS if only_ours else tuple(prices), "triton": OURS}.get(options.kernel, (options.kernel,))
    return tuple(name for name in wanted if name in prices)


def reason_for(best: str, contest: Contest, options: Options, trains: bool) -> str:
    known = "measured" if best in contest.measured else "predicted"
    if best == LEAVE:
        return f"no rewrite is {known} to be faster"
    why = f"{known} to be the fastest" if options.kernel == "auto" else f"asked for by kernel={options.kernel!r}"
    return why + ", with its backward" * trains


def _host_remark(best: str, contest: Contest) -> str:
    quicker = replace(contest, replayed=True).winner
    if quicker != best and best not in OURS and contest.winner == best:
        return f"; {quicker} would save the GPU's time, but costs the host more unless CUDA graphs replay it"
    return ""


def choose_fused(fused: Fused, options: Options, context: Context) -> Decision:
    """Decides about somebody else's fused operator, whose place only our own kernels may take."""
    if (device := device_for(fused.device, options, context)) is None:
        return no_kernels(fused.device)
    if options.kernel not in ("auto", "triton", *ours.KERNELS):
        return Decision(None, f"kernel={options.kernel!r} does not take over a fused operator")
    if no_triton := why_no_triton([fused.views[0].dtype], options, device):
        return Decision(None, f"it is a fused operator already, and {no_triton}")
    costs, offer = fused.costs(device := _for_kernels(device))
    if not offer:
        return Decision(None, f"it is a fused operator already, and {_why_unfit(fused.problem())}")
    allowed = _allowed({name: cost.time for name, cost in costs.items()}, options, fused.call.pins.deterministic)
    contest = Contest(costs, allowed, device, context.cuda_graphs)
    best, reason = contest.winner, reason_for(contest.winner, contest, options, fused.trains)
    choice = Choice(best, contest.prices, offer)
    if best == LEAVE:
        return Decision(None, f"{reason} than this fused operator{_host_remark(best, contest)}", choice)
    remark = "; it is the backward of a fused operator" if fused.is_backward else in_gluon(choice, fused.trains)
    return Decision(best, reason + remark, choice)


def choose(match: Match, options: Options, hints: Hints, context: Context) -> Decision:
    where, mla = example(match.result).device, match.mla or _NOT_MLA
    device = device_for(where, options, context)
    absorbed, within = None, sympy.true
    if mla.absorbed and options.kernel in ("auto", "triton", MLA, "reference"):
        gain = forms.gain(mla.absorbed, bool(device and device.is_gpu))
        pays, within = regimes.is_positive(gain, match.shape, hints, context.guard)
        absorbed = mla.absorbed if pays else None
    if options.kernel == "reference":
        form = absorbed or mla.expanded
        reason = "asked for by kernel='reference'" + forms.remark(mla, form, bool(absorbed))
        rounds = quantises(match, options, context) and match.dtype.itemsize == 2
        rounds = rounds and quantise.serves((form or match).attention)
        form, pins = form and forms.for_kernel(form, False), Pins(quantises=rounds)
        return Decision("reference", reason + IN_FP8 * rounds, pins=pins, form=form)
    if device is None:
        return no_kernels(where)
    if match.is_flex and not device.is_gpu and options.kernel == "auto":
        return Decision(None, "it is FlexAttention, and the Triton kernels need a GPU")
    make = partial(Pricer, options=options, device=device, kernel_device=_for_kernels(device), context=context)
    candidates = _Candidates(match, absorbed, options, hints, make)
    costs, no_triton = candidates.costs(hints), candidates.no_triton
    prices = {name: cost.time for name, cost in costs.items()}
    if not (options.target or candidates.source.sdpa_is_on(context.sdpa, hints, options.kernel == "sdpa")):
        del prices["sdpa"], costs["sdpa"]
        if options.kernel == "sdpa" or (options.kernel == "auto" and len(prices) == 1):
            return Decision(
                None, "the kernel of SDPA that it needs is switched off, as by sdpa_kernel", Choice(LEAVE, prices)
            )

    # PyTorch's kernels pick their tiles by the batch, and add to dq in any order.
    allowed = _allowed(prices, options, candidates.only_triton)
    one_way = bool(match.attention.dropout) and options.kernel == "auto"
    if one_way:
        # Our kernels, SDPA and the source each draw their own. A checkpoint's two runs may be graphs that differ in
        # their gradients and in the sizes that they were traced at, so the choice may depend on neither.
        allowed = _allowed(prices, options, True) if candidates.kernels else (LEAVE,)
    if context.exchanges:  # the other ranks count on its collectives, whatever this one's prices say
        allowed = tuple(name for name in allowed if name != LEAVE) or allowed
    if not allowed:
        return Decision(None, _why_not(match, options, no_triton), Choice(LEAVE, prices))

    contest = Contest(costs, allowed, device, context.cuda_graphs)
    contest = close_calls.settled(contest, candidates.source, candidates.kernels, hints)

    def merit(sizes: Hints) -> dict[str, float]:
        found = costs if sizes is hints and not candidates.steady else candidates.costs(sizes, candidates.steady)
        return replace(contest, costs=found).merits()

    guard = context.guard if device.is_gpu or options.kernel == "auto" else None
    best = regimes.pick(merit, match.shape, hints, guard, within)
    pricer = (best == SPARSE and candidates.sparse) or candidates.kernels.get(best, candidates.source)
    remark = forms.remark(mla, pricer.match, bool(absorbed) or options.kernel not in ("auto", "triton", MLA))
    choice = Choice(best, contest.prices, measured=contest.measured)
    if one_way and best == LEAVE:
        return Decision(None, f"only our kernels take over dropout, and {no_triton}", choice)
    reason, remark = reason_for(best, contest, options, context.needs_gradients), remark + _host_remark(best, contest)
    if best == LEAVE:
        why = reason if len(prices) > 1 else f"SDPA cannot express it, and {no_triton}"
        return Decision(None, why + remark, choice)
    if one_way:
        reason = "its dropout must draw alike at all sizes" + ", with its backward" * context.needs_gradients
    reason += remark
    if best == "sdpa":
        choice = replace(choice, repeats=pricer.usages(hints)[best].repeats)
        return Decision(best, reason, choice, pricer.pins, pricer.sdpa, pricer.checked, pricer.bounded)
    attention = pricer.match.attention
    held = "cache of 8 bits is" if attention.descales else "picked keys are" if attention.is_picked else "pages are"
    reason += f"; its {held} read in place" * pricer.paged + "; PyTorch's operators compute it" * pricer.plain
    choice, form = replace(choice, offer=pricer.offer(best, pricer.problem(hints), pricer.pins)), pricer.match
    reason += in_gluon(choice, context.needs_gradients)
    differs = pricer.paged or form.apart or form.query_factor
    spanned = labels.of(form.attention.mask) and pricer.problem(hints).keys >= labels.LONG  # in the summary's operator
    alone = context.sites == 1 and not spanned
    return Decision(best, reason, choice, pricer.pins, form=form if differs else None, plain=pricer.plain, alone=alone)


def in_gluon(choice: Choice, trains: bool) -> str:
    """Returns the words that a reason gains if FP8 products or Gluon kernels run."""
    plans = choice.offer.plans if choice.offer else {}
    passes = [("forward", "forward"), *[("backward", "dkv")] * trains]
    names = " and ".join(name for name, part in passes if part in plans and plans[part].family == "sm90")
    return IN_FP8 * choice.in_fp8 + (f"; {names} in Gluon" if names else "")


def call_of(match: Match, decision: Decision) -> Call:
    """Returns the `Call` for the operator that a decision names, or for the reference that mends SDPA."""
    kernel = "plain" if decision.plain else "reference" if decision.kernel == "sdpa" else str(decision.kernel)
    attention, pins = match.attention, replace(decision.pins, kernel=kernel)
    pins = replace(pins, quantises=False) if decision.kernel == "sdpa" else pins
    if kernel in ("plain", "reference") and match.differentiable and attention.empty_rows != "none":
        attention = replace(attention, empty_rows="redo")  # an empty row's gradient depends on how it was emptied
    packed: Any = "places" if match.packed else ""
    call = Call(attention, match.group, pins, packed=packed, gradients=match.differentiable)
    return replace(call, lse=True, largest=match.reductions.largest) if match.reductions else call
