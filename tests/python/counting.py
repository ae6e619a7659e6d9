"""Jobs in which weight i counts how often sample i was trained on."""

import copy
import itertools
import os
import random
import signal
import time
import warnings
from dataclasses import dataclass

import torch

import gradpool
from gradpool.torch import DistributedOptimizer, ElasticLoader

from support import PATIENCE


class Counter:
    """One worker."""

    def __init__(self, size, **settings):
        self.net = torch.nn.ParameterDict({"counts": torch.zeros(size)})
        plain = torch.optim.SGD(self.net.parameters(), lr=1)
        self.optimizer = DistributedOptimizer(
            plain, self.net, reduction="sum", timeout=PATIENCE, **settings
        )

    def loader(self, batch_size, data=None, **options):
        data = range(len(self.net.counts)) if data is None else data
        return ElasticLoader(data, batch_size, optimizer=self.optimizer, **options)

    def backward(self, batch):
        (-self.net.counts[batch].sum()).backward()

    def step(self, **options):
        self.optimizer.step(**options)
        self.optimizer.zero_grad()

    def train(self, batches, per_step=1):
        """Returns the batches."""
        seen = []
        for batch in batches:
            seen.append(batch.tolist())
            self.backward(batch)
            if len(seen) % per_step == 0:
                self.step()
        if self.net.counts.grad is not None:
            self.step()
        return seen

    def counts(self):
        """The set of the job's."""
        return set(self.optimizer.model.pull().variables["counts"].tolist())

    def save(self):
        optimizer = self.optimizer.state_dict()
        return copy.deepcopy((self.net.state_dict(), optimizer))

    def load(self, saved):
        self.net.load_state_dict(saved[0])
        self.optimizer.load_state_dict(saved[1])


def read_range(file):
    yield from range(*file)


def stream_of(lengths):
    ends = list(itertools.accumulate(lengths, initial=0))
    return gradpool.Stream(itertools.pairwise(ends), read_range)


@dataclass(frozen=True)
class Script:
    """What all the workers of one job have in common."""

    address: str
    lengths: list[int]  # Of a stream's files. Indexed data has their sum.
    is_stream: bool
    batch_size: int
    epochs: int
    per_step: int
    backups: int


@dataclass(frozen=True)
class Fate:
    """One worker's. The numbers count the batches that it has been handed."""

    seed: int = 0
    loader_processes: int = 0
    slowness: float = 0  # The longest that a batch takes, in seconds.
    is_killed_at: int | None = None
    quits_at: int | None = None
    leaves_at: int | None = None
    saves_and_loads_at: tuple[int, int] | None = None


def work(script, fate):
    """A worker's whole process."""
    warnings.simplefilter("ignore", gradpool.GradpoolWarning)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    size, chance, saved = sum(script.lengths), random.Random(fate.seed), None
    worker = Counter(size, address=script.address, backups=script.backups, lease=2)
    data = stream_of(script.lengths) if script.is_stream else None
    loader = worker.loader(script.batch_size, data, num_workers=fate.loader_processes)
    handed = itertools.count(1)

    def suffer(batches):
        nonlocal saved
        for batch, count in zip(batches, handed, strict=False):
            assert len(batch) in (script.batch_size, size % script.batch_size)
            time.sleep(chance.random() * fate.slowness)
            if count == fate.is_killed_at:
                os.kill(os.getpid(), signal.SIGKILL)
            if count == fate.quits_at:
                raise SystemExit
            if count == fate.leaves_at:
                worker.optimizer.leave()
            if fate.saves_and_loads_at and count == fate.saves_and_loads_at[0]:
                saved = worker.save()
            if fate.saves_and_loads_at and count == fate.saves_and_loads_at[1]:
                worker.load(saved)
            yield batch

    with worker.optimizer:
        for _ in range(script.epochs):
            worker.train(suffer(loader), script.per_step)
