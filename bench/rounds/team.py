"""Directs the worker processes of one contender.

An order is a line of JSON on a process's input. Its answer is one on the output, with a "result" or
an "error". Every process answers before any gets another order, so nothing else runs while rounds
are timed.

    open    job, ranks    becomes those workers of the job
    run     count         takes so many rounds, and gives the milliseconds of each
    check   rounds        fails unless the weights that it got last are right after so many
    close                 frees the job, and can then open another
"""

import contextlib
import dataclasses
import json
import select
import statistics
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rounds.job import Job
from rounds.processes import BenchmarkError

PATIENCE = 300  # Seconds, for an answer.
WARM_UP_ROUNDS = 2
FEWEST_ROUNDS = 5
MOST_ROUNDS = 3000

Process = subprocess.Popen[str]


def _command(orders: Mapping[Process, Mapping[str, object]]) -> list[Any]:
    for process, order in orders.items():
        try:
            print(json.dumps(order), file=process.stdin, flush=True)
        except BrokenPipeError:
            raise BenchmarkError("a worker has died") from None
    # When one fails the others wait for it, so answers are read as they come.
    results = []
    waiting = [process.stdout for process in orders]
    while waiting:
        ready, _, _ = select.select(waiting, [], [], PATIENCE)
        if not ready:
            raise BenchmarkError(f"a worker did not answer in {PATIENCE} s")
        waiting.remove(ready[0])
        answer = json.loads(ready[0].readline() or '{"error": "a worker has died"}')
        if "error" in answer:
            raise BenchmarkError(answer["error"])
        results.append(answer["result"])
    return results


class Team:
    """Workers that have opened a job. See `working`."""

    def __init__(self, processes: Sequence[Process]) -> None:
        self._processes = processes
        self.rounds = 0

    def tell(self, order: str, **details: object) -> list[Any]:
        return _command({process: {"order": order, **details} for process in self._processes})

    def run(self, count: int) -> float:
        """The median milliseconds of a round, over all workers."""
        self.rounds += count
        return statistics.median(time for times in self.tell("run", count=count) for time in times)

    def measure(self, seconds: float) -> float:
        """Warms up, and then runs for about that long."""

        def rounds_within(seconds: float, milliseconds_each: float) -> int:
            return min(int(seconds * 1e3 / milliseconds_each), MOST_ROUNDS)

        self.run(WARM_UP_ROUNDS)  # These build graphs and fault pages in, and so predict nothing.
        count = 1
        estimate = self.run(count)
        while (more := rounds_within(seconds / 4, estimate)) >= 2 * count:
            count = more
            estimate = self.run(count)
        return self.run(max(rounds_within(seconds, estimate), FEWEST_ROUNDS))


@contextlib.contextmanager
def working(processes: Sequence[Process], job: Job) -> Iterator[Team]:
    """Shares the job's workers out among the processes. In the end each checks its weights."""
    opening = {"order": "open", "job": dataclasses.asdict(job)}
    first, *others = (
        (process, opening | {"ranks": list(range(place, job.workers, len(processes)))})
        for place, process in enumerate(processes)
    )
    _command(dict([first]))
    _command(dict(others))
    team = Team(processes)
    yield team
    team.tell("check", rounds=team.rounds)
    team.tell("close")
