"""Rates and other hyperparameters across saves, loads and late joins."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler

import gradpool

from support import fails
from torch_support import ADAM, MOMENTUM, SCHEDULERS, Job, assert_same_weights

pytestmark = pytest.mark.usefixtures("server")

warns = partial(pytest.warns, gradpool.GradpoolWarning)
STEP = SCHEDULERS["step"]


def stored(job, name):
    return job.optimizer.model.info().hyperparameters[""][name]


@pytest.mark.parametrize("make", [ADAM, MOMENTUM])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_may_be_made_after_the_optimizer_is_loaded(kind, make):
    plain = Job(make=make, schedule=SCHEDULERS[kind]).train(7)
    saved = plain.save()
    job = Job("net", make).load(saved, order=("net", "optimizer"))
    job.scheduler = SCHEDULERS[kind](job.optimizer)
    job.optimizer.attach(job.scheduler)
    job.load(saved, order=("scheduler",))

    assert job.rates() == plain.rates()
    assert_same_weights(job.train(7, 12).net, plain.train(7, 12).net)


@pytest.mark.parametrize("make", [optim.Adam, optim.SGD])
@pytest.mark.parametrize("order", [("optimizer", "scheduler"), ("scheduler", "optimizer")])
@pytest.mark.parametrize("kind", ["step", "lambda"])
def test_a_checkpoints_rates_outrank_the_scripts_with_a_warning(kind, order, make):
    plain = Job(make=partial(make, lr=0.1), schedule=SCHEDULERS[kind]).train(4)
    plain.optimizer.param_groups[0]["lr"] *= 0.5
    job = Job("net", make, SCHEDULERS[kind]).load(plain.save(), order=("net", *order))

    assert job.rates() == plain.rates()
    with warns(match="the checkpoint has the rates"):
        job.train(4, 10)
    assert_same_weights(job.net, plain.train(4, 10).net)


def test_a_late_joiner_follows_two_schedulers():
    def join():
        job = Job("net", schedule=STEP, quorum=1)
        job.optimizer.attach(lr_scheduler.LinearLR(job.optimizer, total_iters=10))
        return job

    first = join().train(5)
    assert first.rates()[0][0] == pytest.approx(0.01 * 0.5 * 2 / 3)
    assert join().rates() == first.rates()


def test_an_attached_scheduler_says_how_to_save_it():
    with fails("INVALID_ARGUMENT", "state_dict"):
        torch.save(Job("net", schedule=STEP).scheduler, io.BytesIO())


def test_hyperparameters_set_from_outside_are_saved_and_local_edits_too():
    job = Job("net").train(1)
    job.optimizer.model.set_hyperparameters(lr=0.5, betas=(0.5, 0.75))
    job.optimizer.param_groups[0]["eps"] = 0.25

    saved = job.optimizer.state_dict()
    job.optimizer.load_state_dict(saved)

    assert [saved["param_groups"][0][key] for key in ("lr", "betas")] == [0.5, (0.5, 0.75)]
    assert (stored(job, "lr"), stored(job, "eps")) == (0.5, 0.25)


def test_a_worker_that_saves_does_not_repeat_a_cut_that_the_others_have_made():
    saver = Job("net").train(1)
    saver.optimizer.model.set_hyperparameters(lr=0.005)
    saver.save()
    saver.optimizer.param_groups[0]["lr"] /= 2
    assert stored(saver.train(1), "lr") == 0.005


@pytest.mark.parametrize("schedule", [None, STEP])
def test_only_changed_and_scheduled_hyperparameters_travel(schedule):
    job = Job("net", schedule=schedule).train(1)
    job.optimizer.model.set_hyperparameters(weight_decay=0.1, betas=(0.5, 0.75))
    job.optimizer.param_groups[0]["eps"] = 0.25
    job.train(2)
    assert [stored(job, name) for name in ("weight_decay", "beta1", "eps")] == [0.1, 0.5, 0.25]


def test_a_late_joiner_cuts_the_jobs_rate_and_not_its_own():
    first = Job("net", quorum=1)
    first.optimizer.param_groups[0]["lr"] = 0.001
    first.train(1)

    late = Job("net", quorum=1)
    late.optimizer.param_groups[0]["lr"] /= 2
    late.train(1)

    assert stored(late, "lr") == 0.0005


def test_a_checkpoint_holds_one_step_though_the_others_have_moved_on():
    saver = Job("net", quorum=1).train(2)
    Job("net", quorum=1).train(2, 9)
    with warns(match="of step 2.*of step 9"):
        saved = saver.save()
    assert_same_weights(Job().load(saved).train(9, 12).net, Job().train(12).net)


def test_a_rollback_restores_weights_that_this_worker_never_left():
    behind = Job("net", quorum=1).train(2)
    saved, weights = behind.save(), copy.deepcopy(behind.net)
    ahead = Job("net", quorum=1).train(2, 9)

    behind.load(saved)
    ahead.optimizer.pull()

    assert ahead.optimizer.global_step == 2
    assert_same_weights(ahead.net, weights)


def test_adam_takes_pytorchs_decoupled_weight_decay():
    assert gradpool.Adam(decoupled_weight_decay=False) == gradpool.Adam()
    assert gradpool.Adam(0.5, decoupled_weight_decay=True) == gradpool.AdamW(0.5, weight_decay=0)
