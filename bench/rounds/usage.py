"""What a process takes from the machine."""

import contextlib
import ctypes
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SECONDS_BETWEEN_SAMPLES = 0.02


@dataclass
class Peaks:
    """Memory is in resident bytes. Shared memory counts in every process that has touched it."""

    threads: int = 0
    anonymous: int = 0
    shared: int = 0
    both: int = 0

    def sample(self, pid: int) -> None:
        status = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
        anonymous, shared = (int(status.get(key, 0)) * 1024 for key in ("RssAnon", "RssShmem"))
        self.threads = max(self.threads, int(status["Threads"]))
        self.anonymous = max(self.anonymous, anonymous)
        self.shared = max(self.shared, shared)
        self.both = max(self.both, anonymous + shared)


@contextlib.contextmanager
def watching(pid: int) -> Iterator[Peaks]:
    peaks = Peaks()
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(SECONDS_BETWEEN_SAMPLES):
            peaks.sample(pid)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        finished.set()
        watcher.join()
    peaks.sample(pid)


def cpu_seconds(pid: int) -> float:
    """Of all its threads so far. /proc counts only in hundredths of one."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, f"process {pid} has no CPU clock")
    return time.clock_gettime(clock.value)


def share_of_a_core(pid: int, seconds: float) -> float:
    """Over the next so many seconds."""
    before = cpu_seconds(pid)
    time.sleep(seconds)
    return (cpu_seconds(pid) - before) / seconds
