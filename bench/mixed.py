"""Trains a small language model on workers of mixed speed, over slow links and through failures.

gradpool's steady batch and local steps are compared with DistributedDataParallel and torchft.
"""

import argparse
import math
import operator
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from mixed_runs.records import EXAMPLES, Records
from mixed_runs.run import (
    EVERY,
    KILLS,
    MEGABITS,
    OUTER_MOMENTUM,
    OUTER_RATE,
    ROUND_TRIP,
    SLOWDOWN,
    STEPS,
    SYSTEMS,
    WORKERS,
    Record,
    Run,
)
from rounds.job import positive
from rounds.network import has_netem
from rounds.processes import BenchmarkError
from rounds.report import machine, print_table

sys.path.append(str(EXAMPLES))
import loss_chart

TARGET_LOSS = 1.65
WARM_UP = 30  # Batches that a speed leaves out.
OVER_LINKS = ("no-wait", "lock-step", "defaults", "torchft", "torchft-streaming", "ddp")
CHARTED = ("no-wait", "torchft", "torchft-streaming", "ddp")
LINKS = f"{MEGABITS} Mbit/s and a round trip of {1e3 * ROUND_TRIP:g} ms"


def spread(values: Sequence[float], form: str) -> str:
    low, middle, high = (
        format(value, form) if math.isfinite(value) else "never"
        for value in (min(values), statistics.median(values), max(values))
    )
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"


def ratios(these: Sequence[float], those: Sequence[float]) -> list[float]:
    """Seed by seed."""
    return list(map(operator.truediv, these, those))


def excess(these: Sequence[float], those: Sequence[float]) -> str:
    return spread([ratio - 1 for ratio in ratios(these, those)], "+.1%")


def batches(record: Record) -> int:
    return sum(map(len, record.batches))


def final_loss(record: Record) -> float:
    return record.curve[-1][1]


def seconds_to_target(record: Record) -> float:
    """Between two snapshots the loss is taken to fall in a straight line."""
    for (earlier, above), (later, below) in pairwise(record.curve):
        if below <= TARGET_LOSS < above:
            return earlier + (later - earlier) * (above - TARGET_LOSS) / (above - below)
    return math.inf


def speed(record: Record) -> float:
    """All workers' batches a second, from one merge to another as the first worker saw them."""
    steps = pairwise(record.batches[0][WARM_UP:])
    merged = [when for (_, before), (when, after) in steps if after > before]
    if len(merged) < 2:
        raise BenchmarkError("A run had too few merges to tell its speed.")
    first, last = merged[0], merged[-1]
    return sum(first < when <= last for log in record.batches for when, _ in log) / (last - first)


def longest_gap(record: Record) -> float:
    """Between the ends of two batches of one process, once the job's first merge is behind it."""
    gaps = (pairwise(when for when, merges in log if merges) for log in record.batches)
    return max(later - earlier for pairs in gaps for earlier, later in pairs)


