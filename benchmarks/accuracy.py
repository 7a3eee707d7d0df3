"""Times every candidate on random problems, and sets the cost model's prices and choices against that."""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from attnfuse.cost_model.contest import LEAVE
from attnfuse.rewriter.backend import Backend
from attnfuse.rewriter.inductor import compile_graph
from attnfuse.rewriter.report import Report, Site
from attnfuse.runtime.clock import gpu_time
from attnfuse.tools.calibration import pool
from benchmarks import page
from benchmarks.cases import KINDS, Case, draw
from benchmarks.timing import check

_SLACK = 3.0  # µs


class Result(NamedTuple):
    case: Case
    chosen: str
    predicted: dict[str, float]
    measured: dict[str, float]

    def behind(self, other: str | None = None) -> float:
        """By what share `auto` is slower than a candidate, or than the best."""
        return self.measured[self.chosen] / (self.measured[other] if other else min(self.measured.values())) - 1

    @property
    def misses(self) -> bool:
        lost = self.measured[self.chosen] - min(self.measured.values())
        return (self.behind() > 0.1 and lost > _SLACK) or self.behind(LEAVE) > 0.05


@cache
def _compiled(case: Case) -> tuple[Site, dict[str, Callable[..., torch.Tensor]]]:
    """The site under `auto`, and each candidate's graph. That of the chosen one is the graph that `auto` made."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    args = case.inputs("cuda")

    def build(**options: str) -> tuple[Site, Callable[..., torch.Tensor], torch.Tensor]:
        report, fixed = Report(), {"strict": True, "triton.cudagraphs": True}
        backend = Backend(
            {"then": lambda graph, given, **_: compile_graph(graph, given, {}), **fixed, **options}, report
        )
        function = torch.compile(case.function(), backend=backend, dynamic=False, fullgraph=True)
        out = case.step(function, args)()
        return report.sites[0], function, out

    site, chosen, want = build()
    functions = {site.kernel or LEAVE: chosen}
    for name in (name for name in site.candidates if name != (site.kernel or LEAVE)):
        forced, functions[name], got = build(**{"exclude": "*"} if name == LEAVE else {"kernel": name})
        assert (forced.kernel or LEAVE) == name, forced.reason
        check(name, got, want, 3e-2)
    return site, functions


def warm(case: Case) -> None:
    _compiled(case)


def measure(case: Case) -> Result:
    (site, functions), args = _compiled(case), case.inputs("cuda")
    rounds = [{name: gpu_time(case.step(fn, args)) for name, fn in functions.items()} for _ in range(3)]
    measured = {name: statistics.median(times[name] for times in rounds) for name in functions}
    return Result(case, site.kernel or LEAVE, site.candidates, measured)


def table(results: list[Result]) -> str:
    head = ["", "problems", "behind the best, mean", "worst", "behind unchanged, worst", "misses", "median error"]
    rows = []
    for kind in (*KINDS, "all"):
        if found := [result for result in results if kind in (result.case.kind, "all")]:
            behind = [result.behind() for result in found]
            errors = [abs(one.predicted[name] / time - 1) for one in found for name, time in one.measured.items()]
            shares = [f"{x:.1%}" for x in (statistics.mean(behind), max(behind), max(r.behind(LEAVE) for r in found))]
            misses = sum(result.misses for result in found)
            rows.append([kind, str(len(found)), *shares, str(misses), f"{statistics.median(errors):.1%}"])
    return page.grid(head, rows)


def plot(results: list[Result], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 6), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(name for result in results for name in result.measured):
        points = [(result.measured[name], result.predicted[name]) for result in results if name in result.measured]
        axes.scatter(*zip(*points, strict=True), s=9, alpha=0.7, linewidths=0, label=name)
    axes.set(xscale="log", yscale="log", xlabel="measured µs", ylabel="predicted µs", aspect="equal")
    low, high = axes.get_xlim()
    axes.fill_between(
        [low, high], [0.9 * low, 0.9 * high], [1.1 * low, 1.1 * high], color="0.85", zorder=0, label="±10%"
    )
    axes.legend(frameon=False, markerscale=2)
    axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(machine, fontsize=8)
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--problems", type=int, default=156)
    parser.add_argument("--seed", type=int, default=4)
    parser.add_argument("--out", type=Path, default=page.PAGE.parent, help="the folder to write to (default: docs)")
    parser.add_argument("--times", type=Path, help="a JSON file for every price and time")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    os.environ["ATTNFUSE_TRIALS"] = "0"  # the predictions are what is studied
    cases, results = draw(args.seed, args.problems), []
    batches = [[case] for case in sorted(cases, key=lambda case: case.kind != "training")]  # the slowest go first
    for event in pool.run(pool.Work(batches, warm, measure), pool.processes()):
        print(event.kind, event.job, event.result if event.kind == "failed" else "", file=sys.stderr, flush=True)
        results += [event.result] if event.kind == "measured" else []
    if args.times:
        args.times.write_text(json.dumps([result._asdict() | {"case": asdict(result.case)} for result in results]))
    for result in (result for result in results if result.misses):
        print("miss:", result)
    print(table(results))
    args.out.mkdir(parents=True, exist_ok=True)
    page.fill({"accuracy": table(results)}, args.out)
    plot(results, page.machine(), args.out / "accuracy.png")
    return int(len(results) < len(cases))


if __name__ == "__main__":
    sys.exit(main())
