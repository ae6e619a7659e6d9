"""Saving, loading, schedulers, and weights that change behind the optimizer's back."""

from functools import partial

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler

import gradpool
from gradpool.torch import DistributedOptimizer, Lion

from support import fails, in_threads, wait_until
from torch_support import ADAM, MOMENTUM, SCHEDULERS, Job, assert_same_weights, mlp, train

pytestmark = pytest.mark.usefixtures("server")

AMSGRAD = partial(optim.Adam, betas=(0.8, 0.7), amsgrad=True)


@pytest.mark.parametrize(
    "make",
    [
        ADAM,
        AMSGRAD,
        MOMENTUM,
        optim.SGD,
        optim.Adagrad,
        optim.RMSprop,
        optim.RAdam,
        optim.NAdam,
        Lion,
    ],
)
def test_a_job_moves_from_pytorch_to_gradpool_and_back(make):
    job = partial(Job, make=make, schedule=SCHEDULERS["cosine"])
    there = job("net", seed=1).load(job().train(5).save())
    assert there.optimizer.global_step == 5
    back = job(seed=2).load(there.train(5, 10).save()).train(10, 15)

    straight = job().train(15)
    assert_same_weights(back.net, straight.net)
    states = [j.optimizer.state_dict()["state"] for j in (back, straight)]
    for state in (*states[0].values(), *states[1].values()):
        if "step" in state:  # An int in the RMSprop of PyTorch 2.3.
            state["step"] = float(state["step"])
        if "mu_product" in state:  # Loading gives it the parameter's dtype.
            state["mu_product"] = state["mu_product"].float()
    torch.testing.assert_close(*states)


def test_the_state_has_pytorchs_format():
    ours, theirs = (Job(name).train(3).optimizer.state_dict() for name in ("net", None))
    assert ours.keys() == theirs.keys()
    assert ours["param_groups"] == theirs["param_groups"]
    torch.testing.assert_close(ours["state"], theirs["state"])


def test_an_optimizer_that_has_already_trained_brings_its_moments():
    job = Job().train(5)
    job.optimizer = DistributedOptimizer(job.optimizer, job.net)
    assert_same_weights(job.train(5, 10).net, Job().train(10).net)


def test_weights_loaded_after_the_optimizer_are_kept_too():
    job = Job("net", seed=1).load(Job().train(5).save(), order=("optimizer", "net"))
    assert_same_weights(job.train(5, 10).net, Job().train(10).net)


def test_all_workers_may_load_one_checkpoint_and_none_loses_a_batch():
    saved = Job(make=MOMENTUM).train(5).save()

    def worker(rank):
        job = Job("net", MOMENTUM, seed=rank, start_quorum=4).load(saved).train(5, 10)
        return job.net, job.optimizer.model.info().stale

    for net, stale in in_threads(4, worker):
        assert stale == 0
        assert_same_weights(net, Job(make=MOMENTUM).train(10).net)


def test_one_worker_may_load_for_those_that_are_waiting_for_the_first_step():
    saved = Job().train(5).save()

    def worker(rank):
        job = Job("net", seed=rank, start_quorum=2)
        if rank == 0:
            wait_until(lambda: job.optimizer.model.info().num_accumulated == 1)
            job.load(saved)
        while (step := job.optimizer.global_step) < 10:
            job.train(step, step + 1)
        return job.net

    for net in in_threads(2, worker):
        assert_same_weights(net, Job().train(10).net)


def test_a_state_that_is_brought_along_is_not_mixed_with_the_servers_weights():
    Job("model").train(8).optimizer.close()
    job = Job().train(5)
    job.optimizer = DistributedOptimizer(job.optimizer, job.net)
    assert_same_weights(job.train(5, 10).net, Job().train(10).net)


def test_an_optimizer_that_is_dropped_gives_up_its_lease(client):
    Job("net").train(1)
    wait_until(lambda: not any(w.holds_lease for w in client.model("net").info().workers))


