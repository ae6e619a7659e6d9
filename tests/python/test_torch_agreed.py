"""The promise Agreed: edits, rates and tasks, and jobs under a name that has been used."""

import copy
import itertools
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import gradpool.torch
from gradpool.torch import DistributedOptimizer, ElasticLoader

from support import PATIENCE, fails, in_threads, python, wait_until

pytestmark = pytest.mark.usefixtures("server")

warns = partial(pytest.warns, gradpool.GradpoolWarning)


class Worker:
    """Each step adds the rate to w[0], and leaves w[1] alone. The optimizer lacks `frozen`."""

    def __init__(self, lr=1.0, schedule=None, every=1, start=0.0, **settings):
        self.net = nn.ParameterDict({"w": torch.full([2], start), "frozen": torch.ones(2)})
        self.w, self.frozen = self.net.w, self.net.frozen.requires_grad_(False)
        plain = optim.SGD([self.w], lr)
        self.optimizer = DistributedOptimizer(plain, self.net, timeout=PATIENCE, **settings)
        self.group = self.optimizer.param_groups[0]
        self.scheduler = schedule and schedule(self.optimizer)
        if schedule and every:
            self.optimizer.attach(self.scheduler, every=every)

    def step(self, count=1):
        for _ in range(count):
            self.optimizer.zero_grad()
            (-self.w[0]).backward()
            self.optimizer.step()
        return self

    def save(self):
        parts = [self.optimizer, self.net, *[self.scheduler] * bool(self.scheduler)]
        return copy.deepcopy([part.state_dict() for part in parts])

    def load(self, saved):
        self.net.load_state_dict(saved[1])
        self.optimizer.load_state_dict(saved[0])
        if self.scheduler:
            self.scheduler.load_state_dict(saved[2])


def together(workers):
    in_threads(len(workers), lambda i: workers[i].step())


HALVING = partial(lr_scheduler.ExponentialLR, gamma=0.5)


@pytest.mark.parametrize("publishes", [False, True])
@pytest.mark.parametrize("name", ["w", "frozen"])
def test_agreed_an_edit_from_behind_undoes_no_step_and_reaches_everyone(name, publishes):
    editor, trainer, absent = (Worker(quorum=1) for _ in range(3))
    trainer.step(5)
    editor.net[name].data[1] = 7
    editor.optimizer.publish() if publishes else editor.step()
    trainer.step(2)
    absent.step()

    for worker in (trainer, absent):
        assert (worker.optimizer.global_step, worker.w[0], worker.net[name][1]) == (7, 7, 7)


def test_agreed_an_edit_of_what_has_been_trained_since_is_not_lost_in_silence():
    editor = Worker(quorum=1).step()
    Worker(quorum=1).step(4)
    editor.w.data.fill_(-3)
    with warns(match="'w'.*replace it"):
        editor.step()
    assert editor.w.tolist() == [5, -3]


def test_agreed_workers_that_all_clamp_train_as_one_process_does():
    def work(_):
        worker = Worker(start_quorum=3)
        for _ in range(6):
            worker.step().w.data.clamp_(max=2.5)
            assert worker.optimizer.accepted
        return worker.step().w[0]

    assert in_threads(3, work) == [3.5] * 3


def test_agreed_a_late_workers_own_start_undoes_nothing():
    running = Worker().step(3)
    late = Worker()
    late.w.data.fill_(9)
    with warns(match="others are training"):
        late.optimizer.pull()
    assert late.w.tolist() == running.w.tolist() == [3, 0]


def test_agreed_an_edit_moves_no_table(client):
    net = nn.ModuleDict({"table": gradpool.torch.Embedding(32), "head": nn.Linear(32, 1)})
    optimizer = DistributedOptimizer(optim.Adam(net.parameters()), net)
    optimizer.model.lookup({"table": np.arange(50_000)})
    (before,) = client.info().shards
    net.head.bias.data.add_(1)
    optimizer.publish()
    (after,) = client.info().shards
    assert (
        after.bytes_sent + after.bytes_received < before.bytes_sent + before.bytes_received + 5000
    )


@pytest.mark.parametrize("loader", ["another", "itself", "import"])
def test_agreed_rows_fetched_before_a_load_are_not_used_after_it(client, loader):
    table, ids = gradpool.torch.Embedding(1, init="zeros"), torch.tensor([4])
    optimizer = DistributedOptimizer(optim.SGD(table.parameters()), table)
    model = client.model("model") if loader == "another" else optimizer.model
    gradpool.torch.prefetch({table: ids}, max_age=5)
    table._prefetches[0].result.result()
    if loader == "import":
        model.import_rows("table", [4], [[8]])
    else:
        model.load_state_dict({"tables": {"table": {"ids": [4], "values": [[8]]}}})
    if loader == "another":
        optimizer.pull()
    assert table(ids).item() == 8


