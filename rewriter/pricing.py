"""Prices one form of a matched site, at any values of its size symbols."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from attnfuse.cost_model import copies, latent, ours, pytorch
from attnfuse.cost_model.choose import SETTLING, Offer, offer
from attnfuse.cost_model.contest import LEAVE
from attnfuse.cost_model.cost import FREE, Cost
from attnfuse.cost_model.describe import describe, elements
from attnfuse.cost_model.devices import Device
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.pytorch import Usage
from attnfuse.ir import sdpa
from attnfuse.ir.plan import Pins
from attnfuse.patterns.axes import Run, extent, leaves
from attnfuse.patterns.match import Match
from attnfuse.patterns.nodes import Hints, arguments, example, hint, measure, symbolic
from attnfuse.patterns.operands import Operand
from attnfuse.rewriter import scales
from attnfuse.rewriter.forms import for_kernel, realigned
from attnfuse.rewriter.options import Options
from attnfuse.rewriter.regimes import Guard
from attnfuse.runtime import switches

# Under symbolic sizes, the share of calls that bring a new length. A model has about 25 layers; decoding over a
# dynamic cache brings one with every step, and a prompt's length is taken to come 20 times.
_NEW_STEPS, _NEW_PROMPTS = 1 / 25, 1 / 500
_LEARNING = 1.5  # forwards. An estimate: it has as many products, smaller tiles, and more to do for each score


@dataclass(frozen=True)
class Context:
    """What is known of how a site will run."""

    cuda_graphs: bool = False
    guard: Guard | None = None
    needs_gradients: bool = False
    sdpa: frozenset[str] = switches.ALL  # the kernels of SDPA that are switched on
    open_ended: bool = False  # nothing guards the grad mode, so the graph may be differentiated later all the same
    wrapped: bool = False  # whether the compiled graph is called through `copies.guarded`
    exchanges: bool = False  # whether all ranks must fuse it or none, as their collectives depend on that
    sites: int = 1  # in the graph. They are taken to share their masks
    copied: sympy.Expr = sympy.S.Zero  # bytes that any rewrite must keep from later writes
    untraced: Mapping[str, int] = field(default_factory=dict)  # by path: equal layers that a dry run has left out

    def stands_for(self, module: str) -> int:
        """The count of the model's sites for which one in this module was traced."""
        return math.prod(1 + count for path, count in self.untraced.items() if f"{module}.".startswith(f"{path}."))


def _in_lines(match: Match) -> bool:
    """Whether q, k and v can lie in the whole lines of 16 bytes that the Gluon kernels copy, a row after a row."""
    rows = set(leaves((*match.roles.query, *match.roles.key)))

    def suits(operand: Operand, channel: Run) -> bool:
        x, innermost = example(operand.node), set(leaves(channel)[-1:])
        whole = zip(x.shape, x.stride(), operand.dims, strict=True)
        dims = [(hint(step), leaves(run)) for size, step, run in whole if hint(size) > 1]
        if not (match.attention.latent or any(step == 1 and innermost.issuperset(axes[-1:]) for step, axes in dims)):
            return True  # `flash` gets a copy

        def in_lines(step: int, axes: Run) -> bool:
            if step == 1:  # only the last of a dimension's axes has its step; the others have multiples of it
                return rows.isdisjoint(axes[-1:])
            return step % 8 == 0 and innermost.isdisjoint(axes) and (step != 0 or rows.isdisjoint(axes))

        return hint(x.storage_offset()) % 8 == 0 and all(in_lines(*dim) for dim in dims)

    sides = [(side, term.channel) for term in match.terms for side in (term.q, term.k)]
    return all(suits(*side) for side in (*sides, (match.v, match.roles.value_channel)))


def quantises(match: Match, options: Options, context: Context) -> bool:
    """Whether a site may be rounded to 8 bits. Those kernels keep no largest logit, and write no fp32."""
    exact = match.wide or bool(match.reductions and match.reductions.largest)
    return options.precision == "fp8" and not (context.needs_gradients or match.differentiable or exact)


def _trains_in_place(match: Match, in_order: bool) -> bool:
    """Returns whether the backward can read the site's cache in place.

    Over any but a picked one, it would gather all the same.
    """
    picked = match.paged is not None and match.paged.cache.picked
    return picked and not in_order and not scales.learned(match, match.attention.logits)


