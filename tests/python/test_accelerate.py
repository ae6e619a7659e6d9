"""gradpool.accelerate, against the plain Accelerator."""

import math
import random
from pathlib import Path

import accelerate
import pytest
import safetensors.torch
import torch
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader, WeightedRandomSampler

import gradpool
from gradpool.accelerate import Accelerator

from frameworks import (
    Range,
    assert_close,
    die,
    die_if_first,
    note,
    rank,
    regression_data,
    wait_for_event,
    weights_of,
)
from support import fails
from torch_support import mlp

PLAIN = None
LOCAL = {"every": 3, "outer": gradpool.SGD(lr=1)}


def accelerator_for(pool, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    if pool is PLAIN:
        return accelerate.Accelerator(cpu=True, **options)
    return Accelerator(cpu=True, pool=pool, **options)


def train(pool, batch_size, size=22, per_epoch=False, saves=None, resume=None, **options):
    """A loop as Accelerate's examples have it. `resume` is a folder, an epoch and its batches."""
    accelerator = accelerator_for(pool, step_scheduler_with_optimizer=not per_epoch, **options)
    net, loader = mlp(dtype=torch.float32), DataLoader(regression_data(size), batch_size)
    optimizer = torch.optim.AdamW(net.parameters(), 0.05)
    steps = 3 if per_epoch else 3 * len(loader) // accelerator.gradient_accumulation_steps
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    net, optimizer, loader, scheduler = accelerator.prepare(net, optimizer, loader, scheduler)
    folder, first, skipped = resume or (None, 0, 0)
    if folder:
        accelerator.load_state(folder)
    for epoch in range(first, 3):
        batches = accelerator.skip_first_batches(loader, skipped) if epoch == first else loader
        for i, (_, x, y) in enumerate(batches, 1 + skipped * (epoch == first)):
            with accelerator.accumulate(net):
                accelerator.backward((net(x) - y).square().mean())
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(net.parameters(), 1.0)
                optimizer.step()
                if not per_epoch:
                    scheduler.step()
                optimizer.zero_grad()
            if saves and i == 2:
                accelerator.save_state(f"{saves}-{epoch}")
        if per_epoch:
            scheduler.step()
    accelerator.end_training()
    return weights_of(net)


@pytest.mark.parametrize(
    "options",
    [{"size": 23}, {"size": 24, "gradient_accumulation_steps": 2}, {"per_epoch": True}],
    ids=["a short batch", "accumulating", "a scheduler by epochs"],
)
def test_two_workers_equal_the_plain_loop_on_the_joined_batches(crew, options):
    expected = train(PLAIN, 4, **options)
    for weights in crew.run(train, 2, pool={}, batch_size=2, **options):
        assert_close(weights, expected)


@pytest.mark.parametrize("pool", [{}, LOCAL], ids=["server", "local"])
@pytest.mark.parametrize(
    "options",
    [{"gradient_accumulation_steps": 3}, {"mixed_precision": "bf16"}, {"per_epoch": True}],
    ids=["a short window", "bf16", "a scheduler by epochs"],
)
def test_one_worker_equals_the_plain_loop(crew, pool, options):
    assert_close(train(pool, 2, **options), train(PLAIN, 2, **options))


def test_checkpoints_go_both_ways_in_mid_epoch(crew):
    expected = train(PLAIN, 4, 24, saves="plain")
    options = {"batch_size": 2, "size": 24, "saves": "ours", "resume": ("plain-0", 0, 2)}
    for weights in crew.run(train, 2, pool={}, **options):
        assert_close(weights, expected)
    # The plain loop takes one position of the schedule in a step, where two processes take two.
    saved = torch.load("ours-1/scheduler.bin")
    assert saved["last_epoch"] == 16
    torch.save(saved | {"last_epoch": 8, "T_max": 18}, "ours-1/scheduler.bin")
    assert_close(train(PLAIN, 4, 24, resume=("ours-1", 1, 2)), expected)
    options |= {"resume": ("ours-2", 2, 2), "saves": None}
    for weights in crew.run(train, 2, pool={"name": "again"}, **options):
        assert_close(weights, expected)


def counting(pool, size, loader=None, **options):
    """Weight i counts how often sample i was trained on."""
    accelerator = accelerator_for({"reduction": "sum", **pool}, **options)
    net = torch.nn.Embedding.from_pretrained(torch.zeros(size, 1), freeze=False)
    loader = DataLoader(range(size), 1, shuffle=True) if loader is None else loader
    return accelerator, *accelerator.prepare(net, torch.optim.SGD(net.parameters(), 1), loader)


def count(accelerator, net, optimizer, batch):
    with accelerator.accumulate(net):
        accelerator.backward(-net(batch).mean())
        optimizer.step()
        optimizer.zero_grad()


def counts_of(net):
    return net.weight.flatten().tolist()


def survive(pool):
    loader = DataLoader(range(24), 1, shuffle=True, num_workers=1)
    accelerator, net, optimizer, loader = counting(pool, 24, loader)
    for epoch in range(3):
        for batch in loader:
            if accelerator.global_step >= 3 and accelerator.is_main_process:
                die_if_first("killed")
            count(accelerator, net, optimizer, batch)
        with accelerator.task(f"evaluate {epoch}") as mine:
            if mine:
                note("evaluate", epoch)
        accelerator.save_state(f"epoch-{epoch}")
        assert Path(f"epoch-{epoch}/optimizer.bin").exists()
    return counts_of(net), accelerator.global_step


@pytest.mark.parametrize(
    "pool",
    [{}, {"backups": 1}, {"target_weight": 6}, LOCAL, {**LOCAL, "wait": False}],
    ids=["server", "backups", "a steady batch", "local", "no wait"],
)
def test_counted_and_once_when_the_main_process_is_killed_and_replaced(crew, pool):
    for _ in range(3):
        crew.start(survive, 3, pool=pool)
    wait_for_event("killed")
    ((victim, _),) = crew.events_by_rank("killed")
    crew.start(survive, 1, pool=pool)
    assert crew.results(killed=[victim]) == [([3] * 24, 24)] * 3
    assert crew.events("evaluate") == [0, 1, 2]


def die_with_the_last_batch():
    accelerator, net, optimizer, loader = counting({}, 6, gradient_accumulation_steps=4)
    for batch in loader:
        if rank() == 1:
            note("has a batch", None)
            wait_for_event("has a tail")
            die()
        wait_for_event("has a batch")
        note("has a tail", None)
        count(accelerator, net, optimizer, batch)
    return counts_of(net)


def test_the_last_epoch_is_finished_if_a_worker_dies_with_its_last_batches(crew):
    (counts,) = crew.run(die_with_the_last_batch, 2, killed=[1])
    assert 0 not in counts


def save_each_epoch():
    accelerator, net, optimizer, loader = counting({}, 4)
    for epoch in range(3):
        for batch in loader:
            if rank() == 0 and accelerator.global_step == 9:
                die()
            count(accelerator, net, optimizer, batch)
        assert len(batch) == 1  # Scripts use what their loop has left.
        accelerator.save_state(f"epoch-{epoch}")
        if accelerator.is_main_process:
            note("main", epoch)


def test_a_late_worker_leaves_the_files_of_earlier_epochs_alone(crew):
    crew.start(save_each_epoch, 1).join()
    crew.start(save_each_epoch, 1)
    crew.results(killed=[0])
    for epoch in range(3):
        saved = safetensors.torch.load_file(f"epoch-{epoch}/model.safetensors")
        assert saved["weight"].flatten().tolist() == [epoch + 1] * 4
    assert crew.events("main") == [0, 1, 2]


@pytest.mark.parametrize("pool", [{}, LOCAL], ids=["server", "local"])
def test_a_loop_that_counts_its_own_steps_ends_with_the_data_when_workers_are_missing(crew, pool):
    accelerator, net, optimizer, loader = counting({"start_quorum": 2, "start_wait": 0, **pool}, 12)
    completed = 0
    for _ in range(2):
        for batch in loader:
            count(accelerator, net, optimizer, batch)
            completed += accelerator.sync_gradients
    assert completed == 2 * len(loader) == accelerator.global_step == 12
    assert counts_of(net) == [2] * 12


class Shuffler:
    """Its order depends on how often it has been asked."""

    def __init__(self):
        self.chance = random.Random(0)

    def __iter__(self):
        return iter(self.chance.sample(range(8), 8))

    def __len__(self):
        return 8


def with_a_shuffler():
    accelerator, net, optimizer, loader = counting({}, 8, DataLoader(range(8), sampler=Shuffler()))
    for _ in range(4):
        for batch in loader:
            if rank() == 0 and accelerator.global_step == 20:
                die()
            count(accelerator, net, optimizer, batch)
    return counts_of(net)


def test_a_sampler_with_a_generator_of_its_own_is_the_same_on_a_late_worker(crew):
    crew.start(with_a_shuffler, 1).join()
    crew.start(with_a_shuffler, 1)
    assert crew.results(killed=[0]) == [[4] * 8]


def paced(pool, steps_scheduler, every=1):
    """It accumulates by hand over `every` batches."""
    accelerator, net = accelerator_for(pool), mlp(dtype=torch.float32)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    loader = DataLoader(regression_data(24))
    net, optimizer, loader, scheduler = accelerator.prepare(net, optimizer, loader, scheduler)
    for i, (_, x, y) in enumerate(loader, 1):
        accelerator.backward((net(x) - y).square().mean() / every)
        if i % every == 0:
            optimizer.step()
            optimizer.zero_grad()
            if steps_scheduler(i):
                scheduler.step()
    return weights_of(net)


@pytest.mark.parametrize("pool", [{}, LOCAL], ids=["server", "local"])
def test_a_scheduler_keeps_the_pace_of_the_scripts_calls(crew, pool):
    for name, options in {"a": (lambda i: i % 8 == 0,), "b": (lambda i: True, 3)}.items():
        assert_close(paced(pool | {"name": name}, *options), paced(PLAIN, *options))
    with fails("FAILED_PRECONDITION", "steady pace"):
        paced(pool, lambda i: i < 4)


def weighted():
    sampler = WeightedRandomSampler([0, 0, 1, 1], 12)
    accelerator, net, optimizer, loader = counting({}, 4, DataLoader(range(4), sampler=sampler))
    torch.manual_seed(rank())
    for batch in loader:
        count(accelerator, net, optimizer, batch)
    return counts_of(net)


def test_a_random_sampler_is_the_same_on_every_worker(crew):
    first, second = crew.run(weighted, 2)
    assert first == second and first[:2] == [0, 0] and sum(first) == 12


def test_accumulating_by_hand_loses_no_tail(crew):
    accelerator, net, optimizer, loader = counting({}, 7)
    for _ in range(2):
        for i, batch in enumerate(loader, 1):
            accelerator.backward(-net(batch).mean() / 3)
            if i % 3 == 0:
                optimizer.step(weight=3)
                optimizer.zero_grad()
        optimizer.step()
    assert sorted(counts_of(net))[0] > 0 and accelerator._pool.member.step_count == 6


def test_a_stream_is_shared_out(crew):
    accelerator, net, optimizer, loader = counting({}, 7, DataLoader(Range(7), 2))
    for _ in range(2):
        for batch in loader:
            count(accelerator, net, optimizer, batch)
    assert counts_of(net) == [2] * 7


def evaluate():
    accelerator, net, optimizer, loader = counting({}, 8)
    held_out = accelerator.prepare(DataLoader(range(5), 2))
    seen = [torch.cat(list(held_out)).tolist()]
    next(iter(loader))
    for batch in loader:
        count(accelerator, net, optimizer, batch)
    net.eval()
    seen.append(sorted(accelerator.gather_for_metrics(batch).item() for batch in loader))
    return seen, counts_of(net), len(loader), len(held_out)


def test_a_pass_that_evaluates_has_all_the_data(crew):
    seen = [[0, 1, 2, 3, 4], list(range(8))]
    assert crew.run(evaluate, 2) == [(seen, [1] * 8, 4, 3)] * 2


def test_an_overflow_skips_the_step_and_counts_its_batches(crew):
    accelerator = accelerator_for({"reduction": "sum"})
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4)
    net = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False)
    net, optimizer, loader = accelerator.prepare(
        net, torch.optim.SGD(net.parameters(), 1), DataLoader(range(3))
    )
    skipped = []
    for batch in loader:
        accelerator.backward(-net(batch).mean() * (math.inf if batch == 1 else 1))
        optimizer.step()
        optimizer.zero_grad()
        skipped.append(accelerator.optimizer_step_was_skipped)
    assert (counts_of(net), skipped) == ([1, 0, 1], [False, True, False])


