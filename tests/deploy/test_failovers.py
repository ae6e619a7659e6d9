"""The cluster of deploy/standbys/compose.yaml meets faults, and its workers must not notice."""

import itertools
import json
import os
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import pytest

from containers import DEPLOY, Project, docker, etcd_volumes, inspect, output_of, poll
from marks import faults, parse_pushes, parse_weights, setbacks
from support import attempt, in_threads

pytestmark = pytest.mark.docker

PAIRS = [["shard-0-a", "shard-0-b"], ["shard-1-a", "shard-1-b"]]
DAEMONS = [daemon for pair in PAIRS for daemon in pair]
MEMBERS = ["etcd-0", "etcd-1", "etcd-2"]
WORKERS = 3
# Each lasts until the rest have gone on without the victim, but after a crash it starts at once.
HARMS = ["kill", "crash", "stop", "pause", "cut"]


@dataclass
class Fault:
    harm: str
    role: str  # primary, standby, etcd's leader, etcd's follower or all of etcd
    shard: int | None = None


class Job:
    def __init__(self, project: Project, brake) -> None:
        self._network = project.network
        self._brake = brake
        self.workers = project.containers("worker")
        assert len(self.workers) == WORKERS
        self.containers = {name: project.containers(name)[0] for name in DAEMONS + MEMBERS}

    def _ask(self, *command: str):
        """In a worker's container, where no fault strikes."""
        result = attempt("docker", "exec", self.workers[0], *command)
        if result.returncode != 0:
            self._require_workers()
        return result

    def _require_workers(self) -> None:
        for worker in self.workers:
            assert inspect(worker)["State"]["Running"], output_of(worker)[-1000:]

    def status(self) -> dict:
        """Empty if shard 0 does not answer."""
        return json.loads(self._ask("gradpool", "status", "--json", "--timeout=3s").stdout or "{}")

    def seats(self) -> list[dict[str, str | None]]:
        """The services of each shard's primary, if it answers, and standby, if it is ready."""

        def seats_of(shard: dict) -> dict[str, str | None]:
            standby = shard["standby"] or {"ready": False}
            return {
                "primary": shard["address"].removesuffix(":7411") if shard["up"] else None,
                "standby": standby["address"].removesuffix(":7411") if standby["ready"] else None,
            }

        return [seats_of(shard) for shard in self.status().get("shards", [])]

    def seats_in_etcd(self) -> list[dict[str, str]]:
        options = [f"--endpoints={self._leader}:2379", "--prefix", "--print-value-only"]
        values = self._ask("etcdctl", "get", *options, "/gradpool/fashion-mnist/shards/").stdout
        return [
            {role: shard[role]["address"].removesuffix(":7411") for role in ("primary", "standby")}
            for shard in map(json.loads, values.splitlines())
        ]

    def etcd_leader(self, members: list[str]) -> str | None:
        """None unless all these answer, and follow the same one among them."""
        endpoints = ",".join(f"{member}:2379" for member in members)
        options = [f"--endpoints={endpoints}", "--command-timeout=1s", "--write-out=json"]
        result = self._ask("etcdctl", "endpoint", "status", *options)
        if result.returncode != 0:
            return None
        told = json.loads(result.stdout)
        names = {one["Status"]["header"]["member_id"]: one["Endpoint"] for one in told}
        leader, *others = {one["Status"].get("leader") for one in told}
        return None if others or leader not in names else names[leader].removesuffix(":2379")

    def wait_until_whole(self) -> None:
        def seats_if_whole():
            seats = self.seats()
            is_whole = [set(shard.values()) for shard in seats] == list(map(set, PAIRS))
            # The status may be that of a deposed primary, which has not yet heard from etcd.
            return is_whole and seats == self.seats_in_etcd() and seats

        self._leader = poll(lambda: self.etcd_leader(MEMBERS), "etcd has all its members")
        self._seats = poll(seats_if_whole, "each shard has a standby that is ready")

    def wait_for_training(self) -> None:
        """Until each worker has had a gradient accepted that it began to push after this call."""

        def wait_for(worker: str) -> None:
            def last_events() -> list[dict]:
                lines = docker("logs", "--tail=8", worker).splitlines()
                return [json.loads(line) for line in lines]

            def has_trained() -> bool:
                if any(one.get("accepted") and one["cell"] > begun for one in last_events()):
                    return True
                assert inspect(worker)["State"]["Running"], output_of(worker)[-1000:]
                return False

            begun = max((event["cell"] for event in last_events()), default=-1)
            poll(has_trained, f"worker {worker} trains")

        in_threads(WORKERS, lambda i: wait_for(self.workers[i]))

    def _victims_of(self, fault: Fault, chance: random.Random) -> list[str]:
        if fault.shard is not None:
            return [self._seats[fault.shard][fault.role]]
        return {
            "etcd's leader": [self._leader],
            "etcd's follower": [chance.choice([one for one in MEMBERS if one != self._leader])],
            "all of etcd": MEMBERS,
        }[fault.role]

    def _inflict(self, harm: str, service: str) -> None:
        container = self.containers[service]
        if harm == "cut":
            docker("network", "disconnect", self._network, container)
        elif harm == "stop":
            docker("kill", "--signal=TERM", container)
        else:
            docker("pause" if harm == "pause" else "kill", container)

    def _mend(self, harm: str, service: str) -> None:
        container = self.containers[service]
        if harm == "cut":
            docker("network", "connect", f"--alias={service}", self._network, container)
        else:
            docker("unpause" if harm == "pause" else "start", container)

    def _wait_until_noticed(self, fault: Fault, victims: list[str], since: float) -> None:
        if fault.harm == "stop" and fault.shard is not None:
            assert docker("wait", self.containers[victims[0]]) == "0"
        elif fault.harm == "stop":
            # etcd can hang as it ends, and is then killed after a while, as Compose would do.
            docker("stop", *(self.containers[victim] for victim in victims))
        if fault.shard is not None:
            [partner] = set(PAIRS[fault.shard]) - set(victims)
            if fault.harm == "crash":
                # Status cannot tell the new daemon from the old one, which had its address.
                logs = ["docker", "logs", f"--since={since}", self.containers[partner]]
                ready = f"the standby at {victims[0]}:7411 is ready"
                poll(lambda: ready in attempt(*logs).stderr, f"{partner} says that {ready}")
            else:
                alone = {"primary": partner, "standby": None}
                poll(lambda: alone in self.seats(), f"{partner} goes on alone")
        elif fault.harm != "crash" and (rest := sorted(set(MEMBERS) - set(victims))):
            poll(lambda: self.etcd_leader(rest), "the rest of etcd has a leader")
        elif fault.harm != "crash":
            poll(lambda: "etcd at" in str(self.status().get("warnings")), "etcd is missed")

    def suffer(self, together: list[Fault], chance: random.Random) -> None:
        """Takes a cluster that is whole, and leaves it so."""
        chosen = [(fault, self._victims_of(fault, chance)) for fault in together]
        harms = [(fault.harm, victim) for fault, victims in chosen for victim in victims]
        began = time.time()
        print(time.strftime("%T", time.gmtime(began)), *chosen)
        # The faults should find steps under way, and otherwise the workers spare the CPU.
        self._brake.unlink()
        in_threads(len(harms), lambda i: self._inflict(*harms[i]))
        self._brake.touch()
        crashed = [one for one in harms if one[0] == "crash"]
        lasting = [one for one in harms if one[0] != "crash"]
        for one in crashed:
            self._mend(*one)
        for fault, victims in chosen:
            self._wait_until_noticed(fault, victims, since=began)
        self.wait_for_training()
        # In any order, so that they may return at each other's addresses.
        for one in chance.sample(lasting, len(lasting)):
            self._mend(*one)
        self.wait_until_whole()

    def stop_workers(self) -> None:
        docker("stop", *self.workers)
        ended = docker("wait", *self.workers).split()
        assert ended == ["0"] * WORKERS, [output_of(worker)[-1000:] for worker in self.workers]

    def check(self) -> None:
        """Once the workers have stopped."""
        pushes = parse_pushes("\n".join(docker("logs", worker) for worker in self.workers))
        weights = parse_weights(docker("exec", self.containers[DAEMONS[0]], "one_hot", "read"))
        assert setbacks(pushes) + faults(weights, pushes, undone=set()) == []
        verdicts = Counter(push.accepted for push in pushes.values())
        print(f"{weights.step} steps, {verdicts[True]} pushes accepted and {verdicts[False]} stale")

    def finish(self) -> None:
        self.wait_for_training()
        self.stop_workers()
        self.check()


