"""ElasticSampler."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader

from gradpool.torch import DistributedOptimizer, ElasticSampler

from support import in_threads
from torch_support import loss_at, mlp

pytestmark = pytest.mark.usefixtures("server")

DATA = range(203)


class Worker:
    def __init__(self, loader_processes=0, **settings):
        self.net = mlp()
        inner = torch.optim.SGD(self.net.parameters())
        self.optimizer = DistributedOptimizer(inner, self.net, **settings)
        self.sampler = ElasticSampler(DATA, self.optimizer, part_size=8)
        self.loader = DataLoader(DATA, 5, sampler=self.sampler, num_workers=loader_processes)

    def train(self, batches=None):
        """The samples whose gradients counted."""
        seen = []
        for batch in itertools.islice(self.loader, batches):
            self.optimizer.zero_grad()
            loss_at(self.net, 0).backward()
            self.optimizer.step()
            seen += batch.tolist() * self.optimizer.accepted
        return seen


def test_workers_train_on_each_sample_once_an_epoch():
    def work(_):
        worker = Worker(start_quorum=3)
        with worker.optimizer:
            return worker.train(), worker.train()

    shares = in_threads(3, work)

    for epoch in zip(*shares, strict=True):
        assert sorted(itertools.chain(*epoch)) == list(DATA)
    assert all(first and first != second for first, second in shares)


def test_a_worker_with_no_part_does_not_hold_up_the_first_step():
    def work(_):
        worker = Worker(start_quorum=2)
        worker.loader = DataLoader(DATA, sampler=ElasticSampler(1, worker.optimizer))
        with worker.optimizer:
            return worker.train()

    assert sorted(in_threads(2, work)) == [[], [0]]


@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork")
@pytest.mark.parametrize("loader_processes", [0, 2])
def test_what_a_lost_worker_had_not_trained_on_goes_to_another(loader_processes):
    lost, heir = Worker(loader_processes), Worker()
    before = lost.train(batches=10)
    lost.optimizer.close()

    after = heir.train()

    assert set(before + after) == set(DATA)
    assert len(before + after) <= len(DATA) + 2 * 8


def test_a_late_worker_finds_finished_epochs_empty_until_the_job_is_rolled_back():
    first = Worker()
    start = first.optimizer.state_dict()
    assert sorted(first.train()) == list(DATA)
    assert Worker().train() == []

    first.optimizer.load_state_dict(start)
    first.sampler.set_epoch(0)

    assert sorted(first.train()) == list(DATA)


def test_a_peek_at_the_first_batch_loses_nothing():
    worker = Worker()
    next(iter(worker.loader))
    assert sorted(worker.train()) == list(DATA)


def test_a_live_worker_that_stops_drawing_does_not_hang_the_rest():
    idle, busy = Worker(lease=0.5), Worker(lease=0.5)
    next(iter(idle.sampler))
    assert len(busy.train()) >= len(DATA) - 8
