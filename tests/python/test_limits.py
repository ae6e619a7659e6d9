"""A daemon that meets a limit bends, and comes back by itself."""

import contextlib
import resource
import socket
import threading

import numpy as np
import pytest
from daemons import Daemon, Link, endpoint

import gradpool

from support import PATIENCE, fails, wait_until

MIB = 1 << 20
SGD = gradpool.SGD(lr=1)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack, tmp_path):
    return lambda *flags: stack.enter_context(Daemon(tmp_path, *flags))


@pytest.fixture
def join(stack):
    """A new worker's client, of a daemon or through a link."""

    def join(to, **options):
        options = {"transport": "grpc", "default_timeout": PATIENCE} | options
        return stack.enter_context(gradpool.connect(to.address, **options))

    return join


def floats(size):
    return np.ones(size // 4, np.float32)


def test_unblocked_a_slow_reader_starves_no_other_that_is_slower_than_a_step(serve, join, stack):
    daemon, ones = serve(), floats(16 * MIB)
    model = join(daemon).model("m", {"w": 0 * ones}, optimizer=SGD)
    crawling, walking = (stack.enter_context(Link(daemon.address, r)) for r in (50e3, 20e6))
    evaluation = join(crawling).model("m").pull_async()
    wait_until(lambda: crawling.downloaded > 30_000)
    step = model.step({"w": ones}, 0).step

    pull = join(walking).model("m").pull_async()
    while not pull.done():
        step = model.step({"w": ones}, step).step

    now = pull.result()
    assert now.step < step and (now.variables["w"] == -now.step).all()
    assert walking.downloaded < 1.1 * ones.nbytes
    assert not evaluation.done()
    evaluation.cancel()


@pytest.mark.parametrize("looks_up", [False, True])
def test_bounded_a_full_table_steps_on_its_rows_and_so_makes_room(serve, join, looks_up):
    client, count = join(serve("--max-memory=48MiB")), 8000
    table = gradpool.Table(dim=64, evict_after=12)
    model = client.model("m", tables={"t": table}, optimizer=gradpool.Adam())

    def step(batch):
        ids = np.arange(count) + batch * count
        at = model.lookup({"t": ids}, create=looks_up).step
        return model.step({"t": gradpool.IndexedSlices(ids, np.ones((count, 64), "f4"))}, at)

    with fails("RESOURCE_EXHAUSTED", "--max-memory"):
        for batch in range(12):
            step(batch)
    assert all(step(0).accepted for _ in range(12))
    assert model.info().table_rows["t"] == count
    assert step(99).accepted
    assert client.info().memory_stored <= 48 * MIB


def test_at_the_limit_of_open_files_it_still_saves_and_later_accepts_again(serve, join):
    daemon = serve("--data-dir=data")
    model = join(daemon).model("m", {"w": 0.0}, optimizer=SGD)
    with daemon.limited(resource.RLIMIT_NOFILE, 128), contextlib.ExitStack() as crowd:
        for _ in range(200):
            crowd.enter_context(socket.create_connection(endpoint(daemon.address)))
        wait_until(lambda: "128 open files" in daemon.log())
        assert model.checkpoint() == 0
    with daemon.limited(resource.RLIMIT_NOFILE, 3), pytest.raises(gradpool.Error):
        gradpool.connect(daemon.address, timeout=0.5)
    assert join(daemon).model("m").step({"w": 1}, 0).accepted


def test_a_read_that_the_system_has_no_memory_for_fails_and_harms_nothing(serve, join):
    daemon = serve()
    model = join(daemon).model("m", tables={"t": gradpool.Table(dim=4096)}, optimizer=SGD)
    before = model.lookup({"t": [1]}).rows["t"]
    with daemon.short_of_memory(128 * MIB), fails("RESOURCE_EXHAUSTED", "system refused"):
        model.lookup({"t": np.zeros(32_000, np.int64)})
    assert (model.lookup({"t": [1]}).rows["t"] == before).all()


def test_a_lookup_that_the_system_has_no_memory_for_leaves_no_half_made_row(serve, join):
    daemon = serve("--data-dir=data")
    model = join(daemon).model("m", tables={"t": gradpool.Table(dim=4096)}, optimizer=SGD)
    model.lookup({"t": [-1]})
    model.checkpoint()
    with daemon.short_of_memory(128 * MIB), fails("RESOURCE_EXHAUSTED", "system refused"):
        model.lookup({"t": np.arange(5000)})
    assert model.export_rows("t").ids.tolist() == [-1]


@pytest.mark.parametrize("saves", [False, True])
def test_a_step_that_the_system_has_no_memory_for_is_undone_and_the_daemon_lives(
    serve, join, saves
):
    daemon = serve(*["--data-dir=data"] * saves)
    client, rows = join(daemon), gradpool.IndexedSlices([0], np.ones((1, 1024), "f4"))
    small = client.model("small", {"w": 0.0}, optimizer=SGD)
    small.step({"w": 1}, 0)
    large = client.model(
        "large", {"w": floats(96 * MIB).reshape(-1, 1024)}, optimizer=gradpool.Adam()
    )
    if saves:
        client.checkpoint()

    with daemon.short_of_memory(128 * MIB), fails("RESOURCE_EXHAUSTED", "system refused"):
        large.step({"w": rows}, 0)

    assert small.pull().variables["w"] == -1
    if saves:
        assert (large.pull().variables["w"] == 1).all()
        assert large.step({"w": rows}, 0).accepted
    else:
        wait_until(lambda: len(client.info().models) == 1)
        assert "is deleted" in daemon.log()


def test_unblocked_readers_cannot_use_up_the_waits_of_workers(serve, join):
    daemon = serve("--max-waiters=2")
    a, b = (join(daemon).model("m", {"w": 0.0}, optimizer=SGD, quorum=2) for _ in "ab")
    reader = join(daemon).model("m")
    waits = [reader.pull_async(min_step=2) for _ in range(2)]
    wait_until(lambda: a.info().num_waiting == 2)
    with fails("RESOURCE_EXHAUSTED", "--max-waiters"):
        reader.pull(min_step=2)

    for step in range(2):
        a.push({"w": 1}, step)
        pull = a.pull_async(min_step=step + 1)
        b.step({"w": 1}, step)
        assert pull.result().step == step + 1
    assert [wait.result().step for wait in waits] == [2, 2]


def test_unblocked_a_trickling_sender_gives_up_memory_that_another_waits_for(serve, join, stack):
    daemon, ones = serve("--max-memory=56MiB", "--stall-timeout=1s"), floats(16 * MIB)
    client = join(daemon)
    model = client.model("m", {"w": 0 * ones}, optimizer=SGD, quorum=1)
    link = stack.enter_context(Link(daemon.address, rate=250e3))
    trickle = join(link).model("m").step_async({"w": ones}, 0)
    wait_until(lambda: link.uploaded > 400e3 and client.info().memory_in_flight >= ones.nbytes)

    assert model.step({"w": ones}, 0).accepted

    assert link.uploaded < ones.nbytes / 2
    link.rate = None
    assert not trickle.result().accepted


def test_slow_senders_that_share_the_memory_all_finish(serve, join, stack):
    daemon, ones = serve("--max-memory=7MiB", "--stall-timeout=1s"), floats(2 * MIB)
    model = join(daemon).model("m", {"w": 0 * ones}, optimizer=SGD, quorum=2)
    links = [stack.enter_context(Link(daemon.address, rate=700e3)) for _ in range(2)]
    pushes = [
        threading.Thread(target=join(to).model("m").push, args=({"w": ones}, 0)) for to in links
    ]
    for push in pushes:
        push.start()
    assert (model.pull(min_step=1).variables["w"] == -1).all()
    for push in pushes:
        push.join()


def test_on_a_slow_link_no_push_is_sent_twice_and_after_a_slowdown_only_one(serve, join, stack):
    # As 150 kB/s is under the default timeout.
    daemon, ones = serve("--stall-timeout=2s"), floats(2500_000)
    join(daemon).model("m", {"w": 0 * ones}, optimizer=SGD)
    link = stack.enter_context(Link(daemon.address, rate=750e3))
    model, times_sent = join(link).model("m"), []
    for step, rate in enumerate([750e3, None, 750e3, 750e3]):
        link.rate, link.uploaded = rate, 0
        assert model.push({"w": ones}, step).accepted
        times_sent.append(link.uploaded / ones.nbytes)
    assert times_sent[0] < 1.05 and times_sent[3] < 1.05


@pytest.mark.parametrize("count", [10_000, pytest.param(100_000, marks=pytest.mark.full)])
def test_bounded_the_budget_counts_what_many_small_variables_cost(serve, join, count):
    daemon = serve("--data-dir=data", "--notice-every=1h")
    client, idle = join(daemon), daemon.status("VmHWM")
    variables = {f"encoder.layers.{i}.self_attn.weight": floats(64) for i in range(count)}
    model = client.model("m", variables, optimizer=gradpool.Adam())
    for step in range(3):
        model.step(variables, step)
    model.checkpoint()
    assert (daemon.status("VmHWM") - idle) * 1024 < client.info().memory_stored + 16 * MIB
    with fails("RESOURCE_EXHAUSTED", "--max-memory"):
        join(serve("--max-memory=16MiB")).model("m", variables, optimizer=SGD)


def test_bounded_models_that_come_and_go_cost_each_the_same(serve, join, stack):
    daemon = serve()
    link = stack.enter_context(Link(daemon.address))
    client, costs = join(link), []
    for batch in range(4):
        link.uploaded = 0
        for i in range(300):
            client.model(f"m{batch}-{i}", {"w": 0.0}, optimizer=SGD)
            if i % 2:
                client.delete(f"m{batch}-{i}")
        costs.append(link.uploaded)
    assert costs[-1] < 1.5 * costs[0]
