"""Checkpoints, restores and shutdowns of daemons that have standbys."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from daemons import COMMAND
from pairs import Etcd, Pairs, counter, frozen, train

import gradpool

from support import PATIENCE, fails, run, wait_until

ONLY_WHEN_ASKED = "--checkpoint-every=never"


def checkpoints_of(daemon):
    return sorted(path.parent.name for path in daemon.folder.glob("data/*/manifest.json"))


@pytest.mark.parametrize("shards", [pytest.param(1, marks=pytest.mark.full), 2])
def test_checkpoints_are_in_both_folders_and_outlive_both_daemons(etcd, tmp_path, shards):
    with Pairs(etcd, tmp_path, ONLY_WHEN_ASKED, shards=shards, saves=True) as pairs:
        client = pairs.connect()
        model = counter(client, 5000, tables={"t": gradpool.Table(dim=2)})
        train(model, 2)
        client.checkpoint("two")
        train(model, 1)
        for shard in [*range(shards), *range(shards)]:
            pairs.fail_over(shard)
            client.checkpoint()
        client.restore("m", tag="two")
        pairs.await_standbys()
        pairs.fail_over(shards - 1)
        assert train(model, 3).step == 5
        client.checkpoint()
        train(model, 1)

        last = shards - 1
        primary, standby = pairs.primary(last), pairs.standby(last)
        with frozen(primary), frozen(standby):
            primary.end(signal.SIGKILL)
            standby.end(signal.SIGKILL)
        empty = pairs.add(last, listen=primary.address)
        wait_until(lambda: "this daemon's folder has none" in empty.log())
        pairs.add(last, folder=standby.folder)
        now = model.pull()
        assert now.step in {5, 6} and (now.variables["w"] == now.step).all()
        wait_until(lambda: pairs.standby(last) is empty)


@pytest.mark.parametrize(
    ("shards", "how"),
    [
        (1, "signal"),
        (2, "stop"),
        *(pytest.param(2, how, marks=pytest.mark.full) for how in ("signal", "in turn")),
    ],
)
def test_stopping_every_daemon_loses_no_step(etcd, tmp_path, shards, how):
    with Pairs(etcd, tmp_path, ONLY_WHEN_ASKED, shards=shards, saves=True) as pairs:
        model = counter(pairs.connect(), 5000)
        model.checkpoint()
        train(model, 4)
        stopped = list(pairs.daemons)
        if how == "stop":
            run(COMMAND, "stop", pairs.address)
        for daemon in [stopped[i] for i in (3, 1, 0, 2)] if how == "in turn" else ():
            daemon.end(signal.SIGTERM)
        for daemon in stopped if how == "signal" else ():
            daemon.process.terminate()
        assert [daemon.process.wait(PATIENCE) for daemon in stopped] == [0] * len(stopped)
        for number, daemon in reversed(list(enumerate(stopped))):
            pairs.add(number % shards, folder=daemon.folder)
        assert (pairs.connect().model("m").pull().variables["w"] == 4).all()


def test_a_handover_to_an_empty_folder_and_back_loses_no_step_and_no_history(etcd, tmp_path):
    flags = ONLY_WHEN_ASKED, "--keep-checkpoints=20"
    with Pairs(etcd, tmp_path, *flags, saves=True, standbys=False) as pairs:
        first = pairs.primary()
        model = counter(pairs.connect(), 1 << 20)
        for tag in None, "one", None, None:
            train(model, 1)
            model.checkpoint(tag)
        train(model, 3)
        history = checkpoints_of(first)
        second = pairs.add()
        pairs.await_standbys()
        assert history[-1] in checkpoints_of(second)
        assert [daemon.end(signal.SIGTERM) for daemon in (first, second)] == [0, 0]

        returned = pairs.add(folder=first.folder, listen=first.address)
        pairs.add(folder=second.folder)
        assert model.pull().step == 7
        wait_until(lambda: pairs.standby() is returned)
        model.checkpoint()
        assert checkpoints_of(returned)[: len(history)] == history


@pytest.mark.parametrize("sign", ["wrote checkpoint", "was taken back"])
def test_a_restore_that_a_failover_interrupts_is_done_once(etcd, tmp_path, sign):
    with Pairs(etcd, tmp_path, ONLY_WHEN_ASKED, saves=True) as pairs, ThreadPoolExecutor() as pool:
        client, primary = pairs.connect(), pairs.primary()
        model = counter(client, 1 << 22)
        train(model, 2)
        model.checkpoint()
        train(model, 3)
        seen = primary.log().count(sign)
        restored = pool.submit(client.restore, "m")
        wait_until(lambda: primary.log().count(sign) > seen)
        primary.end(signal.SIGKILL)
        assert restored.result().steps == {"m": 2} and model.pull().step == 2


@pytest.mark.full
def test_workers_follow_a_job_to_another_name_in_etcd(etcd, tmp_path):
    with Pairs(etcd, tmp_path, saves=True) as pairs:
        model = counter(pairs.connect())
        train(model, 3)
        model.checkpoint()
        daemons = pairs.standby(), pairs.primary()
        with frozen(daemons[1]):
            for daemon in daemons:
                daemon.end(signal.SIGKILL)
        pairs.name += "-again"
        for daemon in daemons:
            pairs.add(folder=daemon.folder, listen=daemon.address)
        assert model.pull().step == 3


def test_a_standby_leaves_another_jobs_checkpoints_alone(etcd, tmp_path):
    with Pairs(etcd, tmp_path, ONLY_WHEN_ASKED, saves=True, standbys=False) as other:
        counter(other.connect()).checkpoint("best")
        theirs = other.primary()
    kept = {path: path.read_bytes() for path in theirs.folder.glob("data/*/manifest.json")}
    (tmp_path / "ours").mkdir()
    with Pairs(etcd, tmp_path / "ours", ONLY_WHEN_ASKED, saves=True, standbys=False) as pairs:
        counter(pairs.connect()).checkpoint()
        mistaken = pairs.add(folder=theirs.folder)
        wait_until(lambda: "may be another job's" in mistaken.log())
        assert pairs.standby() is None
    assert kept and all(path.read_bytes() == text for path, text in kept.items())


@pytest.mark.full
def test_failovers_do_not_put_checkpoints_off(etcd, tmp_path):
    with Pairs(etcd, tmp_path, "--checkpoint-every=10s", saves=True) as pairs:
        model = counter(pairs.connect())
        model.checkpoint()

        def fail_over_and_look():
            train(model, 1)
            pairs.fail_over()
            last = pairs.watcher.info().last_checkpoint
            return last and last.steps["m"] > 0

        wait_until(fail_over_and_look)


def test_a_daemon_that_cannot_be_the_primary_tells_workers_and_status_why(etcd, tmp_path):
    with Pairs(etcd, tmp_path, saves=True, standbys=False) as pairs:
        counter(pairs.connect()).checkpoint()
        assert pairs.primary().end(signal.SIGTERM) == 0
        empty = pairs.add()
        wait_until(lambda: "this daemon's folder has none" in empty.log())
        status = run(COMMAND, "status", empty.address)
        assert "shard 0 is down: it has no primary" in status and "holds no model" not in status
        with (
            gradpool.connect(empty.address, default_timeout=1) as client,
            fails("UNAVAILABLE", "this daemon's folder has none"),
        ):
            counter(client)


def interrupt_twice(daemon):
    daemon.process.send_signal(signal.SIGINT)
    wait_until(lambda: "exits once its shard can do without it" in daemon.log())
    return daemon.end(signal.SIGINT)


@pytest.mark.full
def test_without_etcd_a_leaving_primary_saves_and_can_be_ended(tmp_path):
    with Etcd(tmp_path) as etcd, Pairs(etcd, tmp_path, ONLY_WHEN_ASKED, saves=True) as pairs:
        client, primary, standby = pairs.connect(), pairs.primary(), pairs.standby()
        model = counter(client)
        model.checkpoint()
        etcd.stop()
        train(model, 3)
        primary.process.terminate()
        wait_until(lambda: client.list_checkpoints()[0].steps == {"m": 3})
        train(model, 1)
        standby.end(signal.SIGKILL)
        assert primary.end(signal.SIGINT) != 0
        assert "there is no last checkpoint" in primary.log()


@pytest.mark.full
def test_a_follower_that_is_ended_without_etcd_leaves_the_job_to_its_standby(tmp_path):
    with Etcd(tmp_path) as etcd, Pairs(etcd, tmp_path, shards=2, saves=True) as pairs:
        model, follower = counter(pairs.connect(), 5000), pairs.primary(1)
        train(model, 3)
        etcd.stop()
        interrupt_twice(follower)
        etcd.start()
        assert train(model, 1).step == 4
