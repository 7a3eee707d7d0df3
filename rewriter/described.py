"""Sites whose description is known already: the calls of attnfuse's own functions and of its transformers interface."""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from attnfuse.cost_model import profiles
from attnfuse.cost_model.contest import MLA, OURS, PACKED, SPARSE
from attnfuse.ir import quantise, text
from attnfuse.ir.call import Call
from attnfuse.patterns.nodes import example
from attnfuse.rewriter.choose import IN_FP8, in_gluon
from attnfuse.rewriter.options import Options
from attnfuse.rewriter.pricing import Context
from attnfuse.rewriter.report import Site, module_of, source_of
from attnfuse.runtime import dispatch

_ON_A_CPU = "the Triton kernels need a GPU, so SDPA computes what it can express"


def is_one(node: fx.Node) -> bool:
    """Returns whether a node is a call of our functions or interface.

    Calls pinned to `plain` are the backend's own work.
    """
    ours = getattr(node.target, "namespace", None) == "attnfuse" and str(node.target) == "attnfuse.attention.default"
    return ours and text.loads(str(node.args[2])).pins.kernel != "plain"


def under(call: Call, options: Options, context: Context) -> Call:
    """Returns the call with the user's options pinned. A kernel that they name is not taken if it cannot serve."""
    pins, own = call.pins, call.pins.kernel
    if options.target and own == "sdpa":  # as it would be on a GPU
        own = (
            MLA if call.attention.latent or call.attention.second else "auto" if call.layout == "heads" else "cheapest"
        )
    kernel = {"triton": "cheapest", **dict.fromkeys(("auto", PACKED, MLA, SPARSE), own)}.get(
        options.kernel, options.kernel
    )
    kernel = own if own == "sdpa" and kernel != "reference" else kernel
    return call.pinning(
        kernel=kernel,
        blocks=replace(pins.blocks, **options.block_sizes.pinned()),
        deterministic=pins.deterministic or options.deterministic,
        quantises=(pins.quantises or options.precision == "fp8") and not call.gradients,
        cuda_graphs=pins.cuda_graphs or context.cuda_graphs,
    )


def settle(node: fx.Node, options: Options, context: Context) -> Site:
    """Gives the node's call the options, unless the sites are only priced."""
    site = Site(module_of(node), source_of(node), True, None, "its module is ruled out by include or exclude")
    if not options.allows(site.module):
        return site
    call = under(text.loads(str(node.args[2])), options, context)
    if not options.target:
        node.update_arg(2, call.text)
    values: Any = fx.map_arg(node.args[:2], example)
    (tensors, sizes), trains = values, any(x.requires_grad for x in example(node))
    reason = "it is a call of attnfuse" if options.kernel == "auto" else f"asked for by kernel={options.kernel!r}"
    if call.in_pytorch or not all(x.numel() for x in tensors[: call.leading] if isinstance(x.numel(), int)):
        kernel = call.pins.kernel if call.in_pytorch else "sdpa"
        if quantise.is_modelled(call.training if trains else call, tensors[0].dtype):
            return replace(site, kernel=kernel, reason=reason + IN_FP8, precision="fp8")
        reason = _ON_A_CPU if kernel == "sdpa" != options.kernel and tensors[0].is_cpu else reason
        return replace(site, kernel=kernel, reason=reason)
    device, only_ours = (options.target, False) if options.target else dispatch.profile(tensors[0].device)
    with torch.no_grad():
        _, choice = dispatch.priced(
            call.training if trains else call, tensors, sizes, True, device or profiles.interpreted(), only_ours
        )
    assert choice is not None
    kernel = call.pins.kernel if call.pins.kernel in OURS and choice.offer else choice.winner
    prices = {kernel if name == choice.winner else name: time for name, time in choice.prices.items()}
    if call.layout == "tokens":  # SDPA is no candidate there
        prices = {kernel: prices[kernel]}
    site = replace(site, kernel=kernel, reason=reason + in_gluon(choice, trains), candidates=prices)
    return replace(site, measured=choice.measured, precision="fp8" if choice.in_fp8 else None)