@pytest.fixture
def project(image, tmp_path):
    (tmp_path / "pace").mkdir()
    (tmp_path / "pace").chmod(0o755)
    (tmp_path / "pace" / "brake").touch()
    # Nothing restarts by itself, and checkpoints are frequent so that faults meet them.
    common = {"image": image, "restart": "no", "healthcheck": {"disable": True}}
    member = common | {"entrypoint": ["etcd"], "volumes": etcd_volumes()}
    settings = {"GRADPOOL_CHECKPOINT_EVERY": "3s", "GRADPOOL_LOG_LEVEL": "info"}
    worker = common | {
        "entrypoint": ["one_hot", "train", "/pace/brake"],
        "volumes": [f"{tmp_path / 'pace'}:/pace:ro", *etcd_volumes()],
        "deploy": {"replicas": WORKERS},
    }
    changes = dict.fromkeys(MEMBERS, member) | {"worker": worker}
    changes |= dict.fromkeys(DAEMONS, common | {"environment": settings})
    with Project(tmp_path, changes, DEPLOY / "standbys" / "compose.yaml") as project:
        project.compose("up", "--detach", "--no-build", "worker")
        yield project


@pytest.fixture
def job(project, tmp_path):
    job = Job(project, tmp_path / "pace" / "brake")
    try:
        job.wait_for_training()
        job.wait_until_whole()
        yield job
    finally:
        for service, container in [*job.containers.items(), *enumerate(job.workers)]:
            log = attempt("docker", "logs", "--timestamps", "--tail=40", container).stderr
            print(f"---- {service}\n{log}")  # Shown on a failure.