def two_optimizers(pool):
    accelerator, net = accelerator_for(pool), mlp(dtype=torch.float32)
    matrices, biases = ([p for p in net.parameters() if p.dim() == n] for n in (2, 1))
    optimizers = torch.optim.Muon(matrices), torch.optim.Adam(biases)
    loader = DataLoader(regression_data(16), 2)
    net, loader, *optimizers = accelerator.prepare(net, loader, *optimizers)
    for _, x, y in loader:
        accelerator.backward((net(x) - y).square().mean())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return weights_of(net)


def test_local_steps_take_any_optimizers(crew):
    assert_close(two_optimizers(LOCAL), two_optimizers(PLAIN))
    with fails("INVALID_ARGUMENT", "2 optimizers.*every="):
        two_optimizers({"name": "other"})


def test_what_would_train_wrongly_is_refused(crew):
    accelerator, net, optimizer, loader = counting({}, 4)
    with fails("FAILED_PRECONDITION", "no_grad"):
        list(loader)
    for batch in loader:
        accelerator.backward(-net(batch).mean())
        with fails("INVALID_ARGUMENT", "cannot clip by value"):
            accelerator.clip_grad_value_(net.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    assert counts_of(net) == [1] * 4
    with fails("FAILED_PRECONDITION", "not of a batch that the job has shared out"):
        for batch in accelerator.prepare(DataLoader(range(4))):
            count(accelerator, net, optimizer, batch)
