"""group=: the ranks of a process group, under DDP or FSDP2, as one worker."""

import atexit
import contextlib
import copy
import os
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import gradpool
from gradpool.torch import DistributedOptimizer, ElasticLoader, LocalOptimizer

from counting import stream_of
from frameworks import assert_close, die, note, rank, wait_for_event
from torch_support import ADAM, SCHEDULERS, loss_at, mlp

pytest.importorskip("torch", "2.6")
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor

from ranks import WRAPPERS, Counts, join, run, whole_weights, wrap


def train(net, optimizer, steps, ranks, scheduler=None):
    """One process stands for all the `ranks`, or is one of them."""
    for step in steps:
        optimizer.zero_grad()
        sum(loss_at(net, 10 * step + one) for one in ranks).div(len(ranks)).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def alone(steps, ranks, schedule=None):
    net = mlp(0, torch.float32)
    optimizer = ADAM(net.parameters())
    train(net, optimizer, range(steps), range(ranks), schedule and schedule(optimizer))
    return net, optimizer


def synchronous(wrapper, **settings):
    net = wrap(mlp(0, torch.float32), wrapper)
    with join(ADAM(net.parameters()), net, **settings) as optimizer:
        scheduler = SCHEDULERS["sequential"](optimizer)
        optimizer.attach(scheduler)
        train(net, optimizer, range(8), [rank()], scheduler)
        assert (optimizer.global_step, optimizer.accepted) == (8, True)
        assert optimizer.result.weight == int(os.environ["WORLD_SIZE"])
        return whole_weights(net), scheduler.get_last_lr(), optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("wrapper", "sizes", "settings"),
    [
        ("ddp", [2, 2], {}),
        ("fsdp", [2, 2], {"transport": "grpc"}),
        pytest.param("fsdp", [3, 1], {"start_quorum": 2}, marks=pytest.mark.full),
        pytest.param("hsdp", [4], {}, marks=pytest.mark.full),
        ("none", [2, 1], {"start_quorum": 2}),
    ],
)
def test_groups_train_as_one_process_does(crew, wrapper, sizes, settings):
    net, optimizer = alone(8, sum(sizes), SCHEDULERS["sequential"])
    for weights, last_rates, rate in run(crew, synchronous, sizes, wrapper=wrapper, **settings):
        assert_close(weights, net.state_dict())
        assert [*last_rates, rate] == [pytest.approx(optimizer.param_groups[0]["lr"])] * 2


def traffic(wrapper, **options):
    torch.manual_seed(0)
    net = wrap(nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))), wrapper)
    optimizer = join(optim.SGD(net.parameters(), lr=0.1), net, **options)
    model, client, moved = optimizer.model, gradpool.connect(), []
    deposit, pull = model._deposit, model._pull

    def counted(arrays):
        moved.append(sum(array.nbytes for array in arrays.values()))
        return arrays

    model._deposit = lambda arrays, *rest: deposit(counted(arrays), *rest)
    model._pull = lambda *a, **k: (result := pull(*a, **k), counted(result.variables))[0]
    before = client.info().shards[0]
    dist.barrier()
    net(torch.ones(256)).sum().backward()
    optimizer.step()
    after = client.info().shards[0]
    totals = after.bytes_received - before.bytes_received, after.bytes_sent - before.bytes_sent
    return moved, totals, whole_weights(net)


@WRAPPERS
@pytest.mark.parametrize(("compression", "share"), [(None, 1), ("bfloat16", 0.5)])
def test_each_rank_moves_its_portion_and_no_more(crew, wrapper, compression, share):
    size = 4 * 257 * 256 * 4
    results = run(crew, traffic, [2], wrapper=wrapper, compression=compression)
    for moved, totals, weights in results:
        assert moved == [size / 2] * 2
        assert totals == pytest.approx([size * share] * 2, rel=0.01)
        torch.testing.assert_close(weights, results[0][2], rtol=0, atol=0)


def test_the_first_rank_moves_all_that_is_packed(crew):
    for moved, (received, _), _ in run(crew, traffic, [2], wrapper="fsdp", compression="int8"):
        assert len(moved) == 1, "it has offered a deposit, and pulled no portion"
        assert received == pytest.approx(4 * 257 * 256, rel=0.05)


