"""The table of `attnfuse explain`."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from attnfuse.cost_model import formulas, profiles, pytorch
from attnfuse.cost_model.contest import INDEXER, LEAVE, OURS
from attnfuse.cost_model.problem import Problem
from attnfuse.rewriter.options import OptionError, parse
from attnfuse.rewriter.report import Site, fold, outcome
from attnfuse.tools.dry_run.fakes import Fakes
from attnfuse.tools.dry_run.sites import find
from attnfuse.tools.dry_run.workloads import Request, build
from attnfuse.tools.errors import ModelError, first_line
from attnfuse.tools.models import Workload
from attnfuse.tools.reports import Column, Roofline, Row, Table

_CANDIDATES = (LEAVE, "sdpa", *OURS, INDEXER)
_WORK = ("heads", "kv_heads", "queries", "keys", "head_dim", "value_dim", "flops", "bytes")


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides the stack that PyTorch logs for each error on fake tensors, and Dynamo's warnings about the model's
    code.
    """
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"(torch|transformers)\b")
            yield
    finally:
        logging.disable(before)


def table(request: Request) -> Table:
    options: dict[str, Any] = {"target": request.target, "kernel": request.kernel, "precision": request.precision}
    options |= {"triton.cudagraphs": True} if request.cuda_graphs else {}
    parse(options, pricing_only=True)
    name, fakes = request.model or "The built-in decoder", Fakes()
    try:
        with _quiet(), torch.set_grad_enabled(request.train):
            workload = build(request, fakes)
            fakes.reads = 0
            with fakes:
                sites, graphs = find(workload, options)
    except (ModelError, OptionError):
        raise
    except Exception as error:  # of the model's own code
        tensors = "fake tensors" + ", whose values it reads" * bool(fakes.reads)
        raise ModelError(f"cannot trace {name} on {tensors}: {type(error).__name__}: {first_line(error)}") from None

    rows = [_row(label, group) for label, group in fold(sites)]
    priced = [name for name in _CANDIDATES if any(name in site.candidates for site in sites)]
    columns = [Column(key, key) for key in ("module", "sites", "shape", "kernel")]
    columns += [Column(f"{name}_us", f"{name} µs") for name in priced]
    columns += [Column("tflops", "TFLOP/s"), Column("source", "source"), Column("reason", "reason")]
    notes = [*_totals(sites), _conditions(request, workload)]
    if graphs > 1:
        notes.append(f"Graph breaks cut the model into {graphs} graphs; a mask from another graph counts as data.")
    if fakes.reads:
        notes.append("The model reads values of tensors in Python. They were taken to be zero.")
    device = profiles.target(request.target)
    notes += [profiles.ESTIMATED] * device.estimated
    itemsize = min((site._problem.itemsize for site in sites if site._problem), default=2)
    roofline = Roofline(device.name, pytorch.matmul_rate(itemsize, device), device.bandwidth)
    return Table("explain", f"{name}, predicted for {device.name}", columns, rows, notes, roofline)


def _time(site: Site) -> float | None:
    return site.candidates.get(site.kernel or LEAVE)


def _shape(problem: Problem) -> str:
    heads = f"{problem.items * problem.group}" + f"/{problem.items}" * (problem.group > 1)
    width = f"{problem.channels}" + f"/{problem.value_channels}" * (problem.channels != problem.value_channels)
    band = ("", " causal" if problem.high < problem.keys - 1 else " band", f" window {problem.high - problem.low + 1}")
    return f"h{heads} q{problem.queries} k{problem.keys} d{width}{band[problem.edges]}"


def _row(label: str, group: list[Site]) -> Row:
    site, problem, time = group[0], group[0]._problem, _time(group[0])
    row: Row = {"module": label, "sites": len(group), "shape": None, "kernel": outcome(site), "predicted_us": time}
    row |= {f"{name}_us": site.candidates.get(name) for name in _CANDIDATES}
    row |= {"tflops": None, "source": PurePath(site.source).name, "reason": site.reason, **dict.fromkeys(_WORK)}
    if problem:
        flops, moved = (
            round(formulas.total(forward, problem) + site._backward * formulas.total(backward, problem))
            for forward, backward in (
                (formulas.FLOPS, formulas.BACKWARD_FLOPS),
                (formulas.BYTES, formulas.BACKWARD_BYTES),
            )
        )
        heads, widths = (problem.items * problem.group, problem.items), (problem.channels, problem.value_channels)
        row |= dict(zip(_WORK, (*heads, problem.queries, problem.keys, *widths, flops, moved), strict=True))
        row |= {"shape": _shape(problem), "tflops": flops / time / 1e6 if time else None}
    return row


def _totals(sites: list[Site]) -> list[str]:
    if not sites:
        return ["No softmax or SDPA call was found."]
    matched, fused = sum(site.matched for site in sites), sum(bool(site.kernel) for site in sites)
    lines = [f"{len(sites)} looked at, {matched} matched, {fused} rewritten."]
    if times := [(time, site.candidates[LEAVE]) for site in sites if (time := _time(site))]:
        after, before = (sum(side) / 1e3 for side in zip(*times, strict=True))
        lines.append(
            f"Together the priced sites take {after:,.3f} ms, and {before:,.3f} ms unchanged ({before / after:.2f}x). "
            "A row's times are those of one site."
        )
        lines.append("Shapes: h heads (/ of k and v) in the whole batch, q queries, k keys, d head size (/ of v).")
    return lines


def _conditions(request: Request, workload: Workload) -> str:
    given = [*(("input", x) for x in tree_leaves(workload.args)), *workload.kwargs.items()]
    tensors = [(name, x) for name, x in given if isinstance(x, Tensor)]
    floats = (x for x in (*workload.model.parameters(), *(x for _, x in tensors)) if x.is_floating_point())
    attention = getattr(getattr(workload.model, "config", None), "_attn_implementation", None)
    parts = [
        "Forward and backward" if request.train else "Inference",
        request.cache and f"over a static cache of {request.cache} tokens",
        next((str(x.dtype).removeprefix("torch.") for x in floats), None),
        attention and f"{attention} attention",
        "CUDA graphs" if request.cuda_graphs else "no CUDA graphs",
        *(f"{name} {list(x.shape)}" for name, x in tensors),
    ]
    return ", ".join(str(part) for part in parts if part) + "."
