"""Checkpoints that write only the rows that have changed, on real daemons."""

import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from daemons import Daemon
from pairs import Pairs

import gradpool
from gradpool import IndexedSlices

from support import GRADPOOL, PATIENCE, fails, reserve_ports, run, wait_until

ROWS, DIM = 100_000, 16
FLAGS = "--data-dir=data", "--checkpoint-every=never"


@pytest.fixture
def daemon(tmp_path):
    ports, (address,) = reserve_ports(1)
    with ports[0], Daemon(tmp_path, *FLAGS, listen=address) as daemon:
        yield daemon


def filled(client, rows=ROWS, **options):
    tables = {"t": gradpool.Table(DIM, **options)}
    model = client.model("m", {"b": 0.0}, tables=tables, optimizer=gradpool.Adam())
    model.lookup({"t": np.arange(rows).repeat(options.get("admit_after", 1))})
    return model


def train(model, ids):
    model.lookup({"t": ids})
    return model.step({"t": IndexedSlices(ids, np.ones((len(ids), DIM)))}, model.pull().step)


def written(daemon):
    return int(Path(f"/proc/{daemon.process.pid}/io").read_text().split("wchar:")[1].split()[0])


def crash(daemon):
    daemon.end(signal.SIGKILL)
    daemon.start()


def folder_of(data, checkpoint):
    return data / f"checkpoint-{checkpoint.number:08}"


