"""DistributedOptimizer over each transport, and with compression."""

import copy

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parameters_to_vector

import gradpool
from gradpool.torch import DistributedOptimizer

from support import fails, python, run
from torch_support import MOVES_STORAGE, assert_same_weights, loss_at, train

pytestmark = pytest.mark.usefixtures("server")

EXACTLY = {"atol": 0, "rtol": 0}
DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    ),
]


def wide_net(device="cpu"):
    """Its middle layer is large enough for shared memory and for compression to be used."""
    torch.manual_seed(0)
    layers = nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 2)
    return nn.Sequential(*layers).to(device)


def momentum(net):
    return optim.SGD(net.parameters(), lr=0.01, momentum=0.9)


def train_in_place(net, optimizer, steps):
    for step in steps:
        optimizer.zero_grad(set_to_none=False)
        loss_at(net, step).backward()
        optimizer.step()


def on_server(optimizer):
    variables = optimizer.model.pull().variables
    return {name: torch.from_numpy(array) for name, array in variables.items()}


def assert_holds(net, weights):
    torch.testing.assert_close(dict(net.state_dict()), weights, check_device=False, **EXACTLY)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("transport", ["grpc", "shm"])
def test_each_way_of_zeroing_matches_pytorch(transport, device):
    def fit(net, optimizer):
        train_in_place(net, optimizer, range(5))
        saved = net[2].weight.grad
        values = saved.clone()
        net[2].requires_grad_(False)  # Absent from here on, so momentum must not move it.
        train(net, optimizer, range(5, 8))
        net[2].requires_grad_(True)
        train(net, optimizer, range(8, 10))
        train_in_place(net, optimizer, range(10, 14))
        assert torch.equal(saved, values)

    plain, net = wide_net(device), wide_net(device)
    fit(plain, momentum(plain))
    fit(net, DistributedOptimizer(momentum(net), net, transport=transport))
    assert_same_weights(net, plain)


@MOVES_STORAGE
def test_lasting_gradients_move_into_buffers_unless_something_shares_their_memory():
    net = wide_net()
    own = np.zeros((256, 4), np.float32)
    net[0].weight.grad = torch.from_numpy(own)
    optimizer = DistributedOptimizer(momentum(net), net, transport="shm")
    loss_at(net, 0).backward()
    view, gradient = net[4].weight.grad.view(-1), net[2].weight.grad
    address = gradient.data_ptr()

    train_in_place(net, optimizer, range(4))

    assert net[2].weight.grad is gradient and gradient.data_ptr() != address
    assert torch.equal(view, net[4].weight.grad.view(-1))
    assert torch.equal(torch.from_numpy(own), net[0].weight.grad)


def test_a_forked_child_cannot_change_its_parents_gradients():
    code = """
        import os, torch, gradpool.torch
        net = torch.nn.Linear(256, 256)
        optimizer = gradpool.torch.DistributedOptimizer(
            torch.optim.SGD(net.parameters()), net, transport="shm")
        for _ in range(3):
            optimizer.zero_grad(set_to_none=False)
            net(torch.ones(256)).sum().backward()
            optimizer.step()
        if os.fork() == 0:
            net.weight.grad.numpy()[...] = 7
            os._exit(0)
        print(os.wait()[1], net.weight.grad.unique().tolist())
    """
    assert run(*python(code)) == "0 [1.0]\n"


@pytest.mark.parametrize(
    "move",
    [
        lambda weight: weight.share_memory_(),
        lambda weight: setattr(weight, "data", weight.data.clone()),
        lambda weight: setattr(weight, "data", weight.data.t().contiguous().t()),
    ],
)
def test_a_parameter_whose_memory_has_moved_goes_on_training(move):
    plain, net = wide_net(), wide_net()
    train(plain, momentum(plain), range(4))
    optimizer = DistributedOptimizer(momentum(net), net)
    train(net, optimizer, range(2))
    move(net[2].weight)
    train(net, optimizer, range(2, 4))
    assert_same_weights(net, plain)


