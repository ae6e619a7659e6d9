"""Figures and tables, for a terminal or as Markdown."""

import math
import os
import platform
import re
import statistics
from collections.abc import Sequence
from pathlib import Path


def figure(value: float) -> str:
    """Three significant digits, and no exponent."""
    magnitude = math.floor(math.log10(float(f"{value:.3g}"))) if value else 0
    return f"{value:.{max(2 - magnitude, 0)}f}"


def spread(runs: Sequence[float]) -> str:
    """The median and the range."""
    middle = figure(statistics.median(runs))
    return middle if len(runs) == 1 else f"{middle} ({figure(min(runs))}-{figure(max(runs))})"


def print_table(title: str, rows: Sequence[Sequence[object]], markdown: bool) -> None:
    """The first row has the headings. With no other, nothing is printed."""
    if len(rows) < 2:
        return
    cells = [[str(cell) for cell in row] for row in rows]
    if markdown:
        lines = [f"| {' | '.join(row)} |" for row in cells]
        lines.insert(1, "|---" * len(cells[0]) + "|")
    else:
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    print(title, "", *lines, "", sep="\n", flush=True)


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
