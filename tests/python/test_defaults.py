"""What a daemon does with no flags, and with the surroundings that it is run in."""

import contextlib
import json
import os
import re
import signal
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from daemons import COMMAND, Daemon

import gradpool

from support import PATIENCE, attempt, fails, python, reserve_ports, run

SGD = gradpool.SGD(lr=1)


@pytest.fixture
def address():
    (port,), (address,) = reserve_ports(1)
    with port:
        yield address


def train(client, steps):
    model = client.model("m", {"w": 0.0}, optimizer=SGD)
    for step in range(steps):
        model.step({"w": 1}, step)
    return model


def test_durable_on_a_fixed_port_it_saves_unasked_and_says_where(tmp_path, address):
    with Daemon(tmp_path, listen=address) as daemon, gradpool.connect(address) as client:
        folder = tmp_path / "gradpool-data" / address.split(":")[1]
        assert f'checkpoints are saved in "{folder}"' in daemon.log()
        model = train(client, 3)
        assert daemon.end(signal.SIGTERM) == 0
        daemon.start()
        assert model.pull().variables["w"] == -3


def test_in_memory_a_worker_hears_how_many_steps_a_restart_has_lost(tmp_path, address, monkeypatch):
    monkeypatch.setenv("GRADPOOL_DATA_DIR", "overruled")
    with Daemon(tmp_path, "--in-memory", listen=address) as daemon:
        client = gradpool.connect(address)
        model = train(client, 20)
        daemon.end(signal.SIGTERM)
        daemon.start()
        with fails("NOT_FOUND", "The 20 steps that this worker knew of are lost"):
            model.step({"w": 1}, 20)
        train(gradpool.connect(address), 0)
        with fails("NOT_FOUND", "created anew.*The 20 steps"):
            model.step({"w": 1}, 20)
    assert [path.suffix for path in tmp_path.iterdir()] == [".log"]


def test_it_says_what_to_do_about_a_folder_that_it_cannot_have(tmp_path, address):
    both = attempt(COMMAND, "serve", "--in-memory", "--data-dir=a", cwd=tmp_path)
    assert both.returncode == 2 and "only one of them" in both.stderr
    (tmp_path / "gradpool-data").touch()
    refused = attempt(COMMAND, "serve", f"--listen={address}", cwd=tmp_path)
    assert refused.returncode == 1 and "--data-dir, or pass --in-memory" in refused.stderr


@pytest.mark.parametrize("flags", [[], ["--in-memory"], ["--data-dir=data"]])
def test_run_says_once_that_it_saves_nothing_unless_it_was_told_what_to_do(
    tmp_path, address, flags
):
    result = attempt(
        COMMAND, "run", "-n", 2, f"--listen={address}", *flags, "--", "true", cwd=tmp_path
    )
    assert result.returncode == 0
    assert result.stderr.count("saves nothing; pass --data-dir") == (not flags)
    assert not (tmp_path / "gradpool-data").exists()


@pytest.mark.parametrize(("restarts", "status", "steps"), [(None, 3, 1), (1, 3, 2), (5, 0, 3)])
def test_run_starts_a_failed_worker_again_as_often_as_it_may(restarts, status, steps):
    worker = """
        import sys, gradpool
        model = gradpool.connect().model("m", {"w": 0.0}, optimizer=gradpool.SGD(lr=1))
        step = model.step({"w": 1}, model.pull().step).step
        print(step)
        sys.exit(3 if step < 3 else 0)
    """
    flags = [f"--restarts={restarts}"] if restarts else []
    result = attempt(COMMAND, "run", *flags, "--", *python(worker))
    assert result.returncode == status
    assert result.stdout.splitlines() == [f"[0] {step + 1}" for step in range(steps)]


