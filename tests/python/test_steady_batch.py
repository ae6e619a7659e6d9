"""target_weight: workers sum their gradients until the job has enough."""

import collections
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import gradpool
from gradpool.torch import DistributedOptimizer, ElasticLoader, Embedding

from counting import Counter
from support import PATIENCE, fails, in_threads, python, wait_until
from torch_support import assert_same_weights, mlp

SAMPLES = torch.randn(203, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def loss_of(net, indices):
    x = SAMPLES[indices]
    return (net(x) - x[:, :2].sin()).square().mean()


def adamw_with_schedule(net):
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.05)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def test_equals_one_process_on_the_joined_batches(cluster):
    def work(rank):
        net = mlp(rank)
        plain, scheduler = adamw_with_schedule(net)
        options = {"target_weight": 60, "start_quorum": 3, "max_norm": 0.5, "timeout": PATIENCE}
        with DistributedOptimizer(plain, net, **options) as optimizer:
            optimizer.attach(scheduler)
            start = {key: value.clone() for key, value in net.state_dict().items()}
            loader, seen = ElasticLoader(range(203), 5, optimizer=optimizer), []
            for _ in range(3):
                for batch in loader:
                    seen.append((optimizer.global_step, batch.tolist()))
                    optimizer.zero_grad()
                    loss_of(net, batch).backward()
                    optimizer.step(weight=len(batch))
                    assert optimizer.accepted
                    scheduler.step()
            return net, start, seen

    results = in_threads(3, work)
    joined = collections.defaultdict(list)
    for step, batch in (one for *_, seen in results for one in seen):
        joined[step] += batch
    assert sorted(i for batch in joined.values() for i in batch) == sorted([*range(203)] * 3)
    sizes = [len(joined[step]) for step in range(len(joined))]
    assert max(sizes) < 60 + 3 * 5
    left = 203
    for size in sizes:
        # A worker that has pushed may hold the last batches, for which the others cannot ask.
        assert size >= 60 or left - size <= 2 * 5, "only at an epoch's end is a step lighter"
        left = left - size or 203

    alone = mlp()
    alone.load_state_dict(results[0][1])
    optimizer, scheduler = adamw_with_schedule(alone)
    for step in range(len(joined)):
        optimizer.zero_grad()
        loss_of(alone, joined[step]).backward()
        nn.utils.clip_grad_norm_(alone.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    for net, *_ in results:
        assert_same_weights(net, alone, rtol=0, atol=1e-7)


def test_tables_and_buffers_go_with_the_sum(server):
    def run(name, per_step, **settings):
        torch.manual_seed(0)
        net = nn.Sequential(Embedding(3), nn.BatchNorm1d(3), nn.Linear(3, 1))
        plain = torch.optim.SGD(net.parameters(), lr=0.1)
        with DistributedOptimizer(plain, net, name, **settings) as optimizer:
            for i in range(12):
                (net(torch.arange(4) + i % 3).square().mean() / per_step).backward()
                if (i + 1) % per_step == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            assert optimizer.global_step == 4
            state = optimizer.model.state_dict()
            return state["variables"], state["tables"]["0"]["values"]

    torch.testing.assert_close(run("steady", 1, target_weight=3), run("accumulated", 3))


@pytest.mark.parametrize("per_step", [1, 3])
def test_counted_with_a_loop_that_accumulates_too(server, per_step):
    def work(_):
        worker = Counter(101, target_weight=4, start_quorum=3)
        loader = worker.loader(3)
        for _ in range(3):
            worker.train(loader, per_step)
        with worker.optimizer:
            return set(worker.net.counts.tolist())

    assert in_threads(3, work) == [{3}] * 3


def test_counted_while_workers_are_killed_with_a_sum_in_hand(cluster, spawn):
    script = """
        import os, sys
        from counting import Counter
        worker = Counter(120, target_weight=9)
        for count, batch in enumerate(worker.loader(2)):
            worker.backward(batch)
            worker.step()
            if count == int(sys.argv[1]):
                os.kill(os.getpid(), 9)
    """
    for last in (3, 12):
        assert (
            spawn(*python(script), last, cwd=Path(__file__).parent).wait(PATIENCE)
            == -signal.SIGKILL
        )
    survivor = Counter(120, target_weight=9)
    assert survivor.optimizer.global_step == 1
    survivor.train(survivor.loader(2))
    assert survivor.counts() == {1}


def numpy_model(client, **settings):
    variables = {"a": {"w": np.zeros(3, np.float32)}, "rows": np.zeros((4, 2), np.float32)}
    return client.model("m", variables, optimizer=gradpool.SGD(lr=1), **settings)


def test_a_step_that_only_sums_returns_the_same_weights(client):
    model = numpy_model(client, target_weight=8)
    rows = gradpool.IndexedSlices([1, 1], np.ones((2, 2), np.float32))
    first = model.step({"a": {"w": [1, 1, 1]}, "rows": rows}, 0, weight=2, metrics={"loss": 4})
    assert (first.accepted, first.reason, first.step) == (True, "summed", 0)
    first.variables["a"]["w"] += 9
    assert not model.step({}, 0, weight=2).variables["a"]["w"].any()
    assert model.info().num_accumulated == 0

    gradients = {"a": {"w": [2, 2, 2]}, "rows": np.ones((4, 2))}
    last = model.step(gradients, 0, weight=4, metrics={"loss": 1})
    assert (last.reason, last.step, last.weight, last.metrics) == ("", 1, 8, {"loss": 2})
    assert last.variables["a"]["w"].tolist() == [-1.25] * 3
    assert last.variables["rows"][:, 0].tolist() == [-0.5, -1, -0.5, -0.5]


@pytest.mark.parametrize(
    ("gradients", "weight", "words"),
    [
        ({"a": {"w": [1, np.nan, 1]}}, 1, "a::w.*NaN"),
        ({"a": {"w": [1, 1]}}, 1, r"a::w.*\[2\].*\[3\]"),
        ({"b": [1.0]}, 1, '"b"'),
        ({"rows": gradpool.IndexedSlices([4], [[1.0, 1.0]])}, 1, "rows"),
        ({}, -1, "weight"),
    ],
)
def test_a_bad_gradient_does_not_spoil_the_sum(client, gradients, weight, words):
    model = numpy_model(client, target_weight=2)
    model.step({"a": {"w": [1, 1, 1]}}, 0)
    with fails("INVALID_ARGUMENT", words):
        model.step(gradients, 0, weight=weight)
    assert model.step({"a": {"w": [3, 3, 3]}}, 0).variables["a"]["w"].tolist() == [-2] * 3


@pytest.mark.parametrize("how", ["leave", "close", "skip", "drop"])
def test_a_worker_that_stops_gives_what_it_has(connect, how):
    watcher, worker = numpy_model(connect(), target_weight=100), connect()
    models = [worker.model("m")]
    models[0].step({"a": {"w": [1, 1, 1]}}, 0)
    stop = {
        "leave": lambda: models[0].leave(),
        "close": worker.close,
        "skip": lambda: models[0].skip(0),
        "drop": models.clear,
    }
    stop[how]()
    assert watcher.pull(min_step=1).variables["a"]["w"].tolist() == [-1] * 3


def test_the_target_can_be_set_and_lifted_while_it_trains(connect):
    model, operator = numpy_model(connect()), numpy_model(connect())
    operator.reconfigure(target_weight=3)
    now = model.pull()
    steps = [(now := model.step({}, now.step)).step for _ in range(5)]
    assert steps == [1, 1, 1, 2, 2]
    operator.reconfigure(target_weight=None)
    now = model.step({}, now.step)
    assert now.weight == 2
    assert model.step({}, now.step).step == 4


def test_the_step_waits_for_a_batch_that_is_begun(connect):
    slow, fast = (numpy_model(connect(), target_weight=4) for _ in range(2))
    assert slow.step({}, 0).reason == "summed"
    waiting = fast.step_async({}, 0, weight=3)
    wait_until(lambda: slow.info().num_accumulated == 1)
    assert "weigh 3 of 4" in slow.info().waiting_for
    assert slow.step({}, 0).weight == waiting.result().weight == 5
