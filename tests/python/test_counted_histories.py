"""Whole jobs in real processes, under seeded faults. Each must train on every sample exactly."""

import contextlib
import multiprocessing
import random
import signal

import pytest

import gradpool

from counting import Fate, Script, work
from support import GRADPOOL, PATIENCE, reserve_ports, wait_until

FEW = range(3)


@pytest.fixture(scope="module")
def processes():
    """Each worker is forked from one process that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "gradpool.torch"])
    return context


def draw_fate(chance, batches):
    def at(percent):
        return chance.randint(1, batches) if chance.random() < percent / 100 else None

    saves = at(25)
    return Fate(
        seed=chance.getrandbits(32),
        loader_processes=chance.choice([0, 0, 1, 2]),
        slowness=chance.choice([0.002, 0.002, 0.02]),
        is_killed_at=at(30),
        quits_at=at(15),
        leaves_at=at(15),
        saves_and_loads_at=saves and (saves, saves + chance.randint(1, batches)),
    )


def play(seed, processes, spawn, folder, stack):
    chance = random.Random(seed)
    ports, addresses = reserve_ports(1 + seed % 3)
    for port in ports:
        stack.enter_context(port)

    def serve(shard):
        cluster = [f"--shard={shard}", f"--shards={','.join(addresses)}"] * (len(addresses) > 1)
        flags = f"--listen={addresses[shard]}", f"--data-dir={folder}", "--log-level=error"
        return spawn(*GRADPOOL, "serve", *flags, *cluster)

    def start(fate):
        worker = processes.Process(target=work, args=(script, fate))
        worker.start()
        stack.callback(worker.kill)
        return worker

    def step():
        return sum(model.step for model in client.info().models)

    def train_for(steps):
        goal = step() + steps
        wait_until(lambda: step() >= goal or not any(w.is_alive() for w in workers))

    def finish(workers):
        for worker in workers:
            worker.join(PATIENCE)
            assert worker.exitcode in (0, -signal.SIGKILL), client.info().models

    daemons = [serve(shard) for shard in range(len(addresses))]
    client = stack.enter_context(gradpool.connect(addresses[0], default_timeout=PATIENCE))
    script = Script(
        address=addresses[0],
        lengths=[chance.randint(1, 50) for _ in range(chance.randint(2, 7))],
        is_stream=chance.random() < 0.4,
        batch_size=chance.randint(2, 8),
        epochs=chance.randint(2, 3),
        per_step=chance.choice([1, 1, 2, 4]),
        backups=chance.randint(0, 1),
    )
    share = max(1, sum(script.lengths) * script.epochs // script.batch_size // 3)
    fates = [Fate(slowness=0.002)] + [draw_fate(chance, share) for _ in range(chance.randint(1, 2))]
    workers = [start(fate) for fate in fates]
    events = chance.choices(["join", "restore"], [3, 2], k=chance.randint(0, 2))
    for event in events:
        train_for(chance.randint(1, 6))
        if event == "join":
            fates.append(draw_fate(chance, share))
            workers.append(start(fates[-1]))
        else:
            client.checkpoint()
            train_for(chance.randint(1, share))
            shard = chance.randrange(len(daemons))
            daemons[shard].kill()
            daemons[shard].wait()
            daemons[shard] = serve(shard)
    finish(workers)

    # Only a rollback, or the tail of an accumulation, can leave work to a worker that is to come.
    if script.per_step > 1 or "restore" in events or any(f.saves_and_loads_at for f in fates):
        finish([start(Fate())])
    counts = client.model("model").pull().variables["counts"]
    assert counts.tolist() == [script.epochs] * sum(script.lengths), (script, fates, events)


@pytest.mark.parametrize(
    "seed", [*FEW, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(len(FEW), 200))]
)
def test_counted_a_history_ends_exact(seed, processes, spawn, tmp_path, monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    with contextlib.ExitStack() as stack:
        play(seed, processes, spawn, tmp_path, stack)
