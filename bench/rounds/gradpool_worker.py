"""A worker that takes its rounds through the Python package."""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

import gradpool
from rounds import workload
from rounds.job import Job
from rounds.worker import Worker, obey_orders

MODEL = "rounds"
TABLE = "table"
ROWS_CREATED_AT_ONCE = 1 << 15


class Connected(Worker):
    def __init__(self, job: Job) -> None:
        self.job = job
        self.client = gradpool.connect(
            job.address, transport=job.transport, compression=job.compression
        )

    def check_transport(self) -> None:
        if self.client.transport != self.job.transport:
            raise RuntimeError(f"asked for {self.job.transport} and got {self.client.transport}")

    def close(self) -> None:
        self.client.close()


def zero_variables(job: Job) -> dict[str, np.ndarray]:
    """Their names sort in the order of their elements."""
    bounds = [job.floats * i // job.tensors for i in range(job.tensors + 1)]
    return {
        f"w{i:06}": np.zeros(end - begin, np.float32)
        for i, (begin, end) in enumerate(itertools.pairwise(bounds))
    }


class Dense(Connected):
    def __init__(self, job: Job, rank: int) -> None:
        super().__init__(job)
        if rank == 0:
            optimizer = gradpool.SGD(lr=job.lr)
            self.client.model(MODEL, zero_variables(job), optimizer=optimizer, quorum=job.workers)
        self.model = self.client.model(MODEL)
        self.gradients = self.model.gradient_buffers() if job.own_buffers else zero_variables(job)
        first = 0
        for _, buffer in sorted(self.gradients.items()):
            buffer[:] = workload.gradient(rank, buffer.size, first)
            first += buffer.size
        self.step = 0

    def round(self) -> None:
        now = self.model.step(self.gradients, self.step)
        self.step, self.weights = now.step, now.variables

    def rounds(self, count: int) -> Iterator[Callable[[], object]]:
        return itertools.repeat(self.round, count)

    def check(self, rounds: int) -> None:
        self.check_transport()
        parts = [part for _, part in sorted(self.weights.items())]
        workload.check_weights(self.job, rounds, np.concatenate(parts))


class Sparse(Connected):
    def __init__(self, job: Job, rank: int) -> None:
        super().__init__(job)
        self.rank = rank
        self.model = self.create() if rank == 0 else self.client.model(MODEL)
        self.gradient = workload.row_gradients(job, rank)
        self.step = 0

    def create(self) -> gradpool.Model:
        job = self.job
        model = self.client.model(
            MODEL,
            tables={TABLE: gradpool.Table(job.width, init="zeros")},
            optimizer=gradpool.Adagrad(job.lr, initial_accumulator_value=job.initial_accumulator),
            reduction="sum",
            quorum=job.workers,
        )
        ids = np.arange(job.table_rows)
        for first in range(0, ids.size, ROWS_CREATED_AT_ONCE):
            model.lookup({TABLE: ids[first : first + ROWS_CREATED_AT_ONCE]})
        if model.info().table_rows[TABLE] != job.table_rows:
            raise RuntimeError("the table lacks rows")
        return model

    def round(self, ids: np.ndarray) -> None:
        self.model.step({TABLE: gradpool.IndexedSlices(ids, self.gradient)}, self.step, names=[])
        found = self.model.lookup({TABLE: ids})
        self.step, self.rows = found.step, found.rows[TABLE]

    def rounds(self, count: int) -> Iterator[Callable[[], object]]:
        coming = [workload.rows_of(self.job, self.rank, self.step + i) for i in range(count)]
        return (functools.partial(self.round, ids) for ids in coming)

    def check(self, rounds: int) -> None:
        self.check_transport()
        workload.check_rows(self.job, rounds, self.rank, self.rows)


if __name__ == "__main__":
    obey_orders(lambda job, rank: (Sparse if job.table_rows else Dense)(job, rank))