@pytest.mark.parametrize("options", [{}, {"admit_after": 2, "evict_after": 1000}], ids=str)
def test_with_a_hundredth_of_the_rows_changed_few_bytes_are_written(daemon, options):
    random = np.random.default_rng(0)
    with gradpool.connect(daemon.address, default_timeout=PATIENCE) as client:
        model = filled(client, **options)
        if options:
            model.lookup({"t": -np.arange(1, ROWS)})
        whole = client.checkpoint().bytes
        for turn in range(6):
            if turn == 3:
                wanted = model.state_dict()
                crash(daemon)
                np.testing.assert_equal(model.state_dict(), wanted)
            train(model, random.choice(ROWS, ROWS // 100, replace=False))
            before = written(daemon)
            client.checkpoint()
            assert written(daemon) - before < 0.02 * whole


def test_layers_are_compacted_and_any_kept_checkpoint_is_a_backup_by_itself(daemon, tmp_path):
    with gradpool.connect(daemon.address) as client:
        model = filled(client, 20_000, max_rows=20_000)
        whole, sizes = client.checkpoint().bytes, []
        for turn in range(24):
            train(model, np.arange(1000) + 19_500 + 500 * turn)
            if turn == 4:
                tagged, wanted = client.checkpoint("backup"), model.state_dict()
            sizes.append(client.checkpoint().bytes)
    assert 1.3 * whole < max(sizes) < 1.55 * whole and min(sizes[5:]) < 1.01 * whole
    assert "damaged" not in run(*GRADPOOL, "inspect", tmp_path / "data")

    copy = tmp_path / "elsewhere"
    shutil.copytree(folder_of(tmp_path / "data", tagged), folder_of(copy, tagged))
    shutil.rmtree(tmp_path / "data")
    run(*GRADPOOL, "export", copy, tmp_path / "out")
    exported = safetensors.numpy.load_file(tmp_path / "out")
    order = exported["t.ids"].argsort()
    np.testing.assert_equal(exported["t.values"][order], wanted["tables"]["t"]["values"])
    with gradpool.Server(data_dir=copy) as server:
        np.testing.assert_equal(gradpool.connect(server.address).model("m").state_dict(), wanted)


def test_durable_a_kill_at_any_point_loses_no_acknowledged_layer(daemon):
    """Step n moves row n, so the table tells the step that it is of."""
    random = np.random.default_rng(1)
    with gradpool.connect(daemon.address, default_timeout=PATIENCE) as client:
        model = filled(client, 20_000, init="zeros")
        acknowledged = [model.checkpoint()]

    def work(own):
        with pytest.raises(gradpool.Error):
            mine = own.model("m")
            while True:
                train(mine, [mine.pull().step])
                acknowledged.append(mine.checkpoint())

    for _ in range(10):
        # Under another name, the first step would wait for the last worker's lease.
        with gradpool.connect(daemon.address, worker="the same") as own:
            worker, goal = threading.Thread(target=work, args=[own]), len(acknowledged) + 3
            worker.start()
            wait_until(lambda goal=goal: len(acknowledged) >= goal)
            worker.join(random.uniform(0, 0.02))
            daemon.end(signal.SIGKILL)
        worker.join()
        daemon.start()
        with gradpool.connect(daemon.address) as client:
            rows = client.model("m").changes("t")
        assert rows.step >= acknowledged[-1] and len(rows.ids) == 20_000
        assert rows.ids[rows.values.any(1)].tolist() == list(range(rows.step))


def test_no_later_checkpoint_has_a_trace_of_a_deleted_id(daemon, tmp_path):
    """One has a row, one had a row that was evicted, and one has only been sighted."""
    secrets = np.array([0x1122334455667788, 0x2122334455667788, 0x3122334455667788])
    marker = np.float32(123.456)
    with gradpool.connect(daemon.address) as client:
        model = filled(client, 3 * ROWS, admit_after=2, evict_after=5)
        model.import_rows("t", secrets[:2], np.full((2, DIM), marker), {"idle": [0, 5]})
        model.lookup({"t": secrets[2:]})
        client.checkpoint()
        train(model, [0])

        def traces(checkpoint):
            files = folder_of(tmp_path / "data", checkpoint).rglob("*.safetensors")
            data = b"".join(path.read_bytes() for path in files)
            return [value.tobytes() in data for value in (*secrets, np.full(2, marker))]

        last = client.checkpoint()
        assert all(traces(last))
        before = written(daemon)
        model.delete_rows("t", secrets)
        assert not any(traces(client.checkpoint()))
        assert written(daemon) - before < last.bytes / 3
        wanted = model.state_dict()
    crash(daemon)
    with gradpool.connect(daemon.address) as client:
        np.testing.assert_equal(client.model("m").state_dict(), wanted)


def test_a_deletion_is_saved_soon_without_being_asked(daemon):
    with gradpool.connect(daemon.address) as client:
        model = filled(client, 10)
        number = client.checkpoint().number
        model.delete_rows("t", [3])
        wait_until(lambda: client.info().last_checkpoint.number > number)
        crash(daemon)
        assert 3 not in model.export_rows("t").ids


def test_a_standbys_folder_gets_only_the_new_layer(etcd, tmp_path):
    with Pairs(etcd, tmp_path, "--checkpoint-every=never", saves=True) as pairs:
        client = pairs.connect()
        model = filled(client)
        whole, standby = client.checkpoint().bytes, pairs.standby()
        train(model, np.arange(1000))
        before, wanted = written(standby), model.state_dict()
        client.checkpoint()
        assert 0 < written(standby) - before < 0.02 * whole
        for daemon in pairs.daemons:
            daemon.end(signal.SIGKILL)
    with gradpool.Server(data_dir=standby.folder / "data") as server:
        np.testing.assert_equal(gradpool.connect(server.address).model("m").state_dict(), wanted)


def test_rows_that_expire_in_a_pause_leave_the_checkpoints_too(tmp_path):
    with gradpool.Server(data_dir=tmp_path / "data", checkpoint_every=0.1) as server:
        client = gradpool.connect(server.address)
        model = filled(client, 10, expire_after=1)
        wait_until(lambda: model.info().table_rows == {"t": 0})
        number = client.info().last_checkpoint.number
        wait_until(lambda: client.info().last_checkpoint.number > number + 1)
        run(*GRADPOOL, "export", tmp_path / "data", tmp_path / "out")
    assert len(safetensors.numpy.load_file(tmp_path / "out")["t.ids"]) == 0


def test_a_backup_is_not_taken_for_an_empty_data_folder(tmp_path):
    with gradpool.Server(data_dir=tmp_path / "data") as server:
        client = gradpool.connect(server.address)
        filled(client, 10)
        shutil.copytree(
            folder_of(tmp_path / "data", client.checkpoint("best")), tmp_path / "backup"
        )
    before = sorted((tmp_path / "backup").rglob("*"))
    with fails("INVALID_ARGUMENT", "is one checkpoint, and no data folder"):
        gradpool.Server(data_dir=tmp_path / "backup")
    assert sorted((tmp_path / "backup").rglob("*")) == before
