"""Small nets and training loops for the tests of gradpool.torch."""

import torch
from torch import nn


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