def test_status_the_log_and_the_metrics_name_the_worker_of_a_bad_push(tmp_path):
    with Daemon(tmp_path, "--metrics=127.0.0.1:0") as daemon:
        clients = [gradpool.connect(daemon.address, worker=name) for name in ("bad", "good")]
        bad, good = (
            c.model("m", {"w": np.zeros(4, "f4")}, optimizer=SGD, quorum=2) for c in clients
        )
        bad.push({"w": np.full(4, 1e6)}, 0)
        good.step({"w": np.ones(4)}, 0)
        with fails("INVALID_ARGUMENT", "overflow"):
            bad.push({"w": np.full(4, 1e38)}, 1, weight=32)

        assert 'model "m": a push of worker "bad" counted in step 0' in daemon.log()
        assert 'warning: a push of worker "bad"' in run(COMMAND, "status", daemon.address)
        (model,) = json.loads(run(COMMAND, "status", daemon.address, "--json"))["models"]
        assert [(w["outlying"], w["overflowing"]) for w in model["workers"]] == [(1, 1), (0, 0)]
        url = daemon.log().split("metrics are at ")[1].split()[0]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(url, timeout=PATIENCE) as page:
            metrics = page.read().decode()
        for kind in "outlying", "overflowing":
            assert f'gradpool_worker_{kind}_pushes_total{{model="m",worker="bad"}} 1' in metrics


def test_python_lists_restores_and_forces_a_stop(tmp_path):
    folder = tmp_path / "data"
    with Daemon(tmp_path, f"--data-dir={folder}") as daemon:
        client = gradpool.connect(daemon.address)
        model = train(client, 2)
        saved = client.checkpoint("two")
        model.step({"w": 1}, 2)
        assert client.list_checkpoints()[0].number == saved.number
        assert client.restore("m", checkpoint=saved.number).tag == "two"
        assert model.pull().variables["w"] == -2

        folder.rename(tmp_path / "away")
        with fails("FAILED_PRECONDITION", "stays up"):
            client.stop_server()
        assert model.step({"w": 1}, 2).accepted
        with pytest.warns(gradpool.GradpoolWarning, match="no last checkpoint"):
            client.stop_server(force=True)
        assert daemon.process.wait(PATIENCE) == 1


MOVING = """
    import os, signal, subprocess, sys
    from pathlib import Path
    import gradpool
    from daemons import Daemon

    how, port, hosts = sys.argv[1], sys.argv[2], Path("hosts")
    hosts.write_text("127.0.0.2 trainer.test\\n")
    Path("nsswitch.conf").write_text("hosts: files\\n")
    for file in hosts, Path("nsswitch.conf"):
        subprocess.run(["mount", "--bind", file, Path("/etc") / file], check=True)

    def serve(host, folder):
        return Daemon(Path(), f"--data-dir={folder}", "--insecure", listen=f"{host}:{port}")

    with serve("127.0.0.2", "old") as old:
        client = gradpool.connect(f"trainer.test:{port}", transport="grpc")
        model = client.model("m", {"w": 0.0}, optimizer=gradpool.SGD(lr=1))
        model.step({"w": 1}, 0)
        model.checkpoint()
        subprocess.run(["cp", "-r", "old", "new"], check=True)
        # A machine that vanishes closes nothing, as a frozen process does not.
        old.process.send_signal(signal.SIGSTOP if how == "vanishes" else signal.SIGKILL)
        os.waitid(os.P_PID, old.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        # gRPC alone would take half a minute to give the old connection up.
        pull = model.pull_async(timeout=15)
        with serve("127.0.0.3", "new"):
            hosts.write_text("127.0.0.3 trainer.test\\n")
            print(pull.result().step)
"""


@pytest.mark.parametrize("how", ["exits", "vanishes"])
def test_a_worker_follows_its_daemons_name_to_a_new_address(tmp_path, address, how, monkeypatch):
    alone = "unshare", "--map-root-user", "--mount"
    if attempt(*alone, "true").returncode != 0:
        pytest.skip("this process may not have an /etc/hosts of its own")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    assert run(*alone, *python(MOVING), how, address.split(":")[1], cwd=tmp_path) == "1\n"


