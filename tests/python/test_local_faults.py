"""Local steps at their edges: short merges, timeouts, pauses, and jobs that go back."""

import os
import signal

import numpy as np
import pytest
import torch
from test_local_steps import LocalCounter, saved

import gradpool
from gradpool.torch import DistributedOptimizer, ElasticLoader, LocalOptimizer

from support import GRADPOOL, PATIENCE, fails, in_threads, wait_until
from torch_support import assert_same_weights, loss_at, mlp, train


def summing_model(client, size, **settings):
    variables = {name: np.zeros(size, np.float32) for name in "ab"}
    return client.model("m", variables, optimizer=gradpool.SGD(lr=1), **settings)


def test_a_short_merge_does_not_magnify_what_int4_left_out(connect):
    model = summing_model(connect(compression="int4"), 4096)
    step = np.random.default_rng(0).normal(size=4096)
    with model.local_steps(every=100) as local:
        for _ in range(101):
            local.variables["a"] += step
            local.step()
    error = model.pull().variables["a"] - 101 * step
    assert np.linalg.norm(error) < 0.1 * np.linalg.norm(101 * step)


@pytest.mark.parametrize("wait", [True, False])
def test_a_timeout_says_who_is_missing_and_loses_nothing(connect, wait):
    slow, prompt = (
        summing_model(connect(name), 1, reduction="sum").local_steps(every=2, wait=wait)
        for name in ("slow", "prompt")
    )
    for local in slow, prompt:
        local.variables["a"] += 1
        local.step()
    with fails("DEADLINE_EXCEEDED", "merge.*slow"):
        prompt.merge(timeout=0.05)
    slow.close()
    prompt.close()
    assert prompt.variables["a"] == [2]


def test_with_no_wait_the_loader_has_batches_while_the_daemon_is_frozen(spawn, monkeypatch):
    daemon = spawn(*GRADPOOL, "serve", "--listen", "127.0.0.1:0")
    monkeypatch.setenv("GRADPOOL_ADDRESS", daemon.stdout.readline().split()[-1])
    worker = LocalCounter(400, every=8, wait=False)
    batches = iter(worker.loader)
    # Wherever it is in a period, it has enough for another.
    for _ in range(8):
        worker.train([next(batches)])
        worker.optimizer.merge()
        os.kill(daemon.pid, signal.SIGSTOP)
        try:
            worker.train(next(batches) for _ in range(4))
        finally:
            os.kill(daemon.pid, signal.SIGCONT)
        worker.optimizer.merge()
    worker.train(batches)
    worker.optimizer.close()
    assert worker.counts() == {1}


def test_agreed_when_an_epochs_last_step_sends_a_merge(connect):
    model = connect().model("m", {"w": np.zeros(4)}, optimizer=gradpool.SGD(lr=0.5))
    local = model.local_steps(every=4, wait=False)
    for count, batch in enumerate(model.loader(4, batch_size=1), 1):
        local.variables["w"][batch.indices] += 1
        local.step()
        wait_until(lambda count=count: model.info().step == count // 4)
    assert local.variables["w"].tolist() == [0.5] * 4


def test_counted_when_a_worker_leaves_in_a_pass_and_comes_back(server):
    first, second = (LocalCounter(120, every=8, fragments=2) for _ in range(2))
    batches, others = iter(first.loader), iter(second.loader)
    first.train(next(batches) for _ in range(2))
    first.optimizer.leave()
    second.train(next(others) for _ in range(8))
    others.close()
    second.optimizer.close()
    first.train(batches)
    first.optimizer.close()
    assert first.counts() == {1}


def test_two_optimizers_of_one_loop_end_an_epoch_together(server):
    def work(_):
        nets = [mlp(), mlp()]
        options = {"start_quorum": 2, "timeout": PATIENCE}
        first, second = (
            LocalOptimizer(
                torch.optim.SGD(net.parameters(), lr=0.01), net, name, every=every, **options
            )
            for net, name, every in zip(nets, "gd", (4, 3), strict=True)
        )
        with first, second:
            for seed in ElasticLoader(range(15), 1, optimizer=first):
                train(nets[0], first, seed.tolist())
                train(nets[1], second, seed.tolist())
        return first.local_step, second.local_step

    assert set(in_threads(2, work)) == {(8, 8)}


def scheduled(name="model", **options):
    net = mlp()
    inner = torch.optim.SGD(net.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.9)
    optimizer = LocalOptimizer(inner, net, name, timeout=PATIENCE, **options)
    optimizer.attach(scheduler)
    return net, optimizer, scheduler


def assert_at(optimizer, local_step):
    assert optimizer.local_step == local_step
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * 0.9**local_step)


def test_the_schedule_goes_back_with_the_job(cluster):
    net, optimizer, scheduler = scheduled(every=8)
    for step in range(3):
        train(net, optimizer, [step], scheduler)
        optimizer.merge()
    optimizer.model.checkpoint("early")
    train(net, optimizer, range(16), scheduler)
    assert_at(optimizer, 19)
    cluster.go_back_to("early")
    optimizer.merge()
    assert_at(optimizer, 3)
    assert_at(scheduled(every=8)[1], 3)
    assert "gradpool.local_step" not in cluster.export()


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("workers", [1, 3])
def test_an_epoch_is_as_long_whoever_trains_on_it(server, workers, wait):
    def work(_):
        net, optimizer, _ = scheduled(every=4, fragments=2, wait=wait, start_quorum=3, start_wait=0)
        for seed in ElasticLoader(range(60), 1, optimizer=optimizer):
            train(net, optimizer, seed.tolist())
        assert_at(optimizer, 20)
        optimizer.close()

    in_threads(workers, work)


def test_a_plain_checkpoint_goes_on_at_its_place_in_the_schedule(server):
    plain_net = mlp(1)
    plain = torch.optim.SGD(plain_net.parameters(), lr=0.1)
    plain_scheduler = torch.optim.lr_scheduler.ExponentialLR(plain, 0.9)
    train(plain_net, plain, range(5), plain_scheduler)
    net_state, schedule = saved([plain_net.state_dict(), plain_scheduler.state_dict()])

    net, optimizer, scheduler = scheduled(every=2, outer=gradpool.SGD(lr=1))
    net.load_state_dict(net_state)
    scheduler.load_state_dict(schedule)
    assert_at(optimizer, 5)
    train(net, optimizer, range(5, 9), scheduler)
    train(plain_net, plain, range(5, 9), plain_scheduler)
    assert_at(optimizer, 9)
    assert_same_weights(net, plain_net)


def test_a_job_of_local_steps_goes_on_in_plain_ones(server):
    net, optimizer, _ = scheduled(every=2, outer=gradpool.SGD(lr=0.1))
    train(net, optimizer, range(4))
    optimizer.close()
    other = mlp(1)
    with DistributedOptimizer(torch.optim.SGD(other.parameters(), lr=0.1), other, "model") as plain:
        assert_same_weights(other, net)
        loss_at(other, 0).backward()
        plain.step()
        assert plain.global_step == 3
