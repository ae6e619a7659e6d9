"""The PyTorch script that training.py times, the same under DDP and under gradpool."""

import itertools
import os
import random
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import gradpool.torch

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples" / "python"))
import fashion_mnist

WORKERS = 4
BATCH = 128  # Each worker's.
STEPS = 500
WARM_UP_STEPS = 20
RATE = 5e-3
SNAPSHOT_EVERY = 10
FIRST_SNAPSHOT = STEPS // 2  # The rate is still too high before that, and scoring takes time.
STALL_SECONDS = 0.2
STALL_SHARE = 0.25


@dataclass(frozen=True)
class Run:
    system: Literal["ddp", "grpc", "shm"]
    seed: int
    fault: Literal["none", "stall", "kill"] = "none"  # It is the last worker's.
    backups: int = 0
    steps: int = STEPS
    uses_loaders: bool = False  # Data.loaded gives the batches.


@dataclass
class Record:
    """What the first worker saw. Its weights are scored afterwards, off the clock."""

    times: dict[int, float] = field(default_factory=dict)  # Seconds from the start, by step.
    weights: dict[int, list[np.ndarray]] = field(default_factory=dict)
    failure: str = ""


class Data:
    def __init__(self) -> None:
        self.images, self.labels = map(torch.from_numpy, fashion_mnist.load("train"))
        self.test_images, self.test_labels = map(torch.from_numpy, fashion_mnist.load("t10k"))
        mean, deviation = self.images.mean(0), self.images.std()
        for images in (self.images, self.test_images):
            images.sub_(mean).div_(deviation)

    def batches(self, rank: int, seed: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """This worker's share of one shuffled epoch after another."""
        generator = torch.Generator().manual_seed(seed)
        while True:
            share = torch.randperm(len(self.labels), generator=generator)[rank::WORKERS]
            for indices in share.split(BATCH)[: len(share) // BATCH]:
                yield self.images.index_select(0, indices), self.labels[indices]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.images[index], self.labels[index]

    def __getitems__(self, indices: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """A whole batch at once, so that reading samples does not hide what a loader costs."""
        chosen = torch.tensor(indices)
        return self.images.index_select(0, chosen), self.labels[chosen]

    def loaded(self, rank: int, seed: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The two loaders take turns by epoch, so that a change in the machine's pace hits both."""
        options: dict[str, Any] = {"batch_size": BATCH, "drop_last": True, "collate_fn": tuple}
        sampler = DistributedSampler[Any](self, WORKERS, rank, seed=seed)
        plain = DataLoader(self, sampler=sampler, **options)
        elastic = gradpool.torch.ElasticLoader(self, seed=seed, **options)
        for epoch in itertools.count():
            sampler.set_epoch(epoch)
            yield from elastic if is_elastic(epoch) else plain

    @torch.no_grad()
    def accuracy(self, weights: list[np.ndarray]) -> float:
        net = make_net()
        for parameter, values in zip(net.parameters(), weights, strict=True):
            parameter.copy_(torch.from_numpy(values))
        return (net(self.test_images).argmax(1) == self.test_labels).double().mean().item()


def is_elastic(epoch: int) -> bool:
    """Of each pair of epochs one is, the second and the first in turn."""
    return epoch % 4 in (1, 2)


def make_net() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def make_optimizer(net: nn.Module) -> torch.optim.Optimizer:
    """Fused, which is PyTorch's fastest."""
    return torch.optim.Adam(net.parameters(), lr=RATE, fused=True)


class Worker:
    """Making one is the start-up, which is not timed."""

    def __init__(self, run: Run, rank: int, address: str, data: Data) -> None:
        self.run, self.rank = run, rank
        self.batches = data.batches(rank, run.seed)
        torch.manual_seed(run.seed)
        self.net = self.forward = make_net()
        self.optimizer = make_optimizer(self.net)
        if run.system == "ddp":
            dist.init_process_group("gloo", address, world_size=WORKERS, rank=rank)
            self.forward = nn.parallel.DistributedDataParallel(
                self.net, gradient_as_bucket_view=True
            )
        else:
            self.optimizer = gradpool.torch.DistributedOptimizer(
                self.optimizer,
                self.net,
                address=address,
                transport=run.system,
                compression="none",
                backups=run.backups,
                start_quorum=WORKERS,
            )
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: max(0, min((step + 1) / WARM_UP_STEPS, 1 - step / STEPS))
        )
        if run.system != "ddp":
            self.optimizer.attach(self.scheduler)
        # DDP rebuilds its buckets in the second pass.
        for _ in range(2):
            self.compute_gradients()
        if run.uses_loaders:
            self.batches = data.loaded(rank, run.seed)

    def compute_gradients(self) -> None:
        images, labels = next(self.batches)
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.forward(images), labels).backward()

    def suffer(self, step: int, chance: random.Random) -> None:
        if self.run.fault == "stall" and chance.random() < STALL_SHARE:
            time.sleep(STALL_SECONDS)
        if self.run.fault == "kill" and step >= self.run.steps // 2:
            os.kill(os.getpid(), signal.SIGKILL)

    def train(self, began: float, record: Record) -> None:
        chance = random.Random(self.run.seed)
        step = 0
        while step < self.run.steps:
            if self.rank == WORKERS - 1:
                self.suffer(step, chance)
            self.compute_gradients()
            self.optimizer.step()
            self.scheduler.step()
            before, step = step, self.scheduler.last_epoch
            if self.rank == 0:
                record.times[step] = time.monotonic() - began
                is_due = step // SNAPSHOT_EVERY > before // SNAPSHOT_EVERY
                if is_due and step >= FIRST_SNAPSHOT and not self.run.uses_loaders:
                    record.weights[step] = [
                        p.detach().numpy().copy() for p in self.net.parameters()
                    ]

    def close(self) -> None:
        if self.run.system != "ddp":
            self.optimizer.close()