def test_a_worker_is_warned_of_a_crash_that_came_before_any_step_was_saved(tmp_path, address):
    with Daemon(tmp_path, listen=address):
        client = gradpool.connect(address)
        train(client, 0).checkpoint()
        model = train(client, 7)
    with (
        Daemon(tmp_path, listen=address),
        pytest.warns(gradpool.GradpoolWarning, match="from step 7 to its start"),
    ):
        assert model.pull().step == 0


def test_restore_takes_a_name_that_looks_like_an_address(tmp_path):
    with gradpool.Server(data_dir=tmp_path) as server:
        client = gradpool.connect(server.address)
        client.model("resnet:50", {"w": 0.0}, optimizer=gradpool.SGD(lr=1)).checkpoint()
        assert "is back at step 0" in run(COMMAND, "restore", "resnet:50", server.address)


def test_the_history_fits_the_smallest_of_the_shards_disks(tmp_path):
    if attempt("unshare", "-rm", "true").returncode:
        pytest.skip("this user cannot mount a disk")
    (tmp_path / "small").mkdir()
    on_small_disk = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=4m x small && exec "$@"',
        "-",
    ]
    ports, addresses = reserve_ports(2)
    flags = [f"--shards={','.join(addresses)}", "--keep-checkpoints=2"]
    with (
        ports[0],
        ports[1],
        Daemon(tmp_path, *flags, "--shard=0", listen=addresses[0]),
        Daemon(
            tmp_path,
            *flags,
            "--shard=1",
            "--data-dir=small",
            listen=addresses[1],
            prefix=on_small_disk,
        ),
    ):
        client = gradpool.connect(addresses[0])
        client.model("large", {"w": np.zeros(1 << 18, np.float32)}, optimizer=SGD)
        for _ in range(10):
            # The last checkpoint before each deletion is worth keeping.
            train(client, 1).checkpoint()
            client.delete("m")
            client.checkpoint()
        assert client.info().failed_checkpoints == 0
        assert len(client.list_checkpoints()) == 3


def test_restore_lists_the_daemon_that_it_is_given_whatever_the_variable_says(
    tmp_path, monkeypatch
):
    with gradpool.Server(data_dir=tmp_path) as server, gradpool.Server() as other:
        train(gradpool.connect(server.address), 7).checkpoint()
        monkeypatch.setenv("GRADPOOL_ADDRESS", other.address)
        for flags in [], ["--list"]:
            assert re.search(" m +7\n", run(COMMAND, "restore", *flags, server.address))


def test_once_stop_has_returned_a_successor_can_start(tmp_path, address):
    (port,), (metrics,) = reserve_ports(1)
    with port, contextlib.ExitStack() as stack:
        for _ in range(3):
            daemon = stack.enter_context(Daemon(tmp_path, f"--metrics={metrics}", listen=address))
            run(COMMAND, "stop", address)
        assert "crashed" not in daemon.log()


def test_the_log_tells_of_a_crash(tmp_path, address):
    with Daemon(tmp_path, listen=address) as daemon:
        daemon.end(signal.SIGKILL)
        daemon.start()
        assert "crashed or was killed" in daemon.log()


def test_a_folder_that_turns_read_only_holds_up_no_exit_and_is_then_refused(tmp_path):
    # In a namespace of its own, root too is bound by permissions.
    unprivileged = ["unshare", "--user"] if os.geteuid() == 0 else []
    if attempt(*unprivileged, "true").returncode:
        pytest.skip("root cannot give up its privileges here")
    data = tmp_path / "data"
    with Daemon(tmp_path, f"--data-dir={data}", prefix=unprivileged) as daemon:
        with gradpool.connect(daemon.address) as client:
            train(client, 2).checkpoint()
        data.chmod(0o555)
        assert daemon.end(signal.SIGTERM) == 0
    refused = attempt(*unprivileged, COMMAND, "serve", "--listen=127.0.0.1:0", f"--data-dir={data}")
    assert refused.returncode == 1 and "cannot write to the folder" in refused.stderr
