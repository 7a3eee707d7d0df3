"""Checks and times attnfuse beside its peers, and writes the tables and the chart of docs/benchmarks.md."""

import argparse
import sys
from pathlib import Path

import torch

from benchmarks import page
from benchmarks.suites import SUITES
from benchmarks.workers import measure_all


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--out", type=Path, default=page.PAGE.parent, help="the folder to write to (default: docs)")
    parser.add_argument("--jobs", type=int, default=20, help="rows that compile at once; lower it on a GPU under 80 GB")
    args = parser.parse_args()
    if unknown := set(args.suites) - SUITES.keys():
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    rows = [(suite, name) for suite in args.suites or SUITES for name in SUITES[suite].rows]

    results: dict[str, page.Table] = {}
    for (suite, name), row in zip(rows, measure_all(rows, args.jobs), strict=True):
        if row is not None:
            results.setdefault(suite, {})[name] = row
    for suite, table in results.items():
        print(f"\n{suite}\n{page.markdown(suite, table)}")
    args.out.mkdir(parents=True, exist_ok=True)
    page.write(results, args.out)
    return int(sum(map(len, results.values())) < len(rows))


if __name__ == "__main__":
    sys.exit(main())
