"""DistributedOptimizer against plain PyTorch."""

import copy
import inspect
from functools import partial

import pytest
import torch
from torch import nn, optim

import gradpool
from gradpool.torch import DistributedOptimizer

from support import fails, in_threads
from torch_support import assert_same_weights, loss_at, mlp, train

pytestmark = pytest.mark.usefixtures("server")

OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1),
    "dampened": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5, weight_decay=0.01),
    "nesterov": partial(optim.SGD, lr=0.05, momentum=0.9, nesterov=True),
    "adam": partial(optim.Adam, lr=0.01, betas=(0.8, 0.99), weight_decay=0.01),
    "decoupled": partial(optim.Adam, lr=0.01, weight_decay=0.1, decoupled_weight_decay=True),
    "adamw": partial(optim.AdamW, lr=torch.tensor(0.01, dtype=torch.float64), foreach=False),
    "adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.01, initial_accumulator_value=0.1),
    "rmsprop": partial(optim.RMSprop, lr=0.003, momentum=0.5, centered=True),
    "amsgrad": partial(optim.AdamW, lr=0.01, betas=(0.8, 0.7), amsgrad=True),
    "radam": partial(optim.RAdam, lr=0.01, weight_decay=0.01),
    "radamw": partial(
        optim.RAdam, lr=0.01, betas=(0.8, 0.9), weight_decay=0.1, decoupled_weight_decay=True
    ),
    "lion": partial(gradpool.torch.Lion, lr=0.001, weight_decay=0.1),
}


def groups_of(net):
    return [
        {"params": net[0].parameters(), "schedule": "the user's own key"},
        {"params": net[2].parameters(), "lr": 0.002},
    ]


def sparse_loss(net, step):
    return net(torch.tensor([step % 7, 3, 3])).sub(1).square().sum()


def compare(net, make, steps=100, loss=loss_at, **tolerances):
    """Trains a copy of `net` in each way, and returns the wrapped optimizer."""
    plain = copy.deepcopy(net)
    train(plain, make(plain), range(steps), loss=loss)
    optimizer = DistributedOptimizer(make(net), net, name="net")
    train(net, optimizer, range(steps), loss=loss)
    assert_same_weights(net, plain, **tolerances)
    return optimizer


def test_nadam_matches_pytorch_in_float32_and_when_maximizing():
    options = {"maximize": True} if torch.__version__ >= "2.4" else {}
    compare(mlp(), lambda net: optim.NAdam(groups_of(net), **options), 20, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
def test_one_worker_matches_pytorch(kind, dtype, tolerance):
    if kind == "decoupled" and torch.__version__ < "2.7":
        pytest.skip("this PyTorch's Adam has no such option")
    optimizer = compare(
        mlp(dtype=dtype), lambda net: OPTIMIZERS[kind](groups_of(net)), atol=tolerance, rtol=0
    )
    assert isinstance(optimizer, optim.Optimizer)
    assert (optimizer.global_step, optimizer.accepted) == (100, True)


@pytest.mark.parametrize("decoupled", [False, True])
def test_nadam_matches_pytorch_while_its_momentum_changes(decoupled, request):
    # Or PyTorch would round the product of the momenta to float32.
    torch.set_default_dtype(torch.float64)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    nets = [mlp(dtype=torch.float64) for _ in range(2)]
    make = partial(
        optim.NAdam, weight_decay=0.1, momentum_decay=0.1, decoupled_weight_decay=decoupled
    )
    optimizers = [make(groups_of(nets[0])), DistributedOptimizer(make(groups_of(nets[1])), nets[1])]
    for net, optimizer in zip(nets, optimizers, strict=True):
        for step in range(40):
            optimizer.param_groups[0]["betas"] = (0.99 - step / 100, 0.99)
            train(net, optimizer, [step])
    assert_same_weights(*nets, atol=1e-10, rtol=0)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_maximize_matches_pytorch(kind):
    if "maximize" not in inspect.signature(OPTIMIZERS[kind].func).parameters or kind == "decoupled":
        pytest.skip("this optimizer has no such option, or is AdamW")
    net = mlp(dtype=torch.float64)
    compare(net, lambda net: OPTIMIZERS[kind](groups_of(net), maximize=True), 5, atol=1e-7, rtol=0)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    "kind",
    [
        partial(optim.SparseAdam, maximize=True),
        optim.SparseAdam,
        optim.Adagrad,
        partial(optim.SGD, momentum=0.5),
    ],
)
def test_sparse_gradients_match_pytorch(kind):
    net = nn.Embedding(10, 3, sparse=True).double()
    compare(net, lambda net: kind(list(net.parameters()), lr=0.01), loss=sparse_loss)


