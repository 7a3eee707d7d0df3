"""Runs a fake workload through the backend, and lists the sites of all its layers."""

import inspect
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

from attnfuse.api import run_once
from attnfuse.rewriter.report import Site
from attnfuse.tools.dry_run.layers import Twin, skipping, twins
from attnfuse.tools.dry_run.workloads import again
from attnfuse.tools.models import Workload


def find(workload: Workload, options: dict[str, Any]) -> tuple[list[Site], int]:
    """Returns the sites of all layers, and the number of graphs that ran. Call it under `Fakes`."""
    try:
        skipped = twins(again(workload))
    except Exception:
        with suppress(Exception):  # a model may avoid under Dynamo what fails on fake tensors
            return _trace(workload, options)
        raise  # this error, since Dynamo's hides the cause
    if skipped:
        with suppress(Exception), skipping(workload.model, skipped):  # a layer may need what a twin would have stored
            sites, graphs = _trace(again(workload), options, Counter(twin.original for twin in skipped.values()))
            return _with_twins(sites, skipped), graphs
    return _trace(workload, options)


def _trace(workload: Workload, options: dict[str, Any], untraced: Counter[str] | None = None) -> tuple[list[Site], int]:
    paths = {id(module): path for path, module in workload.model.named_modules()}
    runs: list[list[Site]] = []

    def on_run(sites: list[Site]) -> None:
        # After a graph break, one graph serves many layers, and its paths start at the module whose method it is.
        frame = inspect.currentframe()
        while frame and id(frame.f_locals.get("self")) not in paths:
            frame = frame.f_back
        outer = paths[id(frame.f_locals["self"])] if frame else ""
        runs.append([replace(site, module=f"{outer}.{site.module}".strip(".")) for site in sites])

    run_once(workload.model, workload.args, workload.kwargs, options, on_run, untraced)
    return [site for run in runs for site in run], len(runs)


def _with_twins(sites: list[Site], skipped: dict[str, Twin]) -> list[Site]:
    for path, (original, _) in reversed(skipped.items()):  # inner lists first
        inside = [site for site in sites if f"{site.module}.".startswith(f"{original}.")]
        sites = sites + [replace(site, module=path + site.module.removeprefix(original)) for site in inside]
    return sites
