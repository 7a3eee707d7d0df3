"""Runs a scenario in eager PyTorch and through its door, and compares the two."""

import linecache
import math
import re
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count
from unittest import mock
from zlib import crc32

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers import AttentionInterface

import attnfuse
from attnfuse import functional
from attnfuse.rewriter.backend import Backend
from attnfuse.rewriter.report import Report
from tests import models
from tests.patterns import scenarios

_ROUNDING = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 4e-2}
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_STALE = re.compile("modified by an inplace operation|base has been modified inplace")
_runs = count()


def _gradient(leaf):
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


class Tape:
    """Gives each run the same tensors, and keeps what the run makes of them.

    A call with dropout has no values to compare. But its result is linear in v, so for each channel
    <out, g> = <v, dv>, unless the backward drops other weights than the forward.
    """

    def __init__(self, scenario, layer, dtype, seed):
        self.scenario, self.layer, self.dtype, self.seed = scenario, layer, dtype, seed
        self.values, self.gradients, self.dropped, self.balances = {}, {}, {}, {}  # the last two by call
        self.leaves, self.refused = {}, None
        self.counts, self.number, self.gauge = Counter(), 0, None

    def call(self, number):
        self.number = number

    def _name(self, kind):
        self.counts[self.number, kind] += 1
        return f"call {self.number}, {kind} {self.counts[self.number, kind]}"

    def _normal(self, name, shape):
        noise = torch.Generator().manual_seed(crc32(f"{self.seed} {name}".encode()))
        return torch.randn(shape, generator=noise).bfloat16().half().to(self.scenario.device, self.dtype)

    def _leaf(self, name, values, grad):
        """A copy, since a leaf itself cannot be written to."""
        if grad and torch.is_grad_enabled():
            self.leaves[name] = values.requires_grad_()
        return values.clone()

    def operand(self, *shape, grad=True):
        """Large ones are multiples of their size, so that the logits are exact."""
        values, size = self._normal(name := self._name("operand"), shape), self.scenario.size
        return self._leaf(name, values if size == 1 else (1.4 * values.double()).round().to(values) * size, grad)

    def bias(self, *shape, grad=False):
        return self._leaf(name := self._name("bias"), self._normal(name, shape), grad)

    def mask(self, *shape, dead_rows=False):
        keep = self._normal(self._name("mask"), shape) > -0.5
        keep[..., 0] = True
        keep[0, :, 1] = keep[0, :, 1] & (not dead_rows)
        return keep

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.scenario.device)

    def refill(self, x):
        x.copy_(self.mask(*x.shape) if x.dtype == torch.bool else self.bias(*x.shape))

    def gauged(self, v):
        """v, times ones whose gradient is <v, dv>."""
        self.gauge = torch.ones(v.shape[-1], device=v.device, dtype=torch.float64, requires_grad=True)
        return (v * self.gauge).to(v.dtype)

    @contextmanager
    def refusal(self):
        self.refused = False
        try:
            yield
        except (IndexError, ValueError, RuntimeError, AssertionError):
            self.refused = True

    def results(self, out, also, *inputs):
        """Notes them as they are now, and returns their backward."""
        label, drops = f"call {self.number}", self.scenario.dropout and self.layer.training
        if drops:
            self.dropped[label] = out.detach().clone()
        else:
            named = {"out": out, "also": also} | {f"input {at}": x for at, x in enumerate(inputs)}
            self.values |= {f"{label}, {name}": x.detach().clone() for name, x in named.items() if x is not None}
        outs = [x for x in ([out] if drops else [out, also]) if x is not None and x.requires_grad]
        grads, gauge = [self._normal(self._name("gradient"), x.shape) for x in outs], self.gauge

        def backward():
            torch.autograd.backward(outs, grads)
            if drops:
                terms = (self.dropped[label].double() * grads[0].double()).flatten(0, -2)
                self.balances[label] = ((terms.sum(0) - _gradient(gauge)).abs().max() / terms.norm(dim=0).max()).item()
            for name, leaf in (self.leaves | dict(self.layer.named_parameters())).items():
                self.gradients[key := f"{label}, gradient of ({name})"], leaf.grad = _gradient(leaf), None
                if not drops:
                    self.values[key] = self.gradients[key]

        return backward

    def imbalances(self):
        allowed = 2 * _ROUNDING[self.dtype]
        return [f"{name}: <out, g> - <v, dv> is {x:.3g}" for name, x in self.balances.items() if not x <= allowed]