def test_unused_frozen_and_tied_parameters_and_buffers_match_pytorch():
    layers = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 2)]
    net = nn.Sequential(*layers).double()
    net[2].weight = net[0].weight
    net[3].bias.requires_grad = False
    net.unused = nn.Parameter(torch.ones(2).double())
    net.register_buffer("mask", torch.tensor([0, -torch.inf]))
    net.register_buffer("bytes", torch.tensor([1, 200], dtype=torch.uint8))
    compare(net, lambda net: optim.AdamW(net.parameters(), lr=0.01, eps=1e-3), steps=20)


def test_accumulated_gradients_clipping_and_closures_match_pytorch():
    def fit(net, optimizer):
        def closure():
            optimizer.zero_grad(set_to_none=False)
            for part in range(3):
                loss = loss_at(net, part)
                loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            return loss

        return [optimizer.step(closure).item() for _ in range(5)]

    plain, net = mlp(), mlp()
    expected = fit(plain, optim.SGD(plain.parameters(), lr=0.5))
    wrapped = DistributedOptimizer(optim.SGD(net.parameters(), lr=0.5), net)
    assert fit(net, wrapped) == pytest.approx(expected)


def test_workers_with_unequal_batches_match_one_process(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    x = torch.randn(7, 4).double()
    batches = x.split([1, 2, 4])

    def worker(rank):
        net = mlp()
        with DistributedOptimizer(optim.Adam(net.parameters()), net, max_norm=0.5) as optimizer:
            for _ in range(20):
                optimizer.zero_grad()
                net(batches[rank]).square().mean().backward()
                optimizer.step(weight=len(batches[rank]))
        return net

    plain = mlp()
    optimizer = optim.Adam(plain.parameters())
    for _ in range(20):
        optimizer.zero_grad()
        plain(x).square().mean().backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
    for net in in_threads(3, worker):
        assert_same_weights(net, plain)


def test_a_joiner_gets_the_current_weights_even_those_that_are_not_trained():
    first, second = mlp(seed=1), mlp(seed=2)
    optimizer = DistributedOptimizer(optim.SGD(first[2].parameters()), first, quorum=1)
    train(first, optimizer, range(3))
    assert list(optimizer.result.variables) == ["2.weight", "2.bias"]

    late = DistributedOptimizer(optim.SGD(second[2].parameters()), second, quorum=1)

    assert late.global_step == 3
    assert_same_weights(second, first)
    train(first, optimizer, range(1))
    train(second, late, range(1))
    assert (late.accepted, late.global_step) == (False, 4)
    assert_same_weights(second, first)


def test_two_optimizers_share_a_net():
    def fit(net, wrap):
        both = [
            wrap(optim.Adam(net[0].parameters()), "a"),
            wrap(optim.SGD(net[2].parameters()), "b"),
        ]
        for step in range(5):
            net.zero_grad()
            loss_at(net, step).backward()
            for optimizer in both:
                optimizer.step()

    plain, net, late = mlp(), mlp(), mlp(seed=5)
    fit(plain, lambda optimizer, _: optimizer)
    fit(net, lambda optimizer, name: DistributedOptimizer(optimizer, net, name))
    assert_same_weights(net, plain)

    with (
        DistributedOptimizer(optim.Adam(late[0].parameters()), late, "a"),
        DistributedOptimizer(optim.SGD(late[2].parameters()), late, "b"),
    ):
        assert_same_weights(late, plain)


class HomeMade(optim.SGD):
    def step(self, closure=None):
        pass


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (optim.Adamax, "Adamax.*SGD, Adam, AdamW, SparseAdam, Adagrad, RMSprop"),
        (HomeMade, "HomeMade"),
        (partial(optim.Adam, differentiable=True), "no differentiable.*betas"),
    ],
)
def test_what_the_server_lacks_is_an_error_that_lists_what_it_has(make, message):
    net = mlp()
    with fails("INVALID_ARGUMENT", message):
        DistributedOptimizer(make(net.parameters()), net)


