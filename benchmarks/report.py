"""Tables and charts of timings."""

import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table


def show(title: str, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=240, markup=False, highlight=False).print(title, table)


def mean_ratio(ratios: Iterable[float]) -> str:
    ratios = list(ratios)
    return f"{statistics.geometric_mean(ratios):.2f}" if ratios else "-"


def draw(path: Path, title: str, panels: Mapping[str, Mapping[str, Mapping[int, float]]]) -> None:
    """A panel holds each contender's speed by token count. The first is ours, and the last is the limit."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * len(panels), 4), layout="constrained")
    figure.suptitle(title)
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (heading, lines) in zip(row, panels.items(), strict=True):
        for index, (name, speeds) in enumerate(lines.items()):
            style = {"linestyle": ":", "color": "gray"} if index == len(lines) - 1 else {"marker": "."}
            axes.plot(list(speeds), list(speeds.values()), label=name, linewidth=1.2 if index else 2.8, **style)
        tokens = list(next(iter(lines.values())))
        axes.set_xscale("log", base=2)
        axes.set_xticks(tokens, [str(count) for count in tokens])
        axes.set(title=heading, xlabel="tokens")
        axes.grid(alpha=0.25)
    row[0].set(ylabel="speed over dense cuBLAS", ylim=(0, None))
    row[0].legend(frameon=False)
    figure.savefig(path, dpi=110)
