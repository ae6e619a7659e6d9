"""Time to 0.88 test accuracy on Fashion-MNIST, under DistributedDataParallel and under gradpool.

It runs in a network namespace of its own. The script that it times is in training_script.py.
"""

import argparse
import contextlib
import gc
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

# Before PyTorch is imported. With no thread pool, it is also safe to fork the workers.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

from rounds.processes import BenchmarkError, isolate, serving
from training_script import (
    BATCH,
    STALL_SECONDS,
    STALL_SHARE,
    WORKERS,
    Data,
    Record,
    Run,
    Worker,
    is_elastic,
    make_net,
    make_optimizer,
)

ACCURACY = 0.88
SYSTEMS = {"ddp": "DDP (Gloo)", "grpc": "gradpool, gRPC", "shm": "gradpool, shared memory"}
COMPRESSIONS = ("bfloat16", "float16", "int8", "top-k")
DEMO = Path(__file__).resolve().parents[1] / "build" / "bin" / "fashion_mnist_demo"
PATIENCE = 120  # Seconds after which a run counts as hung.


@contextlib.contextmanager
def meeting_point(run: Run) -> Iterator[str]:
    if run.system == "ddp":
        with tempfile.TemporaryDirectory() as folder:
            yield f"file://{folder}/store"
        return
    with serving([sys.executable, "-m", "gradpool", "serve", "--listen=127.0.0.1:0"]) as daemon:
        yield daemon.address


def work(run: Run, rank: int, address: str, data: Data, ready: Barrier, out: Connection) -> None:
    worker, record = Worker(run, rank, address, data), Record()
    ready.wait(PATIENCE)
    try:
        worker.train(time.monotonic(), record)
    except RuntimeError as error:
        if run.fault != "kill":
            raise
        record.failure = type(error).__name__
    worker.close()
    if rank == 0:
        out.send(record)


def perform(run: Run, data: Data) -> Record:
    context = multiprocessing.get_context("fork")
    ready, (results, out) = context.Barrier(WORKERS), context.Pipe(duplex=False)
    with meeting_point(run) as address:
        workers = [
            context.Process(target=work, args=(run, rank, address, data, ready, out), daemon=True)
            for rank in range(WORKERS)
        ]
        for worker in workers:
            worker.start()
        out.close()
        if not results.poll(PATIENCE):
            raise BenchmarkError(f"{run} did not end")
        record: Record = results.recv()
        for worker in workers:
            worker.kill()
            worker.join()
    return record


def first_to_reach_accuracy(record: Record, data: Data) -> tuple[float, float]:
    """The seconds and the step. Both are infinite if no snapshot does."""
    for step, weights in record.weights.items():
        if data.accuracy(weights) >= ACCURACY:
            return record.times[step], step
    return math.inf, math.inf


def spread(values: Sequence[float], digits: int) -> str:
    low, middle, high = (f"{f(values):.{digits}f}" for f in (min, statistics.median, max))
    return f"{middle} ({low}-{high})"


def alternate(runs: int, **options: Any) -> Iterator[Run]:
    """Each system goes first in turn."""
    systems = list(SYSTEMS)
    for seed in range(runs):
        for i in range(len(systems)):
            yield Run(systems[(seed + i) % len(systems)], seed, **options)


def race(data: Data, runs: int, **options: Any) -> None:
    results: dict[str, list[tuple[float, float, float]]] = {system: [] for system in SYSTEMS}
    for run in alternate(runs, **options):
        record = perform(run, data)
        last = max(record.times)
        pace = 1e3 * record.times[last] / last
        results[run.system].append((*first_to_reach_accuracy(record, data), pace))
    print(f"To {ACCURACY}: the median of {runs} seeds, and their range.")
    print(f"{'':<24} {'seconds':<21} {'steps':<15} {'ms a step':<19} speed over DDP's")
    peer = statistics.median(seconds for seconds, _, _ in results["ddp"])
    for system, name in SYSTEMS.items():
        seconds, steps, paces = zip(*results[system], strict=True)
        ratio = peer / statistics.median(seconds)
        figures = f"{spread(seconds, 2):<21} {spread(steps, 0):<15} {spread(paces, 1):<19}"
        print(f"{name:<24} {figures} {ratio:.2f}")


def steady(data: Data, arguments: argparse.Namespace) -> None:
    print("No faults and no backups.")
    race(data, arguments.runs)


def stall(data: Data, arguments: argparse.Namespace) -> None:
    print(
        f"One worker stalls for {1e3 * STALL_SECONDS:g} ms on a random {STALL_SHARE:.0%} of its "
        "steps, and gradpool has one backup."
    )
    race(data, arguments.runs, fault="stall", backups=1)


