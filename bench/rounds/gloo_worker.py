"""A worker that all-reduces with Gloo and updates its own weights, as DDP does on CPUs.

gloo_worker.py RANK WORKERS
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator

import torch
from torch import distributed

from rounds import workload
from rounds.job import Job
from rounds.worker import Worker, obey_orders

STORE = "tcp://127.0.0.1:7500"  # The network namespace is the benchmark's own.

# An all-reduce overwrites the gradient. Writing it again would take cores from the workers that are
# being timed, so it is left to grow for this many rounds, and the step shrinks to match.
ROUNDS_PER_GRADIENT = 12


class Gloo(Worker):
    def __init__(self, job: Job, rank: int) -> None:
        self.job = job
        self.gradient = torch.from_numpy(workload.gradient(rank, job.floats))
        self.bucket = torch.zeros(job.floats)
        self.weights = torch.zeros(job.floats)

    def round(self, alpha: float) -> None:
        distributed.all_reduce(self.bucket)
        self.weights.add_(self.bucket, alpha=alpha)

    def rounds(self, count: int) -> Iterator[Callable[[], object]]:
        for done in range(count):
            reuses = done % ROUNDS_PER_GRADIENT
            if reuses == 0:
                self.bucket.copy_(self.gradient)
            yield functools.partial(self.round, -self.job.lr / self.job.workers ** (reuses + 1))

    def check(self, rounds: int) -> None:
        workload.check_weights(self.job, rounds, self.weights.numpy())

    def close(self) -> None:
        """The process group stays for the next job."""


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # As torchrun does.
    distributed.init_process_group(
        "gloo", init_method=STORE, rank=int(sys.argv[1]), world_size=int(sys.argv[2])
    )
    obey_orders(Gloo)
