"""Prices our kernels against PyTorch's operators, once for each kind and size of call."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from attnfuse.cost_model import backward, copies, ours, pytorch
from attnfuse.cost_model.describe import describe, elements
from attnfuse.cost_model.devices import SDPA_MARGIN, Device, Host
from attnfuse.cost_model.problem import Problem
from attnfuse.cost_model.setting import Setting
from attnfuse.hf.describe import GROUP, Form, attention
from attnfuse.ir.attention import Attention
from attnfuse.ir.evaluate import visible
from attnfuse.ir.plan import BlockSizes, Plan
from attnfuse.rewriter.spec import Spec

_LAYERS = 25  # of a typical model. They share a mask's summaries, and cuDNN's plan for a new length
_BUILDING = 8  # operators that write out a mask


class Summary(NamedTuple):
    spec: str
    axes: tuple[bool, ...]  # the batch axes that it covers
    by_keys: bool


class Choice(NamedTuple):
    operator: Any = None  # None for PyTorch's operators
    spec: str = ""
    summaries: tuple[Summary | None, ...] = ()  # the operator's last arguments
    repeats: bool = False  # whether SDPA's fused kernels need k and v copied for each head


class Site(NamedTuple):
    shape: tuple[int, ...]  # (batch, kv heads, group, queries, keys)
    channels: tuple[int, int]
    band: tuple[int, ...]
    trains: bool
    learns_bias: bool
    traced: bool
    copied: tuple[int, int] = (0, 0)  # bytes of the dense mask and of the bias that our kernels read from a copy


def _pytorch(form: Form, site: Site, problem: Problem, device: Device, setting: Setting) -> tuple[float, bool]:
    """Its price, and whether it repeats k and v."""
    numbers, found = form.numbers, attention(form)
    written = pytorch.written_out(problem, pytorch.Usage(repeats=True, training=site.trains), device, setting)
    if form.sink or numbers.softcap or numbers.scale <= 0:
        steps = 3 * bool(form.sink) + 3 * bool(numbers.softcap) + _BUILDING * bool(found.mask.parts)
        return written + steps * Host.POINTWISE * device.host * (not site.traced), False
    plain = not any((form.low, form.first, form.present, form.dense, form.bias)) and not any(site.band)
    mask = 0 if plain else elements(visible(found.mask).axes | found.shown.axes, site.shape)
    repeats = pytorch.repeats(problem, mask > 0, device)
    building = 1.0 if form.bias or site.traced else 3 / _LAYERS
    usage = pytorch.Usage(plain and form.high, mask, repeats, 0, numbers.growing / _LAYERS, site.trains, building)
    return pytorch.sdpa(problem, usage, device, setting) + written * site.learns_bias, repeats


def _launches(
    found: Attention, priced: ours.Priced, problem: Problem, site: Site, device: Device, setting: Setting
) -> Choice:
    """A summary is made for tiles of one size, and so pins them."""
    mask = found.mask
    plans: dict[str, Plan | None] = {"": priced.plan}
    pins: dict[str, int] = {}
    if site.trains:
        back = backward.price(problem, device, setting)
        assert back is not None
        plans |= {"_dkv": back.plan.dkv, "_dq": back.plan.dq}
    summaries: list[Summary | None] = []
    for part, plan in plans.items():
        if plan is None or not mask.needs_summary(part == "_dkv"):
            summaries.append(None)
            continue
        pins |= {f"block_q{part}": plan.block_q, f"block_kv{part}": plan.block_kv}
        packed = GROUP if priced.kernel == "split_kv" and not part else ()
        text = Spec(mask, packed, Setting(BlockSizes(plan.block_q, plan.block_kv))).dumps()
        summaries.append(Summary(text, tuple(at in mask.axes or at in packed for at in range(3)), part == "_dkv"))
    kernel = "cheapest" if site.traced and mask.keep is None else priced.kernel  # a graph may meet other sizes
    operator = getattr(torch.ops.attnfuse, kernel + "_train" * site.trains).default
    return Choice(operator, Spec(found, GROUP, replace(setting, blocks=BlockSizes(**pins))).dumps(), tuple(summaries))


@lru_cache(maxsize=2048)
def choose(form: Form, site: Site, device: Device, only_ours: bool) -> Choice:
    """With `only_ours`, PyTorch gets just what our kernels cannot serve.

    So it is under dropout. A checkpoint's two runs must drop the same weights, and our draws are not SDPA's. The runs
    may differ in their gradients and in being traced, so the choice between the two may depend on no price.
    """
    found, trains = attention(form), site.trains
    if form.numbers.dropout:
        site, only_ours = site._replace(trains=True), True
    only_ours |= trains  # SDPA's backward is wrong for a row of large logits, or of finfo.min
    problem = describe(found, site.shape, GROUP, site.channels, form.dtype.itemsize, site.band)
    # transformers replays its compiled steps over a static cache in CUDA graphs.
    setting = Setting(cuda_graphs=site.traced and problem.queries == 1 and not form.numbers.growing)
    theirs, repeats = _pytorch(form, site, problem, device, setting)
    priced = None if ours.unfit(problem) else ours.cheapest(ours.KERNELS, problem, device, setting)
    back = backward.price(problem, device, setting) if priced and site.trains else None
    if priced is None or (site.trains and back is None):
        return Choice(repeats=repeats)
    share = 1 if site.traced else 1 / _LAYERS
    time = ours.with_summaries(priced, back and back.plan, share, problem, device, setting)
    mask, bias = (copies.realign(size, device, setting) for size in site.copied)
    time += mask * share + bias + (back.time if back else 0.0)
    if not only_ours and time * device.margin >= theirs * SDPA_MARGIN:
        return Choice(repeats=repeats)
    return _launches(found, priced, problem, site._replace(trains=trains), device, setting)
