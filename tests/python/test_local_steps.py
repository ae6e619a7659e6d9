"""Local steps: workers update their own weights, and the server merges them."""

import copy
import io
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import gradpool
from gradpool.torch import ElasticLoader, Embedding, LocalOptimizer

from support import PATIENCE, fails, in_threads, python, run, wait_until
from torch_support import assert_same_weights, loss_at, mlp, train

OUTER = {"lr": 0.7, "momentum": 0.9, "nesterov": True}
INNER = {
    "adamw": lambda net: [torch.optim.AdamW(net.parameters(), lr=0.02)],
    "two that the server lacks": lambda net: [
        torch.optim.Adamax(net[0].parameters(), lr=0.02),
        torch.optim.Rprop(net[2].parameters()),
    ],
}
MODES = {
    "lock-step": {},
    "overlapped": {"fragments": 2, "overlap": 2},
    "no wait": {"fragments": 3, "wait": False},
}


def local_step(net, optimizers, schedulers, seed, step):
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss_at(net, seed).backward()
    nn.utils.clip_grad_norm_(net.parameters(), 0.5)
    step()
    for scheduler in schedulers:
        scheduler.step()


def plain_diloco(make, weights, every, steps):
    shared = mlp()
    outer = torch.optim.SGD(shared.parameters(), **OUTER)
    nets = [mlp() for _ in weights]
    inner = [make(net) for net in nets]
    schedulers = [[torch.optim.lr_scheduler.ExponentialLR(o, 0.95) for o in own] for own in inner]
    for i in range(steps):
        for rank, (net, own) in enumerate(zip(nets, inner, strict=True)):
            step = lambda own=own: [optimizer.step() for optimizer in own]  # noqa: E731
            local_step(net, own, schedulers[rank], 100 * rank + i, step)
        if (i + 1) % every == 0 or i + 1 == steps:
            for parameter, *locals_ in zip(*(n.parameters() for n in [shared, *nets]), strict=True):
                pairs = zip(weights, locals_, strict=True)
                parameter.grad = sum(w * (parameter - p).detach() for w, p in pairs) / sum(weights)
            outer.step()
            for net in nets:
                net.load_state_dict(shared.state_dict())
    return shared


@pytest.mark.parametrize("make", INNER.values(), ids=INNER)
def test_lock_step_is_diloco(cluster, make):
    weights = [1, 2, 5]

    def work(rank):
        net = mlp()
        inner = make(net)
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.95) for o in inner]
        outer = gradpool.SGD(**OUTER)
        with LocalOptimizer(inner, net, every=4, outer=outer, start_quorum=3) as optimizer:
            for i in range(14):
                step = lambda: optimizer.step(weight=weights[rank], metrics={"rank": rank})  # noqa: E731
                local_step(net, [optimizer], schedulers, 100 * rank + i, step)
            assert (optimizer.global_step, optimizer.local_step) == (3, 14)
            assert optimizer.metrics == {"rank": pytest.approx(1.5)}
        return net

    expected = plain_diloco(make, weights, 4, 14)
    for net in in_threads(3, work):
        assert_same_weights(net, expected, rtol=0, atol=1e-10)


class LocalCounter:
    """Weight i of each of its three variables counts how often sample i was trained on."""

    def __init__(self, size, every=6, **options):
        self.net = nn.ParameterDict({name: torch.zeros(size) for name in "abc"})
        inner, outer = torch.optim.SGD(self.net.parameters(), lr=1), gradpool.SGD(lr=1)
        self.optimizer = LocalOptimizer(
            inner, self.net, every=every, outer=outer, reduction="sum", timeout=PATIENCE, **options
        )
        self.loader = ElasticLoader(range(size), 2, optimizer=self.optimizer)

    def train(self, batches, per_step=1):
        for count, batch in enumerate(batches, 1):
            sum(-counts[batch].sum() for counts in self.net.values()).backward()
            if count % per_step == 0:
                self.step()
        if self.net["a"].grad is not None:
            self.step()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def counts(self):
        return set(torch.cat(list(self.net.values())).tolist())


@pytest.mark.parametrize("per_step", [1, 3])
@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_counted_and_agreed_at_each_epochs_end(cluster, mode, per_step):
    def work(_):
        worker = LocalCounter(151, start_quorum=3, **mode)
        with worker.optimizer:
            for epoch in range(3):
                worker.train(worker.loader, per_step)
                assert worker.optimizer.model.info().epochs["data"].finished > epoch
                assert min(worker.counts()) == epoch + 1
        return worker.counts()

    assert in_threads(3, work) == [{3}] * 3