def test_a_step_invalidates_a_backward_pass_as_in_pytorch():
    net = wide_net()
    optimizer = DistributedOptimizer(momentum(net), net)
    early = loss_at(net, 0)
    train(net, optimizer, range(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        early.backward()


def test_a_client_brings_its_own_transport_and_compression(client):
    net = wide_net()
    with fails("INVALID_ARGUMENT", "compression"):
        DistributedOptimizer(momentum(net), net, client=client, compression="int8")


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=["bfloat16", "float16"])
def rounded(request, device):
    """A net that holds rounded weights, its optimizer, and the server's exact weights."""
    net = wide_net(device)
    optimizer = DistributedOptimizer(momentum(net), net, compression=request.param)
    train(net, optimizer, range(3))
    exact = on_server(optimizer)
    weight, dtype = exact["2.weight"], getattr(torch, request.param)
    assert torch.equal(net[2].weight.cpu(), weight.to(dtype).float())
    assert not torch.equal(net[2].weight.cpu(), weight)
    return net, optimizer, exact


@pytest.mark.parametrize("action", ["pull", "publish", "state_dict"])
def test_rounding_is_no_edit_and_the_net_gets_the_exact_weights(rounded, action):
    net, optimizer, exact = rounded
    loss = loss_at(net, 3)
    getattr(optimizer, action)()
    loss.backward()
    assert_holds(net, exact)
    torch.testing.assert_close(on_server(optimizer), exact, **EXACTLY)
    optimizer.step()
    assert optimizer.accepted


def test_a_checkpoint_has_the_exact_weights(rounded):
    net, optimizer, exact = rounded
    saved = copy.deepcopy({"net": net.state_dict(), "optimizer": optimizer.state_dict()})
    train(net, optimizer, range(3, 6))
    net.load_state_dict(saved["net"])
    optimizer.load_state_dict(saved["optimizer"])
    assert optimizer.global_step == 3
    torch.testing.assert_close(on_server(optimizer), exact, **EXACTLY)


def test_loading_only_the_optimizer_leaves_the_exact_weights(rounded):
    net, optimizer, _ = rounded
    saved = copy.deepcopy(optimizer.state_dict())
    train(net, optimizer, range(3, 6))
    exact = on_server(optimizer)
    optimizer.load_state_dict(saved)
    torch.testing.assert_close(on_server(optimizer), exact, **EXACTLY)


def test_loaded_weights_that_equal_the_rounded_ones_are_taken_as_they_are(rounded):
    net, optimizer, _ = rounded
    saved = copy.deepcopy(optimizer.state_dict())
    train(net, optimizer, range(3, 4))
    weights = {name: tensor.cpu().clone() for name, tensor in net.state_dict().items()}
    net.load_state_dict(weights)
    optimizer.load_state_dict(saved)
    torch.testing.assert_close(on_server(optimizer), weights, **EXACTLY)


@pytest.mark.parametrize("saves_first", [False, True])
@pytest.mark.parametrize("publishes", [False, True])
def test_an_edit_leaves_the_other_elements_exact(rounded, publishes, saves_first):
    net, optimizer, exact = rounded
    with torch.no_grad():
        net[2].weight[0] = exact["2.weight"][0] = 0.3
    if saves_first:
        optimizer.state_dict()
    if publishes:
        optimizer.publish()
    else:
        optimizer.pull()
    torch.testing.assert_close(on_server(optimizer), exact, **EXACTLY)
    assert_holds(net, exact)


def test_rounding_does_not_hide_that_the_job_has_moved_on(rounded, client):
    net, optimizer, exact = rounded
    model = client.model("model")
    state = model.state_dict()
    state["variables"]["2.weight"][0, 0] = exact["2.weight"][0, 0] = 5
    model.load_state_dict(state)
    with pytest.warns(gradpool.GradpoolWarning, match="moved on"):
        optimizer.state_dict()
    assert_holds(net, exact)


@pytest.mark.parametrize("compression", ["bfloat16", "int8"])
def test_training_with_compression_follows_pytorch(compression):
    plain, net = wide_net(), wide_net()
    train(plain, momentum(plain), range(30))
    optimizer = DistributedOptimizer(momentum(net), net, compression=compression)
    train(net, optimizer, range(30))
    optimizer.pull()
    start, goal, end = (parameters_to_vector(n.parameters()) for n in (wide_net(), plain, net))
    assert 0 < (end - goal).norm() < 0.1 * (start - goal).norm()


def test_top_k_matches_pytorch_with_error_feedback():
    plain, net = wide_net(), wide_net()
    optimizer = momentum(plain)
    unsent = {p: torch.zeros(p.numel()) for p in plain.parameters() if p.numel() >= 1024}

    def keep_the_greatest(*_):
        for parameter, rest in unsent.items():
            gradient = parameter.grad.view(-1)
            kept = rest.add_(gradient).abs().topk(len(rest) // 4).indices
            gradient.zero_()[kept] = rest[kept]
            rest[kept] = 0

    optimizer.register_step_pre_hook(keep_the_greatest)
    train(plain, optimizer, range(5))
    train(net, DistributedOptimizer(momentum(net), net, compression="top-k:0.25"), range(5))
    assert_same_weights(net, plain)
