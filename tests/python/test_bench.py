"""The benchmarks check their weights. Nothing here depends on speed."""

import sys

import pytest

import gradpool

from support import ROOT, run

DENSE = {"floats": 1000, "tensors": 3}
SPARSE = {"floats": 640, "table_rows": 12}  # Every round names 10 of them.
CASES = [
    pytest.param("cpp-grpc", DENSE, id="cpp-dense"),
    pytest.param("cpp-grpc", SPARSE, id="cpp-sparse"),
    pytest.param("python-grpc", DENSE, id="python-dense"),
    pytest.param("python-grpc", SPARSE, id="python-sparse"),
    pytest.param("python-bfloat16", DENSE, id="python-bfloat16"),
]


@pytest.mark.parametrize(("contender", "shape"), CASES)
def test_one_wrong_step_fails_the_run(monkeypatch, contender, shape):
    monkeypatch.syspath_prepend(ROOT / "bench")
    from rounds.contenders import Arena
    from rounds.job import Job
    from rounds.processes import BenchmarkError

    def play(last_lr):
        with Arena(2) as arena, arena.play(contender, Job(2, **shape)) as (team, server):
            team.run(4)
            with gradpool.connect(server.address) as client:
                client.model("rounds").set_hyperparameters(lr=last_lr)
            team.run(1)

    play(last_lr=Job.lr)
    with pytest.raises(BenchmarkError, match=r"weight \d+ is .* after 5 rounds, and must be"):
        play(last_lr=1.5 * Job.lr)


@pytest.mark.full
def test_the_gpu_benchmark_passes_its_checks_with_tiny_models_on_the_cpu():
    options = "--device=cpu", "--tiny", "--every=6", "--workers=2"
    assert run(sys.executable, ROOT / "bench" / "gpu.py", *options).count("gradpool, ") == 6