def test_the_first_rank_moves_all_if_the_daemon_has_no_room_for_deposits(crew, monkeypatch):
    expected = run(crew, traffic, [2], wrapper="fsdp")[0][2]
    with gradpool.Server(max_memory=3_300_000) as server:
        monkeypatch.setenv("GRADPOOL_ADDRESS", server.address)
        for moved, _, weights in run(crew, traffic, [2], wrapper="fsdp"):
            assert len(moved) == 1, "it has offered a deposit, and pulled no portion"
            assert_close(weights, expected)


def count(wrapper, dies=None, per_step=1, is_stream=False, loading=None, local=None, **settings):
    """Weight i ends as the number of times that sample i was trained on."""
    net = wrap(Counts(53), wrapper)
    if local is not None:
        plain = optim.SGD(net.parameters(), lr=1)
        options = {"outer": gradpool.SGD(lr=1), "reduction": "sum", **local}
        optimizer = join(plain, net, LocalOptimizer, **options, **settings)
    else:
        optimizer = join(optim.SGD(net.parameters(), lr=1), net, reduction="sum", **settings)
    data = stream_of([11, 20, 3, 19]) if is_stream else range(53)
    loader = ElasticLoader(data, 3, **loading or {})
    with optimizer:
        for epoch in range(3):
            number = 0
            for number, batch in enumerate(loader, 1):
                is_last = number % per_step == 0
                if wrapper == "fsdp":
                    net.set_requires_gradient_sync(is_last)
                with (
                    net.no_sync() if wrapper == "ddp" and not is_last else contextlib.nullcontext()
                ):
                    net(batch).backward()
                if (rank(), epoch) == (dies, 1):
                    die()
                if is_last:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=epoch == 0)
            if number % per_step:
                optimizer.step()
                optimizer.zero_grad()
        assert loader.epoch == 3
    return whole_weights(net)["counts"].tolist()


def count_until_lost(**options):
    """The dead rank's partner hears of it from PyTorch or from gradpool."""
    try:
        return count(**options)
    except (RuntimeError, gradpool.UnavailableError):
        assert rank() // 2 == options["dies"] // 2
        die()