def kill(data: Data, arguments: argparse.Namespace) -> None:
    runs, steps = arguments.runs, 100
    records: dict[str, list[Record]] = {system: [] for system in SYSTEMS}
    for run in alternate(runs, fault="kill", steps=steps):
        records[run.system].append(perform(run, data))
    print(f"One worker gets SIGKILL at step {steps // 2} of {steps}, with no backups.")
    print(f"The longest gap between steps, in ms: the median of {runs} runs, and their range.")
    for system, name in SYSTEMS.items():
        if failed := [record for record in records[system] if record.failure]:
            ending = f"{failed[0].failure} after step {max(failed[0].times)}"
            print(f"{name:<24} the job ends in {len(failed)} of {runs} runs, with a {ending}")
            continue
        gaps = [1e3 * max(b - a for a, b in pairwise(r.times.values())) for r in records[system]]
        print(f"{name:<24} {spread(gaps, 0)}")


def loaders(data: Data, arguments: argparse.Namespace) -> None:
    epochs, steps = 16, len(data) // (WORKERS * BATCH)
    pairs = arguments.runs * epochs // 2
    print("A DataLoader with a DistributedSampler, against an ElasticLoader and its ledger.")
    print(f"In ms a step: the median of {pairs} pairs of epochs, and their range.")
    print(f"{'':<24} {'DataLoader':<21} {'ElasticLoader':<21} time over the DataLoader's")
    for system in ("grpc", "shm"):
        plain: list[float] = []
        elastic: list[float] = []
        for seed in range(arguments.runs):
            run = Run(system, seed, steps=epochs * steps, uses_loaders=True)
            times = {0: 0.0, **perform(run, data).times}
            for epoch in range(epochs):
                seconds = times[(epoch + 1) * steps] - times[epoch * steps]
                (elastic if is_elastic(epoch) else plain).append(1e3 * seconds / steps)
        ratios = [ours / theirs for ours, theirs in zip(elastic, plain, strict=True)]
        ratio = spread(ratios, 3)
        print(f"{SYSTEMS[system]:<24} {spread(plain, 2):<21} {spread(elastic, 2):<21} {ratio}")


def demo_accuracy(compression: str) -> float:
    """In percent. It uses gRPC, since compression is for links between hosts."""
    settings = {**os.environ, "GRADPOOL_COMPRESSION": compression, "GRADPOOL_TRANSPORT": "grpc"}
    demo = subprocess.run([DEMO], env=settings, capture_output=True, text=True)
    if demo.returncode != 0:
        raise BenchmarkError(f"The demo failed with compression {compression}:\n{demo.stderr}")
    return 100 * float(demo.stdout.split()[-1])


def compression(_: Data, arguments: argparse.Namespace) -> None:
    if not DEMO.exists():
        raise BenchmarkError("This case needs the demo: ./run build fashion_mnist_demo")
    runs, kinds = arguments.runs, ["none", *(arguments.compression or COMPRESSIONS)]
    rounds = [[demo_accuracy(kind) for kind in kinds] for _ in range(runs)]
    print(f"The demo's test accuracy, in percent: the median of {runs} runs, and their range.")
    exact = statistics.median(accuracies[0] for accuracies in rounds)
    for kind, accuracies in zip(kinds, zip(*rounds, strict=True), strict=True):
        change = statistics.median(accuracies) - exact
        print(f"{kind:<24} {spread(accuracies, 2):<21} {change:+.2f} points")


CASES = {case.__name__: case for case in (steady, stall, kill, loaders, compression)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--runs", type=int, default=3, help="of each system or compression")
    parser.add_argument(
        "--compression", action="append", help=f"in place of {', '.join(COMPRESSIONS)}"
    )
    arguments = parser.parse_args()
    if unknown := [case for case in arguments.cases if case not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; there are {', '.join(CASES)}")
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    return arguments


def compare(arguments: argparse.Namespace) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    data = Data()
    make_optimizer(make_net()).step()  # It imports much, which the workers then inherit.
    gc.freeze()  # Or a collection in a worker would copy all the pages that it inherited.
    print(f"{WORKERS} workers of one thread each, on {len(os.sched_getaffinity(0))} cores.")
    for case in arguments.cases or CASES:
        print(flush=True)
        CASES[case](data, arguments)


if __name__ == "__main__":
    options = parse_arguments()
    isolate()
    try:
        compare(options)
    except BenchmarkError as error:
        sys.exit(f"The benchmark failed. {error}")
