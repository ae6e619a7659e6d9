"""Small nets and training loops for the tests of gradpool.torch."""

import io
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from gradpool.torch import DistributedOptimizer

MOVES_STORAGE = pytest.mark.skipif(
    not hasattr(torch._C, "_storage_Use_Count"),
    reason="this PyTorch cannot tell whether a storage has views, so none is moved",
)


def mlp(seed=0, dtype=torch.float64):
    """Its weights come from a generator of its own, so that threads may call it."""
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(dtype)
    generator = torch.Generator().manual_seed(seed)
    for parameter in net.parameters():
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 2)
    return net


def loss_at(net, step):
    parameter = next(net.parameters())
    x = torch.randn(16, 4, generator=torch.Generator().manual_seed(step)).to(parameter)
    return (net(x) - x[:, :2].sin()).square().mean()


def train(net, optimizer, steps, scheduler=None, loss=loss_at):
    for step in steps:
        optimizer.zero_grad()
        loss(net, step).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def assert_same_weights(net, other, **tolerances):
    torch.testing.assert_close(net.state_dict(), other.state_dict(), **tolerances)


SCHEDULERS = {
    "step": partial(lr_scheduler.StepLR, step_size=3, gamma=0.5),
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=20),
    "lambda": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
    "one cycle": partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=4), lr_scheduler.ExponentialLR(o, 0.9)], [4]
    ),
    "chained": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(o), lr_scheduler.ExponentialLR(o, 0.9)]
    ),
}
ADAM = partial(optim.Adam, lr=0.01)
MOMENTUM = partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5)


class Job:
    """A net, its optimizer and its scheduler: plain, or wrapped if the model has a name."""

    def __init__(self, name=None, make=ADAM, schedule=None, seed=0, **settings):
        self.net = mlp(seed)
        self.optimizer = make(self.net.parameters())
        if name:
            self.optimizer = DistributedOptimizer(self.optimizer, self.net, name, **settings)
        self.scheduler = schedule and schedule(self.optimizer)
        if name and schedule:
            self.optimizer.attach(self.scheduler)

    def train(self, *steps):
        train(self.net, self.optimizer, range(*steps), self.scheduler)
        return self

    def parts(self):
        return {name: part for name, part in vars(self).items() if part}

    def save(self):
        file = io.BytesIO()
        torch.save({name: part.state_dict() for name, part in self.parts().items()}, file)
        return file.getvalue()

    def load(self, saved, order=("net", "optimizer", "scheduler")):
        # Before 2.4, the state of PyTorch's own OneCycleLR has a function in it.
        state = torch.load(io.BytesIO(saved), weights_only=torch.__version__ >= "2.4")
        for name in order:
            if name in state:
                self.parts()[name].load_state_dict(state[name])
        return self

    def rates(self):
        return [(group["lr"], group.get("betas")) for group in self.optimizer.param_groups]
