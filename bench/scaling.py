"""Measures how gradpool copes with many tensors, pauses, many workers, large models and rest."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from rounds.contenders import CONTENDERS, PROGRAMS, Arena
from rounds.job import Job, job_of, spelled
from rounds.processes import BenchmarkError, Server, isolate
from rounds.report import figure, machine, print_table, spread
from rounds.usage import share_of_a_core, watching

WORKERS = 4
PROCESSES = 4  # More workers than this are threads, each with a client of its own.
TRANSPORTS = ("cpp-grpc", "cpp-shm")
RUNS = 3
SECONDS = 0.3  # Of timed rounds in a run.

MANY_TENSORS = 500
PAUSE = 2
PAUSES = 7
REST = 3

MIB = 2**20
SMALLEST_BUDGET = 256 * MIB  # Less than 400 workers' pushes need at once.
BUDGET_IN_MODELS = 6
# What docs/architecture.md tells operators to allow beyond --max-memory.
MARGIN = 96 * MIB
MARGIN_PER_WORKER = 2 * MIB

Rows = Iterator[list[object]]


def tensors() -> Rows:
    yield ["Size", "Through", "1 tensor", f"{MANY_TENSORS} tensors", "Ratio"]
    names = ("cpp-grpc", "python-grpc", "cpp-shm", "python-shm")
    with Arena(WORKERS) as arena:
        for size, name in itertools.product(("1MiB", "8MiB", "100MB"), names):
            whole = job_of(size, WORKERS)
            jobs = whole, dataclasses.replace(whole, tensors=MANY_TENSORS)
            runs = [[arena.measure(name, job, SECONDS) for job in jobs] for _ in range(RUNS)]
            one, many = zip(*runs, strict=True)
            ratio = figure(statistics.median(many) / statistics.median(one))
            yield [spelled(size), CONTENDERS[name].title, spread(one), spread(many), ratio]


def pauses() -> Rows:
    yield ["Size", "Through", "Busy", "After a pause", "Ratio"]
    cases = list(itertools.product(("4KiB", "1MiB"), (*TRANSPORTS, "bare-grpc", "bare-shm")))
    with contextlib.ExitStack() as stack:
        teams = []
        for size, name in cases:
            arena = stack.enter_context(Arena(WORKERS))
            teams.append(stack.enter_context(arena.play(name, job_of(size, WORKERS)))[0])
        busy = [team.measure(SECONDS) for team in teams]
        time.sleep(PAUSE)
        # The teams' pauses overlap, and their rounds are spread evenly over them.
        rested = [[] for _ in teams]
        for _, (team, times) in itertools.product(range(PAUSES), zip(teams, rested, strict=True)):
            time.sleep(PAUSE / len(teams))
            times.append(team.run(1))
    for (size, name), before, times in zip(cases, busy, rested, strict=True):
        ratio = figure(statistics.median(times) / before)
        yield [spelled(size), CONTENDERS[name].title, figure(before), spread(times), ratio]


def stored_bytes(server: Server) -> int:
    command = [PROGRAMS / "gradpool", "status", server.address, "--json"]
    return json.loads(subprocess.check_output(command))["memory_stored"]


def under_load(name: str, job: Job) -> tuple[float, list[object]]:
    """Milliseconds a round, and the cells that describe the server."""
    budget = max(SMALLEST_BUDGET, BUDGET_IN_MODELS * job.floats * 4)
    with (
        Arena(min(job.workers, PROCESSES)) as arena,
        arena.play(name, job, [f"--max-memory={budget}"]) as (team, server),
    ):
        with watching(server.pid) as peaks:
            milliseconds = team.measure(1)
        sizes = [stored_bytes(server), budget, peaks.anonymous, peaks.shared]
    allowed = budget + MARGIN + job.workers * MARGIN_PER_WORKER
    ratios = [figure(peaks.both / limit) for limit in (budget, allowed)]
    return milliseconds, [peaks.threads, *(round(size / MIB) for size in sizes), *ratios]


def growth(steps: list[tuple[str, int]]) -> Rows:
    yield [
        *("Through", "Size", "Workers", "Round", "Growth of time a byte"),
        *("Threads", "Stored", "Budget", "Anonymous", "Shared"),
        *("Peak to budget", "Peak to budget and margin"),
    ]
    for name in TRANSPORTS:
        before = None
        for size, count in steps:
            job = job_of(size, count)
            milliseconds, cells = under_load(name, job)
            each = milliseconds / (job.workers * job.floats)
            grown = figure(each / before) if before else ""
            yield [
                CONTENDERS[name].title,
                spelled(size),
                count,
                figure(milliseconds),
                grown,
                *cells,
            ]
            before = each


def rest() -> Rows:
    yield ["Through", "Idle workers", "Percent of a core"]
    with Arena(PROCESSES) as arena:
        for name, count in itertools.product(TRANSPORTS, (4, 40)):
            with arena.play(name, job_of("1MiB", count)) as (team, server):
                team.run(3)  # They then hold leases, and keep them up.
                percent = 100 * share_of_a_core(server.pid, REST)
            yield [CONTENDERS[name].title, count, figure(percent)]


UNITS = "Times are in milliseconds, and the server's memory in MiB."
PARTS: dict[str, tuple[str, Callable[[], Rows]]] = {
    "tensors": (
        f"Milliseconds a round with {WORKERS} workers, in one tensor and in many.",
        tensors,
    ),
    "pauses": (f"Milliseconds a round with {WORKERS} workers, after {PAUSE} idle seconds.", pauses),
    "workers": (f"More workers. {UNITS}", lambda: growth([("1MiB", n) for n in (4, 40, 400)])),
    "size": (f"A larger model. {UNITS}", lambda: growth([("100MB", 2), ("1GB", 2)])),
    "rest": ("The server at rest.", rest),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench scaling", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    options = parser.parse_args()
    isolate()
    print(f"On {machine()}.\n", flush=True)
    for title, rows in map(PARTS.get, options.parts):
        print_table(title, list(rows()), options.markdown)


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"The benchmark failed. {error}")
