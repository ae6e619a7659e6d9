import contextlib
import re

import pytest

from containers import (
    LONG,
    Project,
    build_image,
    debian_base,
    docker,
    gather,
    inspect,
    output_of,
    poll,
    removing_image,
)
from support import ROOT, attempt

pytestmark = pytest.mark.docker


@contextlib.contextmanager
def started(*arguments):
    container = docker("create", "--network=none", "--health-interval=200ms", *arguments)
    try:
        docker("start", container)
        yield container
    finally:
        docker("rm", "--force", "--volumes", container)


def health_of(container):
    return inspect(container)["State"]["Health"]


def assert_serves(image):
    with started("--env=GRADPOOL_INSECURE=true", image) as container:
        poll(lambda: health_of(container)["Status"] == "healthy", "it is healthy")
        assert docker("exec", container, "id", "-u") != "0"
        docker("exec", container, "gradpool", "checkpoint")
        docker("stop", container)
        assert docker("wait", container) == "0"


def test_the_daemon_is_healthy_saves_and_stops_and_is_not_root(image):
    assert_serves(image)


def test_the_health_check_fails_where_no_daemon_answers(image):
    with started("--entrypoint=sleep", image, "600") as container:
        checks = poll(lambda: health_of(container)["Log"], "it has been checked")
        assert checks[0]["ExitCode"] == 1


def test_it_is_not_open_to_the_network_unless_told_to_be(image):
    result = attempt("docker", "run", "--rm", "--network=none", image)
    assert result.returncode == 1
    assert "--insecure" in result.stderr


@pytest.mark.full
def test_the_image_builds_from_source(engine):
    with debian_base([]) as base, removing_image() as image:
        build_image(image, ROOT, f"--build-arg=BASE={base}")
        assert_serves(image)


@pytest.mark.full
def test_compose_trains_fashion_mnist_and_takes_more_workers(base, context, tmp_path):
    gather(context / "fashion-mnist", "fashion_mnist_worker", "fashion_mnist_evaluator")
    build = {
        "context": str(context),
        "dockerfile": str(ROOT / "deploy" / "Dockerfile"),
        "args": {"BASE": base, "BINARIES": "context"},
        "network": "host",
    }
    services = ["shard-0", "shard-1", "shard-2", "worker", "evaluator"]
    with Project(tmp_path, {service: {"build": build} for service in services}) as project:
        project.compose("up", "--detach", timeout=LONG)
        [evaluator] = project.containers("evaluator")
        poll(lambda: ": 4 gradients" in output_of(evaluator), "four workers train", LONG)
        project.compose("up", "--detach", "--no-recreate", "--scale=worker=5")
        ended = docker("wait", evaluator, *project.containers("worker"), timeout=LONG)
        report = output_of(evaluator)
        print(report)
        assert ended.split() == ["0"] * 6
        assert ": 5 gradients" in report
        assert float(re.search(r"test accuracy (.*)", report)[1]) >= 0.88
