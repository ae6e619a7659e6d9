"""The times of a comparison, and how they stand against the targets."""

import dataclasses
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from rounds.contenders import CONTENDERS
from rounds.job import SPARSE, spelled
from rounds.report import print_table, spread, verdict

TARGETS_HOLD_WITH = 4  # Workers.


@dataclass
class Case:
    size: str
    workers: int
    times: dict[str, list[float]] = field(default_factory=dict)  # Each run's, by contender.

    def median(self, contender: str) -> float:
        return statistics.median(self.times[contender])


@dataclass
class Results:
    machine: str
    cases: list[Case] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> "Results":
        saved = json.loads(path.read_text())
        return Results(saved["machine"], [Case(**case) for case in saved["cases"]])


@dataclass(frozen=True)
class Target:
    """At least `speed` times the other's speed, or at most `time` times its time."""

    size: str
    ours: str
    other: str
    speed: float | None = None
    time: float | None = None

    def ratio(self, case: Case) -> float:
        ratio = case.median(self.ours) / case.median(self.other)
        return 1 / ratio if self.speed else ratio

    def is_met(self, case: Case) -> bool:
        return self.ratio(case) >= self.speed if self.speed else self.ratio(case) <= self.time

    def __str__(self) -> str:
        return f"speed at least {self.speed:g}" if self.speed else f"time at most {self.time:g}"


# The peers are called from Python and the floors from C++, and so is gradpool against each.
TARGETS = [
    Target("4KiB", "python-grpc", "tensorflow", speed=10),
    Target("4KiB", "cpp-grpc", "bare-grpc", time=2),
    Target("4KiB", "cpp-shm", "cpp-grpc", time=1),
    Target("4KiB", "python-shm", "python-grpc", time=1),
    Target("1MiB", "python-grpc", "tensorflow", speed=3),
    Target("1MiB", "cpp-grpc", "bare-grpc", time=1.25),
    Target("1MiB", "python-shm", "gloo", speed=5),
    Target("100MB", "python-grpc", "tensorflow", speed=1.4),
    Target("100MB", "cpp-grpc", "bare-grpc", time=1.2),
    Target("100MB", "python-bfloat16", "gloo", speed=1),
    Target("100MB", "python-shm", "gloo", speed=1.5),
    Target("100MB", "python-buffers", "gloo", speed=2.5),
    Target(SPARSE, "python-grpc", "tensorflow", speed=3),
    Target(SPARSE, "python-shm", "tensorflow", speed=6),
    *(
        Target(size, f"python-{way}", f"cpp-{way}", time=1.1)
        for size in ("1MiB", "100MB")
        for way in ("grpc", "shm", "buffers")
    ),
]


def _print_times(cases: list[Case], markdown: bool) -> None:
    rows = [["", *(spelled(case.size) for case in cases)]]
    for name, contender in CONTENDERS.items():
        cells = [spread(case.times[name]) if name in case.times else "" for case in cases]
        if any(cells):
            rows.append([contender.title, *cells])
    title = f"Milliseconds a round with {cases[0].workers} workers: the runs' median and range."
    print_table(title, rows, markdown)


def _print_targets(results: Results, counts: list[int], markdown: bool) -> None:
    headings = [f"{count} workers" for count in counts]
    rows = [["Round", "gradpool", "Against", "Target ratio", *headings]]
    for target in TARGETS:
        cells = dict.fromkeys(counts, "")
        for case in results.cases:
            if case.size == target.size and {target.ours, target.other} <= case.times.keys():
                cells[case.workers] = f"{target.ratio(case):.2f}"
                if case.workers == TARGETS_HOLD_WITH:
                    cells[case.workers] += f", {verdict(target.is_met(case))}"
        if any(cells.values()):
            titles = [CONTENDERS[name].title for name in (target.ours, target.other)]
            rows.append([spelled(target.size), *titles, str(target), *cells.values()])
    title = f"Ratios of the medians. The targets are for {TARGETS_HOLD_WITH} workers."
    print_table(title, rows, markdown)


def print_results(results: Results, markdown: bool) -> None:
    print(f"On {results.machine}.\n")
    counts = sorted({case.workers for case in results.cases})
    for count in counts:
        _print_times([case for case in results.cases if case.workers == count], markdown)
    _print_targets(results, counts, markdown)