@pytest.mark.parametrize(
    "options",
    [
        {"wrapper": "ddp", "dies": 0},
        {"wrapper": "fsdp", "dies": 3, "loading": {"num_workers": 1}},
        pytest.param(
            {"wrapper": "fsdp", "dies": 2, "is_stream": True, "backups": 1}, marks=pytest.mark.full
        ),
        pytest.param({"wrapper": "ddp", "dies": 1, "per_step": 2}, marks=pytest.mark.full),
        pytest.param(
            {"wrapper": "fsdp", "dies": 1, "per_step": 2, "backups": 1}, marks=pytest.mark.full
        ),
        pytest.param({"wrapper": "fsdp", "dies": 0, "target_weight": 8}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_counted_with_one_of_two_groups_killed(crew, options):
    killed = {options["dies"], options["dies"] ^ 1}
    assert run(crew, count_until_lost, [2, 2], killed, **options) == [pytest.approx([3] * 53)] * 2


def test_counted_by_groups_of_three_and_one_on_a_cluster(crew, cluster):
    for counts in run(crew, count, [3, 1], wrapper="fsdp", start_quorum=2):
        assert counts == pytest.approx([3] * 53)


@pytest.mark.parametrize("local", [{"every": 2}, {"every": 2, "wait": False}], ids=str)
def test_counted_between_merges_with_one_of_two_groups_killed(crew, local):
    for counts in run(crew, count_until_lost, [2, 2], {2, 3}, wrapper="fsdp", dies=3, local=local):
        assert min(counts) > 0
    data = gradpool.connect().model("model").state_dict()["data"]["data"]
    assert (data["epochs"], data["lacking"]) == ([(0, 3)], [])


def diloco(wrapper):
    net = wrap(mlp(0, torch.float32), wrapper)
    inner = ADAM(net.parameters())
    optimizer = join(inner, net, LocalOptimizer, every=3, outer=gradpool.SGD(lr=0.7))
    scheduler = SCHEDULERS["step"](inner)
    optimizer.attach(scheduler)
    train(net, optimizer, range(6), [rank()], scheduler)
    assert (optimizer.global_step, optimizer.local_step) == (2, 6)
    weights = whole_weights(net)
    train(net, optimizer, range(6, 7), [rank()], scheduler)
    dist.destroy_process_group()
    atexit.register(lambda: optimizer)  # As a script's global lives to its end, with no close.
    return weights


@WRAPPERS
def test_groups_take_local_steps_as_diloco_does(crew, wrapper):
    nets = [mlp(0, torch.float32) for _ in range(2)]
    inners = [ADAM(net.parameters()) for net in nets]
    schedulers = [SCHEDULERS["step"](inner) for inner in inners]
    merged = []
    for steps in (range(3), range(3, 6), range(6, 7)):
        start = copy.deepcopy(nets[0].state_dict())
        for net, inner, scheduler, ranks in zip(
            nets, inners, schedulers, [(0, 1), (2, 3)], strict=True
        ):
            train(net, inner, steps, ranks, scheduler)
        ends = [net.state_dict() for net in nets]
        merged.append({k: v - 0.7 * (v - (ends[0][k] + ends[1][k]) / 2) for k, v in start.items()})
        for net in nets:
            net.load_state_dict(merged[-1])
    for weights in run(crew, diloco, [2, 2], wrapper=wrapper):
        assert_close(weights, merged[1])
    final = gradpool.connect().model("model").pull().variables
    assert_close({name: torch.from_numpy(value) for name, value in final.items()}, merged[2])


def resume(name, saves):
    net = wrap(mlp(0 if saves else 1, torch.float32), "fsdp")
    optimizer = join(ADAM(net.parameters()), net, name=name)
    if saves:
        train(net, optimizer, range(4), [0, 1])
    state = dict(zip(("net", "optimizer"), get_state_dict(net, optimizer), strict=True))
    if saves:
        dcp.save(state, checkpoint_id="saved")
        return optimizer.state_dict()["state"][0]["step"]
    dcp.load(state, checkpoint_id="saved")
    set_state_dict(
        net, optimizer, model_state_dict=state["net"], optim_state_dict=state["optimizer"]
    )
    train(net, optimizer, range(optimizer.global_step, 8), [0, 1])
    return whole_weights(net)


def test_a_distributed_checkpoint_resumes_in_a_group_of_another_size(crew):
    assert run(crew, resume, [2], name="first", saves=True) == [4, 4]
    for weights in run(crew, resume, [3], name="second", saves=False):
        assert_close(weights, alone(8, 2)[0].state_dict())


def edit_in_a_task(wrapper):
    net = wrap(nn.Sequential(mlp(0, torch.float32), nn.BatchNorm1d(2)), wrapper)
    optimizer = join(ADAM(net.parameters()), net)
    train(net, optimizer, range(2), [rank()])
    with torch.no_grad():
        net.eval()(torch.ones(1, 4))  # FSDP then keeps the parameters gathered.
    net.train()
    with optimizer.task("edit") as mine:
        if mine:
            bias = optimizer.param_groups[0]["params"][3].detach()
            # Under FSDP the first rank has no part of this element.
            if not isinstance(bias, DTensor):
                bias[1] = 7
            elif dist.get_rank() == 1:
                bias.to_local()[0] = 7
            optimizer.param_groups[0]["lr"] = 0.0
    train(net, optimizer, range(2, 4), [rank()])
    with torch.no_grad():
        output = net.eval()(torch.ones(1, 4))
    return mine, optimizer.claim("once"), whole_weights(net), output


@WRAPPERS
def test_agreed_after_a_task_that_every_rank_of_one_group_does(crew, wrapper):
    mine, claimed, weights, outputs = zip(
        *run(crew, edit_in_a_task, [2, 2], wrapper=wrapper), strict=True
    )
    for won in (mine, claimed):
        assert won in [(True, True, False, False), (False, False, True, True)]
    assert weights[0]["0.2.bias"][1] == 7
    for others in [*zip(weights, outputs, strict=True)]:
        torch.testing.assert_close(others, (weights[0], outputs[0]), rtol=0, atol=0)


def lora(seed):
    net = mlp(0, torch.float32)
    net[0].load_state_dict(mlp(seed, torch.float32)[0].state_dict())
    net[0].requires_grad_(False)
    net = wrap(net, "fsdp")
    try:
        optimizer = join(ADAM(net[2].parameters()), net, share_frozen=False, start_quorum=1)
    except gradpool.Error as error:
        return str(error)
    train(net, optimizer, range(1), [rank()])
    return sorted(optimizer.model.pull().variables)


def test_a_sharded_base_stays_out_of_the_job_and_is_compared_whole(crew):
    assert run(crew, lora, [2], seed=0) == [["2.bias", "2.weight"]] * 2
    assert run(crew, lora, [3], seed=0) == [["2.bias", "2.weight"]] * 3
    assert all("frozen base" in error for error in run(crew, lora, [2], seed=1))


def mistakes():
    net = wrap(mlp(0, torch.float32), "fsdp")
    with pytest.raises(gradpool.InvalidArgumentError, match="group="):
        DistributedOptimizer(ADAM(net.parameters()), net)
    meshes = [DeviceMesh("cpu", [one]) for one in range(2)]
    apart = fully_shard(mlp(), mesh=meshes[rank()])
    with pytest.raises(gradpool.InvalidArgumentError, match="mesh"):
        join(ADAM(apart.parameters()), apart)
    optimizer = join(ADAM(net.parameters()), net)
    with pytest.raises(FileNotFoundError):
        list(ElasticLoader(range(2), 1, False, collate_fn=lambda x: x[0] and os.stat("missing")))
    with pytest.raises(gradpool.Error, match=r"same calls.*pull.*publish"):
        optimizer.publish() if rank() else optimizer.pull()
    with pytest.raises(gradpool.InvalidArgumentError, match="weight"):
        optimizer.step(weight="heavy" if rank() else 1)
    (loss_at(net, 0) * (torch.nan if rank() else 1)).backward()
    with pytest.raises(gradpool.InvalidArgumentError, match="NaN"):
        optimizer.step()
    optimizer.zero_grad()
    loss_at(net, 0).backward()
    optimizer.step(weight=1 + 2 * rank(), metrics={"rank": rank()})
    assert (optimizer.global_step, optimizer.result.metrics) == (1, {"rank": 0.75})
    if rank() == 1:
        with pytest.raises(ZeroDivisionError), optimizer:
            raise ZeroDivisionError
        wait_for_event("told")
    else:
        with pytest.raises(gradpool.Error, match="close"):
            optimizer.pull()
        with pytest.raises(gradpool.UnavailableError, match="lost a rank"):
            optimizer.pull()
        note("told", None)


def test_a_mistake_on_one_rank_is_an_error_on_all(crew):
    run(crew, mistakes, [2])


def saves_behind_the_job(wrapper):
    net = wrap(Counts(2), wrapper)
    optimizer = join(optim.SGD(net.parameters(), lr=1, momentum=1), net, quorum=1)
    if rank() == 0:
        gradpool.connect().model("model").step({"counts": torch.ones(2)}, 0)
    dist.barrier()
    with pytest.warns(gradpool.GradpoolWarning) if rank() == 0 else contextlib.nullcontext():
        weights, state = get_state_dict(net, optimizer)
    if wrapper == "ddp" and rank() == 1:
        assert optimizer.state_dict()["state"][0]["momentum_buffer"].tolist() == [1, 1]
    tensors = weights["counts"], state["state"]["counts"]["momentum_buffer"]
    return [(t.full_tensor() if wrapper == "fsdp" else t).tolist() for t in tensors]


@WRAPPERS
def test_untorn_all_ranks_save_the_weights_and_the_state_of_one_step(crew, wrapper):
    assert run(crew, saves_behind_the_job, [2], wrapper=wrapper) == [[[-1, -1], [1, 1]]] * 2


class Remembering(Counts):
    def get_extra_state(self):
        return "something"

    def set_extra_state(self, state):
        assert state == "something"


def breaks_and_evaluates():
    net = wrap(Remembering(8), "fsdp")
    optimizer = join(optim.SGD(net.parameters(), lr=1), net, reduction="sum")
    loader = ElasticLoader([7, 6, 5, 4, 3, 2, 1, 0], 1, False)
    for batch in loader:
        net(batch).backward()  # The first rank's part of this gradient is zeros.
        break
    for batch in loader:
        net(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    with optimizer.task("evaluate"), torch.no_grad():
        net(0)
    return net(torch.arange(8)).item()


def test_counted_after_a_break_and_agreed_after_an_evaluation(crew):
    assert run(crew, breaks_and_evaluates, [2]) == [-8] * 2


def overflows(kind):
    net = Counts(2)
    options = {"outer": gradpool.SGD(lr=1)} if kind is LocalOptimizer else {}
    optimizer = join(optim.SGD(net.parameters(), lr=1), net, kind, **options)
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    for factor in (torch.inf if rank() else 1, 2):
        optimizer.zero_grad()
        scaler.scale(net(rank()) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    optimizer.zero_grad()
    optimizer.step(lambda: (2 * net(rank())).backward())
    try:
        raise StopIteration
    except StopIteration:
        optimizer.close()
    return scaler.get_scale(), net.counts.tolist()


@pytest.mark.parametrize("kind", [DistributedOptimizer, LocalOptimizer])
def test_ranks_agree_after_one_overflows_a_closure_and_a_close_in_a_handler(crew, kind):
    assert run(crew, overflows, [2], kind=kind) == [(2, [2, 2])] * 2
    assert gradpool.connect().model("model").pull().variables["counts"].tolist() == [2, 2]


def resumes_local_steps(name):
    net = wrap(mlp(0, torch.float32), "fsdp")
    optimizer = join(
        ADAM(net.parameters()), net, LocalOptimizer, name=name, every=2, compression="int4"
    )
    if name == "first":
        train(net, optimizer, range(2), [rank()])
        torch.save(optimizer.state_dict(), f"state-{rank()}")
    else:
        optimizer.load_state_dict(torch.load(f"state-{rank()}"))
    train(net, optimizer, range(2, 3), [rank()])
    return whole_weights(net)


def test_local_steps_resume_from_each_ranks_own_state(crew):
    first, second = (run(crew, resumes_local_steps, [2], name=name) for name in ("first", "second"))
    assert_close(first, second)


def loads_one_element():
    net = wrap(Counts(4), "fsdp")
    plain = optim.SGD(net.parameters(), lr=1)
    optimizer = join(plain, net, LocalOptimizer, outer=gradpool.SGD(lr=0.5))
    optimizer.step()
    state = copy.deepcopy(net.state_dict())
    if rank() == 1:
        state["counts"].to_local()[1] = 8
    net.load_state_dict(state)
    optimizer.merge()
    return whole_weights(net)["counts"].tolist()


def test_a_load_replaces_the_jobs_weights_though_the_first_rank_has_none_of_its_changes(crew):
    assert run(crew, loads_one_element, [2]) == [[0, 0, 0, 8]] * 2


def two_optimizers():
    warnings.simplefilter("ignore", gradpool.GradpoolWarning)
    nets = [wrap(Counts(20), "ddp") for _ in range(2)]
    optimizers = [
        join(optim.SGD(net.parameters(), lr=1), net, name=name, reduction="sum")
        for name, net in zip("ab", nets, strict=True)
    ]
    for batch in ElasticLoader(range(20), 2, optimizer=optimizers[0]):
        for net, optimizer in zip(nets, optimizers, strict=True):
            optimizer.zero_grad()
            net(batch).backward()
            optimizer.step()
    for optimizer in optimizers:
        optimizer.close()
    return whole_weights(nets[0])["counts"].tolist()


def test_two_optimizers_share_a_group(crew):
    assert run(crew, two_optimizers, [2, 2]) == [[1] * 20] * 4