class Pricer:
    """Prices one form of a site.

    `kernel_device` is the profile for our kernels. PyTorch's operators compute a `plain` form.
    """

    def __init__(
        self,
        match: Match,
        options: Options,
        device: Device,
        kernel_device: Device,
        context: Context,
        plain: bool = False,
    ) -> None:
        self.device, self.kernel_device, self.training = device, kernel_device, context.needs_gradients
        self.plain, self.sharers, self._copied = plain, context.sites, context.copied
        self.reproducible = self.training and torch.are_deterministic_algorithms_enabled()
        in_order = self.reproducible or options.deterministic
        self.paged = match.paged is not None and not plain and (not self.training or _trains_in_place(match, in_order))
        self.match = for_kernel(match, self.paged)
        self._realigned = [] if plain else [example(self.match.tensors[at]) for at in realigned(self.match)]
        self._addressable = _in_lines(self.match) and not match.wide
        varies = any(size.free_symbols for size in match.shape)
        self.pins = Pins(
            blocks=options.block_sizes,
            reproducible=self.reproducible,
            deterministic=options.deterministic,
            cuda_graphs=context.cuda_graphs,
            quantises=quantises(match, options, context),
            lengths="varying" if varies else "fixed",
        )
        call = sdpa.express(match.attention, match.dtype)
        # SDPA adds its mask, so NaN spreads from hidden keys. Its causal mask fills, but only in the forward pass.
        spreads = call is not None and (call.bias is not None or (match.differentiable and not device.is_gpu))
        self.checked = spreads and not match.is_sdpa and sdpa.fills(match.attention)
        # A GPU cannot look at the logits in time, so there SDPA then serves only if it is asked for.
        large = call is not None and not match.is_sdpa and self._fails_at_large_logits(call)
        self.bounded = large and not device.is_gpu
        refused = large and device.is_gpu and options.kernel != "sdpa"
        self.sdpa = call if call is not None and not refused and self._sdpa_serves(call) else None

    def _fails_at_large_logits(self, call: sdpa.SdpaForm) -> bool:
        """Returns whether SDPA may differ at large logits from attention that is written out.

        SDPA's fused kernels rebuild the weights from one rounded log-sum-exp, which spoils the gradient of a row of
        large logits or of `finfo.min`. On a CPU the graph bounds the logits, and takes the reference's values where
        they may be too large. A GPU could not look in time.
        """
        match, on_gpu, settles = self.match, self.device.is_gpu, call.sinks_rows and call.bias is not None
        if match.differentiable:  # in fp64, and under dropout on a CPU, its own rounding does no harm
            return match.attention.shallow or (match.dtype.itemsize < 8 and (on_gpu or not match.attention.dropout))
        return match.attention.shallow or (settles and (on_gpu or match.dtype == torch.bfloat16))

    def _sdpa_serves(self, call: sdpa.SdpaForm) -> bool:
        match, sinks_rows = self.match, self.match.attention.empty_rows in ("mean", "redo")
        if match.reductions or (match.is_flex and call.bias is not None):  # FlexAttention never writes out a mask
            return False
        if call.scales_q and match.is_sdpa and match.dtype.itemsize == 2:
            return False  # scaling q would add a rounding that the source does not have
        if match.dtype != example(match.result).dtype:
            return False  # it has one type for all, and autocast would narrow a wider one
        if sinks_rows and match.dtype == torch.float16 and not match.is_sdpa:
            return False  # the source's fill absorbs the scores of an empty row; in SDPA no fp16 number can
        if any(map(free_unbacked_symbols, match.shape)):
            return False  # SDPA picks its kernel by sizes, which here depend on data
        # NaN behind a fill, and the gradient of a sunk row, are mended after a look at the data: not on a GPU, and
        # not under dropout, whose draws only SDPA knows.
        mended = self.checked or self.bounded or (match.differentiable and sinks_rows)
        return not (mended and (self.device.is_gpu or bool(match.attention.dropout)))

    def problem(self, hints: Hints) -> Problem:
        match = self.match
        terms = match.terms[:1] if match.apart else match.terms
        channels = sum(extent(term.channel) for term in terms), extent(match.roles.value_channel)
        sizes, (d, dv) = ([measure(n, hints) for n in group] for group in (match.sizes, channels))
        shape, itemsize = self.shape(hints), match.dtype.itemsize
        return describe(match.attention, shape, match.group, (d, dv), itemsize, sizes, self._addressable)

    def shape(self, hints: Hints) -> list[int]:
        return [max(measure(size, hints), 1) for size in self.match.shape]

    def offer(self, kernel: str, problem: Problem, pins: Pins) -> Offer | None:
        """Returns a kernel's plans and price, or None if it cannot serve."""
        if self.plain:  # which works in fp32 or wider
            wide = replace(problem, itemsize=max(problem.itemsize, 4))
            return Offer(pytorch.price(wide, Usage(training=self.training, by_hand=True), self.device), kernel, {})
        (kernel,) = ours.runs_as(kernel, self.match.attention.latent)
        gradients, share = self.match.differentiable, 1 / self.sharers
        return offer(problem, self.kernel_device, replace(pins, kernel=kernel), gradients, self.training, share)

    def join(self, problem: Problem) -> Cost:
        """What every candidate but `PACKED` pays for the gradient of a packed buffer."""
        buffer = self.match.packed and example(self.match.packed.buffer)
        needed = self.training and getattr(buffer, "requires_grad", False)
        return copies.join_gradients(problem, self.kernel_device) if needed else FREE

    def joined(self, problem: Problem) -> Cost:
        """What it costs to join several products into one."""
        several = len(self.match.terms) > 1 and not self.match.apart
        return copies.join_channels(problem, self.device) if several else FREE

    def realign(self, hints: Hints) -> Cost:
        """This site's share of the copies that our kernels need of its masks and biases."""
        size = sum(x.itemsize * measure(symbolic(x.numel()), hints) for x in self._realigned)
        return copies.realign(size, self.kernel_device) * (1 / self.sharers)

    def learning(self, problem: Problem) -> Cost:
        """Our kernels' pass for each learned tensor in the score program, which skips no tile.

        FlexAttention's own price leaves out the atomic addition that it makes for each score, so there none counts.
        """
        passes = len(scales.learned(self.match, self.match.attention.logits)) if self.training else 0
        if not passes or self.plain or self.match.is_flex:
            return FREE
        dense = replace(problem, low=1 - problem.queries, high=problem.keys - 1, summary=0, repair=False)
        forward = ours.price("flash", dense, self.kernel_device, Pins(family="portable"))
        return forward.cost.aside() * (_LEARNING * passes) if forward else FREE

    def copying(self, hints: Hints) -> Cost:
        """What every rewrite pays to keep later writes from its backward, and for a v and a result in fp32."""
        size = measure(self._copied, hints)
        if self.match.wide:
            x = self.problem(hints)
            size += x.items * (6 * x.keys + 2 * x.group * x.queries) * x.value_channels * (1 + 2 * self.training)
        return copies.realign(size, self.device)

    def gather(self, hints: Hints) -> Cost:
        """What a candidate pays that does not read this form's pages in place."""
        return copies.gather(self.problem(hints), self.kernel_device) if self.paged else FREE

    def listing(self, hints: Hints) -> tuple[Cost, Cost]:
        """Returns what a sparse form pays for its lists, and what the other candidates pay for the mask that it
        spares.
        """
        lists = self.match.lists
        assert lists is not None
        *batch, _, slots = self.shape(hints)
        count = math.prod(batch[axis] for axis in lists.axes)
        return copies.list_keys(count * slots, self.kernel_device), copies.scatter_picks(
            count * measure(lists.end, hints), self.device
        )

    def projections(self, hints: Hints, absorbed: bool) -> Cost:
        """Prices the projections of an absorbed form: those of q and the result if `absorbed`, or else those of all
        keys.
        """
        match, times = self.match, []
        assert match.absorption is not None
        device = self.device if self.plain else self.kernel_device
        if match.dtype == torch.bfloat16:  # the plain form's own products run in fp32, and gain nothing
            device = replace(device, speed=device.speed * device.bf16_gain)
        width = extent(match.roles.value_channel)
        for side in match.absorption[:2]:
            own = leaves((*side.channel, *match.roles.value_channel))
            heads = [axis for axis in side.weight.axes if axis not in own]
            vectors = (*match.roles.batch, *match.roles.query) if absorbed else side.latent.axes
            rows = extent(axis for axis in vectors if axis not in (*heads, *own))
            count, *sizes = (measure(n, hints) for n in (rows, extent(heads), width, extent(side.channel)))
            times.append((count, latent.Matrices(*sizes)))
        if not absorbed and match.absorption.k.node is match.absorption.v.node:
            (count, k), (_, v) = times
            times = [(count, k._replace(outputs=k.outputs + v.outputs))]
        total = sum((latent.project(*each, match.dtype.itemsize, device) for each in times), FREE)
        return total * (pytorch.TRAINING_BY_HAND if self.training else 1)

    def sdpa_is_on(self, kernels: frozenset[str], hints: Hints, forced: bool) -> bool:
        """Whether SDPA would run as priced, or at all if it is `forced`, with only these of its kernels."""
        if self.sdpa is None or kernels == switches.ALL:
            return True
        priced = pytorch.backend(self.problem(hints), self.usages(hints)["sdpa"], self.device) in kernels
        if "math" in kernels:
            return priced or forced
        # With nothing to fall back on, only the CPU's kernel is sure to take a call, if its mask needs no gradient.
        learned = any(getattr(example(node), "requires_grad", False) for node in self.match.tensors)
        return priced and not self.device.is_gpu and not (learned and self.match.differentiable)

    def _building(self, mask: int, hints: Hints) -> float:
        """This site's share of writing out an additive mask of this size, unless our kernels would read that too."""
        held = (x for x in map(example, self.match.tensors) if isinstance(x, torch.Tensor) and x.is_floating_point())
        return 1 / self.sharers if mask and all(measure(symbolic(x.numel()), hints) < mask for x in held) else 0.0

    def usages(self, hints: Hints) -> dict[str, Usage]:
        """Returns how the graph as it is uses PyTorch, and how SDPA would if it can serve."""
        match, (queries, keys) = self.match, self.match.shape[-2:]
        novelty = _NEW_PROMPTS if queries.free_symbols else _NEW_STEPS if keys.free_symbols else 0.0
        repeated = any(x.repeated for x in (match.v, *(term.k for term in match.terms)))
        found = {LEAVE: Usage(repeats=repeated, novelty=novelty, training=self.training, by_hand=not match.is_sdpa)}
        if match.is_flex:
            found[LEAVE] = Usage(training=self.training, flex=True)
        if match.is_sdpa:
            given = arguments(match.anchor)
            mask = example(given.get("attn_mask", given.get("attn_bias")))
            size = 0 if mask is None else math.prod(measure(n, hints) for n in map(symbolic, mask.shape))
            building = self._building(size, hints)
            found[LEAVE] = replace(found[LEAVE], causal=given["is_causal"], mask=size, building=building)
        if (call := self.sdpa) is not None:
            mask = 0 if call.bias is None else elements(call.bias.axes, self.shape(hints))
            passes = call.scales_q + (self.checked or self.bounded)
            settles = call.sinks_rows and not (match.is_sdpa or self.training)
            building = max(self._building(mask, hints), SETTLING * settles * bool(mask) / self.sharers)
            usage = Usage(call.causal, mask, False, passes, novelty, self.training, building)
            found["sdpa"] = replace(usage, repeats=pytorch.repeats(self.problem(hints), usage, self.device))
        return found

    def pytorch(self, hints: Hints) -> dict[str, Cost]:
        """Returns the cost of each of the `usages`."""
        match, problem = self.match, replace(self.problem(hints), cached=False, fp8_kv=False, picked=False)
        found = {name: pytorch.price(problem, usage, self.device) for name, usage in self.usages(hints).items()}
        if "sdpa" in found:
            found["sdpa"] += self.joined(problem)
        learned = any(getattr(example(node), "requires_grad", False) and example(node).ndim for node in match.tensors)
        if self.training and learned:  # SDPA writes a bias's gradient out for every item
            dense = Cost(around=pytorch.price(problem, Usage(by_hand=True), self.device).time)
            found = {name: cost + dense * (match.is_sdpa or name != LEAVE) for name, cost in found.items()}
        return found
