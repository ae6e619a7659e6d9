"""Nets off the CPU: on a stand-in device, and on a GPU if there is one."""

import contextlib
import copy
from functools import partial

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


def two_layers(dtype):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3000), nn.Linear(3000, 2)).to(dtype)


def set_gradients(net, step):
    """The same bits on any device, as are the steps of SGD with a rate that is a power of two."""
    generator = torch.Generator().manual_seed(step)
    for parameter in net.parameters():
        parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter)


def after_steps(device, wrap, dtype=torch.float32):
    _devices._BUCKET_BYTES = 32 << 10
    ends = []
    for name, where in enumerate([device, "cpu"]):
        net = two_layers(dtype).to(where)
        optimizer = wrap(optim.SGD(net.parameters(), lr=2**-4), net, str(name))
        for step in range(13):
            set_gradients(net, step)
            optimizer.step()
        ends.append(on_host(net))
    return ends


@DEVICES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_merges_that_overlap_training_give_the_bits_that_they_do_on_the_cpu(crew, device, dtype):
    wrap = partial(LocalOptimizer, every=4, fragments=2, overlap=2)
    ((ours, cpus),) = crew.run(
        on_device, 1, check=after_steps, device=device, wrap=wrap, dtype=dtype
    )
    torch.testing.assert_close(ours, cpus, rtol=0, atol=0)


@DEVICES
@pytest.mark.parametrize("options", [{}, {"target_weight": 1}], ids=str)
def test_rounding_on_the_device_gives_the_bits_that_it_does_on_the_cpu(crew, device, options):
    wrap = partial(DistributedOptimizer, compression="bfloat16", **options)
    ((ours, cpus),) = crew.run(on_device, 1, check=after_steps, device=device, wrap=wrap)
    torch.testing.assert_close(ours, cpus, rtol=0, atol=0)


def bytes_of_a_step():
    moved = []
    with StandIn() as stand_in:
        for compression in ("none", "bfloat16"):
            net = two_layers(torch.float32).to(stand_in.device)
            inner = optim.SGD(net.parameters(), lr=0.1)
            optimizer = DistributedOptimizer(inner, net, compression, compression=compression)
            for step in range(2):
                set_gradients(net, step)
                stand_in.bytes_copied = 0
                optimizer.step()
            moved.append(stand_in.bytes_copied / sum(p.nbytes for p in net.parameters()))
    return moved


def test_with_bfloat16_half_the_bytes_cross_between_the_device_and_the_host(crew):
    assert crew.run(bytes_of_a_step, 1) == [[2, 1]]


def merges_behind_training():
    with StandIn() as stand_in:
        net = two_layers(torch.float32).to(stand_in.device)
        optimizer = LocalOptimizer(optim.SGD(net.parameters(), lr=0.1), net, every=4, overlap=3)
        set_gradients(net, 0)
        optimizer.step()
        stand_in.side_may_finish.clear()
        stand_in.waits = 0
        for _ in range(5):
            optimizer.step()
        while_held_up = optimizer.model.info().accepted
        stand_in.side_may_finish.set()
        optimizer.step()
        return while_held_up, optimizer.global_step, stand_in.waits


def test_local_steps_go_on_while_a_copy_is_under_way_and_never_wait_for_the_device(crew):
    assert crew.run(merges_behind_training, 1) == [(0, 1, 0)]


def leaves_the_device_during_a_merge(device):
    ends = []
    for name, where in enumerate([device, "cpu"]):
        net = two_layers(torch.float32).to(where)
        inner = optim.SGD(net.parameters(), lr=2**-4)
        optimizer = LocalOptimizer(inner, net, str(name), every=4, overlap=3)
        for step in range(5):
            set_gradients(net, step)
            optimizer.step()
        net.zero_grad()
        for parameter in net.parameters():
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().cpu()))
        optimizer.close()
        ends.append(on_host(net))
    return ends


@DEVICES
def test_a_net_that_leaves_its_device_during_a_merge_loses_nothing(crew, device):
    ((ours, cpus),) = crew.run(on_device, 1, check=leaves_the_device_during_a_merge, device=device)
    torch.testing.assert_close(ours, cpus, rtol=0, atol=0)
