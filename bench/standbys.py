"""Times a round with and without a standby, and the longest step across each kind of failover.

The daemons, etcd and four workers all run on this machine, and tensors go over loopback as they
would between hosts. Every worker checks its weights.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from rounds.contenders import PROGRAMS
from rounds.job import Job, bytes_of, job_of, positive, spelled
from rounds.processes import BenchmarkError, Server, isolate, quiet_log, serving, started
from rounds.report import spread
from rounds.team import Process, Team, working

import gradpool

WORKERS = 4
FAULTS = {"SIGKILL": signal.SIGKILL, "SIGSTOP": signal.SIGSTOP, "SIGTERM": signal.SIGTERM}
SERVE = [PROGRAMS / "gradpool", "serve", "--listen=127.0.0.1:0"]


def wait_until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.01)


@contextlib.contextmanager
def pair() -> Iterator[tuple[Server, gradpool.Client]]:
    """The primary of a new cluster whose standby is ready, and a client that watches it."""
    command = [*SERVE, "--etcd=127.0.0.1", f"--cluster={uuid.uuid4()}"]
    with serving(command) as primary, serving(command), gradpool.connect(primary.address) as client:
        wait_until(lambda: (standby := client.info().shards[0].standby) and standby.ready)
        yield primary, client


def training(
    workers: list[Process], size: str, server: Server
) -> contextlib.AbstractContextManager[Team]:
    return working(
        workers,
        Job(WORKERS, job_of(size, WORKERS).floats, address=server.address, transport="network"),
    )


def time_rounds(workers: list[Process], size: str, seconds: float) -> tuple[float, float]:
    """Milliseconds without etcd, and with a standby."""
    with serving(SERVE) as lone, training(workers, size, lone) as team:
        without = team.measure(seconds)
    with pair() as (primary, _), training(workers, size, primary) as team:
        return without, team.measure(seconds)


def longest_step(workers: list[Process], fault: signal.Signals) -> float:
    """Milliseconds, of any worker. The primary gets the signal a tenth of the way through."""
    rounds = 500
    with pair() as (primary, client), training(workers, "1MiB", primary) as team:
        team.run(5)
        team.rounds += rounds
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(team.tell, "run", count=rounds)
            wait_until(lambda: client.info().models[0].step > rounds // 10)
            os.kill(primary.pid, fault)
            times = running.result()
        if client.info().shards[0].address == primary.address:
            raise BenchmarkError("the job ended before the standby had taken over")
        return float(max(max(one) for one in times))


def limit_link(megabits: int) -> None:
    """Every byte crosses the primary's link, so a limit on loopback stands for one on that link."""
    shape = f"tc qdisc add dev lo root tbf rate {megabits}mbit burst 128kb latency 1s"
    if subprocess.run(shape.split()).returncode != 0:
        raise BenchmarkError(f"`{shape}` failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="*", default=["1MiB", "100MB"], metavar="SIZE")
    parser.add_argument("--faults", nargs="*", default=list(FAULTS), choices=list(FAULTS))
    parser.add_argument("--runs", type=positive, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="of rounds in each run")
    parser.add_argument("--megabits", type=positive, help="a second, on the primary's link")
    options = parser.parse_args()
    for size in options.sizes:
        bytes_of(size)
    isolate()
    if options.megabits:
        limit_link(options.megabits)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        log = stack.enter_context(quiet_log())
        stack.enter_context(started(["etcd", f"--data-dir={folder}"], log))
        command = [sys.executable, "-m", "rounds.gradpool_worker"]
        workers = [stack.enter_context(started(command)) for _ in range(WORKERS)]
        print(f"{WORKERS} workers. The median of {options.runs} runs, and their range.")
        print(f"{'round':<8} {'ms without':<22} {'ms with a standby':<22} ratio")
        for size in options.sizes:
            runs = [time_rounds(workers, size, options.seconds) for _ in range(options.runs)]
            without, paired = map(list, zip(*runs, strict=True))
            ratios = [second / first for first, second in runs]
            print(f"{spelled(size):<8} {spread(without):<22} {spread(paired):<22} {spread(ratios)}")
        if options.faults:
            print("\nSeconds of the longest step, when the primary gets")
        for name in options.faults:
            steps = [longest_step(workers, FAULTS[name]) / 1e3 for _ in range(options.runs)]
            print(f"{name:<8} {spread(steps)}")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"The benchmark failed. {error}")
