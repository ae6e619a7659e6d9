"""Nets that are large enough for their parameters to be mapped onto the results."""

import copy
import gc
import os
import resource
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn, optim

from gradpool.torch import DistributedOptimizer

from support import fails, in_threads, python, run
from torch_support import MOVES_STORAGE, assert_same_weights, loss_at, train

pytestmark = pytest.mark.usefixtures("server")

TRANSPORTS = pytest.mark.parametrize("transport", ["shm", "network", "grpc"])


def large_net():
    torch.manual_seed(0)
    layers = nn.Linear(4, 700), nn.BatchNorm1d(700), nn.Linear(700, 700), nn.Linear(700, 2)
    return nn.Sequential(*layers)


def sgd(net):
    return optim.SGD([p for p in net.parameters() if p.requires_grad], lr=1e-3, momentum=0.9)


def is_mapped(tensor):
    """Whether it lies in a private mapping of a segment."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access, *_, name = line.removesuffix(" (deleted)").split()
        begin, end = (int(address, 16) for address in span.split("-"))
        if begin <= tensor.data_ptr() < end:
            return access == "rw-p" and name == "/memfd:gradpool"
    return False


def assert_as_on_the_server(net, optimizer):
    for name, value in optimizer.model.pull().variables.items():
        assert torch.equal(net.state_dict()[name], torch.from_numpy(value)), name


@TRANSPORTS
@pytest.mark.parametrize("has_frozen", [False, True])
@MOVES_STORAGE
def test_it_trains_as_in_pytorch_and_its_views_stay_good(transport, has_frozen):
    plain, net = large_net(), large_net()
    for one in (plain, net):
        one[0].requires_grad_(not has_frozen)
    train(plain, sgd(plain), range(6))
    optimizer = DistributedOptimizer(sgd(net), net, transport=transport)
    train(net, optimizer, range(1))
    view, state = net[2].weight.detach()[5], net.state_dict()
    for step in range(1, 6):
        train(net, optimizer, [step])
        optimizer.pull() if step % 2 else None
    assert is_mapped(net[2].weight) and optimizer._client.transport == transport
    assert_same_weights(net, plain)
    assert torch.equal(view, net[2].weight[5]) and torch.equal(state["3.bias"], net[3].bias)


@TRANSPORTS
@MOVES_STORAGE
def test_agreed_no_write_goes_unnoticed_or_comes_back_later(transport, tmp_path):
    net = large_net()
    optimizer = DistributedOptimizer(sgd(net), net, transport=transport)
    weights = net[2].weight.detach().numpy().reshape(-1)

    def read_from_a_file(place, value):
        (tmp_path / "value").write_bytes(weights.dtype.type(value).tobytes())
        with open(tmp_path / "value", "rb", buffering=0) as file:
            file.readinto(weights[place : place + 1])

    for turn in range(12):
        train(net, optimizer, range(turn % 3))
        place = [0, len(weights) - 1, 1024 * turn][turn % 3]
        (read_from_a_file if turn % 2 else weights.__setitem__)(place, turn / 64)
        optimizer.skip()
        assert weights[place] == turn / 64 and is_mapped(net[2].weight)
        assert_as_on_the_server(net, optimizer)
        train(net, optimizer, range(2))
        assert_as_on_the_server(net, optimizer)


@pytest.mark.parametrize("transport", ["shm", "network"])
@MOVES_STORAGE
def test_rounded_weights_are_mapped_too(transport):
    net = large_net()
    optimizer = DistributedOptimizer(sgd(net), net, transport=transport, compression="bfloat16")
    for _ in range(2):
        train(net, optimizer, range(3))
        exact = torch.from_numpy(optimizer.model.pull().variables["2.weight"])
        assert is_mapped(net[2].weight) and torch.equal(net[2].weight, exact.bfloat16().float())
        optimizer.pull()
        assert_as_on_the_server(net, optimizer)


@MOVES_STORAGE
def test_a_net_that_is_moved_in_inference_mode_can_be_trained():
    plain, net = large_net(), large_net()
    inner = sgd(net)
    with torch.inference_mode():
        optimizer = DistributedOptimizer(inner, net)
    train(net, optimizer, range(3))
    train(plain, sgd(plain), range(3))
    assert is_mapped(net[2].weight)
    assert_same_weights(net, plain)


def test_a_script_that_writes_to_all_its_weights_ends_up_with_copies_and_the_same_result():
    plain, net = large_net(), large_net()
    optimizers = sgd(plain), DistributedOptimizer(sgd(net), net)
    for step in range(8):
        for one, optimizer in zip((plain, net), optimizers, strict=True):
            one[2].weight.detach().clamp_(-0.03, 0.03)
            train(one, optimizer, [step])
    assert_same_weights(net, plain)
    faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    net[2].weight.detach().mul_(1)
    pages = net[2].weight.nbytes // resource.getpagesize()
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - faults < pages / 4


@MOVES_STORAGE
def test_after_its_optimizer_a_net_keeps_one_segment():
    def private_mappings():
        gc.collect()
        lines = Path("/proc/self/maps").read_text().splitlines()
        return sum(" rw-p " in line and "memfd:gradpool" in line for line in lines)

    before, net = private_mappings(), large_net()
    with DistributedOptimizer(sgd(net), net, transport="shm") as optimizer:
        train(net, optimizer, range(3))
        assert private_mappings() == before + 2
    assert private_mappings() == before + 1


@MOVES_STORAGE
def test_only_a_change_of_bits_breaks_a_backward_pass():
    net = large_net()
    before_wrapping = net[2].weight.square().sum()
    optimizer = DistributedOptimizer(sgd(net), net)
    optimizer.pull()
    before_wrapping.backward()
    early, untouched = net[2].weight.square().sum(), net[3].weight.square().sum()
    optimizer.step()
    assert is_mapped(net[2].weight)
    untouched.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        early.backward()


@pytest.mark.parametrize("share", ["view", "array", "from_numpy"])
def test_memory_that_something_else_refers_to_stays_where_it_is(share):
    net = large_net()
    if share == "from_numpy":
        other = net[2].weight.detach().numpy().copy()
        net[2].weight.data = torch.from_numpy(other)
    else:
        other = net[2].weight.detach()[:] if share == "view" else net[2].weight.detach().numpy()
    optimizer = DistributedOptimizer(sgd(net), net)
    train(net, optimizer, range(2))
    assert torch.equal(torch.as_tensor(other), net[2].weight)
    assert_as_on_the_server(net, optimizer)


def test_a_net_can_be_saved_moved_and_trained_on_without_its_optimizer(tmp_path):
    plain, net = large_net(), large_net()
    with DistributedOptimizer(sgd(net), net) as optimizer:
        train(net, optimizer, range(2))
        optimizer.result.variables["2.weight"][0] = 0
        assert_as_on_the_server(net, optimizer)
        net[3].weight.data = net[3].weight.data.clone()
        train(net, optimizer, range(2, 4))
    del optimizer
    train(plain, sgd(plain), range(4))
    safetensors.torch.save_file(net.state_dict(), tmp_path / "net")
    saved = copy.deepcopy(plain)
    saved.load_state_dict(safetensors.torch.load_file(tmp_path / "net"))
    assert_same_weights(saved, plain)
    for one in (plain, net):
        train(one, sgd(one), range(4, 6))
    assert_same_weights(net, plain)


def test_untorn_a_step_that_times_out_leaves_the_weights_alone(client):
    net = large_net().eval()
    optimizer = DistributedOptimizer(sgd(net), net, quorum=2)
    before = copy.deepcopy(dict(net.named_parameters()))
    loss_at(net, 0).backward()
    with fails("DEADLINE_EXCEEDED"):
        optimizer.step(timeout=0.2)
    assert client.model("model").step({"3.bias": [1, 1]}, 0).step == 1
    torch.testing.assert_close(dict(net.named_parameters()), before, rtol=0, atol=0)
    optimizer.pull()
    assert_as_on_the_server(net, optimizer)


def test_another_thread_may_read_the_weights_during_steps():
    net = large_net()
    optimizer = DistributedOptimizer(sgd(net), net)

    def read():
        while optimizer.global_step < 30:
            assert net[2].weight.detach().abs().sum(1).min() > 0

    in_threads(2, lambda turn: train(net, optimizer, range(30)) if turn else read())


def test_a_forked_child_keeps_the_weights_that_it_was_born_with():
    code = """
        import os, torch, gradpool.torch
        net = torch.nn.Linear(700, 700)
        optimizer = gradpool.torch.DistributedOptimizer(torch.optim.SGD(net.parameters()), net)
        def train():
            for _ in range(4):
                net(torch.ones(700)).sum().backward()
                optimizer.step()
        train()
        born_with, (wait, go) = net.weight.detach().numpy().tobytes(), os.pipe()
        if os.fork() == 0:
            os.read(wait, 1)
            is_same = net.weight.detach().numpy().tobytes() == born_with
            net.weight.detach().numpy()[...] = 7
            os._exit(0 if is_same else 1)
        train()
        os.write(go, b"+")
        status, jobs = os.wait()[1], optimizer.model.pull().variables["weight"]
        print(status, (net.weight.detach().numpy() == jobs).all(), jobs.tobytes() != born_with)
    """
    assert run(*python(code), env=os.environ | {"OMP_NUM_THREADS": "1"}) == "0 True True\n"