def test_a_restarted_worker_does_not_take_the_job_back():
    running = Job("net", schedule=SCHEDULERS["step"]).train(3)
    saved = running.save()
    running.train(3, 8)

    with pytest.warns(gradpool.GradpoolWarning, match="joins them"):
        restarted = Job("net", schedule=SCHEDULERS["step"]).load(saved)

    assert (restarted.optimizer.global_step, restarted.rates()) == (8, running.rates())
    assert_same_weights(restarted.net, running.net)


def test_a_state_that_does_not_fit_changes_nothing():
    job = Job("net").train(2)
    state = job.optimizer.state_dict()
    state["param_groups"][0]["lr"] = 5
    state["state"][0]["exp_avg"] = torch.zeros(3)
    with fails("INVALID_ARGUMENT", "exp_avg"):
        job.optimizer.load_state_dict(state)
    assert_same_weights(job.train(2, 4).net, Job().train(4).net)


def test_a_16_bit_job_resumes_bit_for_bit():
    def start(name):
        net = mlp(dtype=torch.bfloat16)
        return net, DistributedOptimizer(ADAM(net.parameters()), net, name)

    (first, optimizer), (second, resumed) = start("first"), start("second")
    train(first, optimizer, range(5))
    second.load_state_dict(first.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    train(first, optimizer, range(20))
    train(second, resumed, range(20))
    assert_same_weights(second, first, atol=0, rtol=0)


@pytest.mark.parametrize("change", [lambda p: p.detach().mul_(2), lambda p: p.data.mul_(2)])
def test_a_local_change_is_kept_whether_or_not_it_is_published(change):
    plain, quiet, told = Job().train(2), Job("a").train(2), Job("b").train(2)
    for job in (plain, quiet, told):
        change(job.net[0].weight)
    told.optimizer.publish()

    assert_same_weights(quiet.train(2, 5).net, plain.train(2, 5).net)
    assert_same_weights(told.train(2, 5).net, plain.net)


def test_a_change_to_old_weights_is_dropped_with_a_warning():
    behind, ahead = Job("net", quorum=1).train(1), Job("net", quorum=1).train(3)
    behind.net[0].bias.data.zero_()
    with pytest.warns(gradpool.GradpoolWarning, match="replace it"):
        behind.train(1)
    assert_same_weights(behind.net, ahead.net)


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_follows_the_global_step(kind):
    job = partial(Job, schedule=SCHEDULERS[kind], quorum=1)
    first = job("net").train(2)
    saved = first.save()
    assert_same_weights(first.train(2, 7).net, job().train(7).net)

    late = job("net")
    assert late.rates() == job().train(7).rates()
    first.train(7, 12)
    assert late.train(1).rates() == job().train(12).rates()

    first.load(saved)
    assert late.train(1).rates() == job().train(2).rates()
    assert late.scheduler.get_last_lr() == job().train(2).scheduler.get_last_lr()
    assert_same_weights(late.train(2, 9).net, job().train(9).net)


def test_a_scheduler_of_the_inner_optimizer_may_count_epochs():
    net = mlp()
    inner = optim.SGD(net.parameters(), lr=1 / 8)
    scheduler = lr_scheduler.ExponentialLR(inner, 0.5)
    optimizer = DistributedOptimizer(inner, net)
    optimizer.attach(scheduler, every=4)
    train(net, optimizer, range(9))
    assert scheduler.get_last_lr() == [1 / 32]


def test_a_job_may_outlast_its_one_cycle():
    assert Job("net", schedule=SCHEDULERS["one cycle"]).train(25).optimizer.global_step == 25


def test_an_unattached_scheduler_draws_a_warning():
    job = Job("net")
    job.scheduler = SCHEDULERS["step"](job.optimizer)
    with pytest.warns(gradpool.GradpoolWarning, match="attach"):
        job.train(7)
    assert_same_weights(job.net, Job(schedule=SCHEDULERS["step"]).train(7).net)


def test_a_scheduler_that_cannot_follow_is_refused():
    optimizer = Job("net").optimizer
    with fails("INVALID_ARGUMENT", "metric"):
        optimizer.attach(lr_scheduler.ReduceLROnPlateau(optimizer))
    with fails("INVALID_ARGUMENT", "another optimizer"):
        optimizer.attach(SCHEDULERS["step"](Job().optimizer))
