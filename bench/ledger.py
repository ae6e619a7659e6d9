"""What the ledger costs as a dataset grows: the time to get a batch, and memory."""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from rounds.processes import serving

import gradpool

SIZES = (10**7, 10**8, 10**9)
BATCH = 128


def peak_kib(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0])


def work(address: str, size: int, batches: int) -> tuple[float, float, int]:
    """Microseconds for a batch that needs a call, and for one that came with a step; and KiB."""
    model = gradpool.connect(address).model("m", {"w": np.zeros(1)}, optimizer=gradpool.SGD())
    loader, now = iter(model.loader(size, BATCH)), model.pull()
    asked, given = [], []
    for i in range(batches):
        began = time.perf_counter()
        next(loader)
        # After a push of one batch the worker is given one more, and must ask for a second.
        (asked if i % 3 == 2 else given).append(1e6 * (time.perf_counter() - began))
        if i % 3 != 1:
            now = model.step({"w": [1]}, now.step)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return statistics.median(asked), statistics.median(given), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=30_000)
    batches = parser.parse_args().batches
    print(f"One worker takes {batches} shuffled batches of {BATCH}. Times are medians.")
    print(f"{'samples':>13} {'with a call':>14} {'with none':>12} {'daemon':>11} {'worker':>11}")
    for size in SIZES:
        command = [sys.executable, "-m", "gradpool", "serve", "--listen=127.0.0.1:0"]
        with serving(command) as daemon, multiprocessing.get_context("spawn").Pool(1) as pool:
            asked, given, worker = pool.apply(work, (daemon.address, size, batches))
            memory = (f"{kib / 1024:7.1f} MiB" for kib in (peak_kib(daemon.pid), worker))
            print(f"{size:>13,} {asked:>11.0f} us {given:>9.1f} us", *memory)


if __name__ == "__main__":
    main()
