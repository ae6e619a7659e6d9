"""Nets off the CPU: on a stand-in device, and on a GPU if there is one."""

import contextlib
import copy

import pytest
import torch
from torch import nn, optim

import gradpool
from gradpool.torch import DistributedOptimizer, ElasticLoader, LocalOptimizer, _devices

from frameworks import assert_close
from torch_support import MOMENTUM, loss_at, mlp, train

pytest.importorskip("torch", "2.10")
from stand_in import StandIn

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = pytest.mark.parametrize("device", ["standin", pytest.param("cuda", marks=needs_gpu)])


def on_device(check, device, **options):
    with StandIn() if device == "standin" else contextlib.nullcontext():
        return check(torch.device(device, 0), **options)


def on_host(net):
    return {key: value.cpu() for key, value in net.state_dict().items()}


def trains_as_pytorch(device, is_local):
    _devices._BUCKET_BYTES = 64 << 10
    layers = nn.BatchNorm1d(4), nn.Linear(4, 5000), nn.Linear(5000, 4), mlp(0, torch.float32)
    plain = nn.Sequential(*layers)
    plain[3][0].requires_grad_(False)
    net = copy.deepcopy(plain).to(device)
    inner = optim.SGD([p for p in net.parameters() if p.requires_grad], lr=1e-3, momentum=0.9)
    if is_local:
        optimizer = LocalOptimizer(inner, net, every=2, outer=gradpool.SGD(lr=1))
    else:
        optimizer = DistributedOptimizer(inner, net)
    train(net, optimizer, range(6))
    train(plain, optim.SGD(plain.parameters(), lr=1e-3, momentum=0.9), range(6))
    return on_host(net), plain.state_dict(), optimizer.model.pull().variables


@DEVICES
@pytest.mark.parametrize("is_local", [False, True], ids=["synchronous", "local"])
def test_a_net_on_a_device_trains_as_in_pytorch(crew, device, is_local):
    options = {"check": trains_as_pytorch, "device": device, "is_local": is_local}
    ((weights, expected, jobs),) = crew.run(on_device, 1, **options)
    assert_close(weights, expected)
    assert_close({name: torch.from_numpy(value) for name, value in jobs.items()}, expected)


def edits(device, dtype):
    """Returns how many did not reach the job."""
    shapes = {"trained": (300, 70), "odd": (3,), "frozen": (41,)}
    net = nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})
    net = net.to(device, dtype)
    net.frozen.requires_grad_(False)
    optimizer = DistributedOptimizer(optim.SGD([net.trained, net.odd], lr=0), net)
    bits, missed = getattr(torch, f"int{8 * dtype.itemsize}"), 0
    for edit in range(200):
        name = list(shapes)[edit % 3]
        wanted = net[name].detach().cpu().flatten()
        places = torch.randperm(len(wanted))[:2]
        if edit % 2:
            wanted.view(bits)[places[0]] ^= 1
        else:
            wanted[places] = wanted[places.flip(0)]
        net[name].data.copy_(wanted.view(shapes[name]))
        optimizer.skip()
        missed += not torch.equal(net[name].detach().cpu().flatten(), wanted)
        missed += optimizer.model.pull([name]).variables[name].tobytes() != bytes(
            wanted.view(torch.uint8).tolist()
        )
    return missed


@DEVICES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_agreed_no_edit_goes_unnoticed_be_it_a_last_bit_or_a_swap(crew, device, dtype):
    assert crew.run(on_device, 1, check=edits, device=device, dtype=dtype) == [0]


def costs_of_a_step():
    costs = []
    with StandIn() as stand_in:
        for blocks in (2, 20):
            layers = [one for _ in range(blocks) for one in (nn.Linear(4, 4), nn.BatchNorm1d(4))]
            net = nn.Sequential(*layers, nn.Linear(4, 2)).to(stand_in.device)
            net[0].requires_grad_(False)
            with DistributedOptimizer(
                MOMENTUM(net[1:].parameters()), net, f"of {blocks}"
            ) as optimizer:
                for step in ElasticLoader(range(4), None):
                    optimizer.zero_grad(set_to_none=False)
                    loss_at(net, step).backward()
                    stand_in.waits = stand_in.copies = 0
                    optimizer.step()
                    cost = stand_in.waits, stand_in.copies
            costs.append(cost)
    return costs


def test_a_step_waits_and_copies_no_more_often_for_more_tensors(crew):
    ((few, many),) = crew.run(costs_of_a_step, 1)
    assert few == many
    assert 0 < many[0] <= 6