@pytest.mark.parametrize("wait", [True, False])
def test_counted_through_a_death_and_a_crash_of_the_daemon(cluster, spawn, wait):
    script = f"""
        import itertools, os
        from test_local_steps import LocalCounter
        worker = LocalCounter(200, wait={wait})
        batches = iter(worker.loader)
        worker.train(itertools.islice(batches, 16))
        os.kill(os.getpid(), 9)
    """
    assert spawn(*python(script), cwd=Path(__file__).parent).wait(PATIENCE) == -signal.SIGKILL
    worker = LocalCounter(200, wait=wait)

    def with_a_crash(batches):
        for count, batch in enumerate(batches):
            if count == 10:
                worker.optimizer.model.checkpoint("early")
            if count == 33:
                cluster.go_back_to("early")
            yield batch

    with worker.optimizer:
        worker.train(with_a_crash(worker.loader))
    assert worker.counts() == {1}


def test_with_no_wait_a_worker_trains_on_while_a_merge_waits_for_another(server):
    stuck, free = (LocalCounter(4, every=2, wait=False) for _ in range(2))
    stuck.train([[0]])
    free.train([[1]] * 50)
    assert free.optimizer.global_step == 0
    assert free.net["a"].tolist() == [0, 50, 0, 0]
    in_threads(2, lambda rank: (stuck, free)[rank].optimizer.leave())
    stuck.optimizer.close()
    assert stuck.net["a"].tolist() == [1, 50, 0, 0]


@pytest.mark.parametrize("wait", [True, False])
def test_a_push_that_is_late_keeps_its_progress_for_the_next_merge(server, wait):
    late, prompt = (LocalCounter(2, every=2, wait=wait, quorum=1) for _ in range(2))
    late.train([[0]])
    prompt.train([[1]] * 4)
    prompt.optimizer.close()
    late.train([[0]] * 2)
    late.optimizer.merge()
    assert late.optimizer.model.info().stale == 1
    assert late.net["b"].tolist() == [3, 4]


def wide_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 700), nn.BatchNorm1d(700), nn.Tanh(), nn.Linear(700, 2))


def test_int4_packs_both_ways_and_leaves_every_worker_the_jobs_bits(cluster):
    def job(name, compression):
        nets, together = [wide_net(), wide_net()], threading.Barrier(2)

        def work(rank):
            net, inner = nets[rank], torch.optim.SGD(nets[rank].parameters(), lr=0.003)
            options = {"compression": compression, "start_quorum": 2, "transport": "grpc"}
            with LocalOptimizer(inner, net, name, every=5, **options) as optimizer:
                together.wait(PATIENCE)
                before = bytes_moved()
                together.wait(PATIENCE)
                train(net, optimizer, range(100 * rank, 100 * rank + 60))
                together.wait(PATIENCE)
                moved = bytes_moved() - before
                together.wait(PATIENCE)
                jobs = optimizer.model.pull().variables
                for key, value in net.state_dict().items():
                    assert np.array_equal(value, jobs[key]), key
                return moved

        return in_threads(2, work)[0], loss_at(nets[0], 999).item()

    def bytes_moved():
        with gradpool.connect() as client:
            shards = client.info().shards
        return np.array([(shard.bytes_received, shard.bytes_sent) for shard in shards]).sum(0)

    (whole, whole_loss), (packed, packed_loss) = job("whole", None), job("packed", "int4")
    # Of the 7,700 floats, 3,500 are in tensors too small to pack.
    assert (packed < 0.75 * whole).all()
    assert packed_loss == pytest.approx(whole_loss, rel=0.05)
    assert packed_loss < loss_at(wide_net(), 999).item() / 2


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("net_first", [True, False])
def test_a_state_resumes_the_inner_and_the_outer_optimizer(server, net_first):
    def begin(name, seed):
        net = mlp(seed)
        return net, LocalOptimizer(INNER["two that the server lacks"](net), net, name, every=3)

    net, optimizer = begin("first", 0)
    train(net, optimizer, range(6))
    state = saved({"net": net.state_dict(), "optimizer": optimizer.state_dict()})
    train(net, optimizer, range(6, 12))

    other, resumed = begin("second", 1)
    loads = [(other, "net"), (resumed, "optimizer")]
    for target, key in loads if net_first else reversed(loads):
        target.load_state_dict(state[key])
    assert (resumed.global_step, resumed.local_step) == (2, 6)
    train(other, resumed, range(6, 12))
    assert_same_weights(other, net, rtol=0, atol=0)