@pytest.mark.parametrize("schedule", [None, HALVING])
def test_agreed_a_rate_that_any_one_worker_cuts_holds_for_all(schedule):
    workers, rates = [Worker(schedule=schedule, start_quorum=2) for _ in range(2)], []
    for turn in range(4):
        workers[turn % 2].group["lr"] /= 2
        before = workers[0].w[0].item()
        together(workers)
        rates.append(workers[0].w[0].item() - before)
    decay = 4 if schedule else 2
    assert rates == [0.5 / decay**turn for turn in range(4)]
    workers.append(Worker(schedule=schedule))
    assert len({worker.group["lr"] for worker in workers}) == 1


def test_agreed_a_cut_that_every_worker_makes_is_made_once():
    workers = [Worker(start_quorum=2) for _ in range(2)]
    for worker in workers:
        worker.group["lr"] /= 2
    together(workers)
    together(workers)
    assert [worker.group["lr"] for worker in workers] == [0.5, 0.5]


@pytest.mark.parametrize("how", ["step", "leave", "close", "publish"])
def test_agreed_a_rate_reaches_the_job_though_no_push_of_its_worker_counts(how):
    cutter, other = Worker(quorum=1), Worker(quorum=1).step()
    cutter.group["lr"] = 0.25
    getattr(cutter if how == "step" else cutter.optimizer, how)()
    assert (other.step().w[0], other.group["lr"]) == (1.25, 0.25)


def test_agreed_of_two_rates_for_one_step_the_loser_is_told():
    winner, loser = Worker(quorum=2), Worker(quorum=2)
    winner.group["lr"], loser.group["lr"] = 0.5, 0.25
    with ThreadPoolExecutor() as pool, warns(match="0.25, but another had set it to 0.5"):
        pool.submit(winner.step)
        wait_until(lambda: loser.optimizer.model.info().num_accumulated)
        loser.step()
    assert winner.group["lr"] == loser.group["lr"] == 0.5


def test_agreed_a_scheduler_that_is_not_attached_cannot_lead_the_job_astray():
    ahead, behind = (Worker(schedule=HALVING, every=None, quorum=1) for _ in range(2))
    with warns(match="attach"):
        for worker in (ahead, ahead, behind):
            worker.step().scheduler.step()
    with fails("FAILED_PRECONDITION", "attach"):
        behind.step()


def test_agreed_a_task_goes_to_another_when_its_winner_is_killed(spawn):
    heir = Worker()
    winner = spawn(
        *python("""
            import gradpool, time
            with gradpool.connect().model("model").task("save") as mine:
                print(mine, flush=True)
                time.sleep(600)
        """)
    )
    assert winner.stdout.readline() == "True\n"
    with heir.optimizer.task("save", wait=False) as mine:
        assert not mine
    with ThreadPoolExecutor() as pool:
        pool.submit(
            lambda: (wait_until(lambda: heir.optimizer.model.info().num_waiting), winner.kill())
        )
        with heir.optimizer.task("save") as mine:
            assert mine


def has_task(worker, key):
    with worker.optimizer.task(key) as mine:
        return mine


def test_agreed_a_task_is_done_once_unless_it_raises_or_is_rolled_back():
    worker, other = Worker(quorum=1).step(), Worker(quorum=1)
    assert has_task(worker, "early")
    saved = worker.save()
    worker.step()
    with pytest.raises(OSError), worker.optimizer.task("late"):
        assert not has_task(other, "late")
        raise OSError
    assert [has_task(other, "late"), has_task(worker, "late")] == [True, False]
    assert worker.optimizer.claim("once")

    worker.load(saved)

    assert [has_task(worker, "early"), has_task(worker, "late")] == [False, True]
    assert worker.optimizer.claim("once")


def test_agreed_a_file_that_a_task_saved_says_that_the_task_is_done():
    first = Worker().step()
    with first.optimizer.task("save"):
        saved = first.save()
    resumed = Worker(name="resumed")
    resumed.load(saved)
    assert not has_task(resumed, "save")


def test_agreed_what_a_task_changes_is_everyones_when_it_ends():
    def work(_):
        worker = Worker(start_quorum=3).step()
        with worker.optimizer.task("cut") as mine:
            if mine:
                worker.group["lr"] /= 2
                worker.frozen.data[0] = 3
        return worker.group["lr"], worker.frozen[0]

    assert in_threads(3, work) == [(0.5, 3)] * 3


def epochs_of(worker, epochs, size=6):
    """The rate of each step."""
    loader, rates = ElasticLoader(range(size), 2, optimizer=worker.optimizer), []
    for epoch in epochs:
        loader.set_epoch(epoch)
        for _ in loader:
            rates.append(worker.group["lr"])
            worker.step()
        worker.scheduler.step()
    return rates


