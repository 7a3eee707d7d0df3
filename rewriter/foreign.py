"""Takes over the operators of flash-attn 2 and 3, and that of `varlen_attn`.

Each is replaced by itself, with the same results. So any `autograd.Function` around them stays as it is, and a forward
of ours may meet a backward of theirs. Arguments are read by name, and an unknown one must have its default.
"""

import math
import operator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from attnfuse.cost_model import backward, copies, profiles, pytorch
from attnfuse.cost_model.choose import Choice, offer
from attnfuse.cost_model.contest import LEAVE, OURS, Contest
from attnfuse.cost_model.cost import Cost
from attnfuse.cost_model.describe import describe
from attnfuse.cost_model.devices import Device, Host
from attnfuse.cost_model.problem import Problem
from attnfuse.ir import conventions, operands
from attnfuse.ir.call import Call
from attnfuse.ir.conventions import Captured, Conventions
from attnfuse.patterns.nodes import Stop, by_name, example, hint, measure, shape, symbolic
from attnfuse.rewriter import described
from attnfuse.rewriter.builder import Builder
from attnfuse.rewriter.choose import in_gluon
from attnfuse.rewriter.options import Options
from attnfuse.rewriter.pricing import Context
from attnfuse.rewriter.report import Site, module_of, source_of
from attnfuse.runtime.dispatch import uses_kernels
from attnfuse.runtime.library import ops

aten = torch.ops.aten
_VARLEN_ATTN = "torch_attn::_varlen_attn"
# The kernel that each is priced as.
_OPERATORS = {
    **{f"flash_attn::_flash_attn_{x}{y}": "flash" for x in ("", "varlen_") for y in ("forward", "backward")},
    **{f"flash_attn_3::_flash_attn_{y}": "flash 3" for y in ("forward", "backward")},
    _VARLEN_ATTN: "flash",
}
_SAME = {"query": "q", "key": "k", "value": "v", "scale": "softmax_scale", "is_causal": "causal"}
_SAME |= {"cu_seq_q": "cu_seqlens_q", "cu_seq_k": "cu_seqlens_k", "max_q": "max_seqlen_q", "max_k": "max_seqlen_k"}
_READ = {*_SAME.values(), "softcap", "window_size", "window_size_left", "window_size_right", "deterministic"}
_READ |= {"dout", "out", "softmax_lse", "dq", "dk", "dv"}
_HINTS = {"num_splits", "pack_gqa", "scheduler_metadata", "zero_tensors", "enable_gqa", "rng_state"}
_STATS = 15  # operators that make the rows' statistics of a log-sum-exp


def _schema(node: fx.Node) -> Any:
    target = node.target
    if isinstance(target, torch._ops.OpOverloadPacket) and target._qualified_op_name in _OPERATORS:
        target = target.default
    return target._schema if isinstance(target, torch._ops.OpOverload) and target._schema.name in _OPERATORS else None


def is_one(node: fx.Node) -> bool:
    return _schema(node) is not None


def _arguments(node: fx.Node) -> dict[str, Any]:
    given = by_name(schema := _schema(node), node.args, node.kwargs)
    for x in schema.arguments:
        name, value = _SAME.get(x.name, x.name), given[x.name]
        if name not in _READ | _HINTS and value != (x.default_value if x.has_default_value() else value and None):
            raise Stop(f"it is given `{x.name}`")
    return {_SAME.get(name, name): value for name, value in given.items()}


class _Read(NamedTuple):
    call: Call
    tensors: list[fx.Node]
    sizes: list[Any]
    given: dict[str, Any]

    @property
    def is_backward(self) -> bool:
        return "dout" in self.given


def _results(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.users or user.target is not operator.getitem]