def test_later_changes_to_the_groups_take_effect_or_are_refused():
    net = mlp()
    optimizer = DistributedOptimizer(optim.SGD(net.parameters(), lr=0.1), net)
    optimizer.param_groups[0]["lr"] = 0
    train(net, optimizer, range(2))
    assert_same_weights(net, mlp())

    with fails("FAILED_PRECONDITION", "requires_grad=False"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    optimizer.param_groups[0]["differentiable"] = True
    with fails("INVALID_ARGUMENT", "differentiable"):
        optimizer.step()


def test_a_job_resumes_whose_groups_were_stored_before_they_had_some_options():
    def make(net):
        return optim.AdamW(groups_of(net), lr=0.01)

    net = mlp()
    older = gradpool.Group(["2.weight", "2.bias"], lr=0.002, betas=(0.9, 0.999), weight_decay=0.01)
    with gradpool.connect() as client:
        variables = {name: value.numpy() for name, value in net.state_dict().items()}
        groups = {"param_groups[1]": older}
        client.model("net", variables, optimizer=gradpool.AdamW(lr=0.01), groups=groups)
    assert compare(net, make, steps=3).state_dict()["param_groups"][1]["amsgrad"] is False


def test_lion_matches_the_servers_on_complex_weights():
    def loss(net, step):
        return (net.weight * (step + 1j)).sin().abs().sum()

    net = nn.Linear(2, 2, bias=False, dtype=torch.complex128)
    compare(net, lambda net: gradpool.torch.Lion(net.parameters(), lr=0.01), 5, loss=loss)


def test_a_joiner_with_other_rates_is_warned_and_changes_nothing():
    first, second = mlp(), mlp()
    with DistributedOptimizer(optim.SGD(first.parameters(), lr=0), first):
        with pytest.warns(gradpool.GradpoolWarning, match="lr is 0 on the server, but 1 here"):
            optimizer = DistributedOptimizer(optim.SGD(second.parameters(), lr=1), second)
        train(second, optimizer, range(1))
    assert_same_weights(second, first)


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_and_autocast_match_pytorch(unscale_first):
    def fit(net, optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        for step in range(12):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_at(net, step)
            scaler.scale(loss).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    plain, net = mlp(dtype=torch.float32), mlp(dtype=torch.float32)
    scale = fit(plain, optim.SGD(plain.parameters(), lr=0.1))
    assert scale < 2**20
    assert fit(net, DistributedOptimizer(optim.SGD(net.parameters(), lr=0.1), net)) == scale
    assert_same_weights(net, plain, atol=1e-3, rtol=0)


def test_an_overflow_holds_up_nobody():
    def worker(rank):
        net = mlp(dtype=torch.float32)
        optimizer = DistributedOptimizer(optim.SGD(net.parameters(), lr=0.1), net, quorum=2)
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(loss_at(net, 0) * (torch.inf if rank else 1)).backward()
        scaler.step(optimizer)
        return net, optimizer.accepted

    plain = mlp(dtype=torch.float32)
    train(plain, optim.SGD(plain.parameters(), lr=0.1), range(1))
    nets, accepted = zip(*in_threads(2, worker), strict=True)
    assert accepted == (True, False)
    for net in nets:
        assert_same_weights(net, plain)


def test_bfloat16_parameters_follow_float32_ones():
    net = mlp(dtype=torch.bfloat16)
    plain = copy.deepcopy(net).float()
    train(plain, optim.SGD(plain.parameters(), lr=0.01), range(30))
    train(net, DistributedOptimizer(optim.SGD(net.parameters(), lr=0.01), net), range(30))
    assert_same_weights(net.float(), plain, atol=0.01, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_parameters_on_a_gpu_match_pytorch():
    net = nn.Sequential(nn.BatchNorm1d(4).double(), mlp()).cuda()
    optimizer = compare(net, lambda net: optim.Adam(net.parameters(), lr=0.01))
    net[0].weight.data.add_(1)
    with pytest.warns(gradpool.GradpoolWarning, match="0.weight"):
        optimizer.pull()