@pytest.mark.parametrize(
    "schedule", [HALVING, partial(lr_scheduler.LambdaLR, lr_lambda=lambda epoch: 0.5**epoch)]
)
def test_a_schedule_by_epochs_follows_the_ledger(schedule):
    start = partial(Worker, schedule=schedule, every="epoch", quorum=1)
    first = start()
    assert epochs_of(first, [1, 2]) == [1] * 3 + [0.5] * 3
    saved = first.save()
    assert epochs_of(start(), [1, 2, 3]) == [0.25] * 3

    resumed = start(name="resumed")
    resumed.load(saved)
    assert epochs_of(resumed, [3, 4]) == [0.25] * 3 + [0.125] * 3
    resumed.load(saved)
    assert (resumed.group["lr"], resumed.scheduler.last_epoch) == (0.25, 2)


def test_a_schedule_by_epochs_goes_on_from_a_checkpoint_of_plain_pytorch():
    worker = Worker(schedule=HALVING, every="epoch")
    plain = optim.SGD([nn.Parameter(torch.zeros(2))], 1)
    scheduler = HALVING(plain)
    for _ in range(3):
        plain.step()
        scheduler.step()
    worker.load([plain.state_dict(), worker.net.state_dict(), scheduler.state_dict()])
    assert epochs_of(worker, [3, 4]) == [1 / 8] * 3 + [1 / 16] * 3


def test_a_script_that_contradicts_its_schedulers_unit_is_told_the_cure():
    with fails("FAILED_PRECONDITION", 'every="epoch"'):
        epochs_of(Worker(name="a", schedule=HALVING), [0])
    with fails("FAILED_PRECONDITION", "ElasticLoader"):
        Worker(name="b", schedule=HALVING, every="epoch").step(3).scheduler.step()
    for every in ("epoch", 10):
        worker = Worker(name=str(every), schedule=HALVING, every=every)
        with fails("FAILED_PRECONDITION", "no every="):
            for _ in ElasticLoader(range(4), optimizer=worker.optimizer):
                worker.step().scheduler.step()
    worker = Worker(name="c", schedule=HALVING)
    with fails("FAILED_PRECONDITION", "more often"):
        for i in range(20):
            worker.step(i % 2).scheduler.step()


def finished_job(client, **options):
    with Worker(**options).step(3).optimizer as optimizer:
        optimizer.param_groups[0]["lr"] = 0.125
    wait_until(lambda: not any(w.holds_lease for w in client.model("model").info().workers))


def test_a_second_experiment_under_a_used_name_is_an_error_with_both_cures(client):
    finished_job(client)
    for lr in (0.5, 0.125):
        with fails("FAILED_PRECONDITION", f'lr is 1 .* {lr} here.*"update".*gradpool delete'):
            Worker(lr)
    with fails("FAILED_PRECONDITION", "nobody is training"):
        variables, buffers = {"w": [0, 0], "frozen": [0.0, 0.0]}, {"frozen": "assign"}
        client.model("model", variables, optimizer=gradpool.SGD(lr=2), buffers=buffers)

    with Worker(0.5, if_exists="update").optimizer as optimizer:
        assert (optimizer.global_step, optimizer.param_groups[0]["lr"]) == (3, 0.5)
    assert Worker(0.5).step().w[0] == 3.5


def test_any_other_joiner_just_joins_and_says_at_which_step(client, caplog):
    finished_job(client)
    with caplog.at_level(logging.WARNING, "gradpool"):
        late = Worker(start=9.0)
    assert (late.w.tolist(), late.group["lr"]) == ([3, 0], 0.125)
    assert "at step 3" in caplog.text


def test_the_rates_that_a_job_started_with_survive_a_restart(cluster):
    worker = Worker(schedule=HALVING).step(3)
    worker.optimizer.close()
    cluster.stop()
    cluster.start()
    with fails("FAILED_PRECONDITION", "lr is 1 on the server"):
        Worker(0.25)
    with Worker(schedule=HALVING).optimizer as optimizer:
        assert optimizer.param_groups[0]["lr"] == 0.125


def test_workers_that_push_identical_gradients_are_warned_and_go_on():
    workers = [Worker(start_quorum=2) for _ in range(2)]
    with warns(match="identical gradients") as caught:
        in_threads(2, lambda i: workers[i].step(64))
    assert (len(caught), workers[0].w[0]) == (1, 64)