def _read(node: fx.Node) -> _Read:
    given = _arguments(node)
    q, k, v = map(example, factors := [given[name] for name in "qkv"])
    left, right = given.get("window_size") or (given.get(f"window_size_{side}", -1) for side in ("left", "right"))
    scale, cap = given["softmax_scale"], given.get("softcap", 0.0)
    if (
        any(isinstance(x, fx.Node) for x in (left, right, scale, cap, given["causal"]))
        or shape(given["q"])[-1].is_Symbol
    ):
        raise Stop("its window, scale, soft cap or head size varies from call to call")
    if type(q) is not torch._subclasses.FakeTensor or not q.dtype == k.dtype == v.dtype or q.dtype.itemsize == 1:
        raise Stop("q, k and v are not plain tensors of one type of 16 or 32 bits")
    if 0 in (*shape(given["q"]), *shape(given["k"])) or free_unbacked_symbols([q.shape[-2:], k.shape[-2:]]):
        raise Stop("it has no elements")
    offsets = [given[f"cu_seqlens_{side}"] for side in "qk" if given.get(f"cu_seqlens_{side}") is not None]
    if q.ndim != k.ndim or q.ndim != 4 - bool(offsets) or len(offsets) == 1:
        raise Stop("only one side of it has offsets")
    for user in _results(node):
        first = user.target is operator.getitem and user.args[1] in (0, 1)
        if not (first or (user.target is operator.getitem and shape(user) in ((0,), (2,)))):  # or an idle rng_state
            raise Stop("more of its results are used than the output and the log-sum-exp")
    if "dout" in given and node.users:
        raise Stop("the result of its backward is used")
    if "dout" in given and None in (given[name] for name in ("dq", "dk", "dv")):
        raise Stop("it allocates its own gradients")

    right, cap = 0 if given["causal"] else right, max(cap, 0.0)
    scale = hint(q.shape[-1]) ** -0.5 if scale is None else scale
    low, high = (min(max(side, -1), 1) for side in (left, right))
    fixed = Conventions(scale / (cap or 1), low, high, cap, deterministic=bool(given.get("deterministic")))
    held = tuple(x and (example(x).dtype, 1) for x in Captured(*offsets))  # type: ignore[arg-type]
    lse = "dout" not in given and any(user.args[1] == 1 for user in _results(node))
    call = conventions.call(fixed, held, q.dtype, (0, 0), "", conventions.OUT + lse, True)
    longest = [given[f"max_seqlen_{side}"] for side in "qk"] if offsets else []
    if None in longest:
        raise Stop("it is not told the longest sequence")
    sizes = [shape(offsets[0])[0] - 1, *longest] if offsets else []
    return _Read(call, [*factors, *offsets], [*sizes, *(side for side in (left, right) if side > 0)], given)


def _problem(read: _Read) -> Problem:
    values = [example(x) for x in (*read.tensors, *read.sizes)]
    numbers = (n for x in values for n in (x.shape if isinstance(x, Tensor) else [x]) if isinstance(n, torch.SymInt))
    hints = {symbolic(n): hint(n) for n in numbers}
    q, _, v = operands.shapes(read.call, values[:3], ())
    *scores, d, dv = map(hint, (*operands.scores(read.call, q, v, ()), q.shape[-1], v.shape[-1]))
    sizes = [measure(symbolic(size), hints) for size in read.sizes]
    return describe(read.call.attention, scores, read.call.group, (d, dv), q.dtype.itemsize, sizes)


def _kernel(node: fx.Node, problem: Problem, device: Device) -> str:
    """From torch 2.14 on, `varlen_attn` takes cuDNN for a call with no mask and no groups."""
    name = _schema(node).name
    plain = name == _VARLEN_ATTN and problem.group == 1 and not problem.edges
    return "cudnn" if plain and device.sdpa == "cudnn" and torch.__version__ >= "2.12" else _OPERATORS[name]


