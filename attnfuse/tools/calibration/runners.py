"""Makes each job of a calibration runnable, and says what the cost model calls it."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnfuse.cost_model import families, profiles, pytorch
from attnfuse.cost_model.choose import offer
from attnfuse.cost_model.describe import problem_of
from attnfuse.cost_model.devices import ON_THE_GPU, Timing
from attnfuse.cost_model.problem import Problem
from attnfuse.ir import describe
from attnfuse.ir.attention import Attention, Second
from attnfuse.ir.build import apply, cast, where
from attnfuse.ir.call import Call
from attnfuse.ir.describe import BOTTOM_RIGHT, GROUP
from attnfuse.ir.expr import KEY, QUERY, const, index, make
from attnfuse.ir.layout import Varlen
from attnfuse.ir.operands import scores
from attnfuse.ir.plan import LINE
from attnfuse.rewriter.inductor import compile_graph
from attnfuse.runtime import emit
from attnfuse.runtime.autograd import operator_of
from attnfuse.runtime.clock import gpu_time
from attnfuse.runtime.library import ops
from attnfuse.tools.calibration.probes import OPERAND, Job, Probe

_DTYPES = {2: torch.bfloat16, 4: torch.float32}
_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
_MOST_FOR_MATH = 1 << 26  # scores


class Runnable(NamedTuple):
    family: str
    problem: Problem
    run: Callable[[], Any]
    mask: int = 0


@cache
def _noise(device: torch.device) -> Tensor:
    """Returns one block of random bf16 numbers, pairs of which are ordinary fp32 numbers too."""
    return torch.randn(3 * OPERAND // 2, dtype=torch.bfloat16, device=device)


class Noise:
    """The operands of a probe, as views of one block of noise. They are [batch, heads, group, length, channels]."""

    def __init__(self, probe: Probe, device: torch.device) -> None:
        self.probe, self.device, self.dtype, self._used = probe, device, _DTYPES[probe.itemsize], 0
        self.q = self.heads(probe.heads, probe.group, probe.queries, probe.channels)
        self.k = self.heads(probe.heads, 1, probe.keys, probe.channels)
        self.v = self.k if probe.latent else self.heads(probe.heads, 1, probe.keys, probe.value_channels)

    def normal(self, *shape: int) -> Tensor:
        noise, size = _noise(self.device).view(self.dtype), math.prod(shape)
        start = self._used if self._used + size <= len(noise) else 0
        self._used = -(-(start + size) // 256) * 256
        return noise[start : start + size].view(shape)

    def heads(self, heads: int, group: int, length: int, channels: int) -> Tensor:
        """Returns an operand that is laid out as a projection leaves it, or as a cache does if it is longer than the
        queries.
        """
        if length > self.probe.queries:
            return self.normal(self.probe.batch, heads, group, length, channels)
        return self.normal(self.probe.batch, length, heads, group, channels).permute(0, 2, 3, 1, 4)

    def for_pytorch(self) -> list[Tensor]:
        probe = self.probe
        q, k = self.q, self.k
        if probe.rope:
            sizes = (probe.group, probe.queries), (1, probe.keys)
            q, k = (self.heads(probe.heads, *size, probe.channels + probe.rope) for size in sizes)
        return [x.flatten(1, 2) for x in (q, k, self.v)]

    def dense_mask(self) -> Tensor | None:
        """Returns noise in the shape of the mask that SDPA would need, or None if it needs none."""
        probe = self.probe
        banded = probe.window or (probe.causal and probe.queries != probe.keys)
        adds = probe.program in ("alibi", "bias", "table")
        if not (banded or probe.keep or adds):
            return None
        heads = probe.heads * probe.group if adds else 1
        queries = 1 if probe.keep == "keys" and not probe.causal else probe.queries
        return self.normal(probe.batch if probe.keep else 1, heads, queries, probe.keys)

    def described(self) -> tuple[Attention, list[Tensor]]:
        """Returns the probe's description and captured tensors.

        A mask of data hides nothing, as the cost model assumes.
        """
        probe, tensors = self.probe, []
        lines = probe.keys + -probe.keys % LINE * (probe.queries > 1 and probe.keep != "keys")
        cap = const(30.0, torch.float32) if probe.program == "cap" else None
        logits = describe.scaled(
            self.dtype, const(probe.channels**-0.5 / (cap.value if cap else 1), torch.float32), cap
        )
        if probe.program == "alibi":
            slope = make("load", (index(1), index(2)), torch.float32, 0)
            logits = apply("sub", torch.float32, logits, describe.alibi(slope, BOTTOM_RIGHT, torch.float32))
        left, right = const(probe.window - 1) if probe.window else None, const(0) if probe.causal else None
        found = describe.attention(logits, describe.window(left, right, BOTTOM_RIGHT))
        found = replace(found, latent=probe.latent, empty_rows="none")
        if probe.program == "alibi":
            tensors = [torch.full((probe.heads, probe.group), 0.01, device=self.device)]
        elif probe.program in ("bias", "table"):
            row, by_distance = index(QUERY) if probe.queries > 1 else const(0), probe.program == "table"
            place = [apply("abs", torch.int64, apply("sub", torch.int64, row, index(KEY)))] if by_distance else []
            sizes = [max(probe.queries, lines)] if by_distance else [probe.queries, lines]
            tensors = [self.normal(probe.heads, probe.group, *sizes)]
            bias = make("load", (index(1), index(2), *(place or (row, index(KEY)))), self.dtype, 0)
            logits = apply("add", torch.float32, found.logits, cast(bias, torch.float32))
            found = replace(found, logits=logits, shown=logits, plain=logits, empty_rows="redo")
        elif probe.keep:
            axes = {0: probe.batch, **({QUERY: probe.queries} if probe.keep == "pairs" else {}), KEY: lines}
            tensors = [torch.ones(tuple(axes.values()), dtype=torch.bool, device=self.device)]
            keep = make("load", tuple(map(index, axes)), torch.bool, 0)
            logits = where(keep, found.logits, const(-1e30 if probe.fills else -math.inf, torch.float32))
            mask = replace(found.mask, keep=keep, clear=keep)
            found = replace(found, logits=logits, mask=mask, empty_rows="mean" if probe.fills else "zero")
        if probe.rope:
            second = Second(len(tensors), len(tensors) + 1, const(probe.rope), () if probe.latent else (1,))
            tensors += [self.heads(probe.heads, probe.group, probe.queries, probe.rope)]
            tensors += [self.heads(1, 1, probe.keys, probe.rope)]
            found = replace(found, second=second)
        return self._laid_out(found, tensors) if probe.layout else (found, tensors)

    def _laid_out(self, found: Attention, tensors: list[Tensor]) -> tuple[Attention, list[Tensor]]:
        """Makes the operands those of a ragged batch or of a paged cache, whose lengths fall to a tenth."""
        probe, at = self.probe, len(tensors)
        lengths = torch.linspace(probe.keys, probe.keys / 10, probe.batch).ceil().int()
        if probe.layout == "varlen":
            tokens = int(lengths.sum())
            self.q, self.k, self.v = (
                self.normal(1, tokens, *x.shape[1:3], x.shape[4]).permute(0, 2, 3, 1, 4)
                for x in (self.q, self.k, self.v)
            )
            varlen = Varlen(at, at, const(probe.batch), const(probe.keys), const(probe.keys))
            return replace(found, varlen=varlen), [*tensors, F.pad(lengths.cumsum(0).int(), (1, 0)).to(self.device)]
        each = -(-probe.keys // probe.page)
        table = torch.randperm(probe.batch * each, dtype=torch.int32, device=self.device).view(probe.batch, each)

        def pages(x: Tensor) -> Tensor:
            return self.normal(1, table.numel(), probe.page, probe.heads, 1, x.shape[-1]).permute(0, 3, 4, 1, 2, 5)

        self.k = pages(self.k)
        self.v = self.k if probe.latent else pages(self.v)
        tensors = [*tensors[:-1], pages(tensors[-1])] if probe.rope else tensors
        cache = describe.paged(const(each * probe.page), at, torch.int32, probe.page)
        cache = replace(cache, stop=make("load", (index(0),), torch.int32, at + 1))
        return replace(found, cache=cache), [*tensors, table, lengths.clamp(min=probe.queries).to(self.device)]


def _ours(job: Job, given: Noise) -> Runnable | None:
    (attention, captured), (runner, family) = given.described(), families.parse(job.runner)
    kernel, backward = "split_kv" if runner == "split_kv" else "flash", runner == "backward"
    call = Call(attention, GROUP, replace(ON_THE_GPU, kernel=kernel, family=family), gradients=backward)
    problem, shape = problem_of(call, given.q, given.v, ()), scores(call, given.q, given.v, ())
    found = offer(problem, profiles.for_kernels(given.device), call.pins, backward)
    if found is None or found.plans["dkv" if backward else "forward"].family != family:
        return None
    call = emit.planned(call, kernel, found)
    summarise = partial(emit.summaries, call, captured, (), shape, given.device)
    if job.runner == "summary":
        return Runnable("summary", problem, summarise)
    args: tuple = [given.q, given.k, given.v, *captured, *summarise()], [], call.text
    if not backward:
        return Runnable(job.runner, problem, partial(operator_of(call), *args))
    out, stats = operator_of(call)(*args)
    wanted = list(range(len(captured)))[-2:] if attention.second else []
    grad = given.q if attention.varlen else given.heads(*out.shape[1:])
    return Runnable(job.runner, problem, partial(ops.backward, *args, wanted, out, stats, grad, None))


def _plain_problem(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Problem:
    (batch, heads, queries, channels), (_, shared, keys, _) = q.shape, k.shape
    sizes = batch * shared, heads // shared, queries, keys, channels, v.shape[-1], q.element_size()
    return Problem(*sizes, 1 - queries, 0 if causal else keys - 1)


def _step(function: Callable[..., Tensor], given: Noise, operands: list[Tensor], training: bool) -> Callable:
    if not training:
        return partial(function, *operands)
    leaves = [x.detach().requires_grad_() for x in operands]
    grad = given.heads(operands[0].shape[1], 1, operands[0].shape[2], operands[2].shape[3]).squeeze(2)
    return lambda: torch.autograd.grad(function(*leaves), leaves, grad)


def _sdpa(job: Job, given: Noise) -> Runnable | None:
    (q, k, v), mask = given.for_pytorch(), given.dense_mask()
    causal, device = job.probe.causal and mask is None, profiles.for_kernels(given.device)
    device = device if job.runner == "sdpa" else replace(device, sdpa="flash")
    problem = _plain_problem(q, k, v, causal)
    usage = pytorch.Usage(causal, 0 if mask is None else mask.numel())
    if pytorch.repeats(problem, usage, device):
        if problem.group * k.numel() * k.element_size() > OPERAND:
            return None
        k, v = (given.heads(q.shape[1], 1, *x.shape[2:]).squeeze(2) for x in (k, v))
        problem = _plain_problem(q, k, v, causal)
    kernel = pytorch.backend(problem, usage, device)
    if kernel == "math" and problem.scores > _MOST_FOR_MATH:
        return None

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with nullcontext() if job.runner == "sdpa" else sdpa_kernel(_BACKENDS[kernel]):
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=problem.group > 1)

    run = _step(attend, given, [q, k, v], job.training)
    return Runnable(pytorch.family(kernel, job.training), problem, run, usage.mask)


def _by_hand(keep: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if keep is not None:
        scores = scores.masked_fill(~keep, torch.finfo(scores.dtype).min)
    return (scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v).transpose(1, 2).contiguous()


@cache
def _compiled_by_hand() -> Callable[..., Tensor]:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    return torch.compile(_by_hand, backend=lambda module, inputs: compile_graph(module, inputs, {}), dynamic=False)


def _written_out(job: Job, given: Noise) -> Runnable | None:
    probe, (q, k, v) = job.probe, given.for_pytorch()
    if probe.group * k.numel() * k.element_size() > OPERAND:
        return None
    masked = probe.causal or probe.keep
    keep = torch.ones(probe.queries, probe.keys, dtype=torch.bool, device=given.device) if masked else None
    run = _step(lambda *operands: _compiled_by_hand()(keep, *operands).transpose(1, 2), given, [q, k, v], job.training)
    return Runnable(pytorch.family("written out", job.training), _plain_problem(q, k, v, False), run)


def build(job: Job, device: torch.device) -> Runnable | None:
    """Makes a job runnable, or returns None if it does not suit this GPU."""
    make = _sdpa if job.runner.startswith("sdpa") else _written_out if job.runner == "written out" else _ours
    return make(job, Noise(job.probe, device))


def _here() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def warm(job: Job) -> None:
    if found := build(job, _here()):
        found.run()
        torch.cuda.synchronize()


def measure(job: Job) -> tuple[str, Timing] | None:
    found = build(job, _here())
    return found and (found.family, Timing(found.problem, found.mask, gpu_time(found.run)))
