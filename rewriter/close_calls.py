"""Has a site's candidates timed, where their prices are too close to trust."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from attnfuse.cost_model.contest import PACKED, SPARSE, Contest
from attnfuse.ir.call import Call
from attnfuse.patterns.axes import extent
from attnfuse.patterns.nodes import Hints, example, measure, symbolic
from attnfuse.rewriter.forms import realigned
from attnfuse.rewriter.pricing import Pricer
from attnfuse.runtime import emit, trials
from attnfuse.runtime.stand_ins import Blank, Subject, blank


def _tensors(pricer: Pricer, hints: Hints) -> list[Blank]:
    match, second = pricer.match, pricer.match.attention.second
    *batch, queries, keys = pricer.shape(hints)
    problem, lined = pricer.problem(hints), realigned(match)
    rope = measure(extent(match.terms[1].channel), hints) if second else 0

    def keyed(channels: int, shared: tuple[int, ...] = ()) -> Blank:
        lacks = *match.group, *shared
        return Blank((*(1 if axis in lacks else size for axis, size in enumerate(batch)), keys, channels), match.dtype)

    found = [Blank((*batch, queries, problem.channels - rope), match.dtype)]
    found += [keyed(problem.channels - rope), keyed(problem.value_channels)]
    dtypes = {load.value: load.dtype for expr in match.attention.expressions() for load in expr.find("load")}
    for at, x in enumerate(map(example, match.tensors)):
        sizes = (x.shape, x.stride()) if isinstance(x, torch.Tensor) else ((), ())
        shape, strides = ([measure(symbolic(n), hints) for n in each] for each in sizes)
        found.append(blank(shape, strides, getattr(x, "dtype", None) or dtypes[at], lined.get(at)))
    return found + ([Blank((*batch, queries, rope), match.dtype), keyed(rope, second.shared)] if second else [])


def _subject(pricer: Pricer, kernel: str, hints: Hints) -> Subject:
    match, problem = pricer.match, pricer.problem(hints)
    pins = replace(pricer.pins, family="" if problem.addressable else "portable")
    call = Call(match.attention, match.group, pins, gradients=match.differentiable)
    offer = pricer.offer(kernel, problem, pricer.pins)
    call = emit.planned(call, "flash" if kernel == PACKED else kernel, offer) if offer else call
    return Subject(call, _tensors(pricer, hints), [measure(size, hints) for size in match.sizes])


def settled(contest: Contest, source: Pricer, kernels: Mapping[str, Pricer], hints: Hints) -> Contest:
    """Returns the contest with measured times, if it is a close call.

    `kernels` has the form that each of ours would take.

    A form that reads a cache, or absorbs, is not timed, because a stand-in would not be like the call.
    """
    where = example(source.match.result).device
    if not (contest.device.asks and trials.is_allowed(where, source.pins.deterministic)):
        return contest
    if source.match.is_flex or not (rivals := contest.rivals()):
        return contest
    if SPARSE in rivals:
        return contest
    kernel = next((name for name in rivals if name in kernels), "flash")
    pricer = kernels[kernel] if kernel in rivals else source
    if pricer.paged or pricer.plain or pricer.match.absorption:
        return contest
    question = trials.Question(
        contest, _subject(pricer, kernel, hints), pricer.problem(hints), source.usages(hints), where
    )
    return replace(contest, factors=trials.settle(question, rivals))
