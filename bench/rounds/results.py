"""The times of a comparison, and their ratios."""

import dataclasses
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from rounds.contenders import CONTENDERS
from rounds.job import spelled
from rounds.report import figure, print_table, spread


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


# The peers are called from Python and the floors from C++, and so is gradpool against each.
PAIRS = [
    ("python-grpc", "tensorflow"),
    ("python-shm", "tensorflow"),
    ("python-grpc", "gloo"),
    ("python-bfloat16", "gloo"),
    ("python-shm", "gloo"),
    ("python-buffers", "gloo"),
    ("cpp-grpc", "bare-grpc"),
    ("cpp-shm", "bare-shm"),
]


def _print_times(cases: list[Case], markdown: bool) -> None:
    rows = [["", *(spelled(case.size) for case in cases)]]
    for name, contender in CONTENDERS.items():
        cells = [spread(case.times[name]) if name in case.times else "" for case in cases]
        if any(cells):
            rows.append([contender.title, *cells])
    title = f"Milliseconds a round with {cases[0].workers} workers: the runs' median and range."
    print_table(title, rows, markdown)


def _print_ratios(cases: list[Case], markdown: bool) -> None:
    rows = [["gradpool", "Against", *(spelled(case.size) for case in cases)]]
    for ours, other in PAIRS:
        cells = [
            figure(case.median(other) / case.median(ours))
            if {ours, other} <= case.times.keys()
            else ""
            for case in cases
        ]
        if any(cells):
            rows.append([CONTENDERS[ours].title, CONTENDERS[other].title, *cells])
    print_table("gradpool's speed over the other's, from the medians.", rows, markdown)


def print_results(results: Results, markdown: bool) -> None:
    print(f"On {results.machine}.\n")
    for count in sorted({case.workers for case in results.cases}):
        cases = [case for case in results.cases if case.workers == count]
        _print_times(cases, markdown)
        _print_ratios(cases, markdown)
