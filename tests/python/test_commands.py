"""`gradpool run` and `gradpool demo`."""

import signal
import subprocess
from pathlib import Path

import pytest

from support import GRADPOOL, PATIENCE, attempt, python, run, wait_until

WORKER = """
    import os, sys, gradpool
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if str(rank) in sys.argv[1:]:
        sys.exit(3)
    model = gradpool.connect().model(
        "net", variables={"w": 0}, optimizer=gradpool.SGD(lr=1), start_quorum=size)
    print("w is", model.step({"w": rank}, local_step=0).variables["w"])
    print("no newline", end="", file=sys.stderr)
"""
SLEEPER = "import os, time; print(os.getpid()); time.sleep(1000)"


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_run_starts_a_server_and_prefixes_each_workers_lines():
    result = attempt(*GRADPOOL, "run", "-n", 3, "--", *python(WORKER))
    assert result.returncode == 0
    assert sorted(result.stdout.splitlines()) == [f"[{rank}] w is -1.0" for rank in range(3)]
    assert "[2] no newline\n" in result.stderr


def test_run_goes_on_without_a_worker_that_fails_before_the_first_step():
    result = attempt(*GRADPOOL, "run", "-n", 3, "--", *python(WORKER), 0)
    assert result.returncode == 3
    assert sorted(result.stdout.splitlines()) == ["[1] w is -1.5", "[2] w is -1.5"]
    assert "worker 0 exited with status 3" in result.stderr


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_run(spawn, how):
    launcher = spawn(*GRADPOOL, "run", "-n", 2, "--", *python(SLEEPER), stderr=subprocess.DEVNULL)
    workers = [int(launcher.stdout.readline().split()[1]) for _ in range(2)]
    launcher.send_signal(how)
    assert launcher.wait(PATIENCE) != 0
    wait_until(lambda: not any(map(is_running, workers)))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [(["-n", 0, "--", "true"], "workers"), (["-n", 2], "command"), (["--", "no-such"], "no-such")],
)
def test_run_explains_bad_arguments(arguments, named):
    result = attempt(*GRADPOOL, "run", *arguments)
    assert result.returncode != 0
    assert named in result.stderr


def test_the_demo_learns():
    last_line = run(*GRADPOOL, "demo").splitlines()[-1]
    assert float(last_line.removeprefix("test accuracy ")) > 0.95
