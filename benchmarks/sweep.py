"""Freshly seeded ordinary calls with default options, beside PyTorch's own call and every other candidate."""

import argparse
import random
import statistics
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from attnfuse.cost_model.contest import LEAVE
from attnfuse.functional import scaled_dot_product_attention
from attnfuse.patching.frames import clone
from attnfuse.rewriter.backend import Backend
from attnfuse.rewriter.report import Report
from attnfuse.runtime.clock import gpu_time, host_time
from attnfuse.tools.calibration import pool
from benchmarks import page
from benchmarks.cases import ORDINARY, Case, draw
from benchmarks.layouts import Batch
from benchmarks.timing import Run, check, wall_clock

_FLOOR = 0.97
_SPAN = 3e3  # µs of calls between two waits for the GPU
Runs = Callable[[Case], dict[str, Run]]


class Result(NamedTuple):
    case: Case
    captured: dict[str, float]  # µs of the GPU, by candidate
    clock: dict[str, float]


def _ragged(case: Case) -> dict[str, Callable[..., Tensor]]:
    batch = _batch(case)
    return {"auto": batch.varlen, LEAVE: lambda *qkv: varlen_attn(*qkv, *batch.layout, window_size=(-1, 0))}


def _batch(case: Case) -> Batch:
    lengths = random.Random(case.keys).choices(range(16, case.keys + 1), k=case.batch)
    torch.manual_seed(0)
    return Batch(lengths, lengths, (case.heads, case.kv_heads, case.channels))


def compiled(case: Case, args: list[Tensor]) -> dict[str, Callable[..., Tensor]]:
    """Each candidate's graph. PyTorch's own call is compiled too, by Inductor.

    Each has code of its own, or Dynamo would search the others' graphs at its calls.
    """

    def build(**options: str) -> tuple[Report, Callable[..., Tensor]]:
        function = torch.compile(clone(case.function()), backend=Backend(options, report := Report()), dynamic=False)
        case.step(function, args)()
        return report, function

    report, auto = build()
    site = report.sites[0]
    others = [name for name in site.candidates if name not in (site.kernel, LEAVE) and not case.dropout]
    theirs = torch.compile(clone(case.function()), dynamic=False)
    return {"auto": auto, LEAVE: theirs} | {name: build(kernel=name)[1] for name in others}


def _inputs(case: Case) -> list[Tensor]:
    return list(_batch(case).qkv) if case.mask == "ragged" else case.inputs("cuda")


@cache
def _functions(case: Case) -> dict[str, Callable[..., Tensor]]:
    return _ragged(case) if case.mask == "ragged" else compiled(case, _inputs(case))


def _runs(case: Case) -> dict[str, Run]:
    args = _inputs(case)
    return {name: case.step(function, args) for name, function in _functions(case).items()}


def has_an_sdpa(case: Case) -> bool:
    return case.mask not in ("ragged", "cap")


def uncompiled(case: Case, device: str = "cuda") -> dict[str, Run]:
    """Our SDPA function and PyTorch's, on operands and masks that are made beforehand."""
    q, k, v, *rest = case.for_sdpa(*case.inputs(device))
    leaves = [x.detach().requires_grad_(case.backward) for x in (q, k, v)]

    def step(function: Callable[..., Tensor]) -> Run:
        call = partial(function, *leaves, *rest, enable_gqa=rest[0] is None)
        return (lambda: torch.autograd.grad(call(), leaves, q)[0]) if case.backward else call

    return {"auto": step(scaled_dot_product_attention), LEAVE: step(torch.nn.functional.scaled_dot_product_attention)}


def warm(case: Case, make: Runs = _runs) -> None:
    """Checks each candidate's third call, which takes the way that is timed."""
    results = {name: [run() for _ in range(3)][-1].float() for name, run in make(case).items()}
    if case.dropout:  # the draws differ
        results = {name: x.std() for name, x in results.items()}
    for name, got in results.items():
        check(name, got, results[LEAVE], 3e-2)


def measure(case: Case, make: Runs = _runs) -> Result:
    runs = make(case)
    rounds = [{name: gpu_time(run) for name, run in runs.items()} for _ in range(3)]
    captured = {name: statistics.median(times[name] for times in rounds) for name in runs}
    calls = _SPAN / max(captured[LEAVE], host_time(runs[LEAVE], 3))
    clock = wall_clock(runs, 11, round(min(max(calls, 2), 30)))
    return Result(case, captured, clock)


def _figures(times: list[dict[str, float]]) -> list[str]:
    gains = [one[LEAVE] / one["auto"] for one in times]
    regret = statistics.mean(one["auto"] / min(one.values()) - 1 for one in times)
    slower = sum(gain < _FLOOR for gain in gains)
    return [f"{statistics.geometric_mean(gains):.2f}x", f"{min(gains):.2f}x", str(slower), f"{regret:.1%}"]


def table(results: list[Result]) -> str:
    others = "worst", f"under {_FLOOR}x", "regret"
    head, rows = ["", "calls", "by the clock, mean", *others, "on the GPU, mean", *others], []
    for kind in (*ORDINARY, "all"):
        if found := [result for result in results if kind in (result.case.kind, "all")]:
            figures = _figures([x.clock for x in found]) + _figures([x.captured for x in found])
            rows.append([kind, str(len(found)), *figures])
    return page.grid(head, rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--calls", type=int, default=150)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a new one")
    parser.add_argument("--out", type=Path, default=page.PAGE.parent, help="the folder to write to (default: docs)")
    parser.add_argument("--function", action="store_true", help="time our SDPA function beside PyTorch's, uncompiled")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    cases, results = draw(args.seed, args.calls, ORDINARY), []
    cases, make = (list(filter(has_an_sdpa, cases)), uncompiled) if args.function else (cases, _runs)
    work = pool.Work([[case] for case in cases], partial(warm, make=make), partial(measure, make=make))
    for event in pool.run(work, pool.processes()):
        print(event.kind, event.job, event.result if event.kind == "failed" else "", file=sys.stderr, flush=True)
        results += [event.result] if event.kind == "measured" else []
    slower = [x for x in results if min(t[LEAVE] / t["auto"] for t in (x.clock, x.captured)) < _FLOOR]
    print(*(f"slower: {x}" for x in slower), text := f"{table(results)}\n\nSeed {args.seed}.", sep="\n")
    args.out.mkdir(parents=True, exist_ok=True)
    page.fill({"sweep-function" if args.function else "sweep": text}, args.out)
    return int(bool(slower) or len(results) < len(cases))


if __name__ == "__main__":
    sys.exit(main())