class _Held(torch.autograd.Function):
    """Saves q, k, v and a learned bias, as flash-attn and a GPU's SDPA do, and raises if one has changed since.

    The result may change too, if autograd can tell.
    """

    @staticmethod
    def forward(ctx, out, *operands):
        ctx.save_for_backward(*operands)
        made = out.clone()
        ctx.held = [(x.detach(), x.detach().clone(), x._version) for x in (made, *operands) if not x.is_inference()]
        return made

    @staticmethod
    def backward(ctx, grad):
        unseen = any(now._version == version and not torch.equal(now, before) for now, before, version in ctx.held)
        if unseen or not all(map(torch.equal, ctx.saved_tensors, [before for _, before, _ in ctx.held[1:]])):
            raise RuntimeError("changed in secret")
        return grad, *[None] * (len(ctx.held) - 1)


def _rotated(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[:, None, None], sin[:, None, None]
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def _scope(scenario, is_ours):
    attnfuse.register_transformers()
    scope = {"torch": torch, "nn": nn, "F": nn.functional, "inf": math.inf, "checkpoint": checkpoint}
    scope |= {name: getattr(functional, name) for name in functional.__all__}
    return scope | {
        "__name__": __name__.replace("trials", "scenarios"),
        "selective": partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default]),
        "interface": partial(AttentionInterface()["attnfuse"], nn.Module()),
        "rotated": _rotated,
        "held": lambda out, *_: out,
        "build": partial(models.build, num_hidden_layers=1),
        "IMPLEMENTATION": "attnfuse" if is_ours else "eager",
        "DROPOUT": scenario.dropout,
    }


def _run(scenario, seed, dtype=None, prepare=None, is_ours=False, **names):
    scope, file = _scope(scenario, is_ours) | names, f"<scenario {seed}, run {next(_runs)}>"
    linecache.cache[file] = len(scenario.source), None, scenario.source.splitlines(True), file
    exec(compile(scenario.source, file, "exec"), scope)
    scope["attend"] = scope.get("ours" if is_ours and "ours" in scope else "eager")
    torch.manual_seed(seed)
    layer = scope["Layer"]().to(scenario.dtype).to(scenario.device, dtype or scenario.dtype)
    tape = Tape(scenario, layer, dtype or scenario.dtype, seed)
    memory = torch._functorch.config.patch(activation_memory_budget=scenario.budget)
    # cuDNN's backward is no oracle on torch 2.11.
    with torch.enable_grad(), memory, nullcontext() if prepare else sdpa_kernel(_WITHOUT_CUDNN):
        if prepare:
            torch._dynamo.reset()
            prepare(layer)
        scope["run"](layer, tape)
    return tape


