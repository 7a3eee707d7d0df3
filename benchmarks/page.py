"""Writes results into the tables of docs/benchmarks.md, and draws its chart."""

import re
from pathlib import Path
from statistics import geometric_mean

import torch
import triton

from benchmarks.suites import SUITES

Table = dict[str, dict[str, float]]
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
_CHARTED = {"models": "Whole models, over Inductor", "masks": "Masks, over FlexAttention", "dense": "Dense, over cuDNN"}


def speedups(suite: str, table: Table) -> dict[str, float]:
    ours, peer = SUITES[suite].ours, SUITES[suite].peer
    return {name: row[peer] / row[ours] for name, row in table.items()} if peer else {}


def number(x: float) -> str:
    return f"{x:.{int(x < 100)}f}"


def grid(head: list[str], rows: list[list[str]]) -> str:
    """A Markdown table, whose columns after the first are aligned to the right."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["-", *["-:"] * len(head[1:])], *rows])


def markdown(suite: str, table: Table) -> str:
    ours, peer = SUITES[suite].ours, SUITES[suite].peer
    columns, ratios = list(dict.fromkeys(column for row in table.values() for column in row)), speedups(suite, table)
    rows = []
    for name, row in table.items():
        cells = [number(row[c]) if c in row else "" for c in columns]
        rows.append([name, *cells, *([f"{ratios[name]:.2f}x"] if peer else [])])
    if len(ratios) > 2:
        rows.append(["geometric mean", *[""] * len(columns), f"{geometric_mean(ratios.values()):.2f}x"])
    return grid(["", *columns, *([f"{ours} over {peer}"] if peer else [])], rows)


def machine() -> str:
    versions = f"torch {torch.__version__}, Triton {triton.__version__}, cuDNN {torch.backends.cudnn.version()}"
    return f"{torch.cuda.get_device_name()}, {versions}."


def fill(tables: dict[str, str], folder: Path, where: str = "") -> None:
    """Writes the page into `folder` with these new tables, which were measured `where` that says, or on the GPU."""
    text = PAGE.read_text()
    for suite, table in tables.items():
        block = f"<!-- {suite} -->\n{table}\n\n{where or machine()}\n<!-- end -->"
        text = re.sub(rf"<!-- {suite} -->.*?<!-- end -->", lambda _, block=block: block, text, flags=re.DOTALL)
    (folder / PAGE.name).write_text(text)


def write(results: dict[str, Table], folder: Path) -> None:
    """Replaces the tables that were measured. The chart is drawn if all of its tables were."""
    fill({suite: markdown(suite, table) for suite, table in results.items()}, folder)
    if _CHARTED.keys() <= results.keys():
        _chart(results, folder / "benchmarks.png")


def _chart(results: dict[str, Table], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.2), layout="constrained")
    for axes, (suite, title) in zip(figure.subplots(1, len(_CHARTED)), _CHARTED.items(), strict=True):
        ratios = speedups(suite, results[suite])
        bars = axes.barh(
            list(ratios), list(ratios.values()), color=["#2a6fb0" if r >= 1 else "#9aa5b1" for r in ratios.values()]
        )
        axes.bar_label(bars, fmt="%.2fx", padding=3, bbox={"facecolor": "white", "edgecolor": "none", "pad": 1})
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xlim=(0, 1.25 * max(1, *ratios.values())))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"Speed-up. {machine()}", fontsize=9)
    figure.savefig(path, dpi=110)
