import contextlib
import re

import pytest

from containers import (
    DEPLOY,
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


@pytest.fixture
def build(base, context):
    """Has a service of Compose use this build's programs."""
    gather(context / "fashion-mnist", "fashion_mnist_worker", "fashion_mnist_evaluator")
    return {
        "context": str(context),
        "dockerfile": str(ROOT / "deploy" / "Dockerfile"),
        "args": {"BASE": base, "BINARIES": "context"},
        "network": "host",
    }


@pytest.mark.full
def test_compose_trains_fashion_mnist_and_takes_more_workers(build, tmp_path):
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


@pytest.mark.full
def test_compose_with_standbys_trains_fashion_mnist_without_a_daemon(base, build, tmp_path):
    services = ["shard-0-a", "shard-0-b", "shard-1-a", "shard-1-b", "worker", "evaluator"]
    changes = {service: {"build": build} for service in services}
    etcd = {"build": {"context": ".", "args": {"BASE": base}, "network": "host"}}
    changes |= {f"etcd-{member}": etcd for member in range(3)}
    with Project(tmp_path, changes, DEPLOY / "standbys" / "compose.yaml") as project:
        project.compose("up", "--detach", timeout=LONG)
        [evaluator] = project.containers("evaluator")
        poll(lambda: ": 4 gradients" in output_of(evaluator), "four workers train", LONG)
        status = ["exec", "-T", "shard-1-a", "gradpool", "status"]
        poll(lambda: project.compose(*status).count("  ready") == 2, "the standbys are ready")
        project.compose("kill", "shard-0-a")
        assert "test accuracy" not in output_of(evaluator)
        clients = [evaluator, *project.containers("worker")]
        assert docker("wait", *clients, timeout=LONG).split() == ["0"] * 5
        assert [inspect(client)["RestartCount"] for client in clients] == [0] * 5
        assert float(re.search(r"test accuracy (.*)", output_of(evaluator))[1]) >= 0.88
        for service in "etcd-0", "shard-0-b", "shard-1-a", "shard-1-b":
            [one] = project.containers(service)
            poll(lambda one=one: health_of(one)["Status"] == "healthy", f"{service} is healthy")
