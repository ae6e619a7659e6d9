"""What a round consists of. Worker processes get it as JSON."""

import argparse
import re
from dataclasses import dataclass

SPARSE = "sparse"

_UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "KB": 10**3, "MB": 10**6, "GB": 10**9}


@dataclass(frozen=True)
class Job:
    """Dense rounds apply SGD to the mean gradient, and sparse ones Adagrad to the sum."""

    workers: int
    floats: int  # In each worker's gradient.
    tensors: int = 1  # That a dense gradient is divided into.
    table_rows: int = 0  # With any, the round is sparse.
    width: int = 64  # Of a row.
    lr: float = 2**-6  # A power of two keeps dense weights exact.
    initial_accumulator: float = 0.1
    address: str = ""
    transport: str = "grpc"
    compression: str = "none"
    own_buffers: bool = False


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def bytes_of(size: str) -> int:
    match = re.fullmatch(rf"([1-9]\d*)({'|'.join(_UNITS)})", size)
    if not match:
        raise argparse.ArgumentTypeError(f"{size!r} is not a size such as 4KiB or 100MB")
    return int(match[1]) * _UNITS[match[2]]


def job_of(size: str, workers: int) -> Job:
    """`size` is that of a gradient, or SPARSE."""
    if size == SPARSE:
        return Job(workers, floats=16_384 * Job.width, table_rows=1_000_000)
    return Job(workers, floats=bytes_of(size) // 4)


def spelled(size: str) -> str:
    """With a space before the unit."""
    return re.sub(r"(\d+)", r"\1 ", size)
