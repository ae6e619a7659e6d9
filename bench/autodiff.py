"""Times a forward and backward pass in gradpool's autodiff and in eager PyTorch.

The two take turns on the same cores, so that whatever else the machine does slows both alike. They
get the same numbers, and must find the same gradients. bench/autodiff_workloads.py describes the
workloads.

Memory is how far three passes raise the peak resident set of a new process, which has its weights
already and has run the mlp.
"""

import argparse
import contextlib
import functools
import math
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

SECONDS_A_TURN = 0.02


def serve() -> None:
    """Does in PyTorch what bench/autodiff.cc does."""
    import torch
    from autodiff_workloads import workloads

    prepared = functools.cache(lambda name: workloads()[name]())
    for line in sys.stdin:
        name, threads, repeats = line.split()
        torch.set_num_threads(int(threads))
        workload, gradients = prepared(name), ()
        start = time.perf_counter()
        for _ in range(int(repeats)):
            del gradients
            gradients = workload.gradients()
        seconds = (time.perf_counter() - start) / max(int(repeats), 1)
        print(seconds, sum(float(gradient.abs().sum()) for gradient in gradients), flush=True)


class Side:
    def __init__(self, process: "subprocess.Popen[str]", threads: int) -> None:
        self.process, self.threads = process, threads
        self.folder = Path("/proc") / str(process.pid)

    def turn(self, name: str, repeats: int) -> tuple[float, float]:
        """Gives the seconds of one pass, and the sum of the gradients' magnitudes."""
        assert self.process.stdin and self.process.stdout
        print(name, self.threads, repeats, file=self.process.stdin, flush=True)
        seconds, checksum = self.process.stdout.readline().split()
        # OpenMP's threads spin for a while, which would be in the other side's time.
        while any(") R " in path.read_text() for path in self.folder.glob("task/*/stat")):
            time.sleep(0.001)
        return float(seconds), float(checksum)

    def peak_mebibytes(self) -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", (self.folder / "status").read_text())[0]) / 1024

    def memory_for(self, name: str) -> float:
        self.turn("mlp", 1)
        self.turn(name, 0)
        (self.folder / "clear_refs").write_text("5")  # Brings the peak down to the present.
        before = self.peak_mebibytes()
        self.turn(name, 3)
        return self.peak_mebibytes() - before


@contextlib.contextmanager
def both_sides(program: str, threads: int) -> Iterator[list[Side]]:
    with contextlib.ExitStack() as stack:
        processes = [
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            for command in ([program], [sys.executable, __file__, "--serve"])
        ]
        yield [Side(stack.enter_context(process), threads) for process in processes]


def show(name: str, ours: float, theirs: float, unit: str) -> None:
    print(
        f"{name:<20}{ours:>9.3f} {unit:<3}{theirs:>9.3f} {unit:<3}{ours / theirs:>8.2f}", flush=True
    )


def compare(name: str, sides: list[Side], turns: int) -> None:
    sums = [side.turn(name, 1)[1] for side in sides]
    # The two draw other masks.
    if not math.isclose(sums[0], sums[1], rel_tol=1e-2 if "Dropout" in name else 1e-3):
        sys.exit(f"{name}: the gradients sum to {sums[0]}, in PyTorch to {sums[1]}")
    repeats = math.ceil(SECONDS_A_TURN / max(side.turn(name, 1)[0] for side in sides))
    seconds = [[side.turn(name, repeats)[0] for side in sides] for _ in range(turns)]
    ours, theirs = (statistics.median(column) * 1e3 for column in zip(*seconds, strict=True))
    show(name, ours, theirs, "ms")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("program", nargs="?", default="build/bin/bench_autodiff")
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--only", default="", metavar="REGEX", help="of the workloads' names")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve()

    from autodiff_workloads import SIZES, workloads

    names = [name for name in workloads() if re.search(arguments.only, name)]
    cores = sorted(os.sched_getaffinity(0))
    for threads in arguments.threads:
        if threads > len(cores):
            print(f"There are too few cores for {threads} threads")
            continue
        os.sched_setaffinity(0, cores[:threads])
        print(f"Forward and backward on {threads} of the cores, median of {arguments.turns} turns")
        print(f"{'':<20}{'gradpool':>13}{'PyTorch':>13}{'ratio':>8}")
        with both_sides(arguments.program, threads) as sides:
            for name in names:
                compare(name, sides, arguments.turns)
        for size in (name for name in names if name in SIZES):
            with both_sides(arguments.program, threads) as sides:
                ours, theirs = (side.memory_for(size) for side in sides)
            show(f"{size}, memory", ours, theirs, "MiB")


if __name__ == "__main__":
    main()