class Cases:
    def __init__(self, records: Records, options: argparse.Namespace) -> None:
        self.records, self.options = records, options
        self.pace = options.pace / 1e3

    def runs(self, kind: Any, system: str) -> list[Run]:
        return [Run(system, seed, self.pace, kind) for seed in range(self.options.seeds)]

    def measure(self, kind: str, system: str, figure: Callable[[Record], float]) -> list[float]:
        return [figure(self.records.get(run)) for run in self.runs(kind, system)]

    def show(self, title: str, rows: Sequence[Sequence[object]]) -> None:
        print_table(title, rows, self.options.markdown)

    def exact(self) -> None:
        runs = zip(self.runs("exact", "lock-step"), self.runs("exact", "torchft"), strict=True)
        pairs = [[self.records.get(run).moves for run in pair] for pair in runs]
        gaps = [max(map(abs, map(operator.sub, ours, theirs))) for ours, theirs in pairs]
        moves = [max(map(abs, theirs)) for _, theirs in pairs]
        rows = [["largest difference in a weight", "largest change of a weight"]]
        rows.append([spread(gaps, ".1e"), spread(moves, ".1e")])
        self.show("Lock-step against torchft's DiLoCo, after four merges", rows)
        if not all(gap <= 1e-5 for gap in gaps):
            raise BenchmarkError("The weights differ from torchft's by more than 1e-5.")

    def uneven(self) -> None:
        combined = (WORKERS - 1 + 1 / SLOWDOWN) / self.pace
        rows = [["", "batches a second", f"of the workers' combined {combined:.1f}"]]
        for system in (
            system for system in SYSTEMS if system not in ("defaults", "torchft-streaming")
        ):
            speeds = self.measure("uneven", system, speed)
            shares = [each / combined for each in speeds]
            rows.append([SYSTEMS[system], spread(speeds, ".1f"), spread(shares, ".0%")])
        self.show(f"One worker is {SLOWDOWN} times slower", rows)

    def link(self) -> None:
        seconds = {system: self.measure("link", system, seconds_to_target) for system in OVER_LINKS}
        rows = [["", f"seconds to {TARGET_LOSS}", "times sooner than DDP", "seconds in all"]]
        for system, times in seconds.items():
            sooner = spread(ratios(seconds["ddp"], times), ".2f")
            whole = self.measure("link", system, lambda record: record.curve[-1][0])
            rows.append([SYSTEMS[system], spread(times, ".0f"), sooner, spread(whole, ".0f")])
        self.show(f"Links of {LINKS}", rows)
        if self.options.chart:
            curves = {SYSTEMS[s]: self.records.get(self.runs("link", s)[0]).curve for s in CHARTED}
            chart = loss_chart.draw(f"{WORKERS} workers on links of {LINKS}", curves, TARGET_LOSS)
            self.options.chart.write_text(chart)

    def bytes(self) -> None:
        def kilobytes(record: Record) -> float:
            return record.bytes / batches(record) / 1e3

        sizes = {system: self.measure("link", system, kilobytes) for system in OVER_LINKS}
        rows = [["", "kB a batch", "times fewer than DDP"]]
        for system, size in sizes.items():
            fewer = ratios(sizes["ddp"], size)
            rows.append([SYSTEMS[system], spread(size, ".1f"), spread(fewer, ".1f")])
        self.show("Bytes on the workers' links, up and down", rows)

    def loss(self) -> None:
        losses = {system: self.measure("link", system, final_loss) for system in OVER_LINKS}
        rows = [["", "batches", "held-out loss", "over DDP's", "over lock-step's"]]
        for system, loss in losses.items():
            count = spread(self.measure("link", system, batches), ".0f")
            over = [excess(loss, losses[peer]) for peer in ("ddp", "lock-step")]
            rows.append([SYSTEMS[system], count, spread(loss, ".4f"), *over])
        self.show("The final loss", rows)

    def churn(self) -> None:
        calm = self.measure("link", "no-wait", final_loss)
        rows = [["", "batches", "held-out loss", "over undisturbed", "longest step, seconds"]]
        for kind, name in (("link", "undisturbed"), ("churn", f"{KILLS} workers replaced")):
            count, loss, gap = (
                self.measure(kind, "no-wait", figure)
                for figure in (batches, final_loss, longest_gap)
            )
            figures = [spread(count, ".0f"), spread(loss, ".4f"), excess(loss, calm)]
            rows.append([name, *figures, spread(gap, ".2f")])
        self.show(f"A worker is killed and replaced at each tenth: {SYSTEMS['no-wait']}", rows)

    def death(self) -> None:
        rows = [["", "a survivor's longest step, seconds"]]
        for system in ("no-wait", "lock-step", "torchft", "torchft-impatient"):
            rows.append(
                [SYSTEMS[system], spread(self.measure("death", system, longest_gap), ".2f")]
            )
        self.show("A worker is killed", rows)


CASES = ("exact", "uneven", "death", "churn", "link", "bytes", "loss")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run bench mixed", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    add("--seeds", type=positive, default=3, help="by default 3")
    add("--pace", type=positive, default=100, metavar="MS", help="of a batch; by default 100")
    add("--keep", type=Path, metavar="FOLDER", help="keep runs' records there, and reuse them")
    add("--markdown", action="store_true", help="print the tables as Markdown")
    add("--chart", type=Path, metavar="SVG", help="draw the first seed of the case link")
    options = parser.parse_args()
    if unknown := [case for case in options.cases if case not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; there are {', '.join(CASES)}")
    options.cases = options.cases or CASES
    if options.chart and "link" not in options.cases:
        parser.error("--chart needs the case link")
    return options


def compare(options: argparse.Namespace, folder: Path) -> None:
    shaper = "netem" if has_netem() else "a relay of packets, as the kernel has no netem"
    print(
        f"{WORKERS} workers share {machine()}, so they are paced: a batch takes {options.pace} ms.",
        f"A whole run has {STEPS} steps. Slow links are made by {shaper}.",
        f"But for the defaults, local steps merge every {EVERY}, at rate {OUTER_RATE:g} and "
        f"momentum {OUTER_MOMENTUM:g}.",
        f"Each figure is the median of {options.seeds} seeds, with their range.\n",
        sep="\n",
        flush=True,
    )
    with Records(folder) as records:
        cases = Cases(records, options)
        for case in options.cases:
            if case in ("link", "bytes", "loss"):
                # These take ten times as long as any other, and mostly wait for their links.
                for run in cases.runs("link", "ddp"):
                    records.start(run)
            getattr(cases, case)()


def main() -> None:
    options = parse_options()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        compare(options, folder)


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"The benchmark failed. {error}")
