"""Whole jobs in processes of their own: the examples, and DistributedDataParallel as the peer."""

import difflib
import os
import re
import socket
import sys
from statistics import mean

import pytest

from support import EXAMPLES, GRADPOOL, ROOT, run


def torchrun(workers, *script, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={workers}"]
    place = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return run(*launcher, *place, *script, env=environment, **options)


def gradpool_run(workers, *script, **options):
    return run(*GRADPOOL, "run", "-n", workers, "--", sys.executable, *script, **options)


def figures(label, output):
    return [float(figure) for figure in re.findall(rf"{label} ([\d.]+)", output)]


def test_four_workers_under_torchrun_match_distributed_data_parallel(server):
    output = torchrun(4, ROOT / "tests" / "python" / "ddp_parity.py")
    assert output.count("matched after 100 steps of 4 workers") == 4


def test_the_docs_show_the_whole_diff_between_the_two_scripts():
    scripts = [(EXAMPLES / f"train_{kind}.py").read_text() for kind in ("ddp", "gradpool")]
    diff = difflib.unified_diff(*(script.splitlines() for script in scripts), n=2, lineterm="")
    expected = "\n".join(re.sub("^@@.*", "@@", line).rstrip() for line in list(diff)[2:])
    assert f"```diff\n{expected}\n```" in (ROOT / "docs" / "pytorch.md").read_text()


def test_a_ddp_job_is_resumed_under_gradpool_and_back(tmp_path):
    first = torchrun(2, EXAMPLES / "train_ddp.py", "--epochs=1", cwd=tmp_path)
    second = gradpool_run(2, EXAMPLES / "train_gradpool.py", "--epochs=3", cwd=tmp_path)
    third = torchrun(1, EXAMPLES / "train_ddp.py", "--epochs=4", cwd=tmp_path)

    assert [sorted(figures("epoch", out)) for out in (first, second, third)] == [[0], [1, 2], [3]]
    assert figures("accuracy", first)[0] < figures("accuracy", second)[-1]
    assert figures("accuracy", third)[0] > 0.8


def test_the_recommender_beats_the_mean_rating():
    output = gradpool_run(2, EXAMPLES / "recommender.py")
    (error,), (baseline,) = figures("test error", output), figures("guessing gives", output)
    assert error < baseline / 2


def test_federated_averaging_learns_fashion_mnist():
    output = run(sys.executable, EXAMPLES / "federated.py", "--rounds=10")
    assert figures("test accuracy", output)[-1] > 0.75


@pytest.mark.full
def test_fine_tuning_goes_on_when_a_worker_is_killed_and_another_joins(client, spawn):
    def start(**environment):
        command = [sys.executable, "-u", EXAMPLES / "finetune.py", "--steps=90"]
        return spawn(*command, env={**os.environ, "OMP_NUM_THREADS": "1", **environment})

    def losses_until(step):
        losses = []
        for line in survivor.stdout:
            losses += figures("loss", line)
            if figures("step", line) >= [step]:
                return losses
        pytest.fail(f"the job ended before step {step}")

    survivor, victim = start(WORLD_SIZE="2"), start(WORLD_SIZE="2")
    before = losses_until(30)
    victim.kill()
    newcomer = start(WORLD_SIZE="2")
    between, after = losses_until(60), losses_until(90)

    assert mean(before) > mean(between) > mean(after)
    assert figures("step", newcomer.communicate()[0])[0] > 30
    assert (survivor.wait(), newcomer.wait()) == (0, 0)
    assert client.model("finetune").pull(names=[]).step == 90