def test_a_worker_that_restarts_joins_the_others_and_their_schedule(server):
    def begin():
        net = mlp()
        inner = torch.optim.SGD(net.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.5)
        optimizer = LocalOptimizer(inner, net, every=2)
        optimizer.attach(scheduler)
        return net, optimizer, scheduler

    net, optimizer, scheduler = begin()
    train(net, optimizer, range(2), scheduler)
    old, old_schedule = saved([optimizer.state_dict(), scheduler.state_dict()])
    train(net, optimizer, range(4), scheduler)

    late_net, late, late_scheduler = begin()
    assert late.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"] == 0.1 / 64
    with pytest.warns(gradpool.GradpoolWarning, match="others are training"):
        late.load_state_dict(old)
    late_scheduler.load_state_dict(old_schedule)
    assert (late.global_step, late.local_step) == (3, 6)
    assert late.param_groups[0]["lr"] == 0.1 / 64
    assert_same_weights(late_net, net, rtol=0, atol=0)


def test_weights_that_are_loaded_replace_the_jobs_and_are_no_progress(server):
    net, pretrained = mlp(0), mlp(1)
    optimizer = LocalOptimizer(torch.optim.SGD(net.parameters(), lr=0), net, every=2)
    net.load_state_dict(pretrained.state_dict())
    train(net, optimizer, range(4))
    assert_same_weights(net, pretrained)

    own = copy.deepcopy(net).state_dict()
    train(net, optimizer, range(1))
    net.load_state_dict(mlp(2).state_dict())
    net.load_state_dict(own)
    train(net, optimizer, range(1))
    assert optimizer.global_step == 3

    net.load_state_dict(mlp(3).state_dict())
    optimizer.close()
    assert_same_weights(net, mlp(3))
    with gradpool.connect() as client:
        assert np.array_equal(client.model("model").pull().variables["0.bias"], own["0.bias"])


def test_a_grad_scaler_works_as_with_the_plain_optimizer(server):
    def scaled(wrap):
        net = mlp(dtype=torch.float32)
        optimizer = wrap(torch.optim.Adam(net.parameters(), lr=0.01), net)
        scaler = torch.amp.GradScaler("cpu")
        for i in range(6):
            optimizer.zero_grad()
            scaler.scale(loss_at(net, i) * (float("inf") if i == 2 else 1)).backward()
            if i % 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return net

    local = scaled(lambda inner, net: LocalOptimizer(inner, net, every=3, outer=gradpool.SGD(lr=1)))
    assert_same_weights(local, scaled(lambda inner, _: inner))


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"calls": 1}

    def set_extra_state(self, state):
        pass


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lambda: nn.ModuleDict({"users": Embedding(2), "head": nn.Linear(2, 2)}), {}, "'users'"),
        (lambda: nn.ModuleDict({"odd": WithExtraState(2, 2)}), {}, "odd._extra_state"),
        (mlp, {"every": 0}, "every is 0"),
        (mlp, {"fragments": 5}, "fragments is 5.*4 variables"),
        (mlp, {"every": 4, "fragments": 2, "overlap": 3}, "overlap is 3"),
        (mlp, {"wait": False, "overlap": 1}, "overlap is for wait"),
        (mlp, {"target_weight": 8}, "target_weight"),
    ],
)
def test_what_cannot_work_is_refused_by_name(server, make, options, words):
    net = make()
    with pytest.raises(gradpool.Error, match=words):
        LocalOptimizer(torch.optim.SGD(net.parameters(), lr=1), net, **options)


def test_a_numpy_worker_has_an_update_of_its_own(connect):
    def work(rank):
        variables = {"layer": {"w": np.zeros(61)}, "b": np.zeros((), np.float32)}
        options = {"optimizer": gradpool.SGD(lr=1), "reduction": "sum", "start_quorum": 2}
        model = connect().model("m", variables, **options)
        with model.local_steps(every=4, fragments=2, wait=False) as local:
            w = local.variables["layer"]["w"]
            for batch in model.loader(61, batch_size=2):
                w[batch.indices] += 1
                local.variables["b"] = local.variables["b"] + len(batch.indices)
                local.step()
        return set(w.tolist()), float(local.variables["b"])

    assert in_threads(2, work) == [({1}, 61)] * 2


def test_a_variable_that_has_changed_its_shape_is_named(client):
    model = client.model("m", {"w": np.zeros(3)}, optimizer=gradpool.SGD(lr=1))
    local = model.local_steps(every=1)
    local.variables["w"] = np.ones(4)
    with fails("INVALID_ARGUMENT", r'"w" is float64\[4\], and must stay float64\[3\]'):
        local.step()
    local.variables["w"] = np.ones(3)
    local.close()
    assert model.pull().variables["w"].tolist() == [1, 1, 1]


def test_a_script_that_ends_without_close_loses_nothing(client):
    model = client.model("m", {"w": np.zeros(2)}, optimizer=gradpool.SGD(lr=1))
    script = """
        import gradpool
        local = gradpool.connect().model("m").local_steps(every=100)
        local.variables["w"] += 1
        local.step()
    """
    run(*python(script))
    wait_until(lambda: model.info().step == 1)
    assert model.pull().variables["w"].tolist() == [1, 1]