class Trial:
    """The first scenario of a seed that eager allows."""

    def __init__(self, seed):
        self.seed, self.report, self.refusal = seed, Report(), None
        for attempt in range(200):
            self.scenario = scenarios.write(seed, attempt)
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self.exact, self.eager = self._run(torch.float64), self._run()
                    self.spoiled = self.scenario.writes and self._is_spoiled()
            except (RuntimeError, AttributeError, IndexError) as error:
                self.refusal = error
                continue
            has_oracle = not self.exact.imbalances() and self.eager.refused is not False
            if has_oracle and (seed % 4 == 0 or not self.spoiled):
                return
        raise AssertionError(f"eager refuses every attempt, as in\n{self.scenario}") from self.refusal

    def _run(self, *args, **keywords):
        return _run(self.scenario, self.seed, *args, **keywords)

    def _is_spoiled(self):
        """Whether a write through `.data` reaches what eager has saved. Its gradients are then right only by luck."""
        changed = []

        def unpack(held):
            changed.append(not torch.allclose(*held, rtol=0, atol=0, equal_nan=True))
            return held[1]

        with torch.autograd.graph.saved_tensors_hooks(lambda x: (x.detach(), x.detach().clone()), unpack):
            self._run(torch.float64)
        return any(changed)

    def _open_door(self, layer):
        door, options = self.scenario.door, self.scenario.options
        if door == "backend":
            layer.compile(backend=Backend(options, self.report))
        elif door == "patch":
            warnings.filterwarnings("ignore", "attnfuse: (a patched|nothing in)")
            self.report = attnfuse.patch(layer, **options).attnfuse_patch
        elif options:
            layer.compile(backend=options["then"])

    def _compile(self, layer):
        then = (self.scenario.options or {}).get("then", "aot_eager")
        layer.compile(backend=then, options={"pattern_matcher": False} if then == "inductor" else None)

    def _compile_with_steady_draws(self, layer):
        then = (self.scenario.options or {}).get("then", "aot_eager")
        layer.compile(backend=Backend({"then": then, "exclude": "*"}))

    def departures(self, tape):
        """Beyond four times eager's own error, and rounding. A value may be finite where eager's is not."""
        found = [] if self.spoiled else tape.imbalances()
        found += ["an index is out of range, but nothing is raised"] * (tape.refused is False)
        for name, exact in self.exact.values.items():
            if self.spoiled and name in tape.gradients:
                continue
            got, eager = tape.values[name], self.eager.values[name]
            if (got.shape, got.dtype) != (eager.shape, eager.dtype):
                found.append(f"{name}: {got.dtype} {list(got.shape)}, not {eager.dtype} {list(eager.shape)}")
            elif (finite := eager.isfinite() & exact.isfinite()).any():
                got, eager, exact = (x[finite].double() for x in (got, eager, exact))
                error, own, largest = (x.abs().max().item() for x in (got - exact, eager - exact, exact))
                # A gradient of the scores is a difference of terms as large as v, and is then multiplied by q or k.
                natural = self.scenario.size**2 if name in tape.gradients else 1
                if not error <= 4 * own + _ROUNDING[tape.dtype] * max(largest, natural):
                    found.append(f"{name}: off by {error:.3g}, and eager by {own:.3g}, in values up to {largest:.3g}")
        if tape.dropped:
            whole = self._run(DROPOUT=0.0).dropped
            same = (name for name, x in tape.dropped.items() if (x - whole[name]).norm() < 0.03 * whole[name].norm())
            found += [f"{name}: nothing was dropped" for name in same]
        return found

    def _outcome(self, **how):
        try:
            return self.departures(self._run(**how)), None
        except Exception as error:
            return [f"{type(error).__name__}: {error}"], error

    def _excuse(self, error):
        """Why a departure is no fault, if it is none."""
        scenario = self.scenario
        if scenario.writes and scenario.door in scenarios.CALLED:
            _, flash = self._outcome(held=_Held.apply)
            if ("in secret" in str(flash) and not error) or (flash and _STALE.search(str(error))):
                return "flash-attn does not allow the write"
        # Under a memory budget, plain torch.compile may draw its dropout again, which must excuse nothing.
        # Under PyTorch's own backend "eager", which heeds no budget, a checkpoint draws anew.
        uncompiled = scenario.door in scenarios.CALLED and (scenario.options or {}).get("then") == "eager"
        redraws = scenario.dropout and scenario.budget < 1 and not (error or uncompiled)
        control = {"prepare": self._compile_with_steady_draws if redraws else self._compile}
        if (scenario.writes or uncompiled or (scenario.options and error)) and self._outcome(**control)[0]:
            return "plain torch.compile departs from eager too"
        return None

    def judge(self):
        """Raises on a fault. Otherwise says what became of the attention."""
        scenario = self.scenario
        is_ours = scenario.door in scenarios.CALLED
        route = {"TRITON_INTERPRET": "0"} if is_ours and not scenario.kernels else {}
        with warnings.catch_warnings(), mock.patch.dict("os.environ", route):
            found, error = self._outcome(prepare=self._open_door, is_ours=is_ours)
        if found:
            if excuse := self._excuse(error):
                return excuse
            raise AssertionError("\n".join([f"seed {self.seed}", *found[:8], str(scenario)])) from error
        if is_ours or any(site.kernel for site in self.report.sites):
            return "fused"
        assert not scenario.must_fuse, f"seed {self.seed}\n{self.report}\n{scenario}"
        return "left alone"
