"""The cluster of deploy/compose.yaml meets faults, while four one-hot workers train on it."""

import json
from ipaddress import IPv4Address

import pytest

from containers import Project, docker, inspect, output_of, poll
from marks import Push, faults, parse_pushes, parse_weights

pytestmark = pytest.mark.docker

SHARDS = ["shard-0", "shard-1", "shard-2"]
STEPS = 10  # This many show that a worker is training.


class Job:
    def __init__(self, project: Project) -> None:
        self.network = project.network
        self.shards = [project.containers(shard)[0] for shard in SHARDS]
        self.workers = project.containers("worker")
        assert len(self.workers) == 4

    def pushes(self, workers: list[str] | None = None) -> dict[int, Push]:
        each = [parse_pushes(docker("logs", worker)) for worker in workers or self.workers]
        pushes = {cell: push for some in each for cell, push in some.items()}
        assert len(pushes) == sum(map(len, each)), "two workers claimed the same cells"
        return pushes

    def wait_for_training(self, workers: list[str] | None = None) -> None:
        """Until each has had gradients accepted that it had not begun to push before this call."""
        workers = workers or self.workers
        earlier = self.pushes(workers)

        def has_trained(worker: str) -> bool:
            pushes = self.pushes([worker])
            if sum(bool(pushes[cell].accepted) for cell in pushes.keys() - earlier) >= STEPS:
                return True
            assert inspect(worker)["State"]["Running"], output_of(worker)[-1000:]
            return False

        for worker in workers:
            poll(lambda worker=worker: has_trained(worker), f"worker {worker} trains")

    def ask(self, *command: str) -> str:
        return docker("exec", self.shards[0], *command)

    def addresses_of(self, containers: list[str]) -> dict[str, IPv4Address]:
        networks = {each: inspect(each)["NetworkSettings"]["Networks"] for each in containers}
        return {each: IPv4Address(on[self.network]["IPAddress"]) for each, on in networks.items()}

    def checkpoint(self) -> int:
        """Returns the step that has been saved."""
        self.ask("gradpool", "checkpoint")
        status = json.loads(self.ask("gradpool", "status", "--json"))
        return status["last_checkpoint"]["steps"]["one-hot"]

    def stop(self, containers: list[str]) -> None:
        """With SIGTERM, to all at once."""
        docker("stop", *containers)
        assert docker("wait", *containers).split() == ["0"] * len(containers)

    def finish(self, survivors=None, undone=frozenset(), unanswered=frozenset()) -> None:
        """Checks that training goes on, ends it, and checks the weights."""
        self.wait_for_training(survivors)
        self.stop(survivors or self.workers)
        pushes = self.pushes()
        for cell in unanswered:
            if not pushes[cell].accepted:
                pushes[cell].accepted = None
        assert faults(parse_weights(self.ask("one_hot", "read")), pushes, undone) == []


@pytest.fixture
def job(image, tmp_path, request):
    # Nothing restarts or saves by itself, so that a case knows what should be left.
    common = {"image": image, "restart": "no"}
    shard = common | {"environment": {"GRADPOOL_CHECKPOINT_EVERY": "1h"}}
    worker = common | {"entrypoint": ["one_hot", "train"], "healthcheck": {"disable": True}}
    with Project(tmp_path, dict.fromkeys(SHARDS, shard) | {"worker": worker}) as project:
        project.compose("up", "--detach", "--no-build", "worker")
        job = Job(project)
        job.wait_for_training()
        yield job


def test_a_killed_worker_costs_at_most_its_last_gradient(job):
    victim, *others = job.workers
    docker("kill", victim)
    job.finish(survivors=others)


@pytest.mark.full
def test_a_paused_worker_holds_up_no_one_and_comes_back(job):
    victim, *others = job.workers
    docker("pause", victim)
    job.wait_for_training(others)
    docker("unpause", victim)
    job.finish()


def test_a_worker_that_is_cut_off_holds_up_no_one_and_comes_back(job):
    victim, *others = job.workers
    docker("network", "disconnect", job.network, victim)
    job.wait_for_training(others)
    docker("network", "connect", job.network, victim)
    job.finish()


@pytest.mark.parametrize("shard", [2, 0], ids=["follower", "shard 0"])
def test_a_killed_shard_takes_all_back_to_the_checkpoint(job, shard):
    saved = job.checkpoint()
    job.wait_for_training()
    docker("kill", job.shards[shard])
    undone = {cell for cell, push in job.pushes().items() if push.local_step >= saved}
    docker("start", job.shards[shard])
    job.finish(undone=undone)


@pytest.mark.full
def test_stopped_shards_lose_no_step_and_may_return_at_each_others_addresses(job):
    followers = job.shards[1:]
    addresses = job.addresses_of(followers)
    job.stop(followers)
    # The last step may be saved and its replies lost. A restored cluster calls those pushes stale.
    unanswered = {cell for cell, push in job.pushes().items() if push.accepted is None}
    # Docker gives out the lowest address that is free.
    docker("start", *sorted(followers, key=addresses.get, reverse=True))
    assert job.addresses_of(followers) != addresses
    job.finish(unanswered=unanswered)


@pytest.mark.full
def test_restarting_everything_loses_no_step(job):
    job.stop(job.shards)
    docker("kill", *job.workers)
    docker("start", *job.workers, *job.shards)
    job.finish()