def _contest(node: fx.Node, read: _Read, device: Device, options: Options) -> tuple[Contest, Choice]:
    problem, pins = _problem(read), read.call.pins
    trains = any(getattr(x, "requires_grad", False) for x in torch.utils._pytree.tree_leaves(example(node)))
    if (mine := offer(problem, device, pins, trains or read.is_backward)) is None:
        raise Stop("our kernels cannot serve its heads")
    kernel = _kernel(node, problem, device)
    ours, theirs = mine.cost, pytorch.foreign(kernel, problem, trains or read.is_backward, device)
    if read.is_backward and (back := backward.price(problem, device, pins)):
        ours = (
            back.cost
            + copies.join_gradients(problem, device)
            + Cost(0, _STATS * device.follow, _STATS * Host.POINTWISE)
        )
        theirs += pytorch.foreign(kernel, problem, False, device) * -1
    allowed = (LEAVE, mine.kernel) if options.kernel == "auto" and not pins.deterministic else (mine.kernel,)
    contest = Contest({LEAVE: theirs, mine.kernel: ours}, allowed, device, pins.cuda_graphs)
    return contest, Choice(contest.winner, contest.prices, mine)


def _replace(node: fx.Node, read: _Read) -> None:
    add, given, results = Builder(node.graph), read.given, _results(node)
    with add.before(node, like=given["q"]):
        if read.is_backward:
            q, k, v, out, grad = (add.innermost(given[name], -1) for name in ("q", "k", "v", "out", "dout"))
            saved = out, given["softmax_lse"], grad, None
            grads = add.unshared(
                ops.backward.default, [q, k, v, *read.tensors[3:]], read.sizes, read.call.text, [], *saved
            )
            for at, name in enumerate(("dq", "dk", "dv")):
                add.unshared(aten.copy_.default, given[name], add(operator.getitem, grads, at))
        else:
            ours = add.unshared(ops.attention.default, read.tensors, read.sizes, read.call.text)
        made = {}
        for user in results:
            value = example(user)
            if user.args[1] == 0:
                made[user] = add.laid_out(add(operator.getitem, ours, 0), value)  # later views rely on the strides
            elif user.args[1] == 1:
                made[user] = add(aten.detach.default, add(operator.getitem, ours, 1))
                if not _schema(node).name.startswith("flash_attn_3"):  # FlashAttention-2's, for a row with no key
                    made[user] = add(aten.nan_to_num.default, made[user], math.nan, math.inf, math.inf)
            else:
                made[user] = add(aten.zeros.default, list(value.shape), dtype=value.dtype, device=value.device)
    for user in list(node.users):
        if user in made:
            made[user].meta = user.meta
            user.replace_all_uses_with(made[user])
        node.graph.erase_node(user)
    node.graph.erase_node(node)


def take_over(node: fx.Node, options: Options, context: Context) -> Site:
    """Unless the sites are only priced, the node may be gone afterwards."""
    site = Site(module_of(node), source_of(node), False, None, "")
    try:
        read = _read(node)
        site, q = replace(site, matched=True), example(read.given["q"])
        if not options.allows(site.module):
            raise Stop("its module is ruled out by include or exclude")
        if options.kernel not in ("auto", "triton", *OURS[2:]):
            raise Stop(f"kernel={options.kernel!r} does not take over a fused operator")
        device = options.target or (profiles.of(q.device) if q.is_cuda else profiles.interpreted())
        if device is None or not (options.target or (uses_kernels(q) and (q.is_cuda or options.kernel != "auto"))):
            raise Stop("the Triton kernels need NVIDIA's sm_80 or later")
        read = read._replace(call=described.under(read.call, replace(options, target=None), context))
        contest, choice = _contest(node, read, device, options)
    except Stop as stop:
        return replace(site, reason=f"it is a fused operator already, and {stop}")
    site = replace(site, candidates=contest.prices)
    if choice.winner == LEAVE:
        return replace(site, reason="no rewrite is predicted to be faster than this fused operator")
    if not options.target:
        _replace(node, read)
    reason = "predicted to be the fastest" if options.kernel == "auto" else f"asked for by kernel={options.kernel!r}"
    reason += "; it is the backward of a fused operator" if read.is_backward else in_gluon(choice, False)
    return replace(site, kernel=choice.winner, reason=reason)
