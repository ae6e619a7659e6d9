"""Optimizers that share a net, and workers that change their own copy of it."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

import gradpool.torch
from gradpool.torch import DistributedOptimizer

from support import fails, in_threads, wait_until
from torch_support import Job, assert_same_weights, loss_at, mlp

pytestmark = pytest.mark.usefixtures("server")

warns = partial(pytest.warns, gradpool.GradpoolWarning)
ID = torch.tensor([1])


def wrap(part, net, name="net", **settings):
    return DistributedOptimizer(optim.SGD(part.parameters(), lr=0.1), net, name, **settings)


def with_table(**options):
    return nn.Sequential(gradpool.torch.Embedding(2, **options), nn.Linear(2, 1))


@pytest.mark.parametrize(
    ("order", "own"), [((0, 1), None), ((1, 0), None), ((0, 1), gradpool.SGD(lr=0.1))]
)
def test_a_table_lives_with_the_optimizer_that_trains_it(order, own):
    net = with_table(optimizer=own)
    optimizers = {i: wrap(net[i], net, f"part {i}") for i in order}
    expected = net[0](ID) - 0.1 * net[1].weight

    net(ID).sum().backward()
    for optimizer in optimizers.values():
        optimizer.step()

    torch.testing.assert_close(net[0](ID), expected)
    assert [optimizers[i].model.info().table_rows for i in (0, 1)] == [{"0": 1}, {}]


def test_a_table_has_one_open_owner():
    net = with_table()
    with wrap(net, net, "first"), fails("INVALID_ARGUMENT", "'0' belongs to another"):
        wrap(net, net, "second")
    heir = wrap(net, net, "second")
    net(ID)
    assert heir.model.info().table_rows == {"0": 1}


def test_a_table_whose_optimizer_is_gone_says_so():
    net = with_table(optimizer=gradpool.SGD())
    optimizer = wrap(net[1], net, "first")
    optimizer = wrap(net[1], net, "second")
    with optimizer, warns(match="'0' learns nothing"):
        net(ID).sum().backward()


def test_the_rows_of_a_plain_embedding_are_not_dropped_in_silence():
    plain = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 1))
    with pytest.raises(RuntimeError, match=r"Unexpected key.*0\.weight"):
        with_table().load_state_dict(plain.state_dict())


@pytest.mark.parametrize("order", ["GD", "DG"])
def test_a_gan_matches_pytorch_and_its_buffers_have_one_owner(order):
    def fit(net, optimizers):
        for step in range(3):
            fake = net.G(torch.arange(8.0).view(4, 2).add(step).sin())
            for name, loss in [("D", lambda f: net.D(f.detach())), ("G", lambda f: -net.D(f))]:
                optimizers[name].zero_grad()
                loss(fake).tanh().sum().backward()
                optimizers[name].step()

    generator = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False))
    net = nn.ModuleDict({"G": generator, "D": nn.Linear(2, 1)})
    plain, late = copy.deepcopy(net), copy.deepcopy(net)
    fit(plain, {name: optim.SGD(plain[name].parameters(), lr=0.1) for name in order})
    optimizers = {name: wrap(net[name], net, name) for name in order}
    fit(net, optimizers)

    assert_same_weights(net, plain)
    counts = [optimizers[name].model.pull().variables["G.1.num_batches_tracked"] for name in "GD"]
    assert counts == [3, 0]
    with wrap(late[order[0]], late, order[0]), wrap(late[order[1]], late, order[1]):
        assert_same_weights(late, plain)


def test_receiving_the_same_bits_does_not_break_a_backward_pass():
    net = nn.Sequential(nn.BatchNorm1d(4).double(), mlp()).eval()
    optimizer = wrap(net, net)
    loss = loss_at(net, 0)
    optimizer.pull()
    loss.backward()
    optimizer.step()
    assert optimizer.accepted


def test_workers_that_each_change_the_weights_lose_no_push():
    def worker(rank):
        net = nn.Embedding(100, 8, max_norm=1.0)
        accepted = 0
        with wrap(net, net, start_quorum=3) as optimizer:
            wait_until(lambda: joined.add(rank) or len(joined) == 3)
            for step in range(10):
                optimizer.zero_grad()
                net(torch.tensor([3 * step + rank])).sum().backward()
                optimizer.step()
                accepted += optimizer.accepted
        return accepted

    joined = set()
    assert in_threads(3, worker) == [10, 10, 10]


def test_a_local_change_drops_no_push_that_is_waiting(client):
    job = Job("net", quorum=1).train(1)
    job.optimizer.model.reconfigure(quorum=2)
    other = client.model("net")
    other.push({}, other.pull().step)
    job.net[0].bias.data.fill_(9)

    job.train(1, 2)

    assert (job.optimizer.accepted, job.optimizer.result.count) == (True, 2)
    assert job.net[0].bias.min() > 8


@pytest.mark.parametrize("call", ["pull", "skip"])
def test_a_change_to_a_buffer_is_not_replaced_in_silence(call):
    net = nn.BatchNorm1d(2)
    optimizer = wrap(net, net)
    net.running_mean.fill_(5)
    with warns(match="running_mean"):
        getattr(optimizer, call)()


def test_a_gradient_from_before_a_skip_is_stale():
    job = Job("net").train(1)
    loss_at(job.net, 1).backward()
    job.optimizer.skip()
    loss_at(job.net, 2).backward()
    job.optimizer.step()
    assert (job.optimizer.accepted, job.optimizer.global_step) == (False, 2)


def test_a_gradient_from_before_a_rollback_does_not_count():
    job = Job("net").train(1)
    saved = job.save()
    loss_at(job.train(1, 3).net, 3).backward()
    job.load(saved).optimizer.step()
    assert not job.optimizer.accepted
    assert_same_weights(job.net, Job().train(1).net)


@pytest.mark.parametrize(
    "clear", [lambda job: job.net.zero_grad(), lambda job: job.optimizer.zero_grad(False)]
)
def test_a_gradient_that_replaces_a_skipped_one_is_fresh(clear):
    job = Job("net")
    loss_at(job.net, 0).backward()
    job.optimizer.skip()
    clear(job)
    loss_at(job.net, 1).backward()
    job.optimizer.step()
    assert job.optimizer.accepted
