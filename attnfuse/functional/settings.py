"""The functions' arguments that shape the scores and the results, whatever the layout of the sequences."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from attnfuse.cost_model.tiles import WIDEST_SECOND
from attnfuse.functional import arguments, calls
from attnfuse.functional.arguments import bad
from attnfuse.ir.conventions import LSE, OUT, WEIGHTS, Captured, Conventions
from attnfuse.ir.fp8 import FP8, working
from attnfuse.runtime import draws, eager

DESCALES = "q_descale", "k_descale", "v_descale"


class Settings(NamedTuple):
    """The arguments that shape the scores and results, under their own names.

    The first eight are in flash-attn 2's order.
    """

    dropout_p: Any = 0.0
    softmax_scale: Any = None
    causal: Any = False
    window_size: Any = None
    softcap: Any = 0.0
    alibi_slopes: Any = None
    deterministic: Any = False
    return_attn_probs: Any = False
    return_softmax_lse: Any = False
    num_splits: Any = 0
    attention_chunk: Any = 0
    sinks: Any = None
    qv: Any = None  # its product with v adds to the score
    out: Any = None
    cp_world_size: Any = 1
    cp_rank: Any = 0
    cp_tot_seqused_k: Any = None
    q_descale: Any = None
    k_descale: Any = None
    v_descale: Any = None
    precision: Any = None
    by_heads: bool = False  # see `Conventions`


def _dealt(settings: Settings, conventions: Conventions) -> Conventions:
    """Checks the arguments of context parallelism, which deals the keys out among ranks, and adds them to
    `conventions`.

    Only a causal mask has to know which of all the keys this rank holds.
    """
    ranks = arguments.counted("cp_world_size", settings.cp_world_size, 1)
    if ranks == 1:
        return conventions
    if (rank := arguments.counted("cp_rank", settings.cp_rank)) >= ranks:
        raise bad("cp_rank", f"be below cp_world_size, {ranks}", rank)
    if conventions.left >= 0 or conventions.right > 0 or conventions.chunk or settings.alibi_slopes is not None:
        raise bad("cp_world_size", "be 1 with a window, attention_chunk or alibi_slopes", ranks)
    if conventions.right == 0 and (settings.cp_tot_seqused_k is None or not conventions.cached):
        raise bad("cp_world_size", "be 1 in a causal call, unless that has a cache and cp_tot_seqused_k", ranks)
    return conventions._replace(ranks=ranks, rank=rank) if conventions.right == 0 else conventions


def _descales(settings: Settings, q: Tensor, v: Tensor, sequences: int) -> dict[str, Any]:
    """Checks and returns the descales of the operands that have 8 bits. FlashAttention-3 ignores the others too."""
    if v.dtype not in FP8:
        return {}
    if settings.qv is not None:
        raise bad("qv (q_v)", "be None where k and v have 8 bits; mla_decode reads such a latent", "a tensor")
    found = {name: getattr(settings, name) for name in DESCALES[q.dtype not in FP8 :]}
    for name, x in found.items():
        if x is not None:
            arguments.tensor(name, x, ("batch", "kv heads"), (torch.float32,), q)
            arguments.shaped(name, x, (sequences, v.shape[-2]))
    return found


def read(settings: Settings, q: Tensor, v: Tensor, sequences: int, cached: bool) -> tuple[Conventions, Captured]:
    """Checks the settings, and returns their numbers as `Conventions` and their tensors as `Captured`."""
    fixed, scale = arguments.scales(settings.softmax_scale, q)
    conventions = Conventions(
        *arguments.scores(fixed, settings.causal, settings.window_size, settings.softcap),
        dropout=arguments.number("dropout_p", settings.dropout_p, 0, 1),
        deterministic=bool(settings.deterministic) or torch.are_deterministic_algorithms_enabled(),
        splits=arguments.counted("num_splits", settings.num_splits),
        cached=cached,
        mla=cached and settings.qv is not None,
        chunk=0 if settings.attention_chunk is None else arguments.counted("attention_chunk", settings.attention_chunk),
        by_heads=settings.by_heads,
        fp8=v.dtype in FP8,
        quantises=arguments.quantises(settings.precision),
    )
    descales, dtype = _descales(settings, q, v, sequences), working(q.dtype)
    if conventions.fp8 and conventions.dropout:
        raise bad("dropout_p", "be 0 where k and v have 8 bits", settings.dropout_p)
    if cached and conventions.dropout:
        raise bad("dropout_p", "be 0 with a block_table or a cache", settings.dropout_p)
    arguments.slopes(settings.alibi_slopes, q, sequences)
    if settings.sinks is not None:
        arguments.tensor("sinks (s_aux)", settings.sinks, ("heads",), (*arguments.FLOATS, dtype), q)
        arguments.shaped("sinks (s_aux)", settings.sinks, (q.shape[-2],))
    for name, x in (("qv (q_v)", settings.qv), ("out", settings.out)):
        if x is not None:
            arguments.tensor(name, x, ("batch", "tokens", "heads", "head size of v")[-q.ndim :], (dtype,), q)
            arguments.shaped(name, x, (*q.shape[:-1], v.shape[-1]))
    if settings.qv is not None and q.shape[-1] > WIDEST_SECOND:
        raise bad("q", f"have a head size of at most {WIDEST_SECOND} beside qv", q.shape[-1])
    conventions = _dealt(settings, conventions)
    totals = settings.cp_tot_seqused_k if conventions.ranks > 1 else None
    arguments.per_sequence("cp_tot_seqused_k", totals, q, sequences)
    captured = Captured(slopes=settings.alibi_slopes, sinks=settings.sinks, totals=totals, scale=scale, **descales)
    return conventions, captured


def _nothing(like: Tensor) -> Tensor:
    return like.new_empty(0)


def _no_gradient(name: str) -> ValueError:
    cure = "Detach it or use torch.no_grad(), or train in 16 bits"
    return ValueError(f"attnfuse: {name} needs a gradient, and none passes through operands of 8 bits. {cure}")


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, name: str, asking: Tensor) -> Tensor:
        ctx.asking = name
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:  # type: ignore[override]
        raise _no_gradient(ctx.asking)


def _asking(tensors: Sequence[Tensor], captured: Captured, packed: str) -> tuple[str, Tensor] | None:
    """Returns an operand of 8 bits that requires a gradient, with its name. A wider one is refused at once.

    FlashAttention-3 runs the forward of the former, so here only their backward raises.
    """
    names = ("qkv",) if packed == "qkv" else ("q", "kv") if packed else ("q", "k", "v")
    others = [(name, getattr(captured, name)) for name in ("sinks", *DESCALES)]
    found = [(name, x) for name, x in (*zip(names, tensors, strict=True), *others) if x is not None and x.requires_grad]
    for name, x in found:
        if x.element_size() > 1 or torch.compiler.is_compiling():
            raise _no_gradient(name)
    return found[0] if found else None


def run(
    tensors: Sequence[Tensor],
    settings: Settings,
    conventions: Conventions,
    captured: Captured,
    sizes: list[int],
    packed: str = "",
) -> Any:
    """Runs the call, and returns what the public function returns. The other arguments are those of `calls.attend`."""
    if conventions.fp8 and torch.is_grad_enabled() and (asking := _asking(tensors, captured, packed)):
        eager.spoil()
        found = run([x.detach() for x in tensors], settings, conventions, captured, sizes, packed)
        return tree_map_only(Tensor, lambda x: _NoGradient.apply(x, *asking), found)
    if conventions.dropout:
        captured = captured._replace(seed=draws.seed(tensors[0]))
    if captured.sinks is not None and captured.sinks.requires_grad and captured.sinks.element_size() < 4:
        captured = captured._replace(sinks=eager.step(Tensor.float, captured.sinks))  # its gradient is a long sum
    if settings.qv is not None:  # v is then a latent, and k its rope key
        q, k, v = tensors
        tensors, captured = [settings.qv, v, v], captured._replace(q_rope=q, k_rope=k)
    probabilities, with_lse = settings.return_attn_probs, settings.return_softmax_lse
    results = WEIGHTS if probabilities and conventions.dropout else LSE if probabilities or with_lse else OUT
    out, *rest = calls.attend(tensors, conventions, captured, sizes, results, packed)
    if settings.out is not None:
        out = eager.step(Tensor.copy_, settings.out, out)
    if probabilities and not conventions.dropout:
        rest.append(eager.step(_nothing, out))
    return (out, *rest) if rest else out
