"""Under torchrun: trains a net with DistributedDataParallel and with gradpool, and compares."""

import torch
import torch.distributed as dist
from torch import nn

import gradpool.torch

STEPS = 100
MAX_NORM = 0.5


def build():
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)
    ).double()
    return net, torch.optim.AdamW(net.parameters(), eps=1e-6)


def train(net, optimizer, scheduler, clip):
    generator = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(STEPS):
        images = torch.randn(8, 1, 6, 6, generator=generator, dtype=torch.float64)
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), images[:, 0, 2, :3].argmax(1)).backward()
        if clip:
            nn.utils.clip_grad_norm_(net.parameters(), MAX_NORM)
        optimizer.step()
        scheduler.step()


def one_cycle(optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.02, total_steps=STEPS)


dist.init_process_group("gloo")

theirs, optimizer = build()
# Each rank keeps its own statistics, so that their mean is what gradpool should have.
ddp = nn.parallel.DistributedDataParallel(theirs, broadcast_buffers=False)
train(ddp, optimizer, one_cycle(optimizer), clip=True)
for statistic in (theirs[1].running_mean, theirs[1].running_var):
    dist.all_reduce(statistic)
    statistic /= dist.get_world_size()

ours, optimizer = build()
optimizer = gradpool.torch.DistributedOptimizer(optimizer, ours, name="net", max_norm=MAX_NORM)
scheduler = one_cycle(optimizer)
optimizer.attach(scheduler)
train(ours, optimizer, scheduler, clip=False)

torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-8)
print(f"matched after {optimizer.global_step} steps of {optimizer.result.count} workers")
dist.destroy_process_group()