@pytest.mark.parametrize("has_joined", [True, False])
def test_a_worker_that_dies_before_the_first_step_holds_up_nobody(monkeypatch, has_joined):
    monkeypatch.setenv("WORLD_SIZE", "3")
    workers = [Worker() for _ in range(2 + has_joined)]
    model = workers[0].optimizer.model
    assert model.info().settings["start_wait"] == 10
    model.reconfigure(start_wait=None if has_joined else 0.2)
    for dead in itertools.islice(workers, 2, None):
        dead.optimizer.close()
    together(workers[:2])
    assert workers[0].optimizer.result.count == 2


def test_a_schedule_that_is_made_after_a_cut_starts_from_it_on_every_worker():
    workers = [Worker(start_quorum=2), Worker(start_quorum=2)]
    together(workers)
    for worker in workers:
        with worker.optimizer.task("cut") as mine:
            if mine:
                worker.group["lr"] /= 8
    for worker in workers:
        worker.optimizer.attach(lr_scheduler.LambdaLR(worker.optimizer, lambda _: 1))
    together(workers)
    assert [worker.group["lr"] for worker in workers] == [1 / 8, 1 / 8]


@pytest.mark.parametrize("stops_after", [4, 5], ids=["between epochs", "within one"])
def test_a_late_worker_does_not_repeat_the_cuts_of_finished_epochs(stops_after):
    def script(worker):
        loader = ElasticLoader(range(2), optimizer=worker.optimizer)
        for _ in range(3):
            for _ in loader:
                rate = worker.group["lr"]
                worker.step()
                yield rate
            worker.group["lr"] /= 2

    first = Worker()
    rates = list(itertools.islice(script(first), stops_after))
    first.optimizer.close()
    rates += script(Worker())
    assert rates == [1, 1, 1 / 2, 1 / 2, 1 / 4, 1 / 4]


def test_a_cut_in_a_task_outlasts_a_rollback_that_the_script_does_not_follow():
    worker = Worker().step()
    model = gradpool.connect().model("model")
    saved = model.state_dict()
    with worker.step().optimizer.task("cut") as mine:
        assert mine
        worker.group["lr"] /= 8
    model.load_state_dict(saved)
    worker.step(2)
    assert worker.group["lr"] == model.state_dict()["hyperparameters"][""]["lr"] == 1 / 8
    with worker.optimizer.task("cut") as mine:
        assert not mine


def test_a_buffer_that_a_task_sets_is_everyones():
    nets = [nn.BatchNorm1d(1), nn.BatchNorm1d(1)]
    for net in nets:
        net.register_buffer("best", torch.tensor(torch.inf))
    optimizers = [DistributedOptimizer(optim.SGD(net.parameters(), 1), net) for net in nets]
    for net, optimizer in zip(nets, optimizers, strict=True):
        with optimizer.task("validate") as mine:
            if mine:
                net.best.fill_(3)
                net.running_mean.fill_(7)
        assert (net.best.item(), net.running_mean.item()) == (3, 7)


def test_an_edit_of_old_values_gives_way_to_one_that_was_published_in_the_same_step():
    publisher, clamper = Worker().step(), Worker()
    publisher.optimizer.leave()
    clamper.step()
    publisher.optimizer.pull()
    with torch.no_grad():
        publisher.w[0] = -5
        clamper.w.clamp_(max=0.5)
    publisher.optimizer.publish()
    with warns(match="has changed those elements"):
        clamper.optimizer.pull()
    assert clamper.w[0] == -5


@pytest.mark.parametrize(("clamps", "left"), [([0, 1, 2], 0.5), ([2], 3)])
def test_closing_sends_the_last_of_a_series_of_edits_and_no_other(clamps, left):
    worker = Worker()
    for step in range(3):
        worker.step()
        if step in clamps:
            worker.w.data.clamp_(max=0.5)
    worker.optimizer.close()
    assert gradpool.connect().model("model").pull().variables["w"][0] == left


def rates_of_phases(phases, **attaching):
    worker, rates = Worker(), []
    worker.optimizer.attach(HALVING(worker.optimizer), every="epoch", **attaching)
    loaders = {name: ElasticLoader([0], name=name, optimizer=worker.optimizer) for name in phases}
    for name in phases:
        for _ in loaders[name]:
            rates.append(1 / worker.group["lr"])
            worker.step()
    return rates


@pytest.mark.parametrize(("data", "rates"), [(["a", "b"], [1, 2, 4, 8]), ("a", [1, 2, 4, 4])])
def test_a_schedule_follows_the_epochs_of_the_data_that_it_names(data, rates):
    assert rates_of_phases("aabb", data=data) == rates


@pytest.mark.parametrize(("data", "error"), [(None, "whose epochs count"), ("c", "names none")])
def test_a_schedule_that_has_no_one_data_to_follow_is_an_error(data, error):
    with pytest.raises(gradpool.Error, match=error):
        rates_of_phases("aabb", data=data)