def test_the_loss_of_both_primaries_loses_nothing(job):
    job.suffer([Fault("kill", "primary", 0), Fault("stop", "primary", 1)], random.Random(0))
    job.finish()


@pytest.mark.full
def test_down_and_up_lose_no_step(project, job):
    job.stop_workers()
    project.compose("stop")
    daemons = [job.containers[daemon] for daemon in DAEMONS]
    assert docker("wait", *daemons).split() == ["0"] * len(daemons)
    project.compose("up", "--detach", "--no-build", "--force-recreate", *MEMBERS, *DAEMONS)
    job.containers = {name: project.containers(name)[0] for name in job.containers}
    job.check()


def rounds_of_faults(chance: random.Random) -> Iterator[list[Fault]]:
    """At most one for each shard and one for etcd. With all of etcd away, none can take over."""
    decks = defaultdict(list)

    def deal(role: str, shard: int | None = None) -> Fault:
        """Each role meets every harm before it meets one again."""
        decks[role] = decks[role] or chance.sample(HARMS, len(HARMS))
        return Fault(decks[role].pop(), role, shard)

    for number in itertools.count(1):
        if number % 10 == 0:
            yield [deal("all of etcd")]
        shards = chance.sample(range(len(PAIRS)), chance.randint(1, len(PAIRS)))
        together = [deal(chance.choice(["primary", "primary", "standby"]), i) for i in shards]
        if number % 3 == 0:
            together.append(deal("etcd's leader" if number % 2 else "etcd's follower"))
        yield together


@pytest.mark.full
def test_200_faults_lose_nothing(job):
    chance = random.Random(int(os.environ.get("GRADPOOL_SEED", "0")))
    rounds = rounds_of_faults(chance)
    mix = Counter()
    while left := 200 - mix.total():
        together = next(rounds)[:left]
        job.suffer(together, chance)
        mix.update((fault.role, fault.harm) for fault in together)
    print(*sorted(mix.items()), sep="\n")
    job.finish()
